"""Gymnasium spaces as flat vectors, and as JSON."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from fednpg.arrays import Array, Saved
from fednpg.errors import InputError

MAX_FEATURES = 100_000
MAX_OUTPUTS = 10_000
MASK = "action_mask"  # the key of an action mask in an observation, as PettingZoo and RLlib have it
_NO_BOUND = 1e18  # a bound from this size on, such as the largest float32, stands for none
_HUGE = 1e38  # stands for infinity, and still fits in a float32
_FREE_BIT = 2  # in Gymnasium's mask of a MultiBinary, where 0 and 1 fix the bit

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
    def draws(self) -> int:
        """How many of the choices are Gaussian draws."""
        return len(self.centre) - len(self.groups)

    @property
    def outputs(self) -> int:
        """How many outputs a network needs: a mean for each draw, and a logit for each option."""
        return self.draws + sum(self.groups)

    @cached_property
    def draw_bounds(self) -> Array:
        """The lowest and the highest of each Gaussian draw that is not clipped."""
        bounds = np.clip([self.low, self.high], -_HUGE, _HUGE) - self.centre
        bounds /= np.where(self.scale > 0, self.scale, 1)
        return np.asarray(bounds[:, : self.draws])

    @property
    def unbounded(self) -> Array:
        """For each of `draw_bounds`, whether the space has no bound there."""
        return np.asarray(abs(self.draw_bounds) > _NO_BOUND / 10)

    def __call__(self, choices: Array) -> Array:
        """Map choices to the numbers of actions, within their bounds."""
        return np.asarray(np.clip(self.centre + self.scale * choices, self.low, self.high))

    def inverse(self, numbers: Array) -> Array:
        """Give the choices that stand for the numbers of actions."""
        return np.asarray((numbers - self.centre) / np.where(self.scale > 0, self.scale, 1))


class ActionPart(NamedTuple):
    """One leaf of the action space."""

    path: Path
    leaf: Leaf
    span: slice  # where it lies among the choices


@dataclass(frozen=True, eq=False)
class Spaces:
    """A task's observation and action spaces, and the conversions of their samples."""

    observation: Space
    action: Space
    masked: bool = False  # whether the task says which actions are legal

    def __post_init__(self) -> None:
        features = self.features
        outputs = sum(_width(leaf, "action") for _, leaf in leaves(self.action))
        _check_size("observation", features, MAX_FEATURES)
        _check_size("action", outputs, MAX_OUTPUTS)

    def __eq__(self, other: object) -> bool:
        # Gymnasium's own equality ignores the order of a Dict, which fixes the features' order.
        return isinstance(other, Spaces) and self.outline == other.outline

    def __str__(self) -> str:
        return " ".join(f"observations {self.observation} and actions {self.action}".split())

    @cached_property
    def outline(self) -> dict[str, object]:
        """The two spaces as JSON, by which they are compared."""
        return {"observation": _describe(self.observation), "action": _describe(self.action)}

    def describe(self) -> dict[str, object]:
        """Return the spaces as JSON. `from_description` is the inverse."""
        return self.outline | {"masked": self.masked}

    @classmethod
    def from_description(cls, description: Saved) -> "Spaces":
        """Rebuild the spaces from what `describe` gave, or raise `InputError`."""
        try:
            return cls(
                observation=_rebuild(description["observation"]),
                action=_rebuild(description["action"]),
                masked=description.get("masked") is True,
            )
        except (LookupError, TypeError, ValueError, AssertionError, ArithmeticError) as error:
            raise InputError(f"the description of the spaces is not valid: {error}") from error

    @cached_property
    def features(self) -> int:
        """How many numbers a flattened observation has. A discrete part is one-hot."""
        return sum(_width(leaf, "observation") for _, leaf in leaves(self.observation))

    @cached_property
    def action_map(self) -> ActionMap:
        """The map from a policy's choices to the numbers of an action."""
        parts = sorted(self.action_parts, key=lambda part: part.span.start)
        maps = [_action_map(part.leaf) for part in parts]
        return ActionMap(
            groups=tuple(group for one in maps for group in one.groups),
            centre=np.concatenate([one.centre for one in maps]),
            scale=np.concatenate([one.scale for one in maps]),
            low=np.concatenate([one.low for one in maps]),
            high=np.concatenate([one.high for one in maps]),
        )

    @cached_property
    def action_parts(self) -> list[ActionPart]:
        """The parts of the action, in the space's order. Among the choices, each Box goes first."""
        parts = leaves(self.action)
        continuous = [(path, leaf) for path, leaf in parts if isinstance(leaf, Box)]
        discrete = [(path, leaf) for path, leaf in parts if not isinstance(leaf, Box)]
        spans = {}
        start = 0
        for path, leaf in continuous + discrete:
            stop = start + math.prod(leaf.shape)
            spans[path] = slice(start, stop)
            start = stop
        return [ActionPart(path=path, leaf=leaf, span=spans[path]) for path, leaf in parts]

    @cached_property
    def observes_masks(self) -> bool:
        """Whether each observation holds its action mask."""
        keys = self.observation.spaces if isinstance(self.observation, Dict) else ()
        return MASK in keys and bool(self.action_map.groups)

    @cached_property
    def combines_masks(self) -> bool:
        """Whether each observation holds a mask that can be laid over one that is given."""
        if not self.observes_masks:
            return False
        # A PettingZoo world pads the mask in an observation at its end, to an unbounded Box. With
        # several groups, its entries then no longer line up with the options.
        mask = part_at((MASK,), self.observation)
        is_padded = isinstance(mask, Box) and not mask.is_bounded()
        return len(self.action_map.groups) == 1 or not is_padded

    def masks_for(self, observation: Sample, given: Sample = None, rows: int = 1) -> Sample:
        """Return masks that allow what both `given` and the observation allow. None is no mask.

        In a group where the observation allows nothing, `given` decides alone. That is how a player
        waits for its turn. If the observation forbids nothing more, `given` keeps its own form.
        """
        if given is None:
            return observation[MASK] if self.observes_masks else None
        if not self.combines_masks or given is observation[MASK]:
            return given
        observed = self.options(observation[MASK], rows)
        has_a_choice = np.logical_or.reduceat(observed, self._group_starts, axis=1)
        observed |= ~np.repeat(has_a_choice, self.action_map.groups, axis=1)
        allowed = self.options(given, rows)
        if observed[allowed].all():
            return given
        both = (allowed & observed).astype(np.int8)  # Gymnasium's `sample(mask)` needs this type.
        return both[0] if rows == 1 else both

    def legal(self, masks: Sample, rows: int = 1) -> Array:
        """Return `options` for the masks, and refuse any that leave a group no choice."""
        legal = self.options(masks, rows)
        if not np.logical_or.reduceat(legal, self._group_starts, axis=1).all():
            raise InputError("an action mask allows no action; end the episode, or allow one")
        return legal

    def options(self, masks: Sample, rows: int = 1) -> Array:
        """Turn action masks into rows, with an entry for each option of each group in turn."""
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
        """Join all the rows' masks. Each is flat, or as `space.sample(mask=)` takes it."""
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
        """The function that turns one observation, or a batch, into rows of float64 features."""
        return _flattener(self.observation, ())

    def is_batch(self, observations: Sample) -> bool:
        """Tell a batch from a single observation. It must be one that `flatten` takes."""
        path, leaf = leaves(self.observation)[0]
        first = np.asarray(part_at(path, observations))
        return first.size > math.prod(leaf.shape) or first.shape == (1, *leaf.shape)

    def misfit(self, call: str, observation: Sample, error: Exception) -> InputError:
        """Return the error for an observation that is not of this space. `call` says who got it."""
        is_pair = isinstance(observation, tuple) and len(observation) == 2
        if is_pair and type(observation[1]) is dict:
            return InputError(
                f"{call} a pair (observation, info), as reset() gives it, and expects the "
                "observation alone"
            )
        kind = type(observation).__name__
        return InputError(f"{call} a {kind} that is not in {self.observation!s:.200}: {error}")

    def as_action(self, numbers: Array) -> Sample:
        """Give numbers from the action map the space's own shape and dtype. Rows make a batch."""
        first = self.action_parts[0]
        if not first.path:  # the space is not nested
            return _as_part(first.leaf, numbers)
        values = (_as_part(part.leaf, numbers[..., part.span]) for part in self.action_parts)
        return assembled(self.action, values)

    def numbers_of(self, action: Sample, source: str = "got") -> Array:
        """Give the numbers of one action, clipped to their bounds. This undoes `as_action`.

        It raises an `InputError` that begins with `source` if that is no action of this space.
        """
        mapping = self.action_map
        numbers = np.empty(len(mapping.centre))
        try:
            for part in self.action_parts:
                values = np.asarray(part_at(part.path, action), float)
                numbers[part.span] = values.reshape(part.span.stop - part.span.start)
        except (ValueError, TypeError, LookupError):
            numbers[:] = np.nan
        clipped = numbers.clip(mapping.low, mapping.high)
        picks = slice(mapping.draws, None)
        if not np.isfinite(numbers).all() or (clipped[picks].round() != numbers[picks]).any():
            raise InputError(f"{source} {action!r:.80}, which is no action of {self.action!s:.200}")
        return clipped


