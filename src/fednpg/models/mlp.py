"""The multilayer perceptron."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array, on_grid
from fednpg.errors import InputError
from fednpg.models.base import MAX_PARAMETERS, Model


class Layer(NamedTuple):
    weights: Array
    bias: Array


@dataclass(frozen=True)
class MLP(Model[list[Layer]]):
    widths: tuple[int, ...]
    activation: str
    last_gain: float = 0.01

    def __post_init__(self) -> None:
        if self.size > MAX_PARAMETERS:
            raise InputError(
                f"layers {self.widths} make {self.size:,} parameters; "
                f"the limit is {MAX_PARAMETERS:,}"
            )

    @cached_property
    def template(self) -> list[Layer]:
        zero = np.float32(0)
        return [
            Layer(np.broadcast_to(zero, shape), np.broadcast_to(zero, shape[1]))
            for shape in pairwise(self.widths)
        ]

    @property
    def breadth(self) -> int:
        return sum(self.widths)

    def __getstate__(self) -> dict[str, object]:
        """Without the template, which would be written out in full."""
        return {name: it for name, it in vars(self).items() if name != "template"}

    def init(self, random: np.random.Generator) -> list[Layer]:
        """Orthogonal weights and zero biases."""
        layers = []
        for depth, shape in enumerate(pairwise(self.widths), 2):
            q, r = np.linalg.qr(random.standard_normal(sorted(shape, reverse=True)))
            q *= np.sign(np.diag(r)) * (self.last_gain if depth == len(self.widths) else np.sqrt(2))
            weights = on_grid(q if q.shape == shape else q.T)
            layers.append(Layer(weights, np.zeros(shape[1], np.float32)))
        return layers

    def apply(self, weights: list[Layer], inputs: Array, xp: ModuleType = np) -> Array:
        return self.activations(weights, inputs, xp)[-1]

    def activations(self, layers: list[Layer], inputs: Array, xp: ModuleType = np) -> list[Array]:
        """The inputs, each hidden layer's activations, and the outputs."""
        *hidden, last = layers
        values = [inputs]
        for weights, bias in hidden:
            linear = values[-1] @ weights + bias
            values.append(xp.tanh(linear) if self.activation == "tanh" else xp.maximum(linear, 0))
        return [*values, values[-1] @ last.weights + last.bias]

    def backward(self, layers: list[Layer], inputs: list[Array], slopes: Array) -> list[Array]:
        """From a derivative at the outputs, the one at each layer's outputs before its activation.

        `inputs` is what each layer got.
        """
        result = [slopes]
        for layer, values in zip(layers[:0:-1], inputs[:0:-1], strict=True):
            derivative = 1 - values**2 if self.activation == "tanh" else values > 0
            result.append(result[-1] @ layer.weights.T * derivative)
        return result[::-1]

    def matrices(self, flat: Array) -> list[Array]:
        """Views of each layer as one (inputs + 1) × outputs matrix, whose last row is the bias."""
        views, start = [], 0
        for inputs, outputs in pairwise(self.widths):
            views.append(flat[start : start + (inputs + 1) * outputs].reshape(-1, outputs))
            start += views[-1].size
        return views
