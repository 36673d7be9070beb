"""The time and memory of a report over 1,000 made-up runs of 1,000 iterations, with 8 agents."""

import os
import time

import numpy as np
from commands import scratch
from tables import write_table

from fednpg import Metrics
from fednpg.presets import resolve
from fednpg.runs.folder import RunFolder, RunRecord

RUNS = ITERATIONS = 1000
SHAPES = {"100 groups of 10 seeds, on 4 tasks": (10, 4), "1,000 groups, on one task": (1, 1)}


def history(random):
    returns = (
        np.cumsum(random.normal(3, 20, ITERATIONS))[:, None] + random.normal(size=8)
    ).tolist()
    return [
        Metrics(
            *(k, each[0], 9, 0.01, tuple(range(8)), 4096 * k, 10**6 * k, 10**6 * k, 0.2 * k),
            agent_returns=tuple(each),
            eval_return=None if k % 20 else each[1],
        )
        for k, each in enumerate(returns, 1)
    ]


def row(name, seeds, tasks):
    random, record = np.random.default_rng(0), RunRecord.new(5126)
    lines = ["".join(it.line() for it in history(random)) for _ in range(23)]
    with scratch() as place:
        for run in range(RUNS):
            (folder := RunFolder(place.path / f"runs/{run}")).path.mkdir(parents=True)
            group, seed = divmod(run, seeds)
            chosen = {"env": f"Task{group % tasks}-v0", "rho": (1 + group) / 1000, "seed": seed}
            folder.record.write_text(record.model_dump_json())
            folder.config.write_text(resolve(chosen).to_toml())
            folder.metrics.write_text(lines[run % len(lines)])
        began = time.perf_counter()
        _, status, usage = os.wait4(place.start("report", "runs", out="report").pid, 0)
        if status:
            raise RuntimeError((place.path / "log.txt").read_text())
        seconds = time.perf_counter() - began
    return {
        "runs": name,
        "seconds": round(seconds, 1),
        "gigabytes": round(usage.ru_maxrss / 1e6, 2),
    }


if __name__ == "__main__":
    write_table("report", [row(name, *shape) for name, shape in SHAPES.items()])
