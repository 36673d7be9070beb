"""Gymnasium spaces as flat vectors, and as JSON."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from fednpg.arrays import Array
from fednpg.errors import InputError

MAX_FEATURES = 100_000
MAX_OUTPUTS = 10_000

Path = tuple[Any, ...]  # the keys and indices that lead to a part of a space


@dataclass(frozen=True)
class ActionMap:
    """How a policy's choices become actions: clip(centre + scale · choice, low, high).

    A choice is a Gaussian draw, for which finite bounds lie at ±1, or an index within a group.
    The draws come first, whatever the order of the space's parts.
    """

    groups: tuple[int, ...]  # the sizes of the categorical groups
    centre: Array
    scale: Array
    low: Array
    high: Array

    @property
    def outputs(self) -> int:
        return len(self.centre) - len(self.groups) + sum(self.groups)

    def __call__(self, choices: Array) -> Array:
        return np.asarray(np.clip(self.centre + self.scale * choices, self.low, self.high))


@dataclass(frozen=True, eq=False)
class Spaces:
    observation: Space[Any]
    action: Space[Any]
    masked: bool = False  # whether the task says which actions are legal

    def __post_init__(self) -> None:
        for name, size, limit in (
            ("observation", self.features, MAX_FEATURES),
            ("action", sum(_width(it, "action") for _, it in leaves(self.action)), MAX_OUTPUTS),
        ):
            if not 1 <= size <= limit:
                raise InputError(f"the {name} has {size:,} numbers; the limits are 1 and {limit:,}")

    def __eq__(self, other: object) -> bool:
        # Gymnasium's own equality ignores the order of a Dict, which fixes the features' order.
        return isinstance(other, Spaces) and self.outline == other.outline

    def __str__(self) -> str:
        return " ".join(f"observations {self.observation} and actions {self.action}".split())

    @cached_property
    def outline(self) -> dict[str, Any]:
        return {"observation": _describe(self.observation), "action": _describe(self.action)}

    def describe(self) -> dict[str, Any]:
        return self.outline | {"masked": self.masked}

    @classmethod
    def from_description(cls, description: Any) -> "Spaces":
        try:
            parts = _rebuild(description["observation"]), _rebuild(description["action"])
            return cls(*parts, description.get("masked") is True)
        except (LookupError, TypeError, ValueError, AssertionError, ArithmeticError) as error:
            raise InputError(f"the description of the spaces is not valid: {error}") from error

    @cached_property
    def features(self) -> int:
        return sum(_width(it, "observation") for _, it in leaves(self.observation))

    @cached_property
    def action_map(self) -> ActionMap:
        parts = sorted(self.action_parts, key=lambda it: it[2].start)
        groups, *rows = zip(*(_mapping(part) for _, part, _ in parts), strict=True)
        return ActionMap(sum(groups, ()), *map(np.concatenate, rows))

    @cached_property
    def action_parts(self) -> list[tuple[Path, Any, slice]]:
        """Each part of the action, in the space's order, and where it lies among the choices."""
        parts, spans, start = leaves(self.action), {}, 0
        for path, part in sorted(parts, key=lambda it: not isinstance(it[1], Box)):
            spans[path] = slice(start, start := start + math.prod(part.shape))
        return [(path, part, spans[path]) for path, part in parts]

    def legal(self, masks: Any, rows: int = 1) -> Array:
        """Action masks as rows, with an entry for each option of each categorical group in turn."""
        groups = self.action_map.groups
        if not groups:
            raise InputError(f"action masks need discrete actions, not {self.action}")
        if isinstance(masks, list | tuple) and len(masks) and np.ndim(masks[0]):
            masks = np.concatenate(masks, axis=None)
        given = np.asarray(masks)
        if given.size != rows * sum(groups) or given.dtype.kind not in "biuf":
            raise InputError(
                f"an action mask must have {sum(groups)} truth values, one for each option of "
                f"{self.action}; {rows} of them came as {given.size} of type {given.dtype}"
            )
        legal = given.astype(bool).reshape(rows, -1)
        if given.dtype != bool and (legal.ravel() != given.ravel()).any():
            raise InputError("an action mask must hold only true and false, or 1 and 0")
        if not np.logical_or.reduceat(legal, self._group_starts, axis=1).all():
            raise InputError("an action mask allows no action; end the episode, or allow one")
        return legal

    @cached_property
    def _group_starts(self) -> Array:
        return np.cumsum((0, *self.action_map.groups[:-1]))

    def flatten(self, observations: Any) -> Array:
        """One observation or a batch, as rows of float64 features."""
        return self._flattener(observations)

    @cached_property
    def _flattener(self) -> Callable[[Any], Array]:
        return _flattener(self.observation)

    def is_batch(self, observations: Any) -> bool:
        space = self.observation
        while isinstance(space, Dict | Tuple):
            key: Any = next(iter(space.spaces)) if isinstance(space, Dict) else 0
            space, observations = space[key], observations[key]
        shape = np.shape(observations)
        if shape == () and space.shape == (1,):
            return False
        if space.shape not in (shape, shape[1:]):
            raise InputError(f"expected an observation of shape {space.shape}, or a batch: {shape}")
        return bool(shape != space.shape)

    def misfit(self, call: str, observation: Any, error: Exception) -> InputError:
        """The error for an observation that is not of this space."""
        if isinstance(observation, tuple) and [type(it) for it in observation][1:] == [dict]:
            return InputError(
                f"{call} a pair (observation, info), as reset() gives it, and expects the "
                "observation alone"
            )
        kind = type(observation).__name__
        return InputError(f"{call} a {kind} that is not in {self.observation!s:.200}: {error}")

    def as_action(self, numbers: Array) -> Any:
        """Numbers from the action map in the space's own shape and dtype. Rows make a batch."""
        if self._single:
            return _as_part(*self._single, numbers)
        parts = (_as_part(it.dtype, it.shape, numbers[..., at]) for _, it, at in self.action_parts)
        return assembled(self.action, parts)

    @cached_property
    def _single(self) -> tuple[Any, Any] | None:
        nested = isinstance(self.action, Dict | Tuple)
        return None if nested else (self.action.dtype, self.action.shape)


