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

MODEL_SHARE = 0.1  # The model of the states takes so many numbers for each of the gradient's.
# The states change fastest early. Iteration 1 is left out, since it has no normaliser.
EARLY_REFRESHES = (2, 8, 32, 128)
STATES_DECAY = 0.8  # Each iteration keeps this much of the moments of an agent's earlier states.


class Carried(NamedTuple):
    """What everyone holds: the last direction, for momentum, and the model of the states."""

    direction: Array
    state_model: Array


class SeenStates(NamedTuple):
    """The moments of an agent's normalised states since it last sent any, and their weight."""

    weight: Array
    first: Array
    second: Array


class Lean(Algorithm[Sketch, Sketch, SeenStates, Nothing, Carried]):
    """Natural policy gradient that sends only the steepest coordinates of each gradient."""

    Options = BasisOptions
    # The Kronecker model takes each layer alone, but their steps add up. Scaled to δ, a step thus
    # leaves less to the log standard deviation, and at the usual rate exploration would fade late.
    defaults: ClassVar[dict[str, float]] = {"bits": 3, "std_rate": 1.0}
    needs_layers = True
    own_critic_steps = 512  # Own critics save the bytes of a shared one.

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        basis = SharedBasis(network, self.options, learning.seed)
        self.basis = basis
        self._model_size = len(basis.standard_model)
        self._refresh_period = math.ceil(self._model_size / (MODEL_SHARE * basis.kept))
        # Each layer's block takes a whole step, and momentum adds up several. This factor brings
        # the direction to a natural gradient's length, beside which a site's code is sized.
        layers = len(network.mlp("fednpg-lean").template)
        self._scale = (1 - self.options.momentum) / layers
        self.carried = Carried(np.zeros(self.size, np.float32), basis.standard_model)
        self.agent_state = SeenStates(
            weight=np.zeros(()), first=np.zeros(basis.features), second=np.zeros(basis.lower.shape)
        )

    def uplink(self, iteration: int) -> Layout[Sketch]:
        correction_size = self._model_size if self._refreshes(iteration) else 0
        return vectors(Sketch, self.basis.kept, correction_size)

    def downlink(self, iteration: int) -> Layout[Sketch]:
        return self.uplink(iteration)

    def largest_uplink(self) -> Layout[Sketch]:
        return vectors(Sketch, self.basis.kept, self._model_size)

    def direction(self, shared: Shared[Carried], broadcast: Sketch) -> tuple[Array, Carried]:
        direction = self._subspace(shared).direction(broadcast.gradient, shared.carried.direction)
        state_model = shared.carried.state_model
        if len(broadcast.correction):
            state_model = on_grid(state_model + broadcast.correction.astype(float))
        return direction * np.float32(self._scale), Carried(direction, state_model)

    # The agent half.

    def contribute(
        self, state: SeenStates, shared: Shared[Carried], problem: "Surrogate", agent: int
    ) -> tuple[SeenStates, Sketch]:
        gradient = self._subspace(shared).sketched(problem.gradient)
        inputs = problem.inputs
        # The states of iteration 1 were not normalised, so they are forgotten.
        decay = 0.0 if shared.iteration <= 2 else STATES_DECAY
        state = SeenStates(
            weight=decay * state.weight + len(inputs),
            first=decay * state.first + inputs.sum(axis=0),
            second=decay * state.second + inputs.T @ inputs,
        )
        if not self._refreshes(shared.iteration):
            return state, Sketch(gradient, correction=np.empty(0))

        state_model = shared.carried.state_model
        gap = self._fitted_model(state, state_model) - state_model
        # A weight of 5 batches is the most that the decay leaves; fewer move the model less.
        share = min(1.0, (1 - decay) * float(state.weight) / len(inputs))
        return self.agent_state, Sketch(gradient, correction=share * gap)

    def _fitted_model(self, seen: SeenStates, shared_model: Array) -> Array:
        """Fit a state model to the states that one agent has seen."""
        mean = seen.first / seen.weight
        covariance = seen.second / seen.weight - np.outer(mean, mean)
        # The federation's states also vary between its sites, which no site's own covariance shows.
        offset = mean - self.basis.states(shared_model).mean
        variances, axes = np.linalg.eigh(covariance + np.diag(offset**2))
        root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
        return self.basis.state_model(mean, root)

    # The server half.

    def combine(
        self, state: Nothing, shared: Shared[Carried], terms: Pooled[Sketch], ask: Ask
    ) -> tuple[Nothing, Proposal[Sketch]]:
        subspace = self._subspace(shared)
        coordinates = subspace.coordinates(terms.mean.gradient, shared.carried.direction)
        curvature = float(subspace.basis.curvature @ coordinates**2) * self._scale**2
        return state, Proposal(terms.mean, curvature)

    def _subspace(self, shared: Shared[Carried]) -> Subspace:
        return self.basis.at(shared.parameters, shared.carried.state_model, shared.iteration)

    def _refreshes(self, iteration: int) -> bool:
        """Say whether this iteration's messages carry a correction to the model of the states."""
        periodic = iteration > 1 and iteration % self._refresh_period == 0
        return periodic or iteration in EARLY_REFRESHES
