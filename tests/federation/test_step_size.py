"""The size of a step, and the ladder that finds it."""

import gymnasium as gym
import numpy as np
import pytest
from federations import Federation
from toys import CALM, Target, error_on_target

import fednpg
from fednpg.config import Settings
from fednpg.federation.step_size import MARGIN, Effects, choose, multiples

DELTA = 0.05


def chosen(kl, gain=lambda size: size, **settings):
    """The step, and how many exchanges it took."""
    asked = []

    def probe(size, aim):
        asked.append(sizes := size * multiples(bool(aim)))
        return Effects.of(gain(sizes), kl(sizes))

    return choose(Settings(delta=DELTA, **settings), 1, 1.0, probe), len(asked)


@pytest.mark.parametrize("curvature", [0.2, 1.0, 3.0, 30.0])
def test_one_exchange_meets_the_radius_though_the_curvature_is_misjudged(curvature):
    def kl(size):
        return np.expm1(size * curvature**0.5) - size * curvature**0.5

    step, exchanges = chosen(kl, lambda size: size - size**2 / 4)
    assert (exchanges, step.kl) == (1, pytest.approx(MARGIN * DELTA))
    assert kl(step.size) == pytest.approx(step.kl, rel=0.03)
    assert step.gain == pytest.approx(step.size - step.size**2 / 4)


@pytest.mark.parametrize("kl", [lambda it: 1e-6 * it**2, lambda it: 1e5 * it**2, lambda it: it**6])
def test_a_kl_beyond_the_ladder_or_far_from_quadratic_is_measured_again(kl):
    step, exchanges = chosen(kl)
    assert exchanges > 1
    assert kl(step.size) == pytest.approx(MARGIN * DELTA, rel=0.03)


def test_the_line_search_shortens_a_step_until_it_gains():
    step, exchanges = chosen(lambda it: it**2 / 2, lambda it: it * (0.2 - it))
    assert (0.16 < step.size < 0.2, step.gain > 0, exchanges) == (True, True, 1)


class Guessing(fednpg.Algorithm):
    def contribute(self, state, shared, problem, agent):
        return state, problem.gradient

    def combine(self, state, shared, terms, ask):
        return state, fednpg.Proposal(terms.mean, 1e6)


def test_a_poor_guess_at_the_curvature_still_meets_the_radius():
    federation = Federation(algo=Guessing)
    assert federation.iterate(1)[0].step.kl == pytest.approx(
        MARGIN * federation.settings.delta, 0.01
    )


class TrippedOnce(Target):
    """It pays a revenue of 100 beside the cost of its error, and its first step terminates."""

    def __init__(self):
        super().__init__(length=10**6)
        self.tripped = False

    def step(self, action):
        observation, reward, *_, info = super().step(action)
        terminated = not self.tripped
        self.tripped = True
        return observation, 100 + reward, terminated, False, info


def test_learning_goes_on_after_a_trip_under_a_large_revenue():
    federation = Federation(TrippedOnce, steps=256, **CALM)
    federation.iterate(30)
    assert error_on_target(federation.server.policy()) < 0.08


@pytest.mark.parametrize("critic", ["shared", "own"])
def test_an_offset_in_the_rewards_of_an_endless_task_shortens_no_step(critic):
    def make():
        return gym.wrappers.TransformReward(Target(length=10**6), lambda it: it + 1000)

    outcomes = Federation(make, critic=critic, steps=256).iterate(4)
    assert min(it.step.kl for it in outcomes) > 0.01


@pytest.mark.slow
def test_a_solved_task_stays_solved(tmp_path):
    run = fednpg.train("CartPole-v1", out=tmp_path, iterations=60, eval_every=2, progress=False)
    assert np.median([it.eval_return for it in run.metrics[39::2]]) > 475
