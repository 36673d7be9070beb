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
_REFINED = 0.5, 1.25  # ratios of a new scale to the old; beyond, values were mostly clipped
_UNCLIPPED = float(np.finfo(np.float32).max)


class Normaliser(NamedTuple):
    mean: Array
    scale: Array
    clip: Array  # one number

    @classmethod
    def initial(cls, features: int, will_move: bool) -> "Normaliser":
        """The identity. One that will never learn the features' scales must not clip them."""
        clip = np.array(CLIP if will_move else _UNCLIPPED)
        return cls(np.zeros(features), np.ones(features), clip)

    def __call__(self, observations: Array) -> Array:
        scaled = (observations - self.mean) / self.scale
        return np.asarray(np.clip(scaled, -self.clip, self.clip), np.float32)

    @property
    def unscaled(self) -> Array:
        """Which features still have the identity's scale, because they have yet to vary."""
        return np.asarray(self.scale == 1)

    def moved_to(self, mean: Array, spread: Array) -> "Normaliser":
        """A feature with no spread keeps its scale."""
        return Normaliser(mean, np.where(spread > 0, spread, self.scale), np.array(CLIP))

    def carried_to(self, new: "Normaliser", mlp: MLP, parameters: Array) -> Array:
        """The parameters that give the same outputs under `new`, for the features that it refines.

        Otherwise each move would be a step outside the trust region, and mostly the same way. A
        feature whose scale is new, or far off, was not fit to be used, and keeps its weights.
        """
        parameters, ratio = parameters.copy(), new.scale / self.scale
        shift = (new.mean - self.mean) / self.scale
        refined = ~self.unscaled & (_REFINED[0] < ratio) & (ratio < _REFINED[1])
        first = mlp.matrices(parameters)[0]
        first[-1] += (np.where(refined, shift, 0)[:, None] * first[:-1]).sum(axis=0)
        first[:-1] *= np.where(refined, ratio, 1)[:, None]
        return parameters


SMALLEST_SIDE = 5  # of a picture that is taken for one unasked
_STRIDE = 7919  # a prime, between the pixels that stand for two observations in a row


class Part(NamedTuple):
    path: Path
    shape: tuple[int, ...]  # a discrete part is one-hot
    span: tuple[int, int]  # among the flattened numbers
    # Of a part that can be convolved: the channels before its height and width, and those after.
    frame: tuple[int, int, int, int] | None
    top: float  # what a pixel is divided by; 0 for a part that is not kept as bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.frame[0] * self.frame[3] if self.frame else 0


