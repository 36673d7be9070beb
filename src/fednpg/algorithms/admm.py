"""FedNPG-ADMM: Algorithm 1 of Lan et al. (NeurIPS 2023). The numbers in comments are its lines.

`direction` is y, or y_i at an agent; `dual` is λ_i; `gradient` is g_i; the penalty is ρ. Every
algorithm shares line 3, in federation/round.py, and line 13, in federation/step_size.py.

With `mean_gradient`, line 8 waits for the mean of the g_i, and uses it in place of g_i. The
solution is the same. But a small batch's g_i lies where its own H_i is large, so that its y_i
comes out too short. The mean gradient has the opposite fault: an agent that missed some rare states
sees no curvature along their part of it, and overshoots. So the damping adapts, as in
Levenberg-Marquardt, to keep the true curvature of y near what was predicted.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field

from fednpg.aggregation.layout import NUMBER, Layout, joined, vectors
from fednpg.algorithms.base import Algorithm, Ask, Pooled, Proposal, Sent, Shared
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.learning.conjugate_gradients import Solving
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

EXCESS = 8.0  # of yᵀHy over gᵀy, beyond which the damping rises. Sound directions have 1 to 5.


class LocalSolution(NamedTuple):
    direction: Array  # empty with `mean_gradient`, where it is an answer
    gradient: Array


class Consensus(NamedTuple):
    direction: Array
    boost: float = 1.0  # the factor on the damping, in the next iteration


class Dual(NamedTuple):
    """λ_i times the agent's share, so that the duals sum to zero however the shares change."""

    dual: Array


class Balance(NamedTuple):
    """Σ n_i λ_i is `total` − ρ · `samples` · y, once the broadcast y is known as it arrived."""

    total: Array
    samples: float
    boost: float = 1.0  # for the next broadcast


class ADMM(Algorithm[LocalSolution, Consensus, Dual, Balance, Consensus]):
    class Options(Solving):
        rho: float = Field(0.05, gt=0)
        """ρ, the penalty."""
        mean_gradient: bool = True
        """Let the agents solve against the mean gradient, which small batches need."""
        damping: float = Field(0.005, ge=0)
        """The least that is added to each Fisher diagonal. Unbounded actions default to 0.1."""
        damping_boost: float = Field(1000, ge=1, le=10**6)
        """The largest factor by which the damping rises, while the agents' solves overshoot."""

    options: Options
    usual_bits, predicts_gain, asks_gradient = 16, True, True

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        zeros = np.zeros(network.size, np.float32)
        self.agent_state, self.carried = Dual(zeros), Consensus(zeros)
        self.server_state = Balance(zeros.astype(float), 0.0)

    def uplink(self, iteration: int) -> Layout[LocalSolution]:
        size = self.network.size
        return vectors(LocalSolution, 0 if self.options.mean_gradient else size, size)

    def downlink(self, iteration: int) -> Layout[Consensus]:
        return joined(Consensus, vectors(np.asarray, self.network.size), NUMBER)

    def direction(self, shared: Shared[Consensus], broadcast: Consensus) -> tuple[Array, Consensus]:
        return broadcast.direction, broadcast

    # The agent half.

    def contribute(
        self, state: Dual, shared: Shared[Consensus], problem: "Surrogate", agent: int
    ) -> tuple[Dual, LocalSolution]:
        gradient = problem.gradient  # 7
        if self.options.mean_gradient:
            return state, LocalSolution(np.empty(0), gradient)
        return state, LocalSolution(self.answer(state, shared, problem, gradient), gradient)  # 9

    def answer(
        self, state: Dual, shared: Shared[Consensus], problem: "Surrogate", question: Array
    ) -> Array:
        """y_i, for the gradient in question."""
        penalty, damping = self.options.rho, self.options.damping * float(shared.carried.boost)
        target = question - state.dual / problem.share + penalty * shared.carried.direction
        return problem.solve(target, penalty + damping, self.options.cg_steps)  # 8

    def settle(self, state: Dual, sent: Sent[LocalSolution], broadcast: Consensus) -> Dual:
        """Line 6, run at the end of the iteration that y_i went into.

        The paper runs it at the start of the agent's next one. With every agent drawn the two are
        the same. Under selection the paper's pairs an old y_i with a newer y, and diverges.
        """
        own = sent.term.direction if sent.answer is None else sent.answer
        return Dual(state.dual + sent.share * self.options.rho * (own - broadcast.direction))  # 6

    def restarted(self, state: Dual) -> Dual:
        """A lost agent's λ_i is unknown to the rest, so only zeros are sure to sum to zero."""
        return self.agent_state

    # The server half.

    def combine(
        self, state: Balance, shared: Shared[Consensus], terms: Pooled[LocalSolution], ask: Ask
    ) -> tuple[Balance, Proposal[Consensus]]:
        penalty, gradient = self.options.rho, terms.mean.gradient
        mean_gradient = self.options.mean_gradient
        local = ask(gradient) if mean_gradient else Pooled(terms.mean.direction, terms.samples)
        # ADMM's full update of y has a term in Σλ_i, which the paper drops because it is zero.
        # It is not once y is quantised, and the term then makes it zero again.
        imbalance = state.total - penalty * state.samples * shared.carried.direction.astype(float)
        direction = local.mean + imbalance / (penalty * local.samples)  # 12
        total = imbalance + penalty * local.samples * local.mean
        proposal = Proposal(Consensus(direction, state.boost), float(gradient @ direction))
        return Balance(total, float(local.samples), state.boost), proposal

    def measured(self, state: Balance, excess: float) -> Balance:
        boost = state.boost * np.clip(excess / EXCESS, 0.1, 10) ** 0.3
        return state._replace(boost=float(np.clip(boost, 1, self.options.damping_boost)))
