"""FedNPG without its matrices: the server runs conjugate gradients, and agents return H_i v."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fednpg.algorithms.base import Algorithm, Ask, Nothing, Proposal, Reply, Shared, Vector, pooled
from fednpg.arrays import Array
from fednpg.learning.conjugate_gradients import solve

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate


class DistributedCG(Algorithm):
    def contribute(
        self, state: Nothing, shared: Shared, problem: "Surrogate", agent: int
    ) -> tuple[Nothing, Vector]:
        return state, Vector(problem.gradient)

    def answer(self, problem: "Surrogate", question: Array) -> Array:
        return problem.fisher(question)

    def combine(
        self, state: Nothing, shared: Shared, replies: Sequence[Reply], ask: Ask
    ) -> Proposal:
        def product(vector: Array) -> Array:
            return pooled(ask(vector), "values")

        gradient = pooled(replies, "values")
        direction = solve(product, gradient, self.learning.damping, self.learning.cg_steps)
        return Proposal(Vector(direction), float(gradient @ direction))
