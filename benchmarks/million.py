"""The defaults after a million steps with 8 agents: 20 episodes with deterministic actions.

Name the tasks, or none for all:

    python benchmarks/million.py Hopper-v5
"""

import sys
from statistics import mean

from studies import carry_out, folder, seeded
from tables import listed, merge_table

import fednpg

TASKS = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Swimmer-v5", "Ant-v5")

if __name__ == "__main__":
    for env in sys.argv[1:] or TASKS:
        runs = seeded(env)
        carry_out({env: runs})
        scores = [fednpg.evaluate(folder(run), episodes=20).return_mean for run in runs]
        row = {"env": env, "return": round(mean(scores)), "seeds": listed(scores)}
        merge_table("million", [row], key=("env",))
