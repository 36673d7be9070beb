"""fednpg-lean: natural gradients in a curvature basis that everyone computes and nobody sends.

1. From θ, a shared seed and a shared Gaussian model of the states, everyone computes the same
   basis, in which each coordinate has a known curvature c.
2. An agent sends the coordinates with the highest c, divided by √c. That gives each the same
   sampling noise, which suits the quantiser. No indices travel.
3. The server sends their mean back, and everyone turns it into the same direction.
4. Now and then the messages also carry a correction to the model of the states.
"""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from fednpg import config
from fednpg.aggregation.layout import Layout, Nothing, vectors
from fednpg.algorithms.base import Algorithm, Ask, Pooled, Proposal, Shared
from fednpg.arrays import Array, on_grid, symmetric
from fednpg.models.kronecker import Basis, check_width
from fednpg.policy.fisher_model import GaussianStates, kronecker_basis
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

FEWEST_COORDINATES = 64
MODEL_SHARE = 0.1  # numbers spent on the model of the states, per number of the gradient
EARLY_REFRESHES = (2, 8, 32, 128)  # the states change fastest early; iteration 1 has no normaliser


class Carried(NamedTuple):
    direction: Array
    # The mean of the normalised states, then the lower triangle of their covariance's square root.
    state_model: Array


class Sketch(NamedTuple):
    gradient: Array
    correction: Array  # to the model of the states; empty in most iterations


class SeenStates(NamedTuple):
    """The moments of an agent's normalised states since it last sent any, and their weight."""

    weight: Array
    first: Array
    second: Array


class Lean(Algorithm[Sketch, Sketch, SeenStates, Nothing, Carried]):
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
        self.period = math.ceil(self.model_size / (MODEL_SHARE * self.kept))
        standard = np.r_[np.zeros(features), np.eye(features)[self.lower]]
        self.carried = Carried(np.zeros(network.size, np.float32), standard.astype(np.float32))
        self.agent_state = SeenStates(np.zeros(()), np.zeros(features), np.zeros(self.lower.shape))
        # A worker's agents share one algorithm, so they compute each basis once between them.
        self.basis = lru_cache(maxsize=8)(self._basis)
        self._states = lru_cache(maxsize=2)(self._unpacked)

    def uplink(self, iteration: int) -> Layout[Sketch]:
        return vectors(Sketch, self.kept, self.model_size if self._refreshes(iteration) else 0)

    def downlink(self, iteration: int) -> Layout[Sketch]:
        return self.uplink(iteration)

    def largest_uplink(self) -> Layout[Sketch]:
        return vectors(Sketch, self.kept, self.model_size)

    def direction(self, shared: Shared[Carried], broadcast: Sketch) -> tuple[Array, Carried]:
        basis, _ = self.basis(shared)
        direction = on_grid(basis.vector(self._coordinates(shared, broadcast.gradient)))
        model = shared.carried.state_model
        return direction, Carried(
            direction,
            on_grid(model + broadcast.correction.astype(float))
            if len(broadcast.correction)
            else model,
        )

    # The agent half.

    def contribute(
        self, state: SeenStates, shared: Shared[Carried], problem: "Surrogate", agent: int
    ) -> tuple[SeenStates, Sketch]:
        basis, kept = self.basis(shared)
        gradient = basis.coordinates(problem.gradient)[kept] / self._root(basis, kept)
        inputs, decay = problem.inputs, 0.0 if shared.iteration <= 2 else 0.8
        state = SeenStates(
            decay * state.weight + len(inputs),
            decay * state.first + inputs.sum(axis=0),
            decay * state.second + inputs.T @ inputs,
        )
        if not self._refreshes(shared.iteration):
            return state, Sketch(gradient, np.empty(0))
        mean = state.first / state.weight
        values, axes = np.linalg.eigh(state.second / state.weight - np.outer(mean, mean))
        root = axes * np.sqrt(np.maximum(values, 0)) @ axes.T
        gap = np.r_[mean, root[self.lower]] - shared.carried.state_model
        # A weight of 5 batches is the most that the decay leaves; fewer move the model less.
        share = min(1.0, (1 - decay) * float(state.weight) / len(inputs))
        return self.agent_state, Sketch(gradient, share * gap)

    # The server half.

    def combine(
        self, state: Nothing, shared: Shared[Carried], terms: Pooled[Sketch], ask: Ask
    ) -> tuple[Nothing, Proposal[Sketch]]:
        (basis, _), coordinates = self.basis(shared), self._coordinates(shared, terms.mean.gradient)
        return state, Proposal(terms.mean, float(basis.curvature @ coordinates**2))

    # What everyone computes.

    def _refreshes(self, iteration: int) -> bool:
        return iteration in EARLY_REFRESHES or (iteration > 1 and iteration % self.period == 0)

    def _unpacked(self, state_model: bytes) -> GaussianStates:
        mean, triangle = np.split(np.frombuffer(state_model, np.float32), [self.features])
        return GaussianStates(mean, symmetric(triangle, self.lower))

    def _basis(self, shared: Shared[Carried]) -> tuple[Basis, Array]:
        """The basis, and which of its coordinates travel."""
        states = self._states(shared.carried.state_model.tobytes())
        random = Stream.SYNTHETIC_STATES.generator(self.learning.seed, shared.iteration)
        basis = kronecker_basis(self.network, shared.parameters, states, random)
        return basis, basis.steepest(self.kept)

    def _root(self, basis: Basis, kept: Array) -> Array:
        return np.asarray(np.sqrt(np.maximum(basis.curvature[kept] + self.options.damping, 1e-12)))

    def _coordinates(self, shared: Shared[Any], gradient: Array) -> Array:
        basis, kept = self.basis(shared)
        coordinates = self.options.momentum * basis.coordinates(shared.carried.direction)
        coordinates[kept] += gradient / self._root(basis, kept)
        return coordinates
