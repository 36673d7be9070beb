"""Small plants with a controller, a cost or an interlock, whose best policy is known."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class Tank(gym.Env):
    """A level that leaks and is disturbed, and a pump. The best flow undoes the level's error.

    The pump's usual flow is 1, in a range from 0 to `most`.
    """

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, most=1000.0, steps=20):
        self.action_space = Box(0, most, (1,), np.float64)
        self.steps = steps
        self.returns = []  # of every episode, whoever acted in it

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = self.total = 0
        self.level = self.np_random.uniform(-0.3, 0.3)
        return np.array([self.level]), {}

    def step(self, action):
        self.clock += 1
        self.level += float(action[0]) - 1 + 0.1 * self.np_random.normal()
        reward = -(self.level**2)
        self.total += reward
        if self.clock == self.steps:
            self.returns.append(self.total)
        return np.array([self.level]), reward, False, self.clock == self.steps, {}


def tank(**arguments):
    return Tank(**arguments)


def sluggish(observation):
    """A controller with a fifth of the best gain. An episode costs about 0.6, and at best 0.2."""
    return 1 - 0.2 * observation


class Integrating:
    """A controller with a state."""

    def reset(self):
        self.integral = 0.0

    def predict(self, observation):
        self.integral += observation
        return 1 - 0.2 * observation - 0.01 * self.integral


class Throttle(gym.Env):
    """It pays the action, and costs its square if it is positive. Episodes have 10 steps.

    An interlock holds the action under `cap`, and says so.
    """

    observation_space = Box(-1, 1, (1,), np.float64)
    action_space = Box(-1, 1, (1,))

    def __init__(self, cap=None, wear=1.0):
        self.cap, self.wear = cap, wear

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.np_random.uniform(-1, 1, 1), {}

    def step(self, action):
        self.clock += 1
        applied = action if self.cap is None else np.minimum(action, self.cap)
        info = {"wear": self.wear * max(float(applied[0]), 0) ** 2}
        if self.cap is not None:
            info["applied_action"] = applied
        return self.np_random.uniform(-1, 1, 1), float(applied[0]), False, self.clock == 10, info


def throttle(**arguments):
    return Throttle(**arguments)


def gentle(observation):
    return np.array([0.2])