def leaves(space: Space[Any], path: Path = ()) -> list[tuple[Path, Any]]:
    """The parts that are neither a Dict nor a Tuple, in the space's order."""
    if not isinstance(space, Dict | Tuple):
        return [(path, space)]
    return [leaf for key, part in _parts(space) for leaf in leaves(part, (*path, key))]


def assembled(space: Space[Any], values: Iterator[Any]) -> Any:
    """A value for each of its `leaves`, nested as the space is."""
    if not isinstance(space, Dict | Tuple):
        return next(values)
    parts = {key: assembled(part, values) for key, part in _parts(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def _as_part(dtype: np.dtype[Any], shape: tuple[int, ...], numbers: Array) -> Any:
    if not shape and numbers.ndim == 1 and dtype.kind != "f":
        return dtype.type(round(numbers.item()))
    values = (numbers if dtype.kind == "f" else np.rint(numbers)).astype(dtype)
    return values if len(shape) == 1 else values.reshape(numbers.shape[:-1] + shape)[()]


def _mapping(space: Any) -> tuple[tuple[int, ...], Array, Array, Array, Array]:
    """The fields of one part's action map."""
    if isinstance(space, Box):
        low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
        # Bounds such as the largest float32 stand for "no bound".
        bounded = (np.abs(low) < 1e18) & (np.abs(high) < 1e18)
        lower, upper = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        return (), np.clip((lower + upper) / 2, low, high), (upper - lower) / 2, low, high
    counts, start = categories(space)
    first = start.astype(float)
    return tuple(counts.tolist()), first, np.ones(len(first)), first, first + counts - 1


def _parts(space: "Dict | Tuple[Any]") -> list[tuple[Any, Space[Any]]]:
    return list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))


def categories(space: Any) -> tuple[Array, Array]:
    """The count and the first value of each categorical variable."""
    if isinstance(space, MultiBinary):
        size = math.prod(space.shape)
        return np.full(size, 2), np.zeros(size, int)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(counts).astype(int), np.ravel(space.start).astype(int)


def _width(space: Space[Any], role: str) -> int:
    if isinstance(space, Box | MultiBinary):
        return math.prod(space.shape)
    if isinstance(space, Discrete | MultiDiscrete):
        return sum(categories(space)[0].tolist())
    raise InputError(
        f"the {role} space {space} is not supported; "
        "use Box, discrete spaces, or a Dict or Tuple of them"
    )


def _flattener(space: Space[Any]) -> Callable[[Any], Array]:
    """It runs at every step, so the space is looked at only once."""
    if isinstance(space, Box | MultiBinary):
        return partial(_flat, math.prod(space.shape))
    if isinstance(space, Dict | Tuple):
        return partial(_side_by_side, [(key, _flattener(part)) for key, part in _parts(space)])
    counts, start = categories(space)
    return partial(_one_hot, space, counts, start, counts.cumsum() - counts, int(counts.sum()))


def _flat(width: int, values: Any) -> Array:
    return np.asarray(values, float).reshape(-1, width)


def _side_by_side(parts: list[tuple[Any, Callable[[Any], Array]]], values: Any) -> Array:
    return np.concatenate([flatten(values[key]) for key, flatten in parts], axis=1)


def _one_hot(space: Any, counts: Array, start: Array, at: Array, width: int, values: Any) -> Array:
    if len(counts) == 1 and isinstance(values, int | np.integer) and 0 <= values - start[0] < width:
        one_hot = np.zeros((1, width))  # one step of a Discrete space, ten times as fast
        one_hot[0, values - start[0]] = 1.0
        return one_hot
    indices = np.asarray(values).reshape(-1, len(counts)) - start
    if not ((indices >= 0) & (indices < counts)).all():
        raise InputError(f"the observation {values} is not in {space}")
    one_hot = np.zeros((len(indices), width))
    one_hot[np.arange(len(indices))[:, None], indices.astype(int) + at] = 1.0
    return one_hot


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict | Tuple):
        parts = [[key, _describe(part)] for key, part in _parts(space)]
        return {"type": "Dict" if isinstance(space, Dict) else "Tuple", "parts": parts}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, Box):
        fields = {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist()}
    elif isinstance(space, Discrete):
        fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    else:
        fields = {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    return fields | {"dtype": space.dtype.name}


def _rebuild(fields: dict[str, Any]) -> Space[Any]:
    match fields["type"]:
        case "Dict":
            return Dict([(key, _rebuild(part)) for key, part in fields["parts"]])
        case "Tuple":
            return Tuple([_rebuild(part) for _, part in fields["parts"]])
        case "MultiBinary":
            return MultiBinary(fields["shape"])
        case "Box":
            low, high = (np.array(fields[bound], fields["dtype"]) for bound in ("low", "high"))
            return Box(low, high, dtype=fields["dtype"])
        case "Discrete":
            # Older releases of Gymnasium take no dtype.
            other = {} if fields["dtype"] == "int64" else {"dtype": fields["dtype"]}
            return Discrete(fields["n"], start=fields["start"], **other)
        case "MultiDiscrete":
            return MultiDiscrete(fields["n"], start=fields["start"], dtype=fields["dtype"])
    raise ValueError(f"unknown space {fields['type']!r:.40}")
