"""Gymnasium spaces as flat vectors, and as JSON."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import getitem
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from fednpg.arrays import Array, Saved
from fednpg.errors import InputError

MAX_FEATURES = 100_000
MAX_OUTPUTS = 10_000
MASK = "action_mask"  # the key of an action mask in an observation, as PettingZoo and RLlib have it

Space: TypeAlias = gym.Space[Any]
Leaf: TypeAlias = Any  # a Box or a discrete space, whose attributes Gymnasium types as optional
Sample: TypeAlias = Any  # an observation or an action, or a batch of them, as its space has it
Path = tuple[str | int, ...]  # the keys and indices that lead to a part of a space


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

    @cached_property
    def draw_bounds(self) -> Array:
        """The lowest and the highest of each Gaussian draw that is not clipped."""
        bounds = np.clip([self.low, self.high], -1e38, 1e38) - self.centre
        bounds /= np.where(self.scale > 0, self.scale, 1)
        return np.asarray(bounds[:, : len(self.centre) - len(self.groups)])

    @property
    def unbounded(self) -> Array:
        """For each of those bounds, whether there is none."""
        return np.asarray(abs(self.draw_bounds) > 1e17)

    def __call__(self, choices: Array) -> Array:
        return np.asarray(np.clip(self.centre + self.scale * choices, self.low, self.high))


@dataclass(frozen=True, eq=False)
class Spaces:
    observation: Space
    action: Space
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
    def outline(self) -> dict[str, object]:
        return {"observation": _describe(self.observation), "action": _describe(self.action)}

    def describe(self) -> dict[str, object]:
        return self.outline | {"masked": self.masked}

    @classmethod
    def from_description(cls, description: Saved) -> "Spaces":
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
    def action_parts(self) -> list[tuple[Path, Leaf, slice]]:
        """Each part of the action, in the space's order, and where it lies among the choices."""
        parts, spans, start = leaves(self.action), {}, 0
        for path, part in sorted(parts, key=lambda it: not isinstance(it[1], Box)):
            spans[path] = slice(start, start := start + math.prod(part.shape))
        return [(path, part, spans[path]) for path, part in parts]

    @cached_property
    def observes_masks(self) -> bool:
        """Whether each observation holds its action mask."""
        keys = self.observation.spaces if isinstance(self.observation, Dict) else ()
        return MASK in keys and bool(self.action_map.groups)

    def masks_for(self, observation: Sample, given: Sample = None) -> Sample:
        """The masks that were given, or else those in the observation, or else None."""
        return observation[MASK] if given is None and self.observes_masks else given

    def legal(self, masks: Sample, rows: int = 1) -> Array:
        """As `options`, of masks that leave each group a choice."""
        legal = self.options(masks, rows)
        if not np.logical_or.reduceat(legal, self._group_starts, axis=1).all():
            raise InputError("an action mask allows no action; end the episode, or allow one")
        return legal

    def options(self, masks: Sample, rows: int = 1) -> Array:
        """Action masks as rows, with an entry for each option of each categorical group in turn."""
        groups = self.action_map.groups
        if not groups:
            raise InputError(f"action masks need discrete actions, not {self.action}")
        options = sum(groups)
        try:
            given = self._flat_masks(masks, rows, options)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"an action mask does not fit {self.action}: {error!r}") from None
        if given.size != rows * options or given.dtype.kind not in "biuf":
            raise InputError(
                f"an action mask must have {options} truth values, one for each option of "
                f"{self.action}; {rows} of them came as {given.size} of type {given.dtype}"
            )
        legal = given.astype(bool).reshape(rows, -1)
        if given.dtype != bool and (legal.ravel() != given).any():
            raise InputError("an action mask must hold only true and false, or 1 and 0")
        return legal

    def _flat_masks(self, masks: Sample, rows: int, options: int) -> Array:
        """All the rows' entries in turn. A mask is flat, or as `space.sample(mask=)` takes it."""
        if isinstance(masks, np.ndarray) and masks.shape in ((rows * options,), (rows, options)):
            return masks.ravel()
        if isinstance(masks, Mapping) and rows > 1:
            masks = [_row_of(masks, row) for row in range(rows)]
        if rows == 1:
            alone = isinstance(masks, list) and len(masks) == 1 and not np.isscalar(masks[0])
            return _by_option(self.action, masks[0] if alone else masks)
        if np.isscalar(masks[0]):
            return raveled(masks)
        each = [_by_option(self.action, mask) for mask in masks]
        # A batch that goes by group or by option has the right size too.
        if each[0].size != options:
            raise InputError(f"each row of a batch of action masks must have {options} entries")
        return np.concatenate(each)

    @cached_property
    def _group_starts(self) -> Array:
        return np.cumsum((0, *self.action_map.groups[:-1]))

    @cached_property
    def flatten(self) -> Callable[[Sample], Array]:
        """From one observation or a batch to rows of float64 features."""
        return _flattener(self.observation, ())

    def is_batch(self, observations: Sample) -> bool:
        """Of observations that `flatten` takes."""
        path, leaf = leaves(self.observation)[0]
        first = np.asarray(part_at(path, observations))
        return first.size > math.prod(leaf.shape) or first.shape == (1, *leaf.shape)

    def misfit(self, call: str, observation: object, error: Exception) -> InputError:
        """The error for an observation that is not of this space."""
        if isinstance(observation, tuple) and [type(it) for it in observation][1:] == [dict]:
            return InputError(
                f"{call} a pair (observation, info), as reset() gives it, and expects the "
                "observation alone"
            )
        kind = type(observation).__name__
        return InputError(f"{call} a {kind} that is not in {self.observation!s:.200}: {error}")

    def as_action(self, numbers: Array) -> Sample:
        """Numbers from the action map in the space's own shape and dtype. Rows make a batch."""
        if not (first := self.action_parts[0])[0]:  # it is not nested
            return _as_part(first[1], numbers)
        parts = (_as_part(leaf, numbers[..., span]) for _, leaf, span in self.action_parts)
        return assembled(self.action, parts)


