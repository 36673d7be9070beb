"""A policy's network: any model, and the action distribution that its outputs stand for."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.models.base import Model
from fednpg.models.mlp import MLP
from fednpg.policy.spaces import Spaces


class Parameters(NamedTuple):
    """θ."""

    weights: object  # the model's
    log_std: Array  # empty for a categorical policy


@dataclass(frozen=True)
class PolicyNetwork(Model[Parameters]):
    """Its outputs are logits, or a Gaussian's mean. Its `size` is d."""

    model: Model[Any]
    width: int  # of the outputs
    groups: tuple[int, ...] = ()
    squash: bool = False

    @classmethod
    def build(cls, spaces: Spaces, learning: Learning) -> "PolicyNetwork":
        actions = spaces.action_map
        model = MLP((spaces.features, *learning.hidden, actions.outputs), learning.activation)
        return cls(model, actions.outputs, actions.groups, learning.squash and not actions.groups)

    def mlp(self, user: str) -> MLP:
        """The model, for a user that needs its layers."""
        if not isinstance(self.model, MLP):
            raise InputError(f"{user} needs a multilayer perceptron")
        return self.model

    @property
    def template(self) -> Parameters:
        return Parameters(self.model.template, np.zeros(0 if self.groups else self.width, "f"))

    def init(self, random: np.random.Generator) -> Parameters:
        return self.template._replace(weights=self.model.init(random))

    def apply(self, weights: Parameters, inputs: Array, xp: ModuleType = np) -> Array:
        linear = self.model.apply(weights.weights, inputs, xp)
        return xp.tanh(linear) if self.squash else linear

    @cached_property
    def spans(self) -> list[slice]:
        """Where each categorical group lies among the outputs."""
        return [
            slice(start, stop) for start, stop in pairwise(np.cumsum((0, *self.groups)).tolist())
        ]

    # These take θ as a flat vector.

    def outputs(self, parameters: Array, inputs: Array) -> Array:
        return self.apply(self.unflatten(parameters), inputs)

    def log_std(self, parameters: Array) -> Array:
        return parameters[self.model.size :]

    def noise(self, parameters: Array, count: int, random: np.random.Generator) -> Array:
        """What to add to `count` rows of outputs so that their modes are draws from the policy."""
        shape = (count, self.width)
        if self.groups:
            return random.gumbel(size=shape).astype(np.float32)
        return np.asarray(
            random.standard_normal(shape, np.float32) * np.exp(self.log_std(parameters))
        )

    def mode(self, outputs: Array) -> Array:
        if self.groups:
            return np.stack([outputs[:, span].argmax(axis=1) for span in self.spans], axis=1)
        return outputs
