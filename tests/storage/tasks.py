"""Environments that the stored runs name. Their spaces and names must stay as they are."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box


class Board(gym.Env):
    """One cell is lit, and the best action follows its column.

    A window of 4 with a stride of 2 leaves out the last row and column of a side of 13.
    """

    observation_space = Box(0, 255, (13, 13, 1), np.uint8)
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, self.column = self.np_random.integers(13, size=2)
        self.picture = np.zeros((13, 13, 1), np.uint8)
        self.picture[row, self.column] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, -abs(action[0] - (self.column - 6) / 6), True, False, {}


class Drift(FuncEnv):
    """Push a point to the origin."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-1, 1, (2,))
    max_episode_steps = 10

    def initial(self, rng, params=None):
        return jax.random.normal(rng, (2,))

    def transition(self, state, action, rng, params=None):
        return state + 0.2 * action

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return -jnp.sum(next_state**2)

    def terminal(self, state, rng, params=None):
        return jnp.asarray(False)


class Pair:
    """A world of two players, each of which has a cart of its own."""

    possible_agents = ("left", "right")

    def __init__(self):
        self.carts = {name: gym.make("CartPole-v1") for name in self.possible_agents}

    def observation_space(self, name):
        return self.carts[name].observation_space

    def action_space(self, name):
        return self.carts[name].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = np.random.default_rng(seed).integers(2**31, size=2).tolist()
        starts = {name: self.carts[name].reset(seed=seeds.pop()) for name in self.agents}
        return tuple({name: start[part] for name, start in starts.items()} for part in range(2))

    def step(self, actions):
        steps = {name: self.carts[name].step(action) for name, action in actions.items()}
        self.agents = [name for name, step in steps.items() if not any(step[2:4])]
        return tuple({name: step[part] for name, step in steps.items()} for part in range(5))

    def close(self):
        pass


def braking(observation):
    """A controller of Pendulum-v1."""
    return np.clip([-0.5 * observation[2]], -2, 2)
