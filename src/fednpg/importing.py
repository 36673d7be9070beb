"""The user's own code, by name. A name alone imports nothing: only a caller that trusts it does."""

import os
import site
import sys
import sysconfig
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from fednpg.errors import InputError, describe


class Named(str):
    """The text module:Class, which carries the class itself as `kind`.

    Once it is written to a file or sent to a site, it is mere text.
    """

    kind: type

    @classmethod
    def of(cls, kind: type, name: str | None = None) -> Self:
        """Attach a class to `name`, or by default to the class's own module:Class."""
        named = cls(name or f"{kind.__module__}:{kind.__qualname__}")
        named.kind = kind
        return named

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the class too, since the owner's workers cannot import one of a script's."""
        import cloudpickle

        try:
            return _unpickled, (str(self), cloudpickle.dumps(self.kind))
        except Exception as error:
            raise InputError(f"{self} cannot be sent to a worker: {error}") from None


def _unpickled(name: str, kind: bytes) -> Named:
    import cloudpickle

    return Named.of(cloudpickle.loads(kind), name)


def named(given: str | type, role: str) -> Named:
    """Return a name with its class, from a class or from module:Class, which it imports.

    `role` says what the class is for, in an error.
    """
    if isinstance(given, Named):
        return given
    if isinstance(given, type):
        return Named.of(given)
    if not isinstance(given, str):
        raise InputError(f"give the {role}'s class, and not a {type(given).__name__}")
    kind = imported(given) if ":" in given else None
    if not isinstance(kind, type):
        raise InputError(f"{given!r:.200} names no class; write the {role} as module:Class")
    return Named.of(kind, given)


def refuse_torch(given: object) -> None:
    """Raise `InputError` if this is a PyTorch module or its class, without importing PyTorch."""
    kind = given if isinstance(given, type) else type(given)
    if any(base.__module__.startswith("torch.") for base in kind.__mro__):
        raise InputError(
            f"{kind.__name__} is a PyTorch module, and fednpg's networks are in JAX. To start from "
            "a trained one, clone it: give demos= a function from an observation to its action. "
            "To keep its architecture, write that as a Flax module"
        )


def importable_name(name: str) -> str:
    """Return the module:name under which a carried object can be imported, or else `name`."""
    if isinstance(name, Named):
        with suppress(AttributeError, ImportError, ValueError):
            own = f"{name.kind.__module__}:{name.kind.__qualname__}"
            if resolve_name(own) is name.kind:
                return own
    return str(name)


def is_controller(given: object) -> bool:
    """Tell whether this is a function, a class, or an object with a method `predict`."""
    return callable(given) or callable(getattr(given, "predict", None))


def class_name(name: str) -> str:
    """Return a name without its module, since two parties may keep a class in different ones."""
    return name.rpartition(":")[2].rpartition(".")[2]


def is_installed(module: str) -> bool:
    """Tell whether Python finds the module's package with no help. This runs none of its code."""
    package = module.partition(".")[0]
    return package in sys.modules or (bool(package) and find_spec(package) is not None)


def is_module(name: str) -> bool:
    """Tell whether a name starts with a package that `imported` would find, and run none of it."""
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts):
        return False
    package = parts[0]
    return is_installed(package) or Path(package).is_dir() or Path(f"{package}.py").exists()


def check_module(name: str) -> None:
    """Raise `InputError` if module:attribute has a file's path in the place of its module."""
    module = name.rpartition(":")[0]
    if module.endswith(".py") or "/" in module:
        raise InputError(f"{name} names a file; write its module, with dots and with no .py")


def imported(name: str, may_move: bool = False) -> object:
    """Import the object that module:attribute names. Return None if the module has no such thing.

    A module that changes the working folder would send the user's files astray, so that is undone.
    With `may_move` it is not, for a simulator that will run in this process.
    """
    check_module(name)
    module = name.rpartition(":")[0]
    home = os.getcwd()
    if home not in sys.path and (may_move or not is_installed(module)):
        sys.path.append(home)
    try:
        import_module(module)
    except (Exception, SystemExit) as error:
        text = f"cannot import {module!r} for {name.rstrip(':')}: {describe(error)}"
        raise InputError(text) from error
    finally:
        if not may_move:
            os.chdir(home)
    try:
        return resolve_name(name)
    except (AttributeError, ValueError):
        return None


def is_users(file: str | None) -> bool:
    """Tell whether a source file is the user's, which is to say outside Python's libraries."""
    path = Path(file or sys.prefix).resolve()
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    in_a_library = any(path.is_relative_to(Path(library).resolve()) for library in libraries)
    return path.is_file() and not in_a_library
