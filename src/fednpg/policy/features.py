"""Observations as rows: as a batch holds them, and as a network takes them.

A row is an observation's flattened numbers. Where a network takes pictures of bytes, a row is bytes
instead: the pixels, and then the bytes of the other numbers. So a batch is one small array that can
be cut, joined and stored like any other, and a pixel becomes a float only inside the network.

The normaliser has an entry for each of those other numbers, and then one for each channel of the
pictures. A normalised row carries the channels' entries along, for the network to apply.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.models.mlp import MLP
from fednpg.policy.spaces import Path, Space, categories, leaves

CLIP = 10.0  # in units of a feature's scale
SMALLEST_SIDE = 5  # of a picture that is taken for one unasked
_SMALLEST_CONVOLVED = 3  # the side of the smallest window
_STRIDE = 7919  # a prime, between the pixels that stand for two observations in a row
# A new scale refines the old if their ratio is between these. Beyond, values were mostly clipped.
_LOWEST_REFINEMENT = 0.5
_HIGHEST_REFINEMENT = 1.25
_UNCLIPPED = float(np.finfo(np.float32).max)


class Normaliser(NamedTuple):
    """Each feature's mean and scale, and the bound at which a scaled feature is clipped."""

    mean: Array
    scale: Array
    clip: Array  # one number

    @classmethod
    def initial(cls, features: int, will_move: bool) -> "Normaliser":
        """Return the identity. One that will never learn the features' scales does not clip."""
        clip = np.array(CLIP if will_move else _UNCLIPPED)
        return cls(mean=np.zeros(features), scale=np.ones(features), clip=clip)

    def __call__(self, observations: Array) -> Array:
        """Centre, scale and clip rows of features, and return them as float32."""
        scaled = (observations - self.mean) / self.scale
        return np.asarray(np.clip(scaled, -self.clip, self.clip), np.float32)

    @property
    def unscaled(self) -> Array:
        """Which features still have the identity's scale, because they have yet to vary."""
        return np.asarray(self.scale == 1)

    def moved_to(self, mean: Array, spread: Array) -> "Normaliser":
        """Return the normaliser for these moments. A feature with no spread keeps its scale."""
        scale = np.where(spread > 0, spread, self.scale)
        return Normaliser(mean=mean, scale=scale, clip=np.array(CLIP))

    def carried_to(self, new: "Normaliser", mlp: MLP, parameters: Array) -> Array:
        """Return parameters that give the same outputs under `new`, for the features it refines.

        A feature whose scale is new, or far off, was not fit to be used, and keeps its weights.
        """
        ratio = new.scale / self.scale
        shift = (new.mean - self.mean) / self.scale
        refined = ~self.unscaled & (ratio > _LOWEST_REFINEMENT) & (ratio < _HIGHEST_REFINEMENT)

        parameters = parameters.copy()
        first_layer = mlp.matrices(parameters)[0]
        weights, bias = first_layer[:-1], first_layer[-1]  # they are views of `parameters`
        bias += (np.where(refined, shift, 0)[:, None] * weights).sum(axis=0)
        weights *= np.where(refined, ratio, 1)[:, None]
        return parameters


class Frame(NamedTuple):
    """The shape of a picture, whose channels may come before or after its height and width."""

    before: int
    height: int
    width: int
    after: int


class Part(NamedTuple):
    """One part of an observation: a leaf of its space."""

    path: Path
    shape: tuple[int, ...]  # a discrete part is one-hot
    span: tuple[int, int]  # where it starts and stops among the flattened numbers
    frame: Frame | None  # None unless the part can be convolved
    top: float  # what a pixel is divided by; 0 for a part that is not kept as bytes

    @property
    def size(self) -> int:
        """How many numbers the part has."""
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        """How many channels the part has, or 0 if it has no frame."""
        return self.frame.before * self.frame.after if self.frame else 0

    @property
    def entries(self) -> int:
        """How many entries the part has in the normaliser."""
        return self.channels if self.top else self.size


