"""Compiled environments on a GPU, beside rejax's PPO. It needs JAX's CUDA build, and rejax.

A pace is the median of three rounds, in which the two take turns. Both have layers of 64, 64, and
take 64 steps of each environment in an update.

    python benchmarks/gpu.py
"""

from fast import COMPILED, ROUNDS, run_ours, run_peer, summary
from tables import write_table

ENVIRONMENTS = (256, 16_384)
UPDATES = 40

if __name__ == "__main__":
    env, name, target, _, ours, theirs = COMPILED[1]
    rows = []
    for envs in ENVIRONMENTS:
        own = ours | {"agents": 2, "envs": envs // 2, "steps": 32 * envs, "iterations": UPDATES}
        peer = theirs | {"num_envs": envs}
        rounds = [
            (run_ours(env, target, seed=seed, **own), run_peer(name, target, UPDATES, seed, peer))
            for seed in ROUNDS
        ]
        for who, results in zip(("fednpg", "rejax"), zip(*rounds, strict=True), strict=True):
            figures = summary(results, "pace", "solved_seconds", "return")
            rows.append({"env": name, "samples": 64 * envs, "who": who} | figures)
        write_table("gpu", rows)
