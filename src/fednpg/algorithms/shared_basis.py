"""What fednpg-lean is with noise and without: steps in a basis that everyone can compute."""

from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from fednpg import config
from fednpg.aggregation.layout import Nothing
from fednpg.algorithms.base import AgentState, Algorithm, Carried, Shared, Term
from fednpg.arrays import Array, on_grid, symmetric
from fednpg.models.kronecker import Basis, check_width
from fednpg.policy.fisher_model import GaussianStates, kronecker_basis
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

FEWEST_COORDINATES = 64


class Sketch(NamedTuple):
    gradient: Array
    correction: Array  # to the model of the states; empty in most iterations


class InSharedBasis(Algorithm[Term, Sketch, AgentState, Nothing, Carried]):
    """What it carries has the last `direction`, and a `state_model`.

    That is the normalised states' mean, then the lower triangle of their covariance's square root.
    """

    class Options(config.Options):
        damping: float = Field(0.002, ge=0)
        """What is added to the diagonal of each Fisher matrix."""
        coordinates: float = Field(0.08, gt=0, le=1)
        """The share of the d coordinates that is sent."""
        momentum: float = Field(0.5, ge=0, lt=1)
        """How much of the last direction is kept."""

    options: Options
    # The Kronecker model takes each layer alone, but their steps add up. Scaled to δ, a step thus
    # leaves less to the log standard deviation, and at the usual rate exploration would fade late.
    defaults: ClassVar[dict[str, Any]] = {"bits": 3, "std_rate": 1.0}
    needs_layers = True
    own_critic_steps = 512  # which saves a shared critic's bytes

    def __init__(self, learning: config.Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        check_width("fednpg-lean", mlp := network.mlp("fednpg-lean"))
        self.features = features = mlp.widths[0]
        self.lower = np.tri(features, dtype=bool)
        self.kept = min(
            network.size, max(FEWEST_COORDINATES, round(self.options.coordinates * network.size))
        )
        self.model_size = features + features * (features + 1) // 2
        # A worker's agents share one algorithm, so they compute each basis once between them.
        self.basis = lru_cache(maxsize=8)(self._basis)
        self._unpacked = lru_cache(maxsize=2)(self._unpack)

    def _first(self) -> tuple[Array, Array]:
        """No direction, and states from a standard Gaussian."""
        standard = np.r_[np.zeros(self.features), np.eye(self.features)[self.lower]]
        return np.zeros(self.size, np.float32), standard.astype(np.float32)

    def _states(self, shared: Shared[Any]) -> GaussianStates:
        return self._unpacked(shared.carried.state_model.tobytes())

    def _sketched(self, shared: Shared[Any], gradient: Array) -> Array:
        """The coordinates that travel, each with about the same sampling noise."""
        basis, kept = self.basis(shared)
        return np.asarray(basis.coordinates(gradient)[kept] / self._root(basis, kept))

    def _coordinates(self, shared: Shared[Any], sketched: Array) -> Array:
        """All those of the direction."""
        basis, kept = self.basis(shared)
        coordinates = self.options.momentum * basis.coordinates(shared.carried.direction)
        coordinates[kept] += sketched / self._root(basis, kept)
        return coordinates

    def _direction(self, shared: Shared[Any], sketched: Array) -> Array:
        return on_grid(self.basis(shared)[0].vector(self._coordinates(shared, sketched)))

    def _unpack(self, state_model: bytes) -> GaussianStates:
        mean, triangle = np.split(np.frombuffer(state_model, np.float32), [self.features])
        return GaussianStates(mean, symmetric(triangle, self.lower))

    def _basis(self, shared: Shared[Any]) -> tuple[Basis, Array]:
        """The basis, and which of its coordinates travel."""
        random = Stream.SYNTHETIC_STATES.generator(self.learning.seed, shared.iteration)
        basis = kronecker_basis(self.network, shared.parameters, self._states(shared), random)
        return basis, basis.steepest(self.kept)

    def _root(self, basis: Basis, kept: Array) -> Array:
        return np.asarray(np.sqrt(np.maximum(basis.curvature[kept] + self.options.damping, 1e-12)))
