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

_LARGEST_UNSTRIDED = 12  # pixels a side; strided layers shrink a picture until it is this small


class Convolution(NamedTuple):
    """The shape of one convolutional layer, which ends in a ReLU.

    A picture is cut into square tiles, whose side is the stride, and a window is a square of
    tiles. The layer's weights have a row for each entry of a window, tile by tile.
    """

    side: int  # of a window
    stride: int
    inputs: tuple[int, int, int]  # height, width and channels
    channels: int  # of the outputs
    padded: bool  # if not, it never sees the rows and columns beyond the last whole tile

    @property
    def padding(self) -> tuple[int, int]:
        """The rows of zeros below a picture, and the columns to its right, that fill its tiles."""
        if not self.padded:
            return 0, 0
        height, width, _ = self.inputs
        return -height % self.stride, -width % self.stride

    @property
    def tiles(self) -> int:
        """How many tiles lie along a window's side."""
        return self.side // self.stride

    @property
    def outputs(self) -> tuple[int, int, int]:
        """The height, width and channels of the result."""
        height, width, _ = self.inputs
        below, right = self.padding
        rows = (height + below - self.side) // self.stride + 1
        columns = (width + right - self.side) // self.stride + 1
        return rows, columns, self.channels

    @property
    def dense(self) -> MLP:
        """The dense layer that the convolution applies to each window."""
        window_size = self.side**2 * self.inputs[2]
        return MLP((window_size, self.channels), "relu", last_gain=math.sqrt(2))

    def __call__(self, layer: Layer, pictures: Array, xp: ModuleType) -> Array:
        """Convolve a batch as one product of matrices, which on a CPU beats XLA's convolution."""
        count = len(pictures)
        stride = self.stride
        height, width, _ = self.outputs
        tile_rows = height + self.tiles - 1
        tile_columns = width + self.tiles - 1

        below, right = self.padding
        if below or right:
            pictures = xp.pad(pictures, [(0, 0), (0, below), (0, right), (0, 0)])
        covered = pictures[:, : tile_rows * stride, : tile_columns * stride]

        # Each shift selects the tile at one place in the window, for all windows at once.
        shifts = [
            np.s_[:, row : row + height, column : column + width]
            for row, column in np.ndindex(self.tiles, self.tiles)
        ]
        if stride == 1:
            windows = xp.concatenate([covered[shift] for shift in shifts], axis=-1)
            sums = windows.reshape(-1, len(layer.weights)) @ layer.weights
        else:  # each tile meets every part of the kernel at once, and is never copied
            tiles = covered.reshape(count, tile_rows, stride, tile_columns, stride * self.inputs[2])
            kernel = layer.weights.reshape(len(shifts), stride, -1, self.channels)
            products = xp.tensordot(tiles, kernel, ((2, 4), (1, 2)))
            sums = sum(products[shift][..., place, :] for place, shift in enumerate(shifts))
        result: Array = xp.maximum(sums + layer.bias, 0)
        return result.reshape(count, *self.outputs)

    def kernel(self, layer: Layer) -> Array:
        """Return the weights by output channel, input channel, row and column, as in ONNX."""
        tiles, stride = self.tiles, self.stride
        tiled = layer.weights.reshape(tiles, tiles, stride, stride, -1, self.channels)
        return tiled.transpose(5, 4, 0, 2, 1, 3).reshape(self.channels, -1, self.side, self.side)


def _tower(part: Part, padded: bool, coarse: int) -> list[Convolution]:
    """Choose the convolutions over one part of the observation. A part with no frame has none.

    Large pictures get the layers of Mnih et al. (2013), and small ones MinAtar's one.
    """
    if part.frame is None:
        return []
    shape = (part.frame.height, part.frame.width, part.channels)
    if min(shape[:2]) <= _LARGEST_UNSTRIDED:
        return [Convolution(side=3, stride=1, inputs=shape, channels=16, padded=padded)]
    tower = []
    while min(shape[:2]) > _LARGEST_UNSTRIDED:
        if min(shape[:2]) >= coarse:
            layer = Convolution(side=8, stride=4, inputs=shape, channels=16, padded=padded)
        else:
            layer = Convolution(side=4, stride=2, inputs=shape, channels=32, padded=padded)
        tower.append(layer)
        shape = layer.outputs
    return tower


@dataclass(frozen=True)
class CNN(Model[list[Layer]]):
    """A tower of convolutions over each picture, and a head that takes their results and the rest.

    Its weights are the convolutions' layers, and then the head's. `padded` and `coarse` are as in
    `CnnGeometry`.
    """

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
        """The convolutions over each part of the observation."""
        return [_tower(part, self.padded, self.coarse) for part in self.features.parts]

    @cached_property
    def head(self) -> MLP:
        """The dense layers that follow the convolutions."""
        width = 0
        for part, tower in zip(self.features.parts, self.towers, strict=True):
            width += math.prod(tower[-1].outputs) if tower else part.size
        return MLP((width, *self.hidden, self.outputs), self.activation, self.last_gain)

    @property
    def template(self) -> list[Layer]:
        return [layer for mlp in self._mlps for layer in mlp.template]

    @property
    def breadth(self) -> int:
        inputs = sum(part.size for part in self.features.parts)
        convolved = sum(math.prod(layer.outputs) for tower in self.towers for layer in tower)
        return inputs + convolved + self.head.breadth

    def init(self, random: np.random.Generator) -> list[Layer]:
        return [layer for mlp in self._mlps for layer in mlp.init(random)]

    def apply(self, weights: list[Layer], inputs: Array, xp: ModuleType = np) -> Array:
        count = len(inputs)
        layers = iter(weights)
        columns = []
        values = self.features.split(inputs, xp)
        for value, part, tower in zip(values, self.features.parts, self.towers, strict=True):
            if part.frame:  # all its channels go after its height and width
                value = value.reshape(count, *part.frame).transpose(0, 2, 3, 1, 4)
                value = value.reshape(count, *tower[0].inputs)
            for convolution in tower:
                value = convolution(next(layers), value, xp)
            columns.append(value.reshape(count, math.prod(value.shape[1:])))
        return self.head.apply(list(layers), xp.concatenate(columns, axis=1), xp)

    @cached_property
    def _mlps(self) -> list[MLP]:
        return [*(layer.dense for tower in self.towers for layer in tower), self.head]
