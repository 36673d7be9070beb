"""The user's own code, by name. A name alone imports nothing: only a caller that trusts it does."""

import os
import site
import sys
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from fednpg.errors import InputError, describe


class Named(str):
    """module:Class, with the class. Once it is written or sent to a site, it is mere text."""

    kind: type

    @classmethod
    def of(cls, kind: type, name: str | None = None) -> Self:
        named = cls(name or f"{kind.__module__}:{kind.__qualname__}")
        named.kind = kind
        return named

    def __reduce__(self) -> tuple[object, ...]:
        """For the owner's own workers, which cannot import a class that a script defined."""
        import cloudpickle

        try:
            return _unpickled, (str(self), cloudpickle.dumps(self.kind))
        except Exception as error:
            raise InputError(f"{self} cannot be sent to a worker: {error}") from None


def _unpickled(name: str, kind: bytes) -> Named:
    import cloudpickle

    return Named.of(cloudpickle.loads(kind), name)


def named(given: str | type, role: str) -> Named:
    """The class that was given, or that module:Class names."""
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


def is_controller(given: object) -> bool:
    """Whether it is a function, a class, or an object with a method `predict`."""
    return callable(given) or callable(getattr(given, "predict", None))


def class_name(name: str) -> str:
    """Two parties may keep one class in different modules."""
    return name.rpartition(":")[2].rpartition(".")[2]


def is_installed(module: str) -> bool:
    """Whether Python finds its package with no help. This runs none of its code."""
    package = module.partition(".")[0]
    return package in sys.modules or (bool(package) and find_spec(package) is not None)


def is_module(name: str) -> bool:
    """Whether it starts with a package that `imported` would find. This runs none of its code."""
    first = name.partition(".")[0]
    named = all(it.isidentifier() for it in name.split("."))
    return named and (is_installed(first) or Path(first).is_dir() or Path(f"{first}.py").exists())


def check_module(name: str) -> None:
    module = name.rpartition(":")[0]
    if module.endswith(".py") or "/" in module:
        raise InputError(f"{name} names a file; write its module, with dots and with no .py")


def imported(name: str, may_move: bool = False) -> object:
    """The object that module:attribute names, or None if the module has no such thing.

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
    """Whether a source file lies outside Python's libraries."""
    path = Path(file or sys.prefix).resolve()
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return path.is_file() and not any(path.is_relative_to(Path(it).resolve()) for it in libraries)
