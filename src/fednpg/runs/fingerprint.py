"""Short digests that tell the user's code apart: factories, algorithms and networks.

A sweep skips a run whose digest it has seen, and a report groups runs by theirs. So a digest is
the same in any process, and does not depend on comments, layout or the place in a file.
"""

import ast
import hashlib
import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
from gymnasium.envs.registration import EnvSpec

from fednpg.arrays import Array
from fednpg.config import CLASSES, Learning
from fednpg.envs.bridge import Bridge
from fednpg.envs.making import Source
from fednpg.importing import Named, is_users


def fingerprint(sources: Sequence[Source]) -> str:
    """Return a digest of the agents' factories: their source, and the values that they use."""
    recipes = {id(source.recipe): source.recipe for source in sources}
    return _digest("".join(repr(_describe(recipe, {})) for recipe in recipes.values()))


def source_digest(learning: Learning) -> str | None:
    """Return a digest of the user's algorithm and network, or None if both are ours."""
    names = [getattr(learning, setting) for setting in CLASSES]
    texts = [_class_text(name.kind) for name in names if isinstance(name, Named)]
    return _digest(repr(texts)) if texts else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _class_text(kind: type) -> str:
    """Return the file that defines a class or, for a class in a script, its members."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if kind.__module__ != "__main__" and file.endswith(".py"):
        return ast.unparse(ast.parse(Path(file).read_bytes()))
    # A notebook has no file, and a script's file holds the study too, which may change freely.
    members = [
        (name, member)
        for base in kind.__mro__
        if base.__module__ == kind.__module__
        for name, member in sorted(vars(base).items())
        if callable(member) or not name.startswith("_")
    ]
    options = getattr(getattr(kind, "Options", None), "model_fields", {})
    defaults = {name: field.default for name, field in options.items()}
    return repr(_describe([members, defaults], {}))


def _describe(value: object, seen: dict[int, object]) -> object:
    """Return text, or nested lists of text, that stands for a value in any process.

    That is its repr, unless the repr shows an address or leaves something out. `seen` holds the
    functions and objects that are described already, since they may refer to each other.
    """
    match value:
        case str() | bytes():
            return repr(value)
        case type() | ModuleType():
            return [value.__name__]
        case EnvSpec():
            return ["EnvSpec", repr(value.id)]
        case Bridge():
            return ["Bridge", repr(value.name)]
        case list() | tuple():
            return [_describe(item, seen) for item in value]
        case dict():
            return _describe(list(value.items()), seen)
        case set() | frozenset():
            return sorted(repr(_describe(item, dict(seen))) for item in value)
        case partial():
            return _describe([value.func, value.args, value.keywords], seen)
        case MethodType():
            return _describe([value.__func__, value.__self__], seen)
        case _ if hasattr(value, "__array__"):
            with suppress(TypeError, RuntimeError):  # JAX's random keys, for one, do not convert.
                return _array_digest(np.asarray(value))

    text = repr(value)
    if " at 0x" not in text and "..." not in text and not is_dataclass(value):
        return text
    if id(value) in seen:
        return f"number {list(seen).index(id(value))} again"
    seen[id(value)] = value  # Holding the value keeps any other from taking its id.
    if isinstance(value, FunctionType):
        return _describe_function(value, seen)
    return [type(value).__name__, _describe(getattr(value, "__dict__", {}), seen)]


def _array_digest(array: Array) -> str:
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return hashlib.sha256(repr(array.shape).encode() + content).hexdigest()


def _describe_function(function: FunctionType, seen: dict[int, object]) -> object:
    """Describe a function by its source, and the defaults, captured values and globals it uses."""
    code = function.__code__
    installed = Path(code.co_filename).is_file() and not is_users(code.co_filename)
    if installed and "<" not in code.co_qualname:
        # A library's function goes by its name: gym.make would bring in the whole registry.
        return f"{function.__module__}:{code.co_qualname}"

    definition = _definition(code)
    if definition is None:
        text = _compiled_text(code)
        names = set(code.co_names)
    else:
        text = ast.unparse(definition)
        names = _outer_names(definition)
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    names -= set(code.co_freevars)
    used_globals = [function.__globals__.get(name) for name in sorted(names)]
    values = [function.__defaults__, function.__kwdefaults__, captured, used_globals]
    return [text, _describe(values, seen)]


def _definition(code: CodeType) -> ast.AST | None:
    """Find the `def` or `lambda` that was compiled to this code, or return None if in doubt."""
    try:
        lines, _ = inspect.findsource(code)
        tree = ast.parse("".join(lines))
        if not _contains(compile(tree, code.co_filename, "exec"), code):
            return None  # The file was edited after Python had read it.
    except (OSError, SyntaxError):
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


def _contains(outer: CodeType, code: CodeType) -> bool:
    inner = (constant for constant in outer.co_consts if isinstance(constant, CodeType))
    return outer == code or any(_contains(nested, code) for nested in inner)


def _outer_names(definition: ast.AST) -> set[str]:
    """Return the names that a function reads, but does not set itself."""
    nodes = list(ast.walk(definition))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {name.id for name in names} - assigned - parameters


def _compiled_text(code: CodeType) -> str:
    """Stand in for source that cannot be had, such as that of a function typed at the prompt."""
    constants = [
        _compiled_text(constant) if isinstance(constant, CodeType) else _describe(constant, {})
        for constant in code.co_consts
    ]
    return repr([code.co_code, code.co_names, constants])
