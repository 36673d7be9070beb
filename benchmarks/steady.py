"""Whether a solved task stays solved: the last policy of each of 20 seeds, at the defaults.

A score is the mean of 20 episodes with deterministic actions, which are the same for every run. A
run falls short if it ends over 5% below the best score that any run had. Name cases, or none:

    python benchmarks/steady.py CartPole
"""

import sys

import numpy as np
from studies import carry_out, seeded
from tables import listed, merge_table

SEEDS = range(30, 50)
CASES = {
    "CartPole": ("CartPole-v1", {"iterations": 100}),
    "CartPole, 64 envs": ("CartPole-v1", {"iterations": 100, "envs": 64}),
    "InvertedPendulum": ("InvertedPendulum-v5", {"iterations": 100}),
    "Pendulum": ("Pendulum-v1", {"iterations": 100}),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        env, settings = CASES[case]
        runs = seeded(env, seeds=SEEDS, eval_every=50, eval_episodes=20, **settings)
        scores = np.array([it.history["eval_return"] for it in carry_out({case: runs})[case]])
        best, last = np.nanmax(scores), scores[:, -1]
        short = int(np.sum(last < best - 0.05 * abs(best)))
        row = {"case": case, "best": f"{best:.4g}", "short": short, "last": listed(last)}
        merge_table("steady", [row], key=("case",))