def leaves(space: Space, path: Path = ()) -> list[tuple[Path, Leaf]]:
    """The parts that are neither a Dict nor a Tuple, in the space's order."""
    if not isinstance(space, Dict | Tuple):
        return [(path, space)]
    return [leaf for key, part in _parts(space) for leaf in leaves(part, (*path, key))]


def assembled(space: Space, values: Iterator[object]) -> Sample:
    """A value for each of its `leaves`, nested as the space is."""
    if not isinstance(space, Dict | Tuple):
        return next(values)
    parts = {key: assembled(part, values) for key, part in _parts(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def part_at(path: Path, sample: Sample) -> Sample:
    return reduce(getitem, path, sample)


def raveled(masks: object) -> Array:
    """An action mask may come in pieces of different lengths, one for each group."""
    if isinstance(masks, np.ndarray) and masks.dtype == object:
        masks = masks.tolist()
    if isinstance(masks, list | tuple) and masks and np.iterable(masks[0]):
        return np.concatenate([raveled(it) for it in masks])
    return np.asarray(masks).ravel()


def _by_option(space: Leaf, mask: Sample) -> Array:
    """One mask, with an entry for each option of the space's discrete parts in turn."""
    if isinstance(space, Dict | Tuple):
        parts = _parts(space)
        if mask is None:
            mask = dict.fromkeys(key for key, _ in parts)
        in_parts = isinstance(mask, list | tuple) and len(mask) == len(parts)
        if in_parts and not np.isscalar(mask[0]):
            mask = {key: own for (key, _), own in zip(parts, mask, strict=True)}
        if not isinstance(mask, Mapping):
            return raveled(mask)
        masks = (_by_option(part, mask[key] if _has_options(part) else None) for key, part in parts)
        return np.concatenate(list(masks))
    if isinstance(space, Box):
        return np.zeros(0, bool)
    counts, _ = categories(space)
    if mask is None:
        return np.ones(counts.sum(), bool)
    given = raveled(mask)
    one_each = isinstance(space, MultiBinary) and given.size == len(counts)
    if one_each and given.dtype.kind in "iu" and np.isin(given, (0, 1, 2)).all():
        return np.column_stack([given != 1, given != 0]).ravel()  # 2 leaves a bit free
    return given


def _has_options(space: Space) -> bool:
    return not all(isinstance(leaf, Box) for _, leaf in leaves(space))


def _row_of(masks: Sample, row: int) -> Sample:
    """One row of a batch that is nested as its space."""
    if isinstance(masks, Mapping):
        return {key: _row_of(part, row) for key, part in masks.items()}
    if isinstance(masks, tuple):
        return tuple(_row_of(part, row) for part in masks)
    return None if masks is None else masks[row]


def _as_part(leaf: Leaf, numbers: Array) -> Sample:
    dtype, shape = leaf.dtype, leaf.shape
    if not shape and numbers.ndim == 1 and dtype.kind != "f":
        return dtype.type(round(numbers.item()))
    values = (numbers if dtype.kind == "f" else np.rint(numbers)).astype(dtype)
    return values if len(shape) == 1 else values.reshape(numbers.shape[:-1] + shape)[()]


def _mapping(space: Leaf) -> tuple[tuple[int, ...], Array, Array, Array, Array]:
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


def _parts(space: "Dict | Tuple[Any]") -> list[tuple[str | int, Space]]:
    return list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))


