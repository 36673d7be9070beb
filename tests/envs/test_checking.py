"""An environment that does not follow its seed is named, at the start and at a resume."""

import gymnasium as gym
import numpy as np
import pytest
from toys import Counter, Global, Target, Unrepeatable

import fednpg
from fednpg.envs.checking import FIXED_SEED, UNREPEATABLE, checked_env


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
