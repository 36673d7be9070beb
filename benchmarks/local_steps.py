"""Return against bytes on CartPole: two baselines with K local steps, beside two of ours.

Every run has 4 agents, 96 batches of 256 steps from each, own critics and 16 bits. Each baseline
takes, for each K, the best of three local step sizes on seed 100.

    python benchmarks/local_steps.py
"""

import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from one_process import Federation
from studies import FIGURES, SEEDS
from tables import listed, write_table

from fednpg.engines.processes import prepare_this_process
from fednpg.runs.watchers import smoothed
from fednpg.studies.figures import Panel, draw_returns
from fednpg.studies.statistics import Curves

sys.path.append(str(Path(__file__).parents[1] / "examples"))

BASELINES = {"Federated averaging": "fedavg:FedAvgPG", "FedSVRPG-M": "fedsvrpg:FedSVRPGM"}
OURS = {"FedNPG-ADMM": "fednpg-admm", "fednpg-lean": "fednpg-lean"}
COUNTS = (1, 2, 4, 8, 16)
RATES = (0.03, 0.1, 0.3)
BATCHES = 96
COMMON = {"steps": 256, "critic": "own", "bits": 16}


def curve(seed, local_steps=1, **settings):
    """Each iteration's smoothed training return, and the bytes so far."""
    envs = [partial(gym.make, "CartPole-v1")] * 4
    run = Federation(envs, seed=seed, local_steps=local_steps, **COMMON | settings)
    outcomes = run.trained(BATCHES // local_steps).outcomes
    returns = np.array([outcome.mean_return for outcome in outcomes], float)
    traffic = [outcome.traffic.up + outcome.traffic.down for outcome in outcomes]
    return smoothed(returns, 5 // local_steps), np.cumsum(traffic)


def measured(name, **settings):
    """A method's line over the reported seeds, and its row of the table."""
    returns, traffic = np.transpose([curve(seed, **settings) for seed in SEEDS], (1, 0, 2))
    line = Curves(returns, {"bytes": traffic.mean(axis=0)}, common=returns.shape[1])
    row = {
        "method": name,
        "local_steps": settings.get("local_steps", 1),
        "local_lr": settings.get("local_lr", ""),
        "kilobytes": round(traffic[:, -1].mean() / 1000),
        "last_returns": listed(returns[:, -1]),
    }
    return line, row


def best_rate(**settings):
    return max(RATES, key=lambda rate: curve(100, local_lr=rate, **settings)[0][-1])


if __name__ == "__main__":
    prepare_this_process()
    ours = {name: measured(name, algo=algo) for name, algo in OURS.items()}
    rows = [row for _, row in ours.values()]
    panels = []
    for name, algo in BASELINES.items():
        lines = {label: line for label, (line, _) in ours.items()}
        for count in COUNTS:
            settings = {"algo": algo, "local_steps": count}
            lines[f"K = {count}"], row = measured(name, local_lr=best_rate(**settings), **settings)
            rows.append(row)
        panels.append(Panel(name, "bytes", lines, seeds=False))
    write_table("local-steps", rows)
    (FIGURES / "local-steps.png").write_bytes(draw_returns(panels)["png"])