def categories(space: Leaf) -> tuple[Array, Array]:
    """The count and the first value of each categorical variable."""
    if isinstance(space, MultiBinary):
        size = math.prod(space.shape)
        return np.full(size, 2), np.zeros(size, int)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(counts).astype(int), np.ravel(space.start).astype(int)


def _width(space: Space, role: str) -> int:
    if isinstance(space, Box | MultiBinary):
        return math.prod(space.shape)
    if isinstance(space, Discrete | MultiDiscrete):
        return sum(categories(space)[0].tolist())
    raise InputError(
        f"the {role} space {space} is not supported; "
        "use Box, discrete spaces, or a Dict or Tuple of them"
    )


def _flattener(space: Space, path: Path) -> Callable[[Sample], Array]:
    """It runs at every step, so the space is looked at only once."""
    if isinstance(space, Dict | Tuple):
        parts = [(key, _flattener(part, (*path, key))) for key, part in _parts(space)]
        return partial(_side_by_side, parts)
    assert space.shape is not None
    flat = partial(_flat, path, space.shape, math.prod(space.shape))
    if isinstance(space, Box | MultiBinary):
        return flat
    counts, start = categories(space)
    return partial(_one_hot, space, flat, counts, start, counts.cumsum() - counts)


def _flat(path: Path, shape: tuple[int, ...], size: int, values: Sample) -> Array:
    """Axes of length one may come or go, but numbers in another order would be misread."""
    array = np.asarray(values, float)
    if shape not in (array.shape, array.shape[1:]):
        given, wanted = (tuple(n for n in it if n != 1) for it in (array.shape, shape))
        if wanted not in (given, given[1:]) and given != (size,):
            part = "".join(f"[{it!r}]" for it in path)
            raise InputError(
                f"observation{part} has the shape {array.shape}, and must have {shape}, or be a "
                "batch of that"
            )
    return array.reshape(-1, size)


def _side_by_side(
    parts: list[tuple[str | int, Callable[[Sample], Array]]], values: Sample
) -> Array:
    return np.concatenate([flatten(values[key]) for key, flatten in parts], axis=1)


def _one_hot(
    space: Space,
    flat: Callable[[Sample], Array],
    counts: Array,
    start: Array,
    at: Array,
    values: Sample,
) -> Array:
    width = at[-1] + counts[-1]
    if len(counts) == 1 and isinstance(values, int | np.integer) and 0 <= values - start[0] < width:
        one_hot = np.zeros((1, width))  # one step of a Discrete space, ten times as fast
        one_hot[0, values - start[0]] = 1.0
        return one_hot
    indices = flat(values) - start
    if not ((indices >= 0) & (indices < counts)).all():
        raise InputError(f"the observation {values} is not in {space}")
    one_hot = np.zeros((len(indices), width))
    one_hot[np.arange(len(indices))[:, None], indices.astype(int) + at] = 1.0
    return one_hot


def _describe(space: Leaf) -> dict[str, object]:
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


def _rebuild(fields: Saved) -> Space:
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