def leaves(space: Space, path: Path = ()) -> list[tuple[Path, Leaf]]:
    """Return the path and space of each part that is neither a Dict nor a Tuple, in order."""
    if not isinstance(space, Dict | Tuple):
        return [(path, space)]
    return [leaf for key, part in _parts(space) for leaf in leaves(part, (*path, key))]


def assembled(space: Space, values: Iterator[object]) -> Sample:
    """Nest values as the space is nested. They come in the order of its `leaves`."""
    if not isinstance(space, Dict | Tuple):
        return next(values)
    parts = {key: assembled(part, values) for key, part in _parts(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def part_at(path: Path, sample: Sample) -> Sample:
    """Return the part of an observation or an action that a path leads to."""
    return reduce(getitem, path, sample)


def raveled(masks: object) -> Array:
    """Flatten an action mask, which may come in pieces of different lengths, one for each group."""
    if isinstance(masks, np.ndarray) and masks.dtype == object:
        masks = masks.tolist()
    if isinstance(masks, list | tuple) and masks and np.iterable(masks[0]):
        return np.concatenate([raveled(piece) for piece in masks])
    return np.asarray(masks).ravel()


def _by_option(space: Leaf, mask: Sample) -> Array:
    """Flatten one mask, to an entry for each option of the space's discrete parts in turn."""
    if isinstance(space, Dict | Tuple):
        return _nested_by_option(space, mask)
    if isinstance(space, Box):
        return np.zeros(0, bool)
    counts, _ = categories(space)
    if mask is None:
        return np.ones(counts.sum(), bool)
    given = raveled(mask)
    one_for_each_bit = isinstance(space, MultiBinary) and given.size == len(counts)
    if one_for_each_bit and given.dtype.kind in "iu" and np.isin(given, (0, 1, _FREE_BIT)).all():
        may_be_zero = given != 1
        may_be_one = given != 0
        return np.column_stack([may_be_zero, may_be_one]).ravel()
    return given


def _nested_by_option(space: "Dict | Tuple[Any]", mask: Sample) -> Array:
    """Flatten the mask of a Dict or Tuple, which is by key, in the parts' order, or flat."""
    parts = _parts(space)
    keys = [key for key, _ in parts]
    if mask is None:
        mask = dict.fromkeys(keys)
    one_for_each_part = isinstance(mask, list | tuple) and len(mask) == len(parts)
    if one_for_each_part and not np.isscalar(mask[0]):
        mask = dict(zip(keys, mask, strict=True))
    if not isinstance(mask, Mapping):
        return raveled(mask)
    pieces = [_by_option(part, mask[key] if _has_options(part) else None) for key, part in parts]
    return np.concatenate(pieces)


def _has_options(space: Space) -> bool:
    return not all(isinstance(leaf, Box) for _, leaf in leaves(space))


def _row_of(masks: Sample, row: int) -> Sample:
    """Return one row of a batch that is nested as its space."""
    if isinstance(masks, Mapping):
        return {key: _row_of(part, row) for key, part in masks.items()}
    if isinstance(masks, tuple):
        return tuple(_row_of(part, row) for part in masks)
    return None if masks is None else masks[row]


def _as_part(leaf: Leaf, numbers: Array) -> Sample:
    """Give one action's numbers, or rows of them, the shape and dtype of a leaf of the space."""
    dtype, shape = leaf.dtype, leaf.shape
    if dtype.kind != "f":
        if not shape and numbers.ndim == 1:  # it is one action of a Discrete space
            return dtype.type(round(numbers.item()))
        numbers = np.rint(numbers)
    values = numbers.astype(dtype)
    if len(shape) == 1:
        return values
    return values.reshape(numbers.shape[:-1] + shape)[()]  # [()] turns no axes into a scalar


def _action_map(space: Leaf) -> ActionMap:
    """Return the action map of one leaf of the space."""
    if isinstance(space, Box):
        low = space.low.astype(float).ravel()
        high = space.high.astype(float).ravel()
        bounded = (np.abs(low) < _NO_BOUND) & (np.abs(high) < _NO_BOUND)
        lower = np.where(bounded, low, -1.0)
        upper = np.where(bounded, high, 1.0)
        centre = np.clip((lower + upper) / 2, low, high)
        return ActionMap(groups=(), centre=centre, scale=(upper - lower) / 2, low=low, high=high)
    counts, start = categories(space)
    first = start.astype(float)
    return ActionMap(
        groups=tuple(counts.tolist()),
        centre=first,
        scale=np.ones(len(first)),
        low=first,
        high=first + counts - 1,
    )


def _parts(space: "Dict | Tuple[Any]") -> list[tuple[str | int, Space]]:
    return list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))


