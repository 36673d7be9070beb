"""The setting `limit`, which bounds an agent's mean cost per episode.

An entry is KEY=VALUE, where KEY names an entry of the environment's `info`. With KEY=A,B,C, each
agent has a value of its own.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from fednpg.errors import InputError

MAX_LIMITS = 8  # Each has a critic of its own.
_ONE_NUMBER = r"^-?\d+,\d+$|,0\d"  # as in 0,5 and 1,000

Limits = Mapping[str, float]  # one agent's: the most that each cost's mean may be


def as_entries(value: object) -> object:
    """Turn one entry, a mapping of keys to values, or one mapping for each agent into entries."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list | tuple) and value and all(isinstance(one, Mapping) for one in value):
        if any(one.keys() != value[0].keys() for one in value):
            raise ValueError("each agent's limit must have the same keys; inf stands for no limit")
        value = {key: [one[key] for one in value] for key in value[0]}
    if isinstance(value, Mapping):
        return tuple(f"{key}={_as_text(values)}" for key, values in value.items())
    return value


def parsed(entries: Sequence[str]) -> dict[str, list[float]]:
    """Return the values of each key, or raise `ValueError` for an entry that is malformed."""
    if len(entries) > MAX_LIMITS:
        raise ValueError(f"there are {len(entries)} limits, and may be {MAX_LIMITS} at most")
    by_key: dict[str, list[float]] = {}
    for entry in entries:
        key, _, text = entry.rpartition("=")
        key = key.strip()
        try:
            values = [float(number) for number in text.split(",")]
        except ValueError:
            values = []
        if not (key and values and all(value > -math.inf for value in values)):
            raise ValueError(f"limit takes KEY=VALUE, as in cost=25, not {entry!r:.60}")
        if re.search(_ONE_NUMBER, text.strip()):
            raise ValueError(
                f"the limit {entry!r:.60} could be one number or one for each agent; write a "
                "number with a point and no comma, or put a space after a list's commas"
            )
        if key in by_key:
            raise ValueError(f"limit has {key!r} twice")
        by_key[key] = values
    return by_key


def of_agent(entries: Sequence[str], agent: int) -> dict[str, float]:
    """Return the limits that an agent has. An infinite value stands for none."""
    own = {key: values[agent % len(values)] for key, values in parsed(entries).items()}
    return {key: value for key, value in own.items() if math.isfinite(value)}


def broken(costs: Mapping[str, float], limits: Limits) -> list[str]:
    """Return the keys whose mean cost is over its limit."""
    return [key for key, limit in limits.items() if costs.get(key, -math.inf) > limit]


def unseen(key: str) -> InputError:
    """Return the error for a limit on a key that `info` never has, which may be a typo."""
    return InputError(
        f"there is a limit on {key!r}, but no step has had info[{key!r}]; give it at every step, "
        "with 0 where there is no cost"
    )


def _as_text(values: object) -> str:
    if isinstance(values, Iterable) and not isinstance(values, str):
        return ", ".join(map(str, values))
    return str(values)
