"""Two tiny tasks with known best policies, on which algorithms are checked."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from fednpg.errors import InputError


class Aim(gym.Env[Any, Any]):
    """A continuous task, in which the best action is half of the observation."""

    observation_space = Box(-1, 1, (1,))
    action_space = observation_space
    episode_steps = 5

    def __init__(self, reward: Callable[[float], float] = lambda miss: -(miss**2)) -> None:
        """`reward` takes the difference between the action and the best one."""
        self._reward = reward
        self._time = 0
        self._observation = np.zeros(1, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        miss = float(action[0] - self._observation[0] / 2)
        self._time += 1
        terminated = self._time == self.episode_steps
        return self._observe(), self._reward(miss), terminated, False, {}

    def _observe(self) -> Any:
        self._observation = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._observation


class Echo(gym.Env[Any, Any]):
    """A discrete task of one step, in which the best action is the observation.

    The action after that one is illegal, and raises an error.
    """

    observation_space = Discrete(3)
    action_space = observation_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._observation = int(self.np_random.integers(3))
        return self._observation, {}

    @staticmethod
    def legal_actions(observation: int) -> list[bool]:
        """Say of each action whether it is legal at this observation."""
        illegal = (observation + 1) % 3
        return [action != illegal for action in range(3)]

    def action_masks(self) -> list[bool]:
        """Say of each action whether it is legal now."""
        return self.legal_actions(self._observation)

    def step(self, action: Any) -> Any:
        if not self.action_masks()[action]:
            raise InputError("an illegal action was taken")
        return self._observation, float(action == self._observation), True, False, {}