@dataclass(frozen=True)
class Features:
    """The parts of an observation space, and the conversions between their kinds of rows."""

    parts: tuple[Part, ...] = ()
    space: Space = field(default_factory=Space, compare=False)

    @classmethod
    def of(cls, space: Space, pictures: bool) -> "Features":
        """Find the parts of a space. Without `pictures`, a pixel is a number like any other."""
        parts = []
        start = 0
        for path, leaf in leaves(space):
            shape = leaf.shape
            if isinstance(leaf, Discrete | MultiDiscrete):
                counts, _ = categories(leaf)
                shape = (int(counts.sum()),)
            frame = _frame(shape) if pictures else None
            top = 0.0
            if pictures and _is_picture(leaf):
                top = float(max(np.max(leaf.high), 1))
            stop = start + math.prod(shape)
            parts.append(Part(path=path, shape=shape, span=(start, stop), frame=frame, top=top))
            start = stop
        return cls(parts=tuple(parts), space=space)

    @cached_property
    def pixels(self) -> int:
        """How many of an observation's numbers are kept as bytes."""
        return sum(part.size for part in self._pictures)

    @cached_property
    def width(self) -> int:
        """How many entries the normaliser has."""
        return sum(part.entries for part in self.parts)

    def packed(self, flat: Array) -> Array:
        """Turn flattened observations into a batch's rows."""
        if not self.pixels:
            return flat
        pixels = np.hstack([flat[:, slice(*part.span)] for part in self._pictures])
        with np.errstate(invalid="ignore"):
            as_bytes = pixels.astype(np.uint8)
        if (as_bytes != pixels).any():
            raise InputError(
                "a picture's pixels must be whole numbers from 0 to 255, as its space's"
            )
        numbers = flat.take(self._number_columns, axis=1)
        return np.hstack([as_bytes, numbers.view(np.uint8)])

    def numbers(self, rows: Array) -> Array:
        """Return the numbers of a batch's rows that are not pixels."""
        return rows[..., self.pixels :].view(float) if self.pixels else rows

    def measured(self, rows: Array, iteration: int) -> Array:
        """Return what the normaliser learns from. One pixel of a picture stands for them all."""
        if not self.pixels:
            return rows
        count = len(rows)
        steps = np.arange(count)
        columns = [self.numbers(rows)]
        start = 0
        for part in self._pictures:
            frame = part.frame
            assert frame
            picture = rows[:, start : start + part.size]
            picture = picture.reshape(count, frame.before, -1, frame.after)
            places = (steps + iteration * count) * _STRIDE % (frame.height * frame.width)
            chosen = picture[steps, :, places]
            columns.append(chosen.reshape(count, -1) / part.top)
            start += part.size
        return np.hstack(columns)

    def normalised(self, rows: Array, normaliser: Normaliser) -> Array:
        """Turn a batch's rows into a network's inputs.

        With pictures, an input is the pixels, and then the bytes of float32 values: the normalised
        numbers, each channel's mean, and each channel's gain, which is 1 / its scale.
        """
        if not self.pixels:
            return normaliser(rows)
        numbers = len(self._number_columns)
        channels = self.width - numbers
        mean, scale = normaliser.mean, normaliser.scale
        of_numbers = Normaliser(mean=mean[:numbers], scale=scale[:numbers], clip=normaliser.clip)
        floats = np.empty((len(rows), numbers + 2 * channels), np.float32)
        floats[:, :numbers] = of_numbers(self.numbers(rows))
        floats[:, numbers : self.width] = mean[numbers:]
        floats[:, self.width :] = 1 / scale[numbers:]
        return np.hstack([rows[:, : self.pixels], floats.view(np.uint8)])

    def split(self, inputs: Array, xp: ModuleType = np) -> list[Array]:
        """Return each part of a network's inputs, as float32 in its own shape."""
        floats = inputs[:, self.pixels :].view(np.float32) if self.pixels else inputs
        # These are the columns at which the next part begins, in `inputs` and in `floats`.
        pixel_at = 0
        number_at = 0
        mean_at = len(self._number_columns)
        gain_at = self.width
        values = []
        for part in self.parts:
            if part.top:
                pixels = inputs[:, pixel_at : pixel_at + part.size]
                mean = floats[:, mean_at : mean_at + part.channels]
                gain = floats[:, gain_at : gain_at + part.channels]
                value = _normalised_picture(part, pixels, mean, gain, xp)
                pixel_at += part.size
                mean_at += part.channels
                gain_at += part.channels
            else:
                value = floats[:, number_at : number_at + part.size]
                number_at += part.size
            values.append(value.reshape(len(inputs), *part.shape))
        return values

    def expanded(self, inputs: Array) -> Array:
        """Return a network's inputs as flat float32 rows."""
        if not self.pixels:
            return inputs
        pairs = zip(self.split(inputs), self.parts, strict=True)
        return np.hstack([value.reshape(len(inputs), part.size) for value, part in pairs])

    @cached_property
    def _pictures(self) -> list[Part]:
        return [part for part in self.parts if part.top]

    @cached_property
    def _number_columns(self) -> Array:
        """Where the numbers that are not pixels lie in a flattened observation."""
        spans = [range(*part.span) for part in self.parts if not part.top]
        return np.array([column for span in spans for column in span], int)


def has_pictures(space: Space) -> bool:
    """Tell whether any part of a space is a picture."""
    return any(_is_picture(leaf) for _, leaf in leaves(space))


def _normalised_picture(
    part: Part, pixels: Array, mean: Array, gain: Array, xp: ModuleType
) -> Array:
    """Normalise a batch of one picture's bytes by each channel's mean and gain."""
    assert part.frame
    before, height, width, after = part.frame
    # They are repeated along a row of pixels, since NumPy is slow over a short last axis.
    mean = xp.tile(mean.reshape(-1, before, 1, after), width)
    gain = xp.tile(gain.reshape(-1, before, 1, after), width)
    picture = pixels.reshape(-1, before, height, width * after)
    scaled = (picture.astype(np.float32) * np.float32(1 / part.top) - mean) * gain
    clipped: Array = xp.minimum(xp.maximum(scaled, -CLIP), CLIP)
    return clipped


def _is_picture(space: Space) -> bool:
    """Tell whether a space holds bytes or truth values, with a height and a width."""
    if not (isinstance(space, Box) and space.dtype in (np.uint8, bool)):
        return False
    frame = _frame(space.shape)
    return frame is not None and min(frame.height, frame.width) >= SMALLEST_SIDE


def _frame(shape: tuple[int, ...]) -> Frame | None:
    """Take for height and width the two neighbouring axes that hold the largest square."""
    if len(shape) < 2:
        return None

    def squareness(axis: int) -> tuple[int, int]:
        sides = shape[axis : axis + 2]
        return min(sides), -max(sides)

    axis = max(range(len(shape) - 1), key=squareness)
    height, width = shape[axis : axis + 2]
    if min(height, width) < _SMALLEST_CONVOLVED:
        return None
    before = math.prod(shape[:axis])
    after = math.prod(shape[axis + 2 :])
    return Frame(before=before, height=height, width=width, after=after)
