"""Tic-tac-toe as a PettingZoo world for self-play, and against a random player for a score."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

LINES = np.array(
    [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]
)
BOARD = Box(0, 1, (18,), np.float64)  # the player's own marks, and then the other's


class SelfPlay:
    """A win pays 1, and a loss −1. The player that waits for its turn has no legal action."""

    possible_agents = ("crosses", "noughts")

    def observation_space(self, name):
        return BOARD

    def action_space(self, name):
        return Discrete(9)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.marks = np.zeros((2, 9))
        self.turn = 0
        return self.observe()

    def step(self, actions):
        mover = self.possible_agents[self.turn]
        self.marks[self.turn, actions[mover]] = 1
        won = self.marks[self.turn, LINES].all(axis=1).any()
        over = bool(won or self.marks.sum() == 9)
        self.turn = 1 - self.turn
        rewards = {name: float(won) * (1 if name == mover else -1) for name in self.agents}
        terminated = dict.fromkeys(self.agents, over)
        truncated = dict.fromkeys(self.agents, False)
        self.agents = [] if over else self.agents
        observations, infos = self.observe()
        return observations, rewards, terminated, truncated, infos

    def observe(self):
        free = self.marks.sum(axis=0) == 0
        observations, infos = {}, {}
        for player, name in enumerate(self.possible_agents):
            observations[name] = self.marks[[player, 1 - player]].ravel()
            infos[name] = {"action_mask": np.int8(free & (player == self.turn))}
        return observations, infos

    def close(self):
        pass


class AgainstChance(gym.Env):
    """The policy takes a side at random, and the other side plays random legal moves."""

    observation_space = BOARD
    action_space = Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game = SelfPlay()
        self.side = self.game.possible_agents[self.np_random.integers(2)]
        self.game.reset()
        if self.side == "noughts":
            self.move(self.random_move())
        return self.game.observe()[0][self.side], {}

    def step(self, action):
        reward = self.move(action)
        if self.game.agents:
            reward = self.move(self.random_move())
        return self.game.observe()[0][self.side], reward, not self.game.agents, False, {}

    def move(self, cell):
        """Mark a cell for whoever has the turn, and give the policy's reward."""
        return self.game.step(dict.fromkeys(self.game.agents, cell))[1][self.side]

    def random_move(self):
        return self.np_random.choice(np.flatnonzero(self.action_masks()))

    def action_masks(self):
        return self.game.marks.sum(axis=0) == 0