def categories(space: Leaf) -> tuple[Array, Array]:
    """Return the count and the first value of each categorical variable of a discrete space."""
    if isinstance(space, MultiBinary):
        size = math.prod(space.shape)
        return np.full(size, 2), np.zeros(size, int)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(counts).astype(int), np.ravel(space.start).astype(int)


def _check_size(role: str, size: int, limit: int) -> None:
    if not 1 <= size <= limit:
        raise InputError(f"the {role} has {size:,} numbers; the limits are 1 and {limit:,}")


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
    """Build the function that flattens. It runs at every step, so the space is read only here."""
    if isinstance(space, Dict | Tuple):
        parts = [(key, _flattener(part, (*path, key))) for key, part in _parts(space)]
        return partial(_side_by_side, parts)
    assert space.shape is not None
    flat = partial(_flat, path, space.shape, math.prod(space.shape))
    if isinstance(space, Box | MultiBinary):
        return flat
    counts, start = categories(space)
    offsets = counts.cumsum() - counts
    return partial(_one_hot, space, flat, counts, start, offsets)


def _flat(path: Path, shape: tuple[int, ...], size: int, values: Sample) -> Array:
    """Flatten one part. Axes of length one may come or go, but another order would be misread."""
    array = np.asarray(values, float)
    if shape not in (array.shape, array.shape[1:]):
        given = tuple(length for length in array.shape if length != 1)
        wanted = tuple(length for length in shape if length != 1)
        if wanted not in (given, given[1:]) and given != (size,):
            part = "".join(f"[{key!r}]" for key in path)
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
    offsets: Array,
    values: Sample,
) -> Array:
    """Encode a discrete part. `offsets` is the column at which each variable's options begin."""
    width = offsets[-1] + counts[-1]
    if len(counts) == 1 and isinstance(values, int | np.integer) and 0 <= values - start[0] < width:
        one_hot = np.zeros((1, width))  # this is ten times as fast, for one step of a Discrete
        one_hot[0, values - start[0]] = 1.0
        return one_hot
    indices = flat(values) - start
    if not ((indices >= 0) & (indices < counts)).all():
        raise InputError(f"the observation {values} is not in {space}")
    one_hot = np.zeros((len(indices), width))
    one_hot[np.arange(len(indices))[:, None], indices.astype(int) + offsets] = 1.0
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
            low = np.array(fields["low"], fields["dtype"])
            high = np.array(fields["high"], fields["dtype"])
            return Box(low, high, dtype=fields["dtype"])
        case "Discrete":
            # Older releases of Gymnasium take no dtype.
            other = {} if fields["dtype"] == "int64" else {"dtype": fields["dtype"]}
            return Discrete(fields["n"], start=fields["start"], **other)
        case "MultiDiscrete":
            return MultiDiscrete(fields["n"], start=fields["start"], dtype=fields["dtype"])
    raise ValueError(f"unknown space {fields['type']!r:.40}")
