"""Two tasks from other packages, as both fednpg and its peers take them."""

import gymnasium as gym
import numpy as np


class Breakout(gym.Wrapper):
    """MinAtar's (Young and Tian, 2019), with a time limit: a good policy may never lose."""

    def __init__(self):
        from minatar.gym import BaseEnv

        super().__init__(
            gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 1000)
        )


class Taxi(gym.Wrapper):
    """Gymnasium's, with the masks from its `info`."""

    def __init__(self):
        super().__init__(gym.make("Taxi-v4"))

    def action_masks(self):
        return np.asarray(self.unwrapped.action_mask(self.unwrapped.s), bool)
