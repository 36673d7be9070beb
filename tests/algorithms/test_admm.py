"""ADMM on a fixed quadratic, where the answer is (ΣH)⁻¹Σg."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from fednpg.algorithms.admm import ADMM, POOR, LocalSolution
from fednpg.algorithms.base import Pooled, Sent
from fednpg.config import Learning
from fednpg.learning.conjugate_gradients import solve

N, D, RHO = 8, 6, 1.0


class Problem:
    share = 1.0

    def __init__(self, fisher, gradient):
        self.fisher, self.gradient = fisher.dot, gradient
        self.solve = partial(solve, self.fisher)


class Quadratic:
    def __init__(self, samples=(1,) * N, mean_gradient=False):
        random = np.random.default_rng(0)
        factors = random.normal(size=(N, 10, D))
        self.fishers = factors.transpose(0, 2, 1) @ factors / 10
        self.gradients, self.samples = random.normal(size=(N, D)), samples
        learning = Learning(agents=N, rho=RHO, damping=0, cg_steps=50, mean_gradient=mean_gradient)
        self.admm = ADMM(learning, SimpleNamespace(share=1.0, size=D))
        self.shared = SimpleNamespace(share=1.0, carried=self.admm.carried)
        self.states, self.balance = [self.admm.agent_state] * N, self.admm.server_state
        self.exchanges = 0

    def iterate(self, drawn):
        admm, shared, sent = self.admm, self.shared, {}
        weights = [self.samples[agent] for agent in drawn]
        problems = {agent: Problem(self.fishers[agent], self.gradients[agent]) for agent in drawn}

        def mean(vectors):
            return np.dot(weights, vectors) / sum(weights)

        def ask(question, fisher=False):
            self.exchanges += 1
            if fisher:
                return Pooled(mean([it.fisher(question) for it in problems.values()]), sum(weights))
            for agent, problem in problems.items():
                answer = admm.answer(self.states[agent], shared, problem, question)
                sent[agent] = Sent(sent[agent].term, answer)
            return Pooled(mean([it.answer for it in sent.values()]), sum(weights))

        for agent, problem in problems.items():
            sent[agent] = Sent(admm.contribute(self.states[agent], shared, problem, agent)[1])
        terms = LocalSolution(*map(mean, zip(*(it.term for it in sent.values()), strict=True)))
        self.balance, proposal = admm.combine(
            self.balance, shared, Pooled(terms, sum(weights)), ask
        )
        for agent in drawn:
            self.states[agent] = admm.settle(self.states[agent], sent[agent], proposal.broadcast)
        direction, shared.carried = admm.direction(shared, proposal.broadcast)
        return direction

    def dual_sum(self):
        return np.abs(np.dot(self.samples, [state.dual for state in self.states])).max()

    def answer(self, agents=slice(None)):
        weights = np.array(self.samples)[agents]
        fisher = np.tensordot(weights, self.fishers[agents], 1)
        return np.linalg.solve(fisher, weights @ self.gradients[agents])


@pytest.mark.parametrize(
    ("drawn", "mean_gradient"), [(8, True), (8, False), (6, False), (4, False)]
)
@pytest.mark.parametrize("samples", [(1,) * N, range(1, N + 1)])
def test_it_converges_to_the_pooled_direction_and_the_duals_sum_to_zero(
    drawn, samples, mean_gradient
):
    quadratic, random = Quadratic(samples, mean_gradient), np.random.default_rng(1)
    for _ in range(300):
        direction = quadratic.iterate(sorted(random.choice(N, drawn, replace=False)))
        assert quadratic.dual_sum() < 1e-4
    np.testing.assert_allclose(direction, quadratic.answer(), atol=1e-5)


@pytest.mark.parametrize(
    ("drawn", "samples", "within"),
    [(6, (1,) * N, 0.1), (4, (1,) * N, 0.1), (6, range(1, N + 1), 0.1), (4, range(1, N + 1), 0.25)],
)
def test_with_the_mean_gradient_of_some_the_mean_of_its_iterates_is_near_the_pooled_direction(
    drawn, samples, within
):
    """That gradient is a sample, so the iterates never settle.

    Their mean keeps a bias, since each iterate leans towards the agents that were drawn for it.
    It is largest when a few agents have most of the samples.
    """
    quadratic, random, directions = Quadratic(samples, True), np.random.default_rng(1), []
    for _ in range(1000):
        directions.append(quadratic.iterate(sorted(random.choice(N, drawn, replace=False))))
        assert quadratic.dual_sum() < 1e-4
    answer = quadratic.answer()
    miss = np.mean(directions[100:], axis=0) - answer
    assert np.linalg.norm(miss) < within * np.linalg.norm(answer)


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
    quadratic.balance = quadratic.admm.server_state
    quadratic.states = [quadratic.admm.restarted(state) for state in quadratic.states]
    for _ in range(200):
        direction = quadratic.iterate(range(1, N))
        assert quadratic.dual_sum() < 1e-4
    np.testing.assert_allclose(direction, quadratic.answer(slice(1, None)), atol=1e-5)


def test_a_poor_direction_gives_way_to_the_pooled_one_and_no_dual_moves():
    quadratic = Quadratic(mean_gradient=True)
    quadratic.iterate(range(N))
    # Each agent now sees curvature along one coordinate alone, so every y_i overshoots in the rest.
    quadratic.fishers = np.array([np.diag(1000 * np.eye(D)[agent % D]) for agent in range(N)])
    duals = np.array(quadratic.states)
    quadratic.balance = quadratic.admm.measured(quadratic.balance, 2 * POOR)
    for _ in range(2):  # the second is checked without a new measure
        np.testing.assert_allclose(quadratic.iterate(range(N)), quadratic.answer(), rtol=1e-5)
        quadratic.balance = quadratic.admm.measured(quadratic.balance, 1.0)
    np.testing.assert_array_equal(quadratic.states, duals)


def test_a_sound_direction_costs_one_more_exchange_only_after_a_poor_measure():
    quadratic, twin = Quadratic(mean_gradient=True), Quadratic(mean_gradient=True)
    quadratic.balance = quadratic.admm.measured(quadratic.balance, 2 * POOR)
    for _ in range(3):
        np.testing.assert_array_equal(quadratic.iterate(range(N)), twin.iterate(range(N)))
    assert (quadratic.exchanges, twin.exchanges) == (4, 3)
