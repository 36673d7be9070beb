"""A run says so if its exploration noise drives the policy to give up, and only then."""

import gymnasium as gym
import numpy as np
import pytest
from federations import Federation
from gymnasium.spaces import Box
from toys import Match, Target

from fednpg.learning.exploration import WATCHED


class Valve(gym.Env):
    """Opening it by 0.1 pays 0.1, and any more is waste. Below zero it is shut."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.time += 1
        reward = self.np_random.normal(0.1, 0.3) - abs(max(action[0], 0) - 0.1)
        return self.np_random.random(1, np.float32), reward, self.time == 8, False, {}


class Far(Valve):
    """Its noise is as costly, but there is much more to gain."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -abs(action[0] - 0.9), *rest


def trained(env, caplog, **settings):
    """How often the run names the flag, and its policy."""
    run = Federation(env, gamma=0, steps=256, hidden=(32, 32), **settings)
    run.iterate(WATCHED + 5)
    said = sum("--log-std -2" in it for it in caplog.messages)
    return said, run.server.policy()


@pytest.mark.parametrize("settings", [{}, {"secure": True}, {"personal": True}], ids=str)
def test_a_policy_that_hides_from_its_noise_is_named_once(caplog, settings):
    said, policy = trained(Valve, caplog, **settings)
    assert (said, policy.predict(np.float32([0.5]))[0][0] < 0) == (1, True)


def test_the_advice_works_and_is_not_repeated(caplog):
    said, policy = trained(Valve, caplog, log_std=-2)
    assert said == 0
    assert policy.predict(np.float32([0.5]))[0][0] == pytest.approx(0.1, abs=0.07)


@pytest.mark.parametrize("env", [Far, Target, Match])
def test_nothing_is_said_where_the_noise_finds_more_than_it_costs(caplog, env):
    assert trained(env, caplog)[0] == 0
