"""What fednpg-lean holds with noise and without: a basis that everyone can compute."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import Field

from fednpg.arrays import Array, on_grid, symmetric
from fednpg.config import Options
from fednpg.learning.derivatives import GaussianStates, kronecker_basis
from fednpg.models.kronecker import Basis, check_width
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

FEWEST_COORDINATES = 64
_LEAST_CURVATURE = 1e-12


class BasisOptions(Options):
    """The settings of fednpg-lean."""

    damping: float = Field(0.05, ge=0)
    """What is added to the diagonal of each Fisher matrix."""
    coordinates: float = Field(0.08, gt=0, le=1)
    """The share of the d coordinates that is sent."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """How much of the last direction is kept."""


class Sketch(NamedTuple):
    """A message of fednpg-lean.

    Attributes:
        gradient: The coordinates of a gradient that travel.
        correction: A change to the model of the states, which is empty in most iterations.
    """

    gradient: Array
    correction: Array


@dataclass(frozen=True)
class Subspace:
    """The basis at one θ, and which of its coordinates travel.

    Attributes:
        basis: The basis, with the curvature of each coordinate.
        kept: The indices of the coordinates that travel.
        root: The square root of the damped curvature of each of those.
        momentum: How much of the last direction is kept.
    """

    basis: Basis
    kept: Array
    root: Array
    momentum: float

    def sketched(self, gradient: Array) -> Array:
        """Give a gradient's coordinates that travel, each with about the same sampling noise."""
        return np.asarray(self.basis.coordinates(gradient)[self.kept] / self.root)

    def coordinates(self, sketched: Array, last_direction: Array) -> Array:
        """Give all coordinates of the next direction, from a sketched gradient and the last."""
        coordinates = self.momentum * self.basis.coordinates(last_direction)
        coordinates[self.kept] += sketched / self.root
        return coordinates

    def direction(self, sketched: Array, last_direction: Array) -> Array:
        """Give the next direction in θ's own coordinates, rounded so that all CPUs agree."""
        return on_grid(self.basis.vector(self.coordinates(sketched, last_direction)))


class SharedBasis:
    """The source of the curvature basis, which follows from θ, the run's seed and a state model.

    A state model is a flat vector: the normalised states' mean, and then the lower triangle of
    their covariance's square root.

    Attributes:
        features: The width of a state.
        lower: The mask of that lower triangle.
        kept: How many coordinates travel.
        standard_model: The state model of a standard Gaussian.
    """

    def __init__(
        self, network: PolicyNetwork, options: BasisOptions, seed: int, most: int | None = None
    ) -> None:
        """`most` limits the coordinates that travel."""
        mlp = network.mlp("fednpg-lean")
        check_width("fednpg-lean", mlp)
        self._network = network
        self._options = options
        self._seed = seed
        self.features = mlp.widths[0]
        self.lower = np.tri(self.features, dtype=bool)
        wanted = max(FEWEST_COORDINATES, round(options.coordinates * network.size))
        self.kept = min(network.size, wanted, most or wanted)
        standard = self.state_model(np.zeros(self.features), np.eye(self.features))
        self.standard_model = standard.astype(np.float32)
        # A worker's agents share one algorithm, so they compute each basis once between them.
        self._subspaces = lru_cache(maxsize=8)(self._subspace)
        self._states = lru_cache(maxsize=2)(self._unpack)

    def at(self, parameters: Array, state_model: Array, draw: int) -> Subspace:
        """Give the subspace for two float32 arrays. Each `draw` has its own synthetic states."""
        return self._subspaces(parameters.tobytes(), state_model.tobytes(), draw)

    def state_model(self, mean: Array, root: Array) -> Array:
        """Flatten a mean, and the symmetric square root of a covariance, into a state model."""
        return np.concatenate([mean, root[self.lower]])

    def states(self, state_model: Array) -> GaussianStates:
        """Give the Gaussian that a float32 state model stands for."""
        return self._states(state_model.tobytes())

    def _unpack(self, state_model: bytes) -> GaussianStates:
        mean, triangle = np.split(np.frombuffer(state_model, np.float32), [self.features])
        return GaussianStates(mean, symmetric(triangle, self.lower))

    def _subspace(self, parameters: bytes, state_model: bytes, draw: int) -> Subspace:
        random = Stream.SYNTHETIC_STATES.generator(self._seed, draw)
        basis = kronecker_basis(
            self._network, np.frombuffer(parameters, np.float32), self._states(state_model), random
        )
        kept = basis.steepest(self.kept)
        root = np.sqrt(np.maximum(basis.curvature[kept] + self._options.damping, _LEAST_CURVATURE))
        return Subspace(basis, kept, root, self._options.momentum)
