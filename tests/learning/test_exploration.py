"""The action penalty, the entropy bonus, and the notice of bounds that are far too wide."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from federations import Federation, surrogate
from gymnasium.spaces import Box, Discrete
from toys import Aimed, Target

from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.learning.exploration import bonuses
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import Spaces

SAMPLES = 200_000


def gradient_of_the_bonus(action_space, parameters, legal=None):
    """Give the bonus's gradient for a policy that is only biases, with no other advantage."""
    spaces = Spaces(Box(-1, 1, (1,)), action_space)
    learning = Learning(hidden=(), action_penalty=1, entropy=1)
    network = PolicyNetwork.build(spaces, learning)
    parameters = np.r_[np.zeros(network.width), parameters].astype("f")
    inputs = np.zeros((SAMPLES, 1), "f")
    legal = np.zeros((0, 0), bool) if legal is None else np.tile(legal, (SAMPLES, 1))
    noise = network.noise(parameters, SAMPLES, np.random.default_rng(0))
    if legal.size:
        network.forbid(noise, legal)
    choices = network.mode(network.outputs(parameters, inputs) + noise).astype("f")
    zeros = np.zeros(SAMPLES)
    batch = Batch(observations=inputs, choices=choices, rewards=zeros, legal=legal, ends=zeros > 0)
    added = bonuses(network, parameters, batch, spaces.action_map.draw_bounds, learning, 1)
    gradient = surrogate(network, parameters, inputs, choices, added, legal).gradient
    return gradient[network.width :]


@pytest.mark.parametrize(("mean", "expected"), [(0, 0), (1, -0.5), (3, -1), (-3, 1)])
def test_the_penalty_pulls_a_mean_back_by_the_share_of_its_draws_that_are_clipped(mean, expected):
    std = 0.1
    slope, _ = gradient_of_the_bonus(Box(-1, 1, (1,)), [mean, np.log(std)])
    assert slope * std == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("legal", [None, np.array([True, True, False])])
def test_the_bonus_has_the_gradient_of_the_entropy_over_the_legal_options(legal):
    logits = np.array([1.0, -1.0, 0.5])
    chances = np.exp(logits) * (True if legal is None else legal)
    chances /= chances.sum()
    surprise = -np.log(chances + 1e-300)
    expected = chances * (surprise - chances @ surprise)
    assert gradient_of_the_bonus(Discrete(3), logits, legal) == pytest.approx(expected, abs=0.005)


class Dose(Aimed):
    """The best action is about 1, within bounds of 0 and `most`."""

    def __init__(self, most):
        super().__init__(aim=1.0)
        self.action_space = Box(0, most, (1,))


def test_a_small_dose_in_wide_bounds_is_learned():
    federation = Federation(partial(Dose, 30), steps=256, gamma=0)
    federation.iterate(80)
    dose, _ = federation.server.policy().predict(np.array([0.0, 7.0]))
    assert dose[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("env", "named"), [(partial(Dose, 10_000), 2), (Target, 0)])
def test_each_agent_names_once_an_action_that_keeps_to_a_narrow_band_at_a_bound(caplog, env, named):
    Federation(env, steps=256, gamma=0, delta=0.1, std_rate=1).iterate(60)
    assert sum("action 0 keeps to a narrow band" in text for text in caplog.messages) == named


class Patience(gym.Env):
    """The first action takes 0.5 at once, or 1 at the last of 50 steps."""

    observation_space = Box(0, 50, (2,), np.float64)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = self.waiting = 0
        return np.zeros(2), {}

    def step(self, action):
        self.clock += 1
        if self.clock == 1:
            self.waiting = int(action)
        reward = (self.clock == 1) * 0.5 * (1 - self.waiting) + (self.clock == 50) * self.waiting
        return np.array([self.clock, self.waiting], float), reward, self.clock == 50, False, {}


@pytest.mark.slow
def test_a_late_reward_is_preferred_to_a_smaller_one_at_once(train):
    sizes = {"agents": 4, "steps": 512, "hidden": (64, 64), "critic_hidden": (64, 64)}
    run = train(lambda: gym.wrappers.TimeLimit(Patience(), 50), iterations=40, **sizes)
    assert run.policy.predict(np.zeros(2))[0] == 1
