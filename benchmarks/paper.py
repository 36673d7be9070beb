"""The standard tier of fednpg reproduce, a part at a time, with its figures and tables kept.

Name a task and some of its experiments, or none for all that the tier runs on it:

    python benchmarks/paper.py Swimmer-v4 agents selection
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from studies import FIGURES, carry_out
from tables import FOLDER, listed, write_table

from fednpg.studies import reproducing
from fednpg.studies.statistics import final_return, interval

TIER = "standard"


def plan(task, names, seeds, algos, iterations):
    tier = {
        name: own
        for name, runs in reproducing.plan(TIER).items()
        if (own := [it for it in runs if it.env == task])
    }
    check(f"experiment on {task}", names, tier)
    chosen = {name: tier[name] for name in names or tier}
    check("algorithm in these", algos, {it.algo for runs in chosen.values() for it in runs})
    return {
        name: [
            it.model_copy(update={"iterations": iterations or it.iterations})
            for it in runs
            if it.seed < seeds and it.algo in (algos or [it.algo])
        ]
        for name, runs in chosen.items()
    }


def check(kind, asked, known):
    for it in asked:
        if it not in known:
            raise SystemExit(f"{it} is no {kind}. Choose from {', '.join(sorted(known))}.")


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def every_seed(records):
    """The report's tables have means only, and intervals from five seeds up."""
    columns = ("algo", "agents", "participation", "iterations")
    finals = {}
    for record in records:
        run = record.settings
        key = (run.algo, run.agents, run.participation, len(record.history))
        finals.setdefault(key, []).append(final_return(record.history))
    return [
        dict(zip(columns, key, strict=True))
        | dict(zip(("low", "high"), interval(np.array(seeds), fewest=2).round(1), strict=True))
        | {"final": round(np.mean(seeds), 1), "final_seeds": listed(seeds)}
        for key, seeds in finals.items()
    ]


def make(task, **chosen):
    prefix, done = f"paper-{task.lower()}", carry_out(plan(task, **chosen))
    for name, records in done.items():
        if records and name != "uplink":  # its runs last one iteration
            write_table(f"{prefix}-{name}-seeds", every_seed(records))
    with TemporaryDirectory() as report:
        reproducing.write_paper(done, Path(report), TIER)
        for pattern, folder in (("*.csv", FOLDER), ("*.png", FIGURES)):
            for path in Path(report).glob(pattern):
                shutil.copy(path, folder / f"{prefix}-{path.name}")


if __name__ == "__main__":
    tasks = sorted({it.env for runs in reproducing.plan(TIER).values() for it in runs})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("names", nargs="*", metavar="experiment")
    parser.add_argument("--seeds", type=positive, default=3, help="3, or at most the tier's")
    parser.add_argument("--algos", nargs="+", default=[], help="only these; FedNPG is fednpg-cg")
    parser.add_argument("--iterations", type=positive, help="in place of the tier's")
    make(**vars(parser.parse_args()))
