"""Return against ε, with 8 agents under masks: 20 episodes with deterministic actions.

Noise and episodes follow no seed, so no run repeats. Name the tasks, or none for all:

    python benchmarks/privacy.py CartPole-v1
"""

import sys
from statistics import mean

from studies import carry_out, folder, seeded
from tables import listed, merge_table

import fednpg

POLE = {"episodes": 16, "iterations": 30}
TASKS = {
    "CartPole-v1": {1: {"episodes": 32, "envs": 32, "iterations": 30}},
    "InvertedPendulum-v5": dict.fromkeys((1, 2, 4, None), POLE),
}

if __name__ == "__main__":
    for env in sys.argv[1:] or TASKS:
        for epsilon, settings in TASKS[env].items():
            runs = seeded(env, algo="fednpg-lean", epsilon=epsilon, secure=True, **settings)
            carry_out({env: runs})
            scores = [fednpg.evaluate(folder(run), episodes=20).return_mean for run in runs]
            episodes = runs[0].agents * runs[0].episodes * runs[0].iterations
            row = {"env": env, "epsilon": epsilon or "none", "episodes": episodes}
            row |= {"return": round(mean(scores)), "seeds": listed(scores)}
            merge_table("privacy", [row], key=("env", "epsilon"))
