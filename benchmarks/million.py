"""The defaults after a million steps with 8 agents: 20 episodes with deterministic actions.

Name the algorithm, and then the tasks or none for all:

    python benchmarks/million.py fednpg-lean Hopper-v5
"""

import sys
from statistics import mean

from studies import carry_out, folder, seeded
from tables import listed, merge_table

import fednpg

TASKS = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Swimmer-v5", "Ant-v5")

if __name__ == "__main__":
    algo, *tasks = sys.argv[1:]
    for env in tasks or TASKS:
        runs = seeded(env, algo=algo)
        carry_out({env: runs})
        scores = [fednpg.evaluate(folder(run), episodes=20).return_mean for run in runs]
        row = {"algo": algo, "env": env, "return": round(mean(scores)), "seeds": listed(scores)}
        merge_table("million", [row], key=("algo", "env"))
