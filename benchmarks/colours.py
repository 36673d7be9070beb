"""Pictures of 40 × 40 colour pixels, with both learners at their defaults. Use an idle machine.

The peer is Stable-Baselines3's PPO with its CNN. A pace leaves start-up out. A return is the mean
of 100 episodes with deterministic actions. We are scored at the peer's steps, and at twice that.

    pip install stable-baselines3
    python benchmarks/colours.py
"""

import time
from statistics import mean
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np
from commands import pace
from studies import SEEDS
from tables import listed, write_table

import fednpg

STEPS, BATCH = 40_960, 8 * 512
CELLS, SIDE = 8, 5
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


class Chase(gym.Env):
    """A red square is paid for each step towards a green one, and for reaching it."""

    observation_space = gym.spaces.Box(0, 255, (CELLS * SIDE, CELLS * SIDE, 3), np.uint8)
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(CELLS**2, 3, replace=False)
        self.places, self.time = np.column_stack(np.divmod(cells, CELLS)), 0
        return self._picture(), {}

    def step(self, action):
        before, self.time = self._distance(), self.time + 1
        self.places[0] = np.clip(self.places[0] + MOVES[action], 0, CELLS - 1)
        reached = self._distance() == 0
        reward = 0.1 * (before - self._distance()) + reached
        return self._picture(), float(reward), reached, self.time >= 30, {}

    def _distance(self):
        return int(np.abs(self.places[0] - self.places[1]).sum())

    def _picture(self):
        """A blue square means nothing."""
        picture = np.zeros(self.observation_space.shape, np.uint8)
        for colour, (row, column) in enumerate(SIDE * self.places):
            picture[row : row + SIDE, column : column + SIDE, colour] = 255
        return picture


def score(policy):
    env, total, episodes = Chase(), 0.0, range(10_000, 10_100)
    for seed in episodes:
        (observation, _), over = env.reset(seed=seed), ()
        while not any(over):
            action, _ = policy.predict(observation, deterministic=True)
            observation, reward, *over, _ = env.step(int(action))
            total += reward
    return total / len(episodes)


def peer(seed):
    from stable_baselines3 import PPO

    model, began = PPO("CnnPolicy", Chase(), seed=seed), time.perf_counter()
    model.learn(STEPS)
    return STEPS / (time.perf_counter() - began), score(model)


def ours(seed):
    with TemporaryDirectory() as out:
        run = fednpg.train(Chase, seed=seed, out=out, iterations=STEPS // BATCH, progress=False)
        speed, early = pace(run.metrics), score(run.policy)
        run = fednpg.resume(out, env=Chase, iterations=2 * STEPS // BATCH, progress=False)
        return speed, early, score(run.policy)


if __name__ == "__main__":
    rounds = [(*peer(seed), *ours(seed)) for seed in SEEDS]
    names = "peer_pace", "peer_return", "pace", "return_at_its_steps", "return_at_twice_that"
    columns = zip(names, zip(*rounds, strict=True), strict=True)
    write_table(
        "colours",
        [{"figure": name, "mean": f"{mean(it):.4g}", "seeds": listed(it)} for name, it in columns],
    )
