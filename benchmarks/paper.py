"""The standard tier of fednpg reproduce, a task at a time, with its figures and tables kept.

Name the tasks, or none for all: python benchmarks/paper.py Swimmer-v4 Hopper-v4 Humanoid-v4
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from studies import FIGURES, RUNS, carry_out
from tables import FOLDER, listed, write_table

from fednpg.report import tiers
from fednpg.report.paper import write_paper
from fednpg.report.statistics import final_return

TIER = "standard"
TASKS = ("Swimmer-v4", "Hopper-v4", "Humanoid-v4")


def plan(task):
    return {name: [it for it in runs if it.env == task] for name, runs in tiers.plan(TIER).items()}


def every_seed(experiments):
    """The report's tables have means and intervals only."""
    finals = {}
    for name, records in experiments.items():
        for record in records:
            run = record.settings
            if run.iterations > 1:
                key = (name, run.algo, run.agents, run.participation, run.iterations)
                finals.setdefault(key, []).append(final_return(record.history))
    columns = ("experiment", "algo", "agents", "participation", "iterations")
    return [
        dict(zip(columns, key, strict=True)) | {"final_seeds": listed(seeds)}
        for key, seeds in finals.items()
    ]


def make(task):
    prefix = f"paper-{task.lower()}"
    write_table(f"{prefix}-seeds", every_seed(carry_out(plan(task))))
    with TemporaryDirectory() as report:
        write_paper(plan(task), RUNS, Path(report), TIER)
        for pattern, folder in (("*.csv", FOLDER), ("*.png", FIGURES)):
            for path in Path(report).glob(pattern):
                shutil.copy(path, folder / f"{prefix}-{path.name}")


if __name__ == "__main__":
    for task in sys.argv[1:] or TASKS:
        make(task)
