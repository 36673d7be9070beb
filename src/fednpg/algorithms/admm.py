"""FedNPG-ADMM: Algorithm 1 of Lan et al. (NeurIPS 2023). The numbers in comments are its lines.

`direction` is y, or y_i at an agent; `dual` is λ_i; `gradient` is g_i; the penalty is ρ. Every
algorithm shares line 3, in federation/round.py, and line 13, in federation/step_size.py.

With `mean_gradient`, line 8 waits for the mean of the g_i, and uses it in place of g_i. The
solution is the same. But a small batch's g_i lies where its own H_i is large, so that its y_i
comes out too short.

The mean gradient has the opposite fault where sites differ: an agent sees no curvature along what
only the others see, and its y_i overshoots there. The step's measured KL shows that. For as long as
y is poor, the server then solves by conjugate gradients on pooled products instead.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field

from fednpg.aggregation.layout import NUMBER, Layout, joined, vectors
from fednpg.algorithms.base import Algorithm, Ask, Pooled, Proposal, Sent, Shared
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.learning.conjugate_gradients import Solving, solve
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

# y is replaced if yᵀHy over gᵀy passes this. The exact solution has at most 1.
POOR = 5.0


class LocalSolution(NamedTuple):
    """An agent's y_i and g_i. With `mean_gradient` y_i is empty here, and comes as an answer."""

    direction: Array
    gradient: Array


class Consensus(NamedTuple):
    """The server's y. `replaced` is 1 if conjugate gradients gave it, in place of line 12."""

    direction: Array
    replaced: float = 0.0


class Dual(NamedTuple):
    """λ_i times the agent's share, so that the duals sum to zero however the shares change."""

    dual: Array


class Balance(NamedTuple):
    """The server's account of the duals, and of how good its last y was.

    Σ n_i λ_i is `total` − ρ · `samples` · y, once the broadcast y is known as it arrived.
    `suspect` says that the last y of line 12 was poor, so that the next is checked. `replaced`
    says that conjugate gradients replaced it.
    """

    total: Array
    samples: float
    suspect: bool = False
    replaced: bool = False


class ADMM(Algorithm[LocalSolution, Consensus, Dual, Balance, Consensus]):
    """Natural policy gradient, with one step of ADMM towards (ΣH_i)⁻¹ Σg_i in each iteration."""

    class Options(Solving):
        rho: float = Field(0.05, gt=0)
        """ρ, the penalty."""
        mean_gradient: bool = True
        """Let the agents solve against the mean gradient, which small batches need."""

    options: Options
    usual_bits = 16
    asks_gradient = True

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        zeros = np.zeros(network.size, np.float32)
        self.agent_state = Dual(zeros)
        self.carried = Consensus(zeros)
        self.server_state = Balance(total=zeros.astype(float), samples=0.0)

    def uplink(self, iteration: int) -> Layout[LocalSolution]:
        direction_size = 0 if self.options.mean_gradient else self.size
        return vectors(LocalSolution, direction_size, self.size)

    def downlink(self, iteration: int) -> Layout[Consensus]:
        return joined(Consensus, vectors(np.asarray, self.size), NUMBER)

    def direction(self, shared: Shared[Consensus], broadcast: Consensus) -> tuple[Array, Consensus]:
        return broadcast.direction, broadcast

    # The agent half.

    def contribute(
        self, state: Dual, shared: Shared[Consensus], problem: "Surrogate", agent: int
    ) -> tuple[Dual, LocalSolution]:
        gradient = problem.gradient  # 7
        if self.options.mean_gradient:
            return state, LocalSolution(np.empty(0), gradient)
        direction = self.answer(state, shared, problem, gradient)
        return state, LocalSolution(direction, gradient)  # 9

    def answer(
        self, state: Dual, shared: Shared[Consensus], problem: "Surrogate", question: Array
    ) -> Array:
        """Solve for y_i, against the gradient in question."""
        options = self.options
        penalty = options.rho
        target = question - state.dual / problem.share + penalty * shared.carried.direction
        return problem.solve(target, penalty + options.damping, options.cg_steps)  # 8

    def settle(self, state: Dual, sent: Sent[LocalSolution], broadcast: Consensus) -> Dual:
        """Run line 6, at the end of the iteration that y_i went into.

        The paper runs it at the start of the agent's next one. With every agent drawn the two are
        the same. Under selection the paper's pairs an old y_i with a newer y, and diverges.
        """
        if broadcast.replaced:
            return state
        own = sent.term.direction if sent.answer is None else sent.answer
        return Dual(state.dual + sent.share * self.options.rho * (own - broadcast.direction))  # 6

    def restarted(self, state: Dual) -> Dual:
        """A lost agent's λ_i is unknown to the rest, so only zeros are sure to sum to zero."""
        return self.agent_state

    # The server half.

    def combine(
        self, state: Balance, shared: Shared[Consensus], terms: Pooled[LocalSolution], ask: Ask
    ) -> tuple[Balance, Proposal[Consensus]]:
        penalty = self.options.rho
        mean_gradient = self.options.mean_gradient
        gradient = terms.mean.gradient
        local = ask(gradient) if mean_gradient else Pooled(terms.mean.direction, terms.samples)

        # ADMM's full update of y has a term in Σλ_i, which the paper drops because it is zero.
        # It is not once y is quantised, and the term then makes it zero again.
        imbalance = state.total - penalty * state.samples * shared.carried.direction.astype(float)
        direction = local.mean + imbalance / (penalty * local.samples)  # 12

        if mean_gradient and state.suspect and _is_poor(direction, gradient, ask):
            # No dual moves in such an iteration, so the imbalance stays as it is.
            direction = self._pooled_solution(gradient, ask)
            proposal = Proposal(Consensus(direction, replaced=1.0), float(gradient @ direction))
            return Balance(total=imbalance, samples=0.0, suspect=True, replaced=True), proposal

        total = imbalance + penalty * local.samples * local.mean
        proposal = Proposal(Consensus(direction), float(gradient @ direction))
        return Balance(total=total, samples=float(local.samples)), proposal

    def measured(self, state: Balance, excess: float) -> Balance:
        if state.replaced:
            return state
        return state._replace(suspect=bool(excess > POOR))

    def _pooled_solution(self, gradient: Array, ask: Ask) -> Array:
        """Find the direction that `fednpg-cg` would take, at an exchange for each of its steps."""

        def product(vector: Array) -> Array:
            return ask(vector, fisher=True).mean

        return solve(product, gradient, self.options.damping, self.options.cg_steps)


def _is_poor(direction: Array, gradient: Array, ask: Ask) -> bool:
    """Say whether y's pooled curvature is far above the predicted one. It takes an exchange."""
    curvature = direction @ ask(direction, fisher=True).mean
    return bool(curvature > POOR * (gradient @ direction))
