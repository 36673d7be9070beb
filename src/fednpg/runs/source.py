"""A short digest of the source of the user's algorithm and network.

It follows what a worker would run: the files of a class that can be imported, or else the class as
it is in memory. Comments and layout do not count.
"""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fednpg.config import CLASSES, Learning, Options
from fednpg.importing import Named, is_users
from fednpg.runs.fingerprint import traits


def source_digest(learning: Learning) -> str | None:
    """None if all of the code is ours."""
    kinds = [it.kind for key in CLASSES if isinstance(it := getattr(learning, key), Named)]
    parts = [list(_of(kind, kind.__module__.partition(".")[0], set())) for kind in kinds]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8] if kinds else None


def _of(value: Any, package: str, seen: set[int]) -> Iterator[str]:
    """Code counts if it is the user's, or of the class's own `package`."""
    value = getattr(value, "__wrapped__", getattr(value, "__func__", value))
    value = getattr(value, "fget", None) or getattr(value, "func", value)
    if not isinstance(value, type | FunctionType | ModuleType):
        yield from traits(value)
        return
    home = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    name, file = getattr(home, "__name__", "__main__"), getattr(home, "__file__", None)
    top = name.partition(".")[0]
    if id(value) in seen or top == "fednpg" or not (top in (package, "__main__") or is_users(file)):
        return
    seen.add(id(value))
    if name == "__main__" or "<" in getattr(value, "__qualname__", ""):
        members = _in_memory(value)
    else:
        if file and file.endswith(".py"):
            yield _of_text(Path(file).read_bytes()) if id(home) not in seen or home is value else ""
        seen.add(id(home))
        members = [
            it for it in vars(home).values() if isinstance(it, type | FunctionType | ModuleType)
        ]
    for member in members:
        yield from _of(member, package, seen)


def _in_memory(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, *captured, *named]
    if isinstance(value, ModuleType):
        return []
    if issubclass(value, Options):
        return [{key: it.default for key, it in value.model_fields.items()}]
    own = [it for key, it in sorted(vars(value).items()) if callable(it) or key[:1] != "_"]
    return [*value.__bases__, *own]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


@lru_cache(maxsize=256)
def _of_text(text: bytes) -> str:
    return hashlib.sha256(ast.unparse(ast.parse(text)).encode()).hexdigest()
