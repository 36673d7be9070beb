"""Gymnasium spaces as flat vectors, and as JSON."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from fednpg.arrays import Array
from fednpg.errors import InputError

MAX_FEATURES = 100_000
MAX_OUTPUTS = 10_000


@dataclass(frozen=True)
class ActionMap:
    """How a policy's choices become actions: clip(centre + scale · choice, low, high).

    A choice is a Gaussian draw, for which finite bounds lie at ±1, or an index within a group.
    """

    groups: tuple[int, ...]  # the sizes of the categorical groups; none for a Gaussian
    centre: Array
    scale: Array
    low: Array
    high: Array

    @property
    def outputs(self) -> int:
        return sum(self.groups) or len(self.centre)

    def __call__(self, choices: Array) -> Array:
        return np.asarray(np.clip(self.centre + self.scale * choices, self.low, self.high))


@dataclass(frozen=True, eq=False)
class Spaces:
    observation: Space[Any]
    action: Space[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.action, Box | Discrete | MultiDiscrete | MultiBinary):
            raise _unsupported("action", self.action, "Box, Discrete, MultiDiscrete or MultiBinary")
        for name, size, limit in (
            ("observation", self.features, MAX_FEATURES),
            ("action", _width(self.action), MAX_OUTPUTS),
        ):
            if not 1 <= size <= limit:
                raise InputError(f"the {name} has {size:,} numbers; the limits are 1 and {limit:,}")

    def __eq__(self, other: object) -> bool:
        # Gymnasium's own equality ignores the order of a Dict, which fixes the features' order.
        return isinstance(other, Spaces) and self.describe() == other.describe()

    def __str__(self) -> str:
        return " ".join(f"observations {self.observation} and actions {self.action}".split())

    def describe(self) -> dict[str, Any]:
        return {"observation": _describe(self.observation), "action": _describe(self.action)}

    @classmethod
    def from_description(cls, description: Any) -> "Spaces":
        try:
            return cls(_rebuild(description["observation"]), _rebuild(description["action"]))
        except (LookupError, TypeError, ValueError, AssertionError, ArithmeticError) as error:
            raise InputError(f"the description of the spaces is not valid: {error}") from error

    @cached_property
    def features(self) -> int:
        return _width(self.observation)

    @cached_property
    def action_map(self) -> ActionMap:
        space = self.action
        if isinstance(space, Box):
            low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
            # Bounds such as the largest float32 stand for "no bound".
            bounded = (np.abs(low) < 1e18) & (np.abs(high) < 1e18)
            lower, upper = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
            centre = np.clip((lower + upper) / 2, low, high)
            return ActionMap((), centre, (upper - lower) / 2, low, high)
        counts, start = categories(space)
        first = start.astype(float)
        return ActionMap(
            tuple(counts.tolist()), first, np.ones(len(first)), first, first + counts - 1
        )

    def flatten(self, observations: Any) -> Array:
        """One observation or a batch, as rows of float64 features."""
        return _flatten(self.observation, observations)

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
        space: Any = self.action
        if space.dtype.kind != "f":
            numbers = np.rint(numbers)
        return numbers.astype(space.dtype).reshape(numbers.shape[:-1] + space.shape)[()]


def _unsupported(role: str, space: Space[Any], supported: str) -> InputError:
    return InputError(f"the {role} space {space} is not supported; use {supported}")


def _parts(space: "Dict | Tuple[Any]") -> list[tuple[Any, Space[Any]]]:
    return list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))


def categories(space: Any) -> tuple[Array, Array]:
    """The count and the first value of each categorical variable."""
    if isinstance(space, MultiBinary):
        size = math.prod(space.shape)
        return np.full(size, 2), np.zeros(size, int)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(counts).astype(int), np.ravel(space.start).astype(int)


def _width(space: Space[Any]) -> int:
    if isinstance(space, Box | MultiBinary):
        return math.prod(space.shape)
    if isinstance(space, Discrete | MultiDiscrete):
        return sum(categories(space)[0].tolist())
    if isinstance(space, Dict | Tuple):
        return sum(_width(part) for _, part in _parts(space))
    raise _unsupported("observation", space, "Box, discrete spaces, or a Dict or Tuple of them")


def _flatten(space: Space[Any], values: Any) -> Array:
    if isinstance(space, Box | MultiBinary):
        return np.asarray(values, float).reshape(-1, math.prod(space.shape))
    if isinstance(space, Dict | Tuple):
        return np.hstack([_flatten(part, values[key]) for key, part in _parts(space)])
    counts, start = categories(space)
    indices = np.reshape(values, (-1, len(counts))) - start
    if not ((indices >= 0) & (indices < counts)).all():
        raise InputError(f"the observation {values} is not in {space}")
    one_hot = np.zeros((len(indices), counts.sum()))
    np.put_along_axis(one_hot, indices.astype(int) + counts.cumsum() - counts, 1.0, axis=1)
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
