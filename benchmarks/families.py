"""Tasks whose agents differ: in set points, in dynamics, or in a constant feature."""

import math
from functools import cache

import gymnasium as gym
import numpy as np
from scipy.ndimage import map_coordinates


class Rooms(gym.Env):
    """Four rooms in a row, each with a heater. `building` fixes their set points and gains."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (4,))
    # Each step, a room loses a tenth of its lead over the outside, and some to its neighbours.
    KEPT = 0.8 * np.eye(4) + 0.05 * (np.eye(4, k=1) + np.eye(4, k=-1) + np.diag([1, 0, 0, 1]))

    def __init__(self, building):
        random = np.random.default_rng(building)
        self.set_points, self.gains = random.uniform(18, 24, 4), random.uniform(1.2, 1.8, 4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform(16, 26, 4), self.np_random.uniform(0, 12)
        return np.append(self.inside, self.outside), {}

    def step(self, action):
        self.inside = self.KEPT @ self.inside + 0.1 * self.outside + self.gains * (action + 1)
        errors = self.inside - self.set_points
        return np.append(self.inside, self.outside), -(errors @ errors) / 4, False, False, {}

    def best(self, observation):
        """Go straight for the set points, as far as the heaters allow."""
        unheated = self.KEPT @ observation[:4] + 0.1 * observation[4]
        return ((self.set_points - unheated) / self.gains - 1).clip(-1, 1)


class Pendulum(gym.Env):
    """The task of Pendulum-v1, in plain Python for speed, and with a gain on its motor."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, gravity=10.0, motor=1.0):
        self.gravity, self.motor = gravity, motor

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle, self.speed = self.np_random.uniform(-1, 1, 2) * (math.pi, 1)
        return self.observe(), {}

    def step(self, action):
        torque, angle = float(action[0]), math.remainder(self.angle, math.tau)
        cost = angle**2 + 0.1 * self.speed**2 + 0.001 * torque**2
        push = 1.5 * self.gravity * math.sin(angle) + 3 * self.motor * torque
        self.speed = min(max(self.speed + 0.05 * push, -8), 8)
        self.angle += 0.05 * self.speed
        return self.observe(), -cost, False, False, {}

    def observe(self):
        return np.array([math.cos(self.angle), math.sin(self.angle), self.speed])

    def best(self, observation):
        """The torque that dynamic programming on a grid finds."""
        values = _pendulum_values(self.gravity, self.motor)
        angle = math.atan2(observation[1], observation[0])
        costs = _costs_to_go(values, angle, observation[2], self.gravity, self.motor)
        return TORQUES[[costs.argmin()]]


TORQUES = np.linspace(-2, 2, 9)
GRID = 161  # points over the angles, and as many over the speeds


def _costs_to_go(values, angle, speed, gravity, motor):
    """For each torque, along a last axis: this step's cost, and the value of where it leads."""
    cost = angle**2 + 0.1 * speed**2 + 0.001 * TORQUES**2
    speed = np.clip(speed + 0.05 * (1.5 * gravity * np.sin(angle) + 3 * motor * TORQUES), -8, 8)
    turns = (angle + 0.05 * speed + math.pi) / math.tau % 1
    place = np.array([turns, (speed + 8) / 16]) * (GRID - 1)
    return cost + map_coordinates(values, place, order=1, mode="nearest")


@cache
def _pendulum_values(gravity, motor):
    axes = np.linspace(-math.pi, math.pi, GRID), np.linspace(-8, 8, GRID)
    angles, speeds = (axis[..., None] for axis in np.meshgrid(*axes, indexing="ij"))
    values = np.zeros((GRID, GRID))
    for _ in range(150):
        values = _costs_to_go(values, angles, speeds, gravity, motor).min(axis=-1)
    return values


class Told(gym.ObservationWrapper):
    """The observation ends with a one-hot of the site."""

    def __init__(self, env, site, sites=4):
        super().__init__(env)
        self.one_hot = np.eye(sites)[site]
        width = env.observation_space.shape[0] + sites
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (width,), np.float64)

    def observation(self, observation):
        return np.concatenate([observation, self.one_hot])


class Paced(gym.Wrapper):
    """HalfCheetah, paid for keeping to a speed."""

    def __init__(self, speed):
        super().__init__(gym.make("HalfCheetah-v5", max_episode_steps=200))
        self.speed = speed

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        reward = info["reward_ctrl"] - abs(info["x_velocity"] - self.speed)
        return observation, reward, terminated, truncated, info


def rooms(building):
    return gym.wrappers.TimeLimit(Rooms(building), 32)


def pendulum(gravity, motor=1.0):
    return gym.wrappers.TimeLimit(Pendulum(gravity, motor), 200)


def told(factory, site):
    return Told(factory(), site)


def in_unit(factory, unit):
    """The same task, whose rewards are so many times as large."""
    return gym.wrappers.TransformReward(factory(), lambda reward: unit * reward)
