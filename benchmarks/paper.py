"""The standard tier of fednpg reproduce, a part at a time, with its figures and tables kept.

Name a task and some of its experiments, or none for all that the tier runs on it:

    python benchmarks/paper.py Swimmer-v4 agents selection

A Humanoid run takes two hours, so that part can be run some algorithms at a time. Their curves are
then kept, and drawn together with those that were kept before:

    python benchmarks/paper.py Humanoid-v4 algorithms --only fednpg-admm fednpg-cg

With no name after `--only`, nothing is run and the kept curves are drawn.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import curves
from studies import FIGURES, carry_out
from tables import FOLDER, listed, write_table

from fednpg.studies import tiers
from fednpg.studies.paper import NAMES, write_experiments
from fednpg.studies.statistics import final_return

TIER = "standard"


def plan(task, names):
    tier = tiers.plan(TIER)
    return {name: [it for it in tier[name] if it.env == task] for name in names or tier}


def every_seed(records):
    """The report's tables have means and intervals only."""
    columns = ("algo", "agents", "participation", "iterations")
    finals = {}
    for record in records:
        run = record.settings
        key = (run.algo, run.agents, run.participation, len(record.history))
        finals.setdefault(key, []).append(final_return(record.history))
    return [
        dict(zip(columns, key, strict=True)) | {"final_seeds": listed(seeds)}
        for key, seeds in finals.items()
    ]


def in_part(wanted, algorithms):
    chosen = [run for runs in wanted.values() for run in runs if run.algo in algorithms]
    for record in carry_out({"chosen": chosen})["chosen"]:
        curves.keep(record)
    return {name: curves.kept(runs) for name, runs in wanted.items()}


def make(task, names, only):
    prefix, wanted = f"paper-{task.lower()}", plan(task, names)
    done = carry_out(wanted) if only is None else in_part(wanted, only)
    for name, records in done.items():
        if records and name != "uplink":  # its runs last one iteration
            write_table(f"{prefix}-{name}-seeds", every_seed(records))
    with TemporaryDirectory() as report:
        write_experiments(done, Path(report), TIER)
        for pattern, folder in (("*.csv", FOLDER), ("*.png", FIGURES)):
            for path in Path(report).glob(pattern):
                shutil.copy(path, folder / f"{prefix}-{path.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task")
    parser.add_argument("names", nargs="*", metavar="experiment")
    parser.add_argument("--only", nargs="*", choices=NAMES)
    make(**vars(parser.parse_args()))
