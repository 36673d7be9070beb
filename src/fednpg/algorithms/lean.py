"""fednpg-lean: natural gradients in a curvature basis that everyone computes and nobody sends.

1. From θ, a shared seed and a shared Gaussian model of the states, everyone computes the same
   basis, in which each coordinate has a known curvature c.
2. An agent sends the coordinates with the highest c, divided by √c. That gives each the same
   sampling noise, which suits the quantiser. No indices travel.
3. The server sends their mean back, and everyone turns it into the same direction.
4. Now and then the messages also carry a correction to the model of the states.
"""

import math
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Nothing, vectors
from fednpg.algorithms.base import Algorithm, Ask, Pooled, Proposal, Shared
from fednpg.algorithms.shared_basis import BasisOptions, SharedBasis, Sketch, Subspace
from fednpg.arrays import Array, on_grid
from fednpg.config import Learning
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

MODEL_SHARE = 0.1  # numbers spent on the model of the states, per number of the gradient
EARLY_REFRESHES = (2, 8, 32, 128)  # the states change fastest early; iteration 1 has no normaliser


class Carried(NamedTuple):
    direction: Array
    state_model: Array


class SeenStates(NamedTuple):
    """The moments of an agent's normalised states since it last sent any, and their weight."""

    weight: Array
    first: Array
    second: Array


class Lean(Algorithm[Sketch, Sketch, SeenStates, Nothing, Carried]):
    Options = BasisOptions
    # The Kronecker model takes each layer alone, but their steps add up. Scaled to δ, a step thus
    # leaves less to the log standard deviation, and at the usual rate exploration would fade late.
    defaults: ClassVar[dict[str, float]] = {"bits": 3, "std_rate": 1.0}
    needs_layers = True
    own_critic_steps = 512  # which saves a shared critic's bytes

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        self.basis = basis = SharedBasis(network, self.options, learning.seed)
        self.kept, self.model_size = basis.kept, len(basis.standard_model)
        # Each layer's block takes a whole step, and momentum adds up several. This factor brings
        # the direction to a natural gradient's length, beside which a site's code is sized.
        self.natural = (1 - self.options.momentum) / len(network.mlp("fednpg-lean").template)
        self.period = math.ceil(self.model_size / (MODEL_SHARE * self.kept))
        self.carried = Carried(np.zeros(self.size, np.float32), basis.standard_model)
        self.agent_state = SeenStates(
            np.zeros(()), np.zeros(basis.features), np.zeros(basis.lower.shape)
        )

    def uplink(self, iteration: int) -> Layout[Sketch]:
        return vectors(Sketch, self.kept, self.model_size if self._refreshes(iteration) else 0)

    def downlink(self, iteration: int) -> Layout[Sketch]:
        return self.uplink(iteration)

    def largest_uplink(self) -> Layout[Sketch]:
        return vectors(Sketch, self.kept, self.model_size)

    def direction(self, shared: Shared[Carried], broadcast: Sketch) -> tuple[Array, Carried]:
        last, model = shared.carried
        direction = self._subspace(shared).direction(broadcast.gradient, last)
        return direction * np.float32(self.natural), Carried(
            direction,
            on_grid(model + broadcast.correction.astype(float))
            if len(broadcast.correction)
            else model,
        )

    # The agent half.

    def contribute(
        self, state: SeenStates, shared: Shared[Carried], problem: "Surrogate", agent: int
    ) -> tuple[SeenStates, Sketch]:
        gradient = self._subspace(shared).sketched(problem.gradient)
        inputs, decay = problem.inputs, 0.0 if shared.iteration <= 2 else 0.8
        state = SeenStates(
            decay * state.weight + len(inputs),
            decay * state.first + inputs.sum(axis=0),
            decay * state.second + inputs.T @ inputs,
        )
        if not self._refreshes(shared.iteration):
            return state, Sketch(gradient, np.empty(0))
        mean = state.first / state.weight
        covariance = state.second / state.weight - np.outer(mean, mean)
        # The federation's states also vary between its sites, which no site's own covariance shows.
        apart = mean - self.basis.states(shared.carried.state_model).mean
        values, axes = np.linalg.eigh(covariance + np.diag(apart**2))
        root = axes * np.sqrt(np.maximum(values, 0)) @ axes.T
        gap = np.r_[mean, root[self.basis.lower]] - shared.carried.state_model
        # A weight of 5 batches is the most that the decay leaves; fewer move the model less.
        share = min(1.0, (1 - decay) * float(state.weight) / len(inputs))
        return self.agent_state, Sketch(gradient, share * gap)

    # The server half.

    def combine(
        self, state: Nothing, shared: Shared[Carried], terms: Pooled[Sketch], ask: Ask
    ) -> tuple[Nothing, Proposal[Sketch]]:
        subspace = self._subspace(shared)
        coordinates = subspace.coordinates(terms.mean.gradient, shared.carried.direction)
        curvature = float(subspace.basis.curvature @ coordinates**2) * self.natural**2
        return state, Proposal(terms.mean, curvature)

    def _subspace(self, shared: Shared[Carried]) -> Subspace:
        return self.basis.at(shared.parameters, shared.carried.state_model, shared.iteration)

    def _refreshes(self, iteration: int) -> bool:
        return iteration in EARLY_REFRESHES or (iteration > 1 and iteration % self.period == 0)