@dataclass(frozen=True)
class Features:
    parts: tuple[Part, ...] = ()
    space: Space = field(default_factory=Space, compare=False)

    @classmethod
    def of(cls, space: Space, pictures: bool) -> "Features":
        """Without `pictures`, a pixel is a number like any other."""
        parts, start = [], 0
        for path, leaf in leaves(space):
            one_hot = isinstance(leaf, Discrete | MultiDiscrete)
            shape = (int(categories(leaf)[0].sum()),) if one_hot else leaf.shape
            frame = _frame(shape) if pictures else None
            top = float(max(np.max(getattr(leaf, "high", 1)), 1)) if _is_picture(leaf) else 0.0
            span = start, (start := start + math.prod(shape))
            parts.append(Part(path, shape, span, frame, top * pictures))
        return cls(tuple(parts), space)

    @cached_property
    def pixels(self) -> int:
        return sum(it.size for it in self._pictures)

    @cached_property
    def width(self) -> int:
        """Of the normaliser."""
        return sum(it.channels if it.top else it.size for it in self.parts)

    def packed(self, flat: Array) -> Array:
        """A batch's rows, from flattened observations."""
        if not self.pixels:
            return flat
        pixels = np.hstack([flat[:, slice(*it.span)] for it in self._pictures])
        with np.errstate(invalid="ignore"):
            small = pixels.astype(np.uint8)
        if (small != pixels).any():
            raise InputError(
                "a picture's pixels must be whole numbers from 0 to 255, as its space's"
            )
        return np.hstack([small, flat.take(self._numbers, axis=1).view(np.uint8)])

    def numbers(self, rows: Array) -> Array:
        """All of a batch's rows but the pixels."""
        return rows[..., self.pixels :].view(float) if self.pixels else rows

    def measured(self, rows: Array, iteration: int) -> Array:
        """What the normaliser learns from. One pixel of each picture stands for its channels."""
        columns, start, every = [self.numbers(rows)], 0, np.arange(len(rows))
        for part in self._pictures:
            assert part.frame
            before, height, width, after = part.frame
            picture = rows[:, start : (start := start + part.size)]
            places = (every + iteration * len(rows)) * _STRIDE % (height * width)
            chosen = picture.reshape(len(rows), before, -1, after)[every, :, places]
            columns.append(chosen.reshape(len(rows), -1) / part.top)
        return np.hstack(columns) if self.pixels else rows

    def normalised(self, rows: Array, normaliser: Normaliser) -> Array:
        """A network's inputs."""
        if not self.pixels:
            return normaliser(rows)
        count, (mean, scale, clip) = len(self._numbers), normaliser
        rest = np.empty((len(rows), 2 * self.width - count), np.float32)
        rest[:, :count] = Normaliser(mean[:count], scale[:count], clip)(self.numbers(rows))
        rest[:, count : self.width], rest[:, self.width :] = mean[count:], 1 / scale[count:]
        return np.hstack([rows[:, : self.pixels], rest.view(np.uint8)])

    def split(self, inputs: Array, xp: ModuleType = np) -> list[Array]:
        """Each part of a network's inputs, as float32 in its own shape."""
        rest = inputs[:, self.pixels :].view(np.float32) if self.pixels else inputs
        values, pixel, number, channel = [], 0, 0, len(self._numbers)
        gains = self.width - channel  # how far they lie behind the means
        for part in self.parts:
            if part.top and part.frame:
                before, height, width, after = part.frame
                # Repeated along a row of pixels, since NumPy is slow over a short last axis.
                mean, gain = (
                    xp.tile(rest[:, at : at + part.channels].reshape(-1, before, 1, after), width)
                    for at in (channel, channel + gains)
                )
                picture = inputs[:, pixel : (pixel := pixel + part.size)]
                picture = picture.reshape(-1, before, height, width * after)
                scaled = (picture.astype(np.float32) * np.float32(1 / part.top) - mean) * gain
                value, channel = (
                    xp.minimum(xp.maximum(scaled, -CLIP), CLIP),
                    channel + part.channels,
                )
            else:
                value = rest[:, number : (number := number + part.size)]
            values.append(value.reshape(len(inputs), *part.shape))
        return values

    def expanded(self, inputs: Array) -> Array:
        """A network's inputs as flat float32 rows."""
        if not self.pixels:
            return inputs
        pairs = zip(self.split(inputs), self.parts, strict=True)
        return np.hstack([value.reshape(len(inputs), part.size) for value, part in pairs])

    @cached_property
    def _pictures(self) -> list[Part]:
        return [it for it in self.parts if it.top]

    @cached_property
    def _numbers(self) -> Array:
        """Where the numbers that are not pixels lie in a flattened observation."""
        return np.array([at for it in self.parts if not it.top for at in range(*it.span)], int)


def has_pictures(space: Space) -> bool:
    return any(_is_picture(leaf) for _, leaf in leaves(space))


def _is_picture(space: Space) -> bool:
    """Bytes or truth values, with a height and a width."""
    if not (isinstance(space, Box) and space.dtype in (np.uint8, bool)):
        return False
    frame = _frame(space.shape)
    return frame is not None and min(frame[1:3]) >= SMALLEST_SIDE


def _frame(shape: tuple[int, ...]) -> tuple[int, int, int, int] | None:
    """Height and width are the two axes in a row that make the largest square."""
    if len(shape) < 2:
        return None
    at = max(range(len(shape) - 1), key=lambda i: (min(shape[i : i + 2]), -max(shape[i : i + 2])))
    frame = math.prod(shape[:at]), shape[at], shape[at + 1], math.prod(shape[at + 2 :])
    return frame if min(frame[1:3]) >= 3 else None
