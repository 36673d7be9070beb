"""Training steps a second: fednpg, the peer and the limit, in turn. Run it on an idle machine.

Both learners have 8 environments of 512 steps, layers 64, 64, 10 CG steps and 10 critic epochs.
`shared` has the shared critic in place of those epochs.
The peer keeps its larger, and so faster, critic minibatch of 128. Its vector environment and thread
count are chosen by a first trial. The limit is a Gymnasium loop with random actions on every core.

Give the `src` folder of another release, and its defaults take a turn too.
"""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from commands import pace, trained
from tables import listed, write_table

from fednpg.engines.processes import cores

ENVS = ("Swimmer-v4", "Hopper-v4", "Humanoid-v4")
ROUNDS = 3
STEPS = 512
ITERATIONS = 21  # so that the timed ones hold a checkpoint


def bare_loop(env, seconds=2.0):
    task = gym.make(env)
    space = task.action_space
    actions = np.random.default_rng(0).uniform(space.low, space.high, (500, *space.shape))
    task.reset(seed=0)
    steps, began = 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < seconds:
        for action in actions:
            _, _, terminated, truncated, _ = task.step(action)
            if terminated or truncated:
                task.reset()
        steps += len(actions)
    return steps / spent


def peer_pace(env, processes, threads, iterations):
    import peer  # not at the top: the bare loop's processes import this file

    shape = {"n_steps": STEPS, "cg_max_steps": 10, "n_critic_updates": 10}
    model = peer.build(env, 0, processes=processes, threads=threads, **shape)
    batch = STEPS * peer.ENVIRONMENTS
    model.learn(batch)
    began = time.perf_counter()
    model.learn(iterations * batch, reset_num_timesteps=False)
    seconds = time.perf_counter() - began
    model.env.close()
    return iterations * batch / seconds


def released_pace(env, source):
    with patch.dict(os.environ, PYTHONPATH=source):
        return pace(trained(env, steps=STEPS, iterations=ITERATIONS))


def measure(env, pool):
    setups = [(processes, threads) for processes in (False, True) for threads in {1, cores()}]
    processes, threads = max(setups, key=lambda setup: peer_pace(env, *setup, 1))
    contenders = {
        "limit": lambda: sum(pool.map(bare_loop, [env] * cores())),
        "peer": lambda: peer_pace(env, processes, threads, 3),
        "admm": lambda: pace(trained(env, steps=STEPS, iterations=ITERATIONS, critic="own")),
        "shared": lambda: pace(trained(env, steps=STEPS, iterations=ITERATIONS)),
        "lean": lambda: pace(trained(env, steps=STEPS, iterations=ITERATIONS, algo="fednpg-lean")),
    }
    for source in sys.argv[1:]:
        contenders["released"] = lambda source=source: released_pace(env, source)
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    middle = {name: median(one[name] for one in rounds) for name in contenders}
    return {
        "env": env,
        **{name: round(value) for name, value in middle.items()},
        "shared_over_peer": round(middle["shared"] / middle["peer"], 2),
        "peer_setup": f"{'SubprocVecEnv' if processes else 'DummyVecEnv'} threads={threads}",
        **{f"{name}_rounds": listed(one[name] for one in rounds) for name in contenders},
    }


if __name__ == "__main__":
    with ProcessPoolExecutor(cores(), get_context("spawn")) as workers:
        write_table("speed", [measure(env, workers) for env in ENVS])
