"""Whether a split of the samples is free: 64 agents of 64 steps beside 8 of 512, at the defaults.

A score is the mean of six evaluations, evenly spaced over 96 iterations. Training returns would not
do: with 64 steps a batch, an episode spans many iterations, and its return is that of older
policies. Name the tasks, or none for all:

    python benchmarks/split.py Hopper-v5
"""

import sys
from statistics import mean

import numpy as np
from studies import carry_out, seeded
from tables import listed, merge_table

TASKS = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5")
ALGORITHMS = ("fednpg-admm", "fednpg-lean")
SPLITS = {"few": {"agents": 8, "steps": 512}, "many": {"agents": 64, "steps": 64}}
LENGTH = {"iterations": 96, "eval_every": 16, "eval_episodes": 3}


def score(record):
    return float(np.nanmean(record.history["eval_return"]))


def make(env):
    records = carry_out(
        {
            (algo, name): seeded(env, seeds=range(5), algo=algo, **split, **LENGTH)
            for algo in ALGORITHMS
            for name, split in SPLITS.items()
        }
    )
    rows = []
    for algo in ALGORITHMS:
        few, many = ([score(it) for it in records[algo, name]] for name in SPLITS)
        traffic = {
            f"{name}_bytes_per_agent_and_iteration": round(
                sum(records[algo, name][0].history[it][-1] for it in ("bytes_up", "bytes_down"))
                / (split["agents"] * LENGTH["iterations"])
            )
            for name, split in SPLITS.items()
        }
        scores = {"few": round(mean(few)), "many": round(mean(many))}
        seeds = {"few_seeds": listed(few), "many_seeds": listed(many)}
        share = {"share": round(mean(many) / mean(few), 2)}
        rows.append({"env": env, "algo": algo} | scores | share | seeds | traffic)
    merge_table("split", rows, key=("env", "algo"))


if __name__ == "__main__":
    for env in sys.argv[1:] or TASKS:
        make(env)
