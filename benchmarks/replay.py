"""The figures of docs/replay.md. Name the parts to run, or none for all:

    python benchmarks/replay.py mujoco joining logs buffer speed

The parts `buffer` and `speed` are timings, and need an idle machine. `speed` needs the packages
stable-baselines3 and sbx-rl.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import gymnasium as gym
import numpy as np
from families import pendulum, rooms
from one_process import Federation
from studies import FIGURES, SEEDS
from suite_runs import controllers, mean_return
from suite_tasks import MOTORS, PENDULUM, Task
from tables import listed, merge_table, write_table

import fednpg
from fednpg.collectors.steps import Batch
from fednpg.engines.processes import agent_environment, cores, prepare_this_process
from fednpg.storage.chunks import delete_other_chunks, write_chunks
from fednpg.storage.tensors import save_tree


def in_parallel(function, cases):
    """For each case, which is a tuple of arguments, what the function gives on every seed."""
    os.environ.update(agent_environment())
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        futures = {case: [pool.submit(function, *case, seed) for seed in SEEDS] for case in cases}
        return {case: [it.result() for it in each] for case, each in futures.items()}


def learning_curve(sites, seed, every, episodes=10, **settings):
    """Yield the run, each site's steps and the mean return, after each `every` steps of a site."""
    run = Federation(sites, seed=seed, **settings)
    task = Task("", sites, 0, episodes=episodes)
    batch = run.settings.steps[0]
    while True:
        run.trained(max(every // batch, 1))
        yield run, len(run.outcomes) * batch, mean_return(task, controllers(run))


# Four agents on MuJoCo.

MUJOCO = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Ant-v5")


def mujoco_run(env, seed):
    """The return after 100,000 steps in all, and an agent's mean bytes in an iteration."""
    sites = [partial(gym.make, env)] * 4
    run, _, score = next(learning_curve(sites, seed, every=25_000, replay=True))
    return score, np.mean([it.traffic.up + it.traffic.down for it in run.outcomes]) / 4


def mujoco():
    for env in MUJOCO:
        scores, moved = np.transpose(in_parallel(mujoco_run, [(env,)])[env,])
        row = {"env": env, "return": round(scores.mean()), "seeds": listed(scores)}
        merge_table("replay-mujoco", [row | {"bytes": round(moved.mean())}], key=("env",))


# The steps that a site needs, alone and among eight.

FAMILIES = {  # The eight sites, their settings, and the return to reach.
    "alike pendulums": ([PENDULUM] * 8, {}, -200),
    "pendulums": ([partial(pendulum, *motor) for motor in MOTORS] * 2, {"personal": True}, -250),
    "rooms": ([partial(rooms, building) for building in range(8)], {"personal": True}, -20),
}
MOST_STEPS = 8192  # at a site


def returns_until(sites, seed, target, every=128, most=MOST_STEPS, **settings):
    """The mean return after each `every` steps of a site, until it has reached the target."""
    returns = []
    for _, steps, mean in learning_curve(sites, seed, every, episodes=5, **settings):
        returns.append(mean)
        if mean >= target or steps >= most:
            return returns


def steps_to_target(family, choice, seed):
    """Alone, the sites are scored by the mean of their returns too. They stop together."""
    sites, settings, target = FAMILIES[family]
    if choice == "joined":
        returns = returns_until(sites, seed, target, replay=True, **settings)
    else:
        distinct = list(dict.fromkeys(sites))[:4]
        curves = [
            learning_curve([site], 10 * seed + at, 128, episodes=5, replay=True, steps=choice)
            for at, site in enumerate(distinct)
        ]
        returns = []
        while not returns or (returns[-1] < target and 128 * len(returns) < MOST_STEPS):
            returns.append(np.mean([next(curve)[2] for curve in curves]))
    return 128 * len(returns) if returns[-1] >= target else np.inf


def joining():
    """A lone site is tried with its default batch of 64 steps, and with the 16 of joined ones."""
    found = in_parallel(steps_to_target, list(product(FAMILIES, ("joined", 64, 16))))
    rows = [
        {"family": family, "choice": choice, "median": np.median(steps), "seeds": listed(steps)}
        for (family, choice), steps in found.items()
    ]
    write_table("replay-joining", rows)


CURVES = {  # The number of sites, the steps between two points, and the settings.
    "8 sites with --replay": (8, 64, {"replay": True}),
    "1 site with --replay": (1, 256, {"replay": True}),
    "8 sites without": (8, 1024, {}),
}
POINTS = 20


def curve(name, seed):
    sites, every, settings = CURVES[name]
    return returns_until([PENDULUM] * sites, seed, np.inf, every, POINTS * every, **settings)


def figure():
    from matplotlib.figure import Figure

    drawing = Figure(figsize=(7, 3.6), layout="constrained")
    axes = drawing.subplots()
    for (name,), returns in in_parallel(curve, [(name,) for name in CURVES]).items():
        steps = CURVES[name][1] * np.arange(1, POINTS + 1)
        axes.plot(steps, np.mean(returns, axis=0), label=name)
        axes.fill_between(steps, np.min(returns, axis=0), np.max(returns, axis=0), alpha=0.2)
    axes.set(xscale="log", xlabel="Steps at each site", ylabel="Return", title="Pendulum")
    axes.grid(alpha=0.3)
    axes.legend()
    drawing.savefig(FIGURES / "replay.png", dpi=120)


# Logs as experience.


def spinning(cosine, sine, speed):
    """Push with the swing. It seldom catches the pendulum, which arrives too fast."""
    return -10 * sine - 2 * speed if cosine > 0.8 else 0.3 * speed


def swinging_up(cosine, sine, speed):
    """Pump in the energy that the pendulum lacks, and catch it at the top."""
    lacking = 15 * (1 - cosine) - speed**2 / 2
    return -10 * sine - 2 * speed if cosine > 0.8 else 0.2 * speed * lacking


def noisy_logs(controller, seed, steps=2000):
    """Pendulum's steps under a controller, with a noise of 1.5 on a torque within ±2."""
    env, random = gym.make("Pendulum-v1"), np.random.default_rng(seed)
    rows = []
    seen, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = np.clip([np.clip(controller(*seen), -2, 2) + random.normal(0, 1.5)], -2, 2)
        following, reward, _, truncated, _ = env.step(action)
        rows.append((seen, action, reward, truncated))
        seen = env.reset()[0] if truncated else following
    names = ("observations", "actions", "rewards", "truncations")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def live_steps(controller, has_rewards, seed):
    """Four agents' live steps, in all, until an evaluation earns −200, and the logs' return."""
    with tempfile.TemporaryDirectory() as folder:
        files, returns = [], []
        for agent in range(4 if controller else 0):
            logs = noisy_logs(controller, 10 * seed + agent)
            returns.append(logs["rewards"].sum() / logs["truncations"].sum())
            kept = logs if has_rewards else ("observations", "actions")
            files.append(Path(folder, f"{agent}.npz"))
            np.savez(files[-1], **{name: logs[name] for name in kept})

        def goes_on(metrics):
            return metrics.eval_return is None or metrics.eval_return < -200

        settings = {"agents": 4, "replay": True, "seed": seed, "iterations": 80, "demos": files}
        settings |= {"eval_every": 2, "eval_episodes": 10, "out": Path(folder, "run")}
        last = fednpg.train("Pendulum-v1", callback=goes_on, progress=False, **settings).metrics[-1]
    return np.inf if goes_on(last) else last.env_steps, np.mean(returns or np.nan)


def logs():
    cases = [(None, False), *product((spinning, swinging_up), (False, True))]
    rows = []
    for (controller, has_rewards), found in in_parallel(live_steps, cases).items():
        steps, returns = np.transpose(found)
        row = {"controller": controller and controller.__name__, "return": f"{returns.mean():.0f}"}
        rows.append(row | {"rewards": has_rewards, "live_steps": listed(steps)})
    write_table("replay-logs", rows)


# What a large buffer costs.


def buffer_costs(stored, folder):
    """The median milliseconds of one Hopper agent's iteration, and of saving its critic's state."""
    run = Federation([partial(gym.make, "Hopper-v5")], seed=SEEDS[0], replay=True).trained(3)
    critic, random = run.clients[0].agent.critic, np.random.default_rng(0)
    filling = Batch(
        observations=random.normal(size=(stored, 11)),
        choices=random.normal(size=(stored, 3)).astype(np.float32),
        rewards=random.normal(size=stored),
        ends=np.arange(1, stored + 1) % 100 == 0,
    )
    critic.remember(filling, iteration=3, stream=3)

    seconds, since = [], 0
    for _ in range(11):
        start = time.perf_counter()
        run.trained(16)
        trained = time.perf_counter()
        saved = critic.save(since)
        write_chunks(saved, folder / "steps")
        save_tree(folder / "critic.safetensors", "critic", saved, None, private=True)
        delete_other_chunks(saved, folder / "steps")
        seconds.append(((trained - start) / 16, time.perf_counter() - trained))
        since = len(run.outcomes) + 1
    iteration, save = 1000 * np.median(seconds[1:], axis=0)  # The first save writes the filling.
    return {"stored": stored, "iteration_ms": f"{iteration:.1f}", "save_ms": f"{save:.1f}"}


def buffer():
    rows = []
    for stored in (10_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(buffer_costs(stored, Path(folder)))
    write_table("replay-buffer", rows)


# Seconds to a return, beside SAC.

TARGETS = {"Pendulum-v1": (-200, 500), "HalfCheetah-v5": (500, 2000)}  # and steps between checks
MOST_SECONDS = 60


def trainer(learner, env, seed):
    """Give a function that trains for so many more steps, and one that gives the controllers."""
    if learner == "fednpg":
        run = Federation([partial(gym.make, env)] * 2, seed=seed, replay=True)
        return lambda steps: run.trained(round(steps / 128)), controllers(run)
    if learner == "sbx":
        from sbx import SAC
    else:
        from stable_baselines3 import SAC
    model = SAC("MlpPolicy", gym.make(env), seed=seed)
    return (
        partial(model.learn, reset_num_timesteps=False),
        lambda *_: lambda seen: model.predict(seen, deterministic=True)[0],
    )


def seconds_to_target(env, learner, seed):
    """Only training is timed, with its compilation. Every learner has one core."""
    target, every = TARGETS[env]
    train, controller_of = trainer(learner, env, seed)
    task = Task("", [partial(gym.make, env)], 0, episodes=3 if "v5" in env else 10)
    seconds = 0.0
    while seconds < MOST_SECONDS:
        start = time.perf_counter()
        train(every)
        seconds += time.perf_counter() - start
        if mean_return(task, controller_of) >= target:
            return seconds
    return np.inf


def speed():
    found = in_parallel(seconds_to_target, list(product(TARGETS, ("fednpg", "sbx", "sb3"))))
    rows = [
        {"env": env, "learner": learner, "seconds": listed(seconds)}
        for (env, learner), seconds in found.items()
    ]
    write_table("replay-speed", rows)


PARTS = {part.__name__: part for part in (mujoco, joining, figure, logs, buffer, speed)}

if __name__ == "__main__":
    prepare_this_process()
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
