"""What a model is: `init` and `apply`. Its weights are a tree, and flat only where they travel."""

from abc import ABC, abstractmethod
from functools import cached_property
from types import ModuleType
from typing import Generic, TypeVar

import numpy as np

from fednpg import trees
from fednpg.arrays import Array

Weights = TypeVar("Weights")

MAX_PARAMETERS = 20_000_000


class Model(ABC, Generic[Weights]):
    """A network, as a pair of pure functions over a tree of weights.

    Two models that compute the same must be equal and hash alike, or JAX compiles each anew.
    `xp` is NumPy or JAX's, and the arrays are then that library's.
    """

    @abstractmethod
    def init(self, random: np.random.Generator) -> Weights:
        """Draw float32 weights. Each party draws its own, so they must be alike on every CPU."""

    @abstractmethod
    def apply(self, weights: Weights, inputs: Array, xp: ModuleType = np) -> Array:
        """Return a row of outputs for each row of inputs."""

    @property
    @abstractmethod
    def breadth(self) -> int:
        """How many numbers the model holds for one row: its inputs, and each layer's outputs."""

    def check(self, weights: Weights) -> None:
        """Raise `InputError` if the model cannot be trained from these first weights."""

    @cached_property
    def template(self) -> Weights:
        """A tree of weights with the right shapes, whose values mean nothing."""
        return self.init(np.random.default_rng(0))

    @cached_property
    def size(self) -> int:
        """The number of weights."""
        return sum(leaf.size for leaf in trees.leaves(self.template))

    def flatten(self, weights: Weights, xp: ModuleType = np) -> Array:
        """Join a tree of weights into one vector."""
        flat: Array = xp.concatenate([leaf.ravel() for leaf in trees.leaves(weights)])
        return flat

    def unflatten(self, flat: Array) -> Weights:
        """Return the tree of weights, as views of a flat vector.

        Hot loops differentiate with respect to these. For the flat vector, JAX pads each leaf's
        gradient to the whole length and adds them up, which is slow for a wide network.
        """
        views = []
        start = 0
        for like in trees.leaves(self.template):
            views.append(flat[start : start + like.size].reshape(like.shape))
            start += like.size
        return trees.rebuilt(self.template, views)
