"""FedNPG-ADMM: Algorithm 1 of Lan et al. (NeurIPS 2023). The numbers in comments are its lines.

`direction` is y, or y_i at an agent; `dual` is λ_i; `gradient` is g_i; the penalty is ρ. Lines 3
and 13, which every algorithm shares, are in the federation package.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg.algorithms.base import Algorithm, Ask, Layout, Proposal, Reply, Shared, Vector, pooled
from fednpg.arrays import Array
from fednpg.learning.conjugate_gradients import solve

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate


class Consensus(NamedTuple):
    direction: Array


class Dual(NamedTuple):
    dual: Array


class LocalSolution(NamedTuple):
    direction: Array
    gradient: Array


class Ledger(NamedTuple):
    """The server's copy of every λ_i, and each agent's weight. It costs no traffic."""

    duals: Array
    samples: Array


class ADMM(Algorithm):
    def uplink(self, iteration: int) -> Layout:
        return Layout(LocalSolution, (self.network.size, self.network.size))

    def initial_carried(self) -> Consensus:
        return Consensus(self.zeros())

    def direction(self, shared: Shared, broadcast: Vector) -> tuple[Array, Consensus]:
        return broadcast.values, Consensus(broadcast.values)

    # The agent half.

    def initial_agent_state(self) -> Dual:
        return Dual(self.zeros())

    def contribute(
        self, state: Dual, shared: Shared, problem: "Surrogate", agent: int
    ) -> tuple[Dual, LocalSolution]:
        penalty, damping, steps = self.learning.rho, self.learning.damping, self.learning.cg_steps
        gradient = problem.gradient  # 7
        target = gradient - state.dual + penalty * shared.carried.direction
        direction = solve(problem.linearised(), target, penalty + damping, steps)  # 8
        return state, LocalSolution(direction, gradient)  # 9

    def settle(self, state: Dual, sent: LocalSolution, broadcast: Vector) -> Dual:
        """Line 6, run at the end of the iteration that y_i went into.

        The paper runs it at the start of the agent's next one. With every agent drawn the two are
        the same. Under selection the paper's pairs an old y_i with a newer y, and diverges.
        """
        return Dual(state.dual + self.learning.rho * (sent.direction - broadcast.values))  # 6

    # The server half.

    def initial_server_state(self) -> Ledger:
        agents = self.learning.agents
        return Ledger(np.zeros((agents, self.network.size), np.float32), np.zeros(agents))

    def combine(
        self, state: Ledger, shared: Shared, replies: Sequence[Reply], ask: Ask
    ) -> Proposal:
        direction = pooled(replies, "direction")  # 12
        # ADMM's full update of y has a term in Σλ_i, which the paper drops because it is zero.
        # It is not after an agent is lost or y is quantised, and the term then makes it zero again.
        imbalance = np.einsum("i,ij->j", state.samples, state.duals)
        direction += imbalance / (self.learning.rho * sum(reply.samples for reply in replies))
        return Proposal(Vector(direction), float(pooled(replies, "gradient") @ direction))

    def record(self, state: Ledger, replies: Sequence[Reply], broadcast: Vector) -> Ledger:
        duals, samples = state.duals.copy(), state.samples.copy()
        for reply in replies:
            duals[reply.agent] = self.settle(
                Dual(duals[reply.agent]), reply.message, broadcast
            ).dual
            samples[reply.agent] = reply.samples
        return Ledger(duals, samples)

    def forget(self, state: Ledger, agents: Sequence[int]) -> Ledger:
        duals = state.duals.copy()
        duals[list(agents)] = 0
        return Ledger(duals, state.samples)
