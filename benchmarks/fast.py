"""The pace of compiled environments, of MuJoCo and of many agents. Run it on an idle machine.

A pace is the median of three rounds, in which the contenders take turns. Name the parts, or none:

    pip install rejax
    python benchmarks/fast.py compiled twins physics agents
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np
from commands import pace, scratch, trained
from studies import SEEDS
from tables import listed, write_table

import fednpg
from fednpg.engines.processes import agent_environment, cores
from fednpg.runs.metrics import recent_return

PARTS = ("compiled", "twins", "physics", "agents")
# Both learners take 16,384 samples an update from 256 environments, through layers of 64, 64.
OURS = {"agents": 2, "envs": 128, "steps": 8192}
PEER = {"num_envs": 256, "num_steps": 64, "num_minibatches": 8, "num_epochs": 2}
PEER |= {"learning_rate": 5e-3}
# The ids, the return that solves it, the updates, and each learner's own settings.
COMPILED = (
    ("phys2d/CartPole-v1", "CartPole-v1", 475, 80, {}, {}),
    (
        "phys2d/Pendulum-v0",
        "Pendulum-v1",
        -250,
        100,
        {"gamma": 0.95},
        {"gamma": 0.95},
    ),
)


def run_ours(env, target, **settings):
    """Steps a second, the seconds from the command to a solved task, and the last return."""
    with scratch() as place:
        began, process, solved = time.time(), place.start("train", env, out="run", **settings), None
        while process.poll() is None:
            if solved is None and (recent_return(place.metrics) or -np.inf) >= target:
                solved = time.time() - began
            time.sleep(0.1)
        place.finish(process)
        return pace(place.metrics), solved or np.inf, recent_return(place.metrics)


def run_peer(name, target, updates, seed, settings):
    job = json.dumps({"name": name, "seed": seed, "updates": updates, "settings": PEER | settings})
    cache = {key: it for key, it in agent_environment().items() if "CACHE" in key}  # as ours has
    began, program = time.time(), Path(__file__).with_name("jax_peer.py")
    output = subprocess.run(
        [sys.executable, program, job], capture_output=True, check=True, env=os.environ | cache
    ).stdout
    ends, scores = json.loads(output).values()
    solved = next((at for at, score in zip(ends, scores, strict=True) if score >= target), np.inf)
    samples = (PEER | settings)["num_envs"] * PEER["num_steps"]
    return samples * (updates - 3) / (ends[-1] - ends[2]), solved - began, scores[-1]


def summary(rounds, *names):
    columns = dict(zip(names, zip(*rounds, strict=True), strict=True))
    return {name: f"{median(it):.5g}" for name, it in columns.items()} | {
        f"{name}_rounds": listed(it) for name, it in columns.items()
    }


def compiled():
    for env, name, target, updates, ours, theirs in COMPILED:
        rounds = [
            (
                run_ours(env, target, seed=seed, iterations=updates, **OURS | ours),
                run_peer(name, target, updates, seed, theirs),
            )
            for seed in SEEDS
        ]
        for who, own in zip(("fednpg", "rejax"), zip(*rounds, strict=True), strict=True):
            yield {"env": name, "who": who} | summary(own, "pace", "solved_seconds", "return")


def in_turn(env, cases):
    """Each case's pace, and its last evaluation."""

    def one(settings, seed):
        metrics = trained(env, seed=seed, eval_every=settings["iterations"], **settings)
        return pace(metrics), metrics[-1].eval_return

    rounds = [[one(settings, seed) for settings in cases.values()] for seed in SEEDS]
    for case, own in zip(cases, zip(*rounds, strict=True), strict=True):
        yield {"env": env, "case": case} | summary(own, "pace", "return")


def twins():
    settings = {"agents": 2, "envs": 64, "steps": 16384, "iterations": 20}
    for env in ("Pendulum-v1", "phys2d/Pendulum-v0"):
        rounds = [[pace(trained(env, seed=seed, **settings))] for seed in SEEDS]
        yield {"env": env} | summary(rounds, "pace")


def agents():
    cases = {
        f"{n} × {4096 // n}": {"agents": n, "steps": 4096 // n, "iterations": 20} for n in (8, 64)
    }
    return in_turn("Hopper-v5", cases)


def raw_steps(env, states, controls, seconds=1.5):
    """`mj_step` alone from a policy's own states, with MuJoCo's profiling timer off as in ours."""
    import mujoco

    from fednpg.envs.mujoco_stepper import accelerated

    task = accelerated(gym.make(env)).unwrapped
    steps, spent = 0, 0.0
    while spent < seconds:
        for state, episode in zip(states, controls, strict=True):
            task.reset(seed=0)
            task.set_state(*state)
            began = time.perf_counter()
            for control in episode:
                task.data.ctrl[:] = control
                mujoco.mj_step(task.model, task.data, task.frame_skip)
            steps, spent = steps + len(episode), spent + time.perf_counter() - began
    return steps / spent


def played(env, policy):
    """The starts and the controls of a few episodes."""
    task, states, controls = gym.make(env), [], []
    for seed in range(5):
        (observation, _), over = task.reset(seed=seed), False
        states.append((task.unwrapped.data.qpos.copy(), task.unwrapped.data.qvel.copy()))
        controls.append([])
        while not over:
            controls[-1].append(policy.predict(observation, deterministic=False)[0])
            observation, _, terminated, truncated, _ = task.step(controls[-1][-1])
            over = terminated or truncated
    return states, controls


def physics():
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        for env in ("Swimmer-v5", "Hopper-v5", "Humanoid-v5"):
            rounds = []
            for seed in SEEDS:
                with scratch() as place:
                    place.finish(place.start("train", env, out="run", iterations=12, seed=seed))
                    episodes = played(env, fednpg.load(place.path / "run"))
                    jobs = [[it] * cores() for it in (env, *episodes)]
                    ours, raw = pace(place.metrics), sum(pool.map(raw_steps, *jobs))
                    rounds.append((ours, raw, ours / raw, recent_return(place.metrics)))
            yield {"env": env} | summary(rounds, "pace", "raw", "share", "return")


if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        write_table(f"fast-{part}", list(globals()[part]()))
