"""FedNPG, the paper's baseline: each agent sends H_i and g_i, and y = (ΣH_i)⁻¹ Σg_i."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Nothing, vectors
from fednpg.algorithms.base import Algorithm, Ask, Pooled, Proposal, Shared
from fednpg.arrays import Array, symmetric
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.learning.conjugate_gradients import Solving, solve
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

MAX_SIZE = 8192
MAX_ITERATION_BYTES = 4 * 10**9
_FLOAT_BYTES = 4


class Quadratic(NamedTuple):
    """An agent's term: the lower triangle of H_i, row by row, and g_i."""

    triangle: Array
    gradient: Array


class Dense(Algorithm[Quadratic, Array, Nothing, Nothing, Nothing]):
    """Natural policy gradient on the pooled Fisher matrix, at O(d²) numbers for each agent."""

    Options = Solving
    options: Solving

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        self._triangle_size = self.size * (self.size + 1) // 2
        total = _FLOAT_BYTES * learning.agents * (self._triangle_size + self.size)
        if self.size > MAX_SIZE or total > MAX_ITERATION_BYTES:
            raise InputError(
                f"fednpg would send {total / 1e9:,.1f} GB of matrices an iteration for "
                f"d = {network.size:,}; its limits are d = {MAX_SIZE:,} and 4 GB. "
                "Use --algo fednpg-cg, which takes the same steps"
            )

    def uplink(self, iteration: int) -> Layout[Quadratic]:
        return vectors(Quadratic, self._triangle_size, self.size)

    def contribute(
        self, state: Nothing, shared: Shared[Nothing], problem: "Surrogate", agent: int
    ) -> tuple[Nothing, Quadratic]:
        lower = np.tri(self.size, dtype=bool)
        return state, Quadratic(problem.fisher_matrix()[lower], problem.gradient)

    def combine(
        self, state: Nothing, shared: Shared[Nothing], terms: Pooled[Quadratic], ask: Ask
    ) -> tuple[Nothing, Proposal[Array]]:
        fisher = symmetric(terms.mean.triangle, np.tri(self.size, dtype=bool))
        gradient = terms.mean.gradient
        direction = solve(fisher.dot, gradient, self.options.damping, self.options.cg_steps)
        return state, Proposal(direction, float(gradient @ direction))
