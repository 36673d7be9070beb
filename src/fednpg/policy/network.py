"""Fully connected networks over one flat parameter vector. The same code runs in NumPy and JAX."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fednpg.arrays import Array, on_grid
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.policy.spaces import Spaces

MAX_PARAMETERS = 20_000_000


class Parts(NamedTuple):
    """A parameter vector, cut up.

    Hot loops differentiate with respect to these. For a flat vector, JAX pads each layer's gradient
    to the whole length and adds them up, which is slow for a wide network.
    """

    layers: list[tuple[Any, Any]]  # the weights and the bias of each
    rest: Any

    def joined(self, xp: Any) -> Any:
        return xp.concatenate([*(it.ravel() for layer in self.layers for it in layer), self.rest])


@dataclass(frozen=True)
class Network:
    """Each layer is an (inputs + 1) × outputs matrix whose last row is the bias."""

    widths: tuple[int, ...]
    activation: str

    def __post_init__(self) -> None:
        if self.size > MAX_PARAMETERS:
            raise InputError(
                f"layers {self.widths} make {self.size:,} parameters; "
                f"the limit is {MAX_PARAMETERS:,}"
            )

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return [(inputs + 1, outputs) for inputs, outputs in pairwise(self.widths)]

    @cached_property
    def weights(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes)

    @property
    def size(self) -> int:
        return self.weights

    def layers(self, parameters: Any) -> list[Any]:
        """Views of each layer's matrix."""
        matrices, start = [], 0
        for rows, columns in self.shapes:
            matrices.append(parameters[start : start + rows * columns].reshape(rows, columns))
            start += rows * columns
        return matrices

    def parts(self, parameters: Any) -> Parts:
        if isinstance(parameters, Parts):
            return parameters
        layers = [(layer[:-1], layer[-1]) for layer in self.layers(parameters)]
        return Parts(layers, parameters[self.weights :])

    def activations(self, parameters: Any, inputs: Any, xp: Any = np) -> list[Any]:
        """The inputs, each hidden layer's activations, and the outputs."""
        *hidden, (last_weights, last_bias) = self.parts(parameters).layers
        values = [inputs]
        for weights, bias in hidden:
            linear = values[-1] @ weights + bias
            values.append(xp.tanh(linear) if self.activation == "tanh" else xp.maximum(linear, 0))
        return [*values, values[-1] @ last_weights + last_bias]

    def outputs(self, parameters: Any, inputs: Any, xp: Any = np) -> Any:
        return self.activations(parameters, inputs, xp)[-1]

    def initial(self, random: np.random.Generator, last_gain: float) -> Array:
        """Orthogonal weights and zero biases, the same on every CPU."""
        parameters = np.zeros(self.size, np.float32)
        layers = self.layers(parameters)
        for layer in layers:
            weights = layer[:-1]
            q, r = np.linalg.qr(random.standard_normal(sorted(weights.shape, reverse=True)))
            q *= np.sign(np.diag(r)) * (last_gain if layer is layers[-1] else np.sqrt(2))
            weights[:] = on_grid(q if q.shape == weights.shape else q.T)
        return parameters


@dataclass(frozen=True)
class PolicyNetwork(Network):
    """Outputs are logits, or a Gaussian's mean. Its log standard deviations follow the layers."""

    groups: tuple[int, ...]
    squash: bool

    @classmethod
    def build(cls, spaces: Spaces, learning: Learning) -> "PolicyNetwork":
        actions = spaces.action_map
        widths = (spaces.features, *learning.hidden, actions.outputs)
        return cls(
            widths, learning.activation, actions.groups, learning.squash and not actions.groups
        )

    @property
    def size(self) -> int:
        """d, the number of parameters."""
        return self.weights + (0 if self.groups else self.widths[-1])

    @cached_property
    def spans(self) -> list[slice]:
        """Where each categorical group lies among the outputs."""
        return [
            slice(start, stop) for start, stop in pairwise(np.cumsum((0, *self.groups)).tolist())
        ]

    def log_std(self, parameters: Any) -> Any:
        return self.parts(parameters).rest

    def outputs(self, parameters: Any, inputs: Any, xp: Any = np) -> Any:
        linear = super().outputs(parameters, inputs, xp)
        return xp.tanh(linear) if self.squash else linear

    def noise(self, parameters: Array, count: int, random: np.random.Generator) -> Array:
        """What to add to `count` rows of outputs so that their modes are draws from the policy."""
        shape = (count, self.widths[-1])
        if self.groups:
            return random.gumbel(size=shape).astype(np.float32)
        return np.asarray(
            random.standard_normal(shape, np.float32) * np.exp(self.log_std(parameters))
        )

    def mode(self, outputs: Array) -> Array:
        if self.groups:
            return np.stack([outputs[:, span].argmax(axis=1) for span in self.spans], axis=1)
        return outputs
