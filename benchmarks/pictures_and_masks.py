"""Pictures and masks: fednpg beside Stable-Baselines3, at equal steps. Run it on an idle machine.

A time is that of a whole process, from its start to the end of training. A return is the mean of
100 episodes with deterministic actions, on the same seeds for both. Name tasks, or none for all:

    pip install sb3-contrib minatar
    python benchmarks/pictures_and_masks.py pictures masks
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import outside
from tables import listed, merge_table

SEEDS = (0, 1, 2)
EPISODES = range(10_000, 10_100)
# Each task, its steps, our settings, and the peer's.
OURS = {"agents": 2, "envs": 16, "thinning": 2}
PEER = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3, "ent_coef": 0.01}
PICTURES = {"steps": 512, "delta": 0.01, "gamma": 0.98, "gae_lambda": 0.9, "cg_steps": 6}
TASKS = {
    "pictures": (outside.Breakout, 204_800, OURS | PICTURES, PEER | {"threads": 2}),
    "masks": (
        outside.Taxi,
        204_800,
        OURS | {"steps": 2048, "delta_halflife": 10, "damping": 0.05},
        PEER,
    ),
}


def train_ours(task, seed, out):
    import fednpg

    make, steps, settings, _ = TASKS[task]
    iterations = steps // (settings.get("agents", 8) * settings.get("steps", 512))
    fednpg.train(make, seed=seed, out=out, iterations=iterations, progress=False, **settings)


def train_peer(task, seed, out):
    import peer

    make, steps, _, settings = TASKS[task]
    peer.ppo(make, seed, **settings).learn(steps).save(out)


def loaded(who, task, out):
    if who == "ours":
        import fednpg

        return fednpg.load(out)
    import peer

    return peer.ppo_class(TASKS[task][0]).load(out)


def score(policy, env):
    totals = []
    for seed in EPISODES:
        (observation, _), total, over = env.reset(seed=seed), 0.0, False
        while not over:
            masks = {"action_masks": env.action_masks()} if hasattr(env, "action_masks") else {}
            action, _ = policy.predict(observation, deterministic=True, **masks)
            observation, reward, terminated, truncated, _ = env.step(int(action))
            total, over = total + reward, terminated or truncated
        totals.append(total)
    return mean(totals)


def measure(task):
    results = {who: ([], []) for who in ("ours", "peer")}
    for seed in SEEDS:
        for who, (returns, seconds) in results.items():
            with TemporaryDirectory() as folder:
                out, began = Path(folder, "run"), time.perf_counter()
                subprocess.run([sys.executable, __file__, who, task, str(seed), out], check=True)
                seconds.append(time.perf_counter() - began)
                returns.append(score(loaded(who, task, out), TASKS[task][0]()))
    return [
        {"task": task, "who": who, "steps": TASKS[task][1], "return": round(mean(returns), 2)}
        | {"seconds": round(mean(seconds), 1), "returns": listed(returns), "times": listed(seconds)}
        for who, (returns, seconds) in results.items()
    ]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ours" | "peer" as who, task, seed, out]:
            (train_ours if who == "ours" else train_peer)(task, int(seed), out)
        case tasks:
            for task in tasks or TASKS:
                merge_table("pictures-and-masks", measure(task), key=("task", "who"))
