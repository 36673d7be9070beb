"""An environment that does not follow its seed, or whose mask goes unused, is named."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from toys import Counter, Global, Target, Unrepeatable
from worlds import Quiz, Quizzes

import fednpg
from fednpg.envs.checking import FIXED_SEED, UNREPEATABLE, UNUSED_MASK, checked_env
from fednpg.envs.making import Source


class FixesGymnasiumsSeed(Target):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42)


class FixesTheGlobalSeed(Global):
    def reset(self, *, seed=None, options=None):
        np.random.seed(42)
        super().reset(seed=seed)
        return np.random.uniform(size=2), {}


class SeedsItselfOnce(Target):
    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng(42)

    def observe(self):
        self.x = self.own.uniform()
        return np.array([self.x, 7.0])


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        *((make, None) for make in (Target, Counter, Global, lambda: gym.make("FrozenLake-v1"))),
        *((make, FIXED_SEED) for make in (FixesGymnasiumsSeed, FixesTheGlobalSeed)),
        *((make, UNREPEATABLE) for make in (Unrepeatable, SeedsItselfOnce)),
    ],
)
def test_the_check_finds_what_is_wrong_with_its_seeding(make, fault):
    assert checked_env(make(), 0, 0)[1].fault == fault


def test_the_run_says_so_once_at_its_start_and_once_at_a_resume(train, caplog):
    envs = [FixesGymnasiumsSeed, Target, FixesGymnasiumsSeed]
    fednpg.resume(train(envs, agents=3).path, env=envs, iterations=5, progress=False)
    assert caplog.messages == [f"agents 0, 2: {FIXED_SEED}"] * 2


class MasksFromInfo(gym.Wrapper):
    """This is what the warning asks for."""

    def reset(self, **arguments):
        observation, self.info = self.env.reset(**arguments)
        return observation, self.info

    def step(self, action):
        *answer, self.info = self.env.step(action)
        return *answer, self.info

    def action_masks(self):
        return self.info["action_mask"]


def test_a_mask_that_only_info_holds_is_named_once(train, caplog):
    train("Taxi", iterations=2, eval_every=1, eval_episodes=1)
    assert caplog.messages == [f"agents 0, 1: {UNUSED_MASK}"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: MasksFromInfo(Quiz(3, mask="info")),
        partial(Quiz, 3, mask="observation"),
        partial(Quizzes, mask="info"),
    ],
)
def test_a_mask_that_is_used_is_not_named(make):
    _, check = checked_env(Source(make, {}).make(0), 0, 0)
    assert check.spaces.masked
    assert check.fault is None
