"""What should change nothing. Each case trains twice on the same draws, and compares the actions.

That the split of the samples changes nothing is in federation/test_learning_as_one.py.
"""

import gymnasium as gym
import numpy as np
import pytest
from federations import Federation
from gymnasium.spaces import Box

SEEDS = range(3)
INPUTS = np.random.default_rng(0).uniform(-1, 1, (50, 2))
BEST = INPUTS @ (0.4, -0.3)


class Linear(gym.Env):
    """The best action is linear in two features. No action ends an episode.

    A third feature is constant. The arguments change only how features and rewards are written.
    """

    observation_space = Box(-np.inf, np.inf, (3,), np.float64)
    action_space = Box(-1, 1, (1,))

    def __init__(self, scale=1.0, offset=0.0, units=(1, 1), origins=(0, 0), constant=0.0):
        self.scale = scale
        self.offset = offset
        self.units = units
        self.origins = origins
        self.constant = constant

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 2)
        return self.shown(self.x), {}

    def step(self, action):
        reward = self.offset - self.scale * (action[0] - self.x @ (0.4, -0.3)) ** 2
        self.x = self.np_random.uniform(-1, 1, 2)
        return self.shown(self.x), reward, False, False, {}

    def shown(self, x):
        return np.append(x * self.units + self.origins, self.constant)


def actions(seed, iterations, sites=({},), **settings):
    """Train, and give the policy's actions at the first site. Agents take the sites in turn."""
    envs = [lambda site=site: gym.wrappers.TimeLimit(Linear(**site), 20) for site in sites]
    federation = Federation(envs, seed=seed, steps=256, agents=4, **settings)
    federation.iterate(iterations)
    observations = np.array([Linear(**sites[0]).shown(x) for x in INPUTS])
    return federation.server.policy().predict(observations)[0][:, 0]


def error(*arguments, **settings):
    return np.sqrt(np.mean((actions(*arguments, **settings) - BEST) ** 2))


@pytest.mark.parametrize("critic", ["shared", "own"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_rewards_scale_changes_no_action(seed, critic):
    scale = 10 ** np.random.default_rng(seed).uniform(-8, 8)
    plain = actions(seed, 3, critic=critic)
    scaled = actions(seed, 3, [{"scale": scale}], critic=critic)
    assert np.abs(plain).max() > 0.1
    assert scaled == pytest.approx(plain, abs=0.01)


CHANGES = {
    "an offset in the rewards": lambda random: [{"offset": random.choice([-1, 1]) * 1e4}],
    "the features' units": lambda random: [
        {"units": 10 ** random.uniform(-5, 5, 2), "origins": random.uniform(-1e3, 1e3, 2)}
    ],
    "a constant feature": lambda random: [{"constant": random.uniform(-1e4, 1e4)}],
    "a constant feature of each site": lambda random: [
        {"constant": value} for value in random.uniform(-1e4, 1e4, 4)
    ],
}


@pytest.fixture(scope="module")
def plain_error():
    return np.mean([error(seed, 25) for seed in SEEDS])


@pytest.mark.parametrize("change", CHANGES)
def test_as_much_is_learned_at_the_default_discount_after(change, plain_error):
    """The first batch comes before any normaliser or critic, so the paths differ."""
    errors = [error(seed, 25, CHANGES[change](np.random.default_rng(seed))) for seed in SEEDS]
    assert plain_error < 0.25 * BEST.std()
    assert np.mean(errors) < plain_error + 0.1 * BEST.std()
