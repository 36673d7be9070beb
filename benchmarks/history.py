"""Pendulum and CartPole without their velocities, with and without `--history`.

All else is at its default. A return is the mean of 100 episodes with deterministic actions.

    python benchmarks/history.py
"""

from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import gymnasium as gym
from studies import SEEDS
from tables import listed, merge_table

import fednpg

STEPS = 196_608  # 48 iterations of eight agents
POSITIONS = {"Pendulum-v1": [0, 1], "CartPole-v1": [0, 2]}
CASES = ((8, 2), (8, 0), (2, 2))  # agents, and history


def without_velocities(task):
    env, kept = gym.make(task), POSITIONS[task]
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return gym.wrappers.TransformObservation(env, lambda it: it[kept], space)


def score(task, agents, history, seed):
    env, iterations = partial(without_velocities, task), STEPS // (512 * agents)
    settings = {"agents": agents, "history": history, "seed": seed, "iterations": iterations}
    with TemporaryDirectory() as folder:
        run = fednpg.train(env, out=Path(folder, "run"), workers=1, progress=False, **settings)
        return fednpg.evaluate(run.policy, env=env, episodes=100).return_mean


def row(task, agents, history):
    returns = [score(task, agents, history, seed) for seed in SEEDS]
    case = {"task": task, "agents": agents, "history": history, "steps": STEPS}
    return case | {"return": round(mean(returns), 1), "returns": listed(returns)}


if __name__ == "__main__":
    for case, task in product(CASES, POSITIONS):
        merge_table("history", [row(task, *case)], key=("task", "agents", "history"))
