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


class Quadratic(NamedTuple):
    triangle: Array  # the lower triangle of H_i, row by row
    gradient: Array


class Dense(Algorithm[Quadratic, Array, Nothing, Nothing, Nothing]):
    Options = Solving
    options: Solving

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        total = 4 * learning.agents * (network.size * (network.size + 3) // 2)
        if network.size > MAX_SIZE or total > MAX_ITERATION_BYTES:
            raise InputError(
                f"fednpg would send {total / 1e9:,.1f} GB of matrices an iteration for "
                f"d = {network.size:,}; its limits are d = {MAX_SIZE:,} and 4 GB. "
                "Use --algo fednpg-cg, which takes the same steps"
            )

    def uplink(self, iteration: int) -> Layout[Quadratic]:
        size = self.network.size
        return vectors(Quadratic, size * (size + 1) // 2, size)

    def contribute(
        self, state: Nothing, shared: Shared[Nothing], problem: "Surrogate", agent: int
    ) -> tuple[Nothing, Quadratic]:
        lower = np.tri(self.network.size, dtype=bool)
        return state, Quadratic(problem.fisher_matrix()[lower], problem.gradient)

    def combine(
        self, state: Nothing, shared: Shared[Nothing], terms: Pooled[Quadratic], ask: Ask
    ) -> tuple[Nothing, Proposal[Array]]:
        fisher = symmetric(terms.mean.triangle, np.tri(self.network.size, dtype=bool))
        gradient = terms.mean.gradient
        direction = solve(fisher.dot, gradient, self.options.damping, self.options.cg_steps)
        return state, Proposal(direction, float(gradient @ direction))
