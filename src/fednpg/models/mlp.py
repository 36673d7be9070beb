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
    """A dense layer, whose weights have a row for each input."""

    weights: Array
    bias: Array


@dataclass(frozen=True)
class MLP(Model[list[Layer]]):
    """Dense layers with an activation between them. `widths` runs from inputs to outputs."""

    widths: tuple[int, ...]
    activation: str
    last_gain: float = 0.01  # the scale of the last layer's first weights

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
            Layer(weights=np.broadcast_to(zero, shape), bias=np.broadcast_to(zero, shape[1]))
            for shape in pairwise(self.widths)
        ]

    @property
    def breadth(self) -> int:
        return sum(self.widths)

    def __getstate__(self) -> dict[str, object]:
        """Leave the template out of a pickle, where it would be written out in full."""
        return {name: value for name, value in vars(self).items() if name != "template"}

    def init(self, random: np.random.Generator) -> list[Layer]:
        """Draw orthogonal weights, with zero biases."""
        shapes = list(pairwise(self.widths))
        layers = []
        for depth, shape in enumerate(shapes, 1):
            gain = self.last_gain if depth == len(shapes) else np.sqrt(2)
            tall = random.standard_normal(sorted(shape, reverse=True))
            q, r = np.linalg.qr(tall)
            q *= np.sign(np.diag(r)) * gain  # the signs make the decomposition unique
            weights = on_grid(q if q.shape == shape else q.T)
            layers.append(Layer(weights=weights, bias=np.zeros(shape[1], np.float32)))
        return layers

    def apply(self, weights: list[Layer], inputs: Array, xp: ModuleType = np) -> Array:
        return self.activations(weights, inputs, xp)[-1]

    def activations(self, layers: list[Layer], inputs: Array, xp: ModuleType = np) -> list[Array]:
        """Return the inputs, each hidden layer's activations, and the outputs."""
        *hidden, last = layers
        values = [inputs]
        for layer in hidden:
            linear = values[-1] @ layer.weights + layer.bias
            values.append(xp.tanh(linear) if self.activation == "tanh" else xp.maximum(linear, 0))
        return [*values, values[-1] @ last.weights + last.bias]

    def backward(self, layers: list[Layer], inputs: list[Array], slopes: Array) -> list[Array]:
        """Return the derivative at each layer's outputs, before its activation.

        `slopes` is the derivative at the network's outputs, and `inputs` is what each layer got.
        """
        result = [slopes]
        for layer, values in zip(reversed(layers[1:]), reversed(inputs[1:]), strict=True):
            derivative = 1 - values**2 if self.activation == "tanh" else values > 0
            result.append(result[-1] @ layer.weights.T * derivative)
        return result[::-1]

    def matrices(self, flat: Array) -> list[Array]:
        """View each layer of a flat vector as one matrix, whose last row is the bias."""
        views = []
        start = 0
        for inputs, outputs in pairwise(self.widths):
            views.append(flat[start : start + (inputs + 1) * outputs].reshape(-1, outputs))
            start += views[-1].size
        return views
