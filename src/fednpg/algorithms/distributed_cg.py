"""FedNPG without its matrices: the server runs conjugate gradients, and agents return H_i v."""

from typing import TYPE_CHECKING

from fednpg.aggregation.layout import Nothing
from fednpg.algorithms.base import Algorithm, Ask, Pooled, Proposal, Shared
from fednpg.arrays import Array
from fednpg.learning.conjugate_gradients import Solving, solve

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate


class DistributedCG(Algorithm[Array, Array, Nothing, Nothing, Nothing]):
    """Natural policy gradient, with an exchange for each step of conjugate gradients."""

    Options = Solving
    options: Solving

    def contribute(
        self, state: Nothing, shared: Shared[Nothing], problem: "Surrogate", agent: int
    ) -> tuple[Nothing, Array]:
        return state, problem.gradient

    def answer(
        self, state: Nothing, shared: Shared[Nothing], problem: "Surrogate", question: Array
    ) -> Array:
        return problem.fisher(question)

    def combine(
        self, state: Nothing, shared: Shared[Nothing], terms: Pooled[Array], ask: Ask
    ) -> tuple[Nothing, Proposal[Array]]:
        def product(vector: Array) -> Array:
            return ask(vector).mean

        gradient = terms.mean
        direction = solve(product, gradient, self.options.damping, self.options.cg_steps)
        return state, Proposal(direction, float(gradient @ direction))
