"""Convolutions over each picture, and then an MLP over their results and the other numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.models.base import Model
from fednpg.models.mlp import MLP, Layer
from fednpg.policy.features import Features, Part


class Convolution(NamedTuple):
    """With a ReLU. Its weights have a row per entry of a window, by tiles."""

    side: int
    stride: int  # the side of a tile
    inputs: tuple[int, int, int]  # height, width and channels
    channels: int
    padded: bool  # if not, it never sees the rows and columns beyond the last whole tile

    @property
    def padding(self) -> list[int]:
        """The rows of zeros below a picture, and the columns to its right, that fill its tiles."""
        return [-it % self.stride if self.padded else 0 for it in self.inputs[:2]]

    @property
    def outputs(self) -> tuple[int, int, int]:
        sides = zip(self.inputs[:2], self.padding, strict=True)
        height, width = ((it + more - self.side) // self.stride + 1 for it, more in sides)
        return height, width, self.channels

    @property
    def dense(self) -> MLP:
        """What it computes on one window."""
        return MLP((self.side**2 * self.inputs[2], self.channels), "relu", math.sqrt(2))

    def __call__(self, layer: Layer, pictures: Array, xp: ModuleType) -> Array:
        """As one product of matrices, which on a CPU is faster than XLA's own convolution."""
        (height, width, _), stride, reach = self.outputs, self.stride, self.side // self.stride
        count, rows, columns = len(pictures), height + reach - 1, width + reach - 1
        if any(self.padding):
            pictures = xp.pad(pictures, [(0, it) for it in (0, *self.padding, 0)])
        covered = pictures[:, : rows * stride, : columns * stride]
        shifts = [np.s_[:, i : i + height, j : j + width] for i, j in np.ndindex(reach, reach)]
        if stride == 1:
            windows = xp.concatenate([covered[it] for it in shifts], axis=-1)
            sums = windows.reshape(-1, len(layer.weights)) @ layer.weights
        else:  # each tile meets every part of the kernel at once, and is never copied
            tiles = covered.reshape(count, rows, stride, columns, stride * self.inputs[2])
            kernel = layer.weights.reshape(len(shifts), stride, -1, self.channels)
            parts = xp.tensordot(tiles, kernel, ((2, 4), (1, 2)))
            sums = sum(parts[it][..., at, :] for at, it in enumerate(shifts))
        result: Array = xp.maximum(sums + layer.bias, 0)
        return result.reshape(count, *self.outputs)

    def kernel(self, layer: Layer) -> Array:
        """The weights by output channel, input channel, row and column."""
        reach, stride = self.side // self.stride, self.stride
        tiled = layer.weights.reshape(reach, reach, stride, stride, -1, self.channels)
        return tiled.transpose(5, 4, 0, 2, 1, 3).reshape(self.channels, -1, self.side, self.side)


def _convolutions(part: Part, padded: bool, coarse: int) -> list[Convolution]:
    """Large pictures get the layers of Mnih et al. (2013), and small ones MinAtar's one."""
    assert part.frame
    shape, layers = (*part.frame[1:3], part.channels), []
    while (side := min(shape[:2])) > 12:
        window, stride, channels = (8, 4, 16) if side >= coarse else (4, 2, 32)
        layers.append(Convolution(window, stride, shape, channels, padded))
        shape = layers[-1].outputs
    return layers or [Convolution(3, 1, shape, 16, padded)]


@dataclass(frozen=True)
class CNN(Model[list[Layer]]):
    """Its weights are the convolutions' layers, and then the head's."""

    features: Features
    hidden: tuple[int, ...]
    outputs: int
    activation: str
    last_gain: float = 0.01
    padded: bool = True
    coarse: int = 32

    def __post_init__(self) -> None:
        if not any(self.towers):
            raise InputError(
                f"the network cnn needs a picture of 3 × 3 or more, and {self.features.space} "
                "has none; use --network mlp"
            )

    @cached_property
    def towers(self) -> list[list[Convolution]]:
        """For each part of the observation."""
        parts, form = self.features.parts, (self.padded, self.coarse)
        return [_convolutions(it, *form) if it.frame else [] for it in parts]

    @cached_property
    def head(self) -> MLP:
        pairs = zip(self.features.parts, self.towers, strict=True)
        width = sum(math.prod(tower[-1].outputs) if tower else part.size for part, tower in pairs)
        return MLP((width, *self.hidden, self.outputs), self.activation, self.last_gain)

    @property
    def template(self) -> list[Layer]:
        return [layer for mlp in self._mlps for layer in mlp.template]

    @property
    def breadth(self) -> int:
        inner = sum(math.prod(it.outputs) for tower in self.towers for it in tower)
        return sum(it.size for it in self.features.parts) + inner + self.head.breadth

    def init(self, random: np.random.Generator) -> list[Layer]:
        return [layer for mlp in self._mlps for layer in mlp.init(random)]

    def apply(self, weights: list[Layer], inputs: Array, xp: ModuleType = np) -> Array:
        layers, columns, count = iter(weights), [], len(inputs)
        values = self.features.split(inputs, xp)
        for value, part, tower in zip(values, self.features.parts, self.towers, strict=True):
            if part.frame:
                value = value.reshape(count, *part.frame).transpose(0, 2, 3, 1, 4)
                value = value.reshape(count, *tower[0].inputs)
            for convolution in tower:
                value = convolution(next(layers), value, xp)
            columns.append(value.reshape(count, math.prod(value.shape[1:])))
        return self.head.apply(list(layers), xp.concatenate(columns, axis=1), xp)

    @cached_property
    def _mlps(self) -> list[MLP]:
        return [*(it.dense for tower in self.towers for it in tower), self.head]
