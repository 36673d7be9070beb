"""ADMM on a fixed quadratic, where the answer is (ΣH)⁻¹Σg."""

from types import SimpleNamespace

import numpy as np
import pytest

from fednpg.algorithms.admm import ADMM
from fednpg.algorithms.base import Reply
from fednpg.config import Learning

N, D, RHO = 8, 6, 1.0


class Quadratic:
    def __init__(self, samples=(1,) * N):
        random = np.random.default_rng(0)
        factors = random.normal(size=(N, 10, D))
        self.fishers = factors.transpose(0, 2, 1) @ factors / 10
        self.gradients, self.samples = random.normal(size=(N, D)), samples
        learning = Learning(agents=N, rho=RHO, damping=0, cg_steps=50)
        self.admm = ADMM(learning, SimpleNamespace(size=D))
        self.states = [self.admm.initial_agent_state()] * N
        self.ledger = self.admm.initial_server_state()
        self.shared = SimpleNamespace(carried=self.admm.initial_carried())

    def iterate(self, drawn):
        admm, replies = self.admm, []
        for agent in drawn:
            product = self.fishers[agent].dot
            problem = SimpleNamespace(
                gradient=self.gradients[agent], linearised=lambda p=product: p
            )
            _, message = admm.contribute(self.states[agent], self.shared, problem, agent)
            replies.append(Reply(agent, self.samples[agent], message))
        broadcast = admm.combine(self.ledger, self.shared, replies, None).broadcast
        self.ledger = admm.record(self.ledger, replies, broadcast)
        for it in replies:
            self.states[it.agent] = admm.settle(self.states[it.agent], it.message, broadcast)
        direction, self.shared.carried = admm.direction(self.shared, broadcast)
        return direction

    def dual_sum(self):
        return np.abs(np.dot(self.samples, [state.dual for state in self.states])).max()

    def answer(self, agents=slice(None)):
        weights = np.array(self.samples)[agents]
        fisher = np.tensordot(weights, self.fishers[agents], 1)
        return np.linalg.solve(fisher, weights @ self.gradients[agents])


@pytest.mark.parametrize("drawn", [8, 6, 4])
@pytest.mark.parametrize("samples", [(1,) * N, range(1, N + 1)])
def test_it_converges_to_the_pooled_direction_and_the_duals_sum_to_zero(drawn, samples):
    quadratic, random = Quadratic(samples), np.random.default_rng(1)
    for _ in range(300):
        direction = quadratic.iterate(sorted(random.choice(N, drawn, replace=False)))
        assert quadratic.dual_sum() < 1e-4
    np.testing.assert_allclose(direction, quadratic.answer(), atol=1e-5)


def test_with_all_agents_its_iterates_are_those_of_algorithm_1():
    quadratic = Quadratic()
    y, local, duals = np.zeros(D), np.zeros((N, D)), np.zeros((N, D))
    for _ in range(20):
        for i, (h, g) in enumerate(zip(quadratic.fishers, quadratic.gradients, strict=True)):
            duals[i] = duals[i] + RHO * (local[i] - y)  # 6
            local[i] = np.linalg.inv(h + RHO * np.eye(D)) @ (g - duals[i] + RHO * y)  # 8
        y = local.mean(axis=0)  # 12
        np.testing.assert_allclose(quadratic.iterate(range(N)), y, atol=1e-6)


def test_after_an_agent_leaves_for_good_it_converges_to_the_answer_of_the_rest():
    quadratic = Quadratic()
    for _ in range(20):
        quadratic.iterate(range(N))
    quadratic.ledger = quadratic.admm.forget(quadratic.ledger, [0])
    quadratic.states[0] = quadratic.admm.initial_agent_state()
    for _ in range(200):
        direction = quadratic.iterate(range(1, N))
        assert quadratic.dual_sum() < 1e-4
    np.testing.assert_allclose(direction, quadratic.answer(slice(1, None)), atol=1e-5)
