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
SPLITS = {"few": {"agents": 8, "steps": 512}, "many": {"agents": 64, "steps": 64}}
LENGTH = {"iterations": 96, "eval_every": 16, "eval_episodes": 3}


def score(record):
    return float(np.nanmean(record.history["eval_return"]))


def make(env):
    plan = {it: seeded(env, seeds=range(30, 40), **SPLITS[it], **LENGTH) for it in SPLITS}
    few, many = (list(map(score, records)) for records in carry_out(plan).values())
    row = {"env": env, "few": round(mean(few)), "many": round(mean(many))}
    row |= {"share": round(mean(many) / mean(few), 2)}
    row |= {"few_seeds": listed(few), "many_seeds": listed(many)}
    merge_table("split", [row], key=("env",))


if __name__ == "__main__":
    for env in sys.argv[1:] or TASKS:
        make(env)
