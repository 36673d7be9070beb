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


class BasisOptions(Options):
    damping: float = Field(0.05, ge=0)
    """What is added to the diagonal of each Fisher matrix."""
    coordinates: float = Field(0.08, gt=0, le=1)
    """The share of the d coordinates that is sent."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """How much of the last direction is kept."""


class Sketch(NamedTuple):
    gradient: Array
    correction: Array  # to the model of the states; empty in most iterations


@dataclass(frozen=True)
class Subspace:
    """The basis at one θ, and which of its coordinates travel."""

    basis: Basis
    kept: Array
    root: Array  # of their damped curvatures
    momentum: float

    def sketched(self, gradient: Array) -> Array:
        """The coordinates that travel, each with about the same sampling noise."""
        return np.asarray(self.basis.coordinates(gradient)[self.kept] / self.root)

    def coordinates(self, sketched: Array, last_direction: Array) -> Array:
        """All those of the next direction."""
        coordinates = self.momentum * self.basis.coordinates(last_direction)
        coordinates[self.kept] += sketched / self.root
        return coordinates

    def direction(self, sketched: Array, last_direction: Array) -> Array:
        return on_grid(self.basis.vector(self.coordinates(sketched, last_direction)))


class SharedBasis:
    """It follows from θ, the run's seed and a state model.

    That is the normalised states' mean, then the lower triangle of their covariance's square root.
    """

    def __init__(
        self, network: PolicyNetwork, options: BasisOptions, seed: int, most: int | None = None
    ) -> None:
        """`most` limits the coordinates that travel."""
        check_width("fednpg-lean", mlp := network.mlp("fednpg-lean"))
        self._network, self._options, self._seed = network, options, seed
        self.features = features = mlp.widths[0]
        self.lower = np.tri(features, dtype=bool)
        wanted = max(FEWEST_COORDINATES, round(options.coordinates * network.size))
        self.kept = min(network.size, wanted, most or wanted)
        self.standard_model = np.r_[np.zeros(features), np.eye(features)[self.lower]].astype("f")
        # A worker's agents share one algorithm, so they compute each basis once between them.
        self._subspaces = lru_cache(maxsize=8)(self._subspace)
        self._states = lru_cache(maxsize=2)(self._unpack)

    def at(self, parameters: Array, state_model: Array, draw: int) -> Subspace:
        """Both arrays are float32. Each `draw` has synthetic states of its own."""
        return self._subspaces(parameters.tobytes(), state_model.tobytes(), draw)

    def states(self, state_model: Array) -> GaussianStates:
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
        root = np.sqrt(np.maximum(basis.curvature[kept] + self._options.damping, 1e-12))
        return Subspace(basis, kept, root, self._options.momentum)
