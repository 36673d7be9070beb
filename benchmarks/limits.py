"""Speed limits on MuJoCo, as Safety-Gymnasium has them: a step above the speed costs 1.

The return and the cost are means over the last training episodes, as OmniSafe's are.
Name the tasks, or none for all:

    python benchmarks/limits.py Hopper-v5
"""

import sys
from functools import partial
from statistics import fmean

import gymnasium as gym
from one_process import Federation
from studies import SEEDS
from tables import listed, merge_table

from fednpg.engines.processes import prepare_this_process

SPEEDS = {"Hopper-v5": 0.7402, "Walker2d-v5": 2.3415, "HalfCheetah-v5": 3.2096}
LIMIT = 25


class Speeding(gym.Wrapper):
    def __init__(self, task):
        super().__init__(gym.make(task))
        self.speed = SPEEDS[task]

    def step(self, action):
        *answer, info = self.env.step(action)
        return *answer, {"cost": float(info["x_velocity"] > self.speed)}


def trained(task, seed):
    """The return and the cost at the end of a run at the defaults, which has a million steps."""
    run = Federation([partial(Speeding, task)] * 8, seed=seed, limit={"cost": LIMIT}).trained()
    returns = [outcome.mean_return for outcome in run.outcomes[-20:] if outcome.episodes]
    return fmean(returns), fmean(standing.costs["cost"].mean for standing in run.standings())


if __name__ == "__main__":
    prepare_this_process()
    for task in sys.argv[1:] or SPEEDS:
        returns, costs = zip(*(trained(task, seed) for seed in SEEDS), strict=True)
        row = {"env": task, "returns": listed(returns), "costs": listed(costs)}
        merge_table("limits", [row], key=("env",))
