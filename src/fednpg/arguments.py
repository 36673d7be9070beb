"""An environment's arguments: how they merge, how they are stored, and how they are kept quiet.

They may hold passwords, so a message names their keys and never their values.
"""

import datetime
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np

from fednpg.errors import InputError

Arguments = dict[str, Any]

MAX_DEPTH = 32
_PLAIN = (bool, int, float, str, datetime.date, datetime.time, datetime.datetime)
# TOML has neither tuples nor None, so each is stored as a table with one of these keys.
_TUPLE = "$tuple"
_NONE = "$none"
_SHORTEST_SECRET = 4  # characters; hiding shorter values would garble a message


def merged(*layers: Mapping[str, object]) -> Arguments:
    """Merge the layers. Later ones override earlier ones, and tables merge at every depth."""
    result: Arguments = {}
    for layer in layers:
        for key, value in layer.items():
            below = result.get(key)
            if _is_table(below) and _is_table(value):
                result[key] = merged(below, value)
            else:
                result[key] = value
    return result


def stored(value: object) -> object:
    """Return the value in a form that TOML can hold. `restored` is the inverse."""
    if isinstance(value, dict):
        return {key: stored(part) for key, part in value.items()}
    if isinstance(value, list):
        return [stored(part) for part in value]
    if isinstance(value, tuple):
        return {_TUPLE: stored(list(value))}
    return {_NONE: True} if value is None else value


def restored(value: object, path: str, depth: int = 0) -> Any:
    """Return what `stored` was given. Refuse a value that would not come back the same.

    `path` is the value's dotted key, by which an error names it.
    """
    if depth > MAX_DEPTH:
        raise InputError(f"{path:.60}… is nested deeper than the limit of {MAX_DEPTH}")
    if type(value) is dict and all(type(key) is str for key in value):
        if value == {_NONE: True}:
            return None
        if value.keys() == {_TUPLE} and isinstance(value[_TUPLE], list):
            return restored(tuple(value[_TUPLE]), path, depth)
        return {key: restored(part, f"{path}.{key}", depth + 1) for key, part in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(restored(part, path, depth + 1) for part in value)
    plain = value.item() if isinstance(value, np.generic) else value
    if plain is None or type(plain) in _PLAIN:
        return plain
    kind = "dict whose keys are not text" if type(value) is dict else type(value).__name__
    raise InputError(f"{path} is a {kind}, which config.toml cannot hold; use a factory instead")


def flattened(arguments: Mapping[str, object], prefix: str = "") -> Arguments:
    """Return each value under its dotted key. Tables in a list are keyed by their index."""
    flat: Arguments = {}
    for key, value in arguments.items():
        if isinstance(value, list | tuple) and any(map(_is_table, value)):
            value = {str(index): part for index, part in enumerate(value)}
        if value and _is_table(value):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def redacted(text: str, arguments: Mapping[str, object]) -> str:
    """Return someone else's message with each argument's key in the place of its value."""
    key_of = {}
    for key, value in flattened(arguments).items():
        for spelling in _spellings(value):
            if len(spelling) >= _SHORTEST_SECRET:
                key_of[spelling] = key
    if not key_of:
        return text
    # One value may begin with another, so the longest is tried first.
    longest_first = sorted(key_of, key=len, reverse=True)
    any_value = "|".join(map(re.escape, longest_first))
    return re.sub(rf"(?<!\w)(?:{any_value})(?!\w)", lambda found: f"<{key_of[found[0]]}>", text)


def _is_table(value: object) -> TypeGuard[Arguments]:
    return isinstance(value, dict) and value.keys() not in ({_TUPLE}, {_NONE})


def _spellings(value: object) -> Iterator[str]:
    """Yield each way in which a message might quote the value, or a part of it."""
    if isinstance(value, dict):
        yield from _spellings(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _spellings(part)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
        yield repr(value).strip("'\"")
