"""FedNPG without its matrices: the server runs conjugate gradients, and agents return H_i v."""

from typing import TYPE_CHECKING

from fednpg.aggregation.layout import Layout, Nothing
from fednpg.algorithms.base import Ask, Direct, Pooled, Proposal, Shared, Vector
from fednpg.arrays import Array
from fednpg.learning.conjugate_gradients import solve

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate


class DistributedCG(Direct[Vector, Nothing]):
    agent_state = Nothing()

    def uplink(self, iteration: int) -> Layout[Vector]:
        return self.downlink(iteration)

    def contribute(
        self, state: Nothing, shared: Shared[Nothing], problem: "Surrogate", agent: int
    ) -> tuple[Nothing, Vector]:
        return state, Vector(problem.gradient)

    def answer(
        self, state: Nothing, shared: Shared[Nothing], problem: "Surrogate", question: Array
    ) -> Array:
        return problem.fisher(question)

    def combine(
        self, state: Nothing, shared: Shared[Nothing], terms: Pooled[Vector], ask: Ask
    ) -> tuple[Nothing, Proposal[Vector]]:
        gradient, learning = terms.mean.values, self.learning
        direction = solve(lambda v: ask(v).mean, gradient, learning.damping, learning.cg_steps)
        return state, Proposal(Vector(direction), float(gradient @ direction))
