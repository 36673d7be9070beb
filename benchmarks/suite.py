"""Train a learner on the suite of tasks, and score it beside the recorded ones.

    python benchmarks/suite.py quick --seeds 100 101 102 --set delta=0.1  # screen an idea
    python benchmarks/suite.py all --record fednpg                        # the figures in the docs
    python benchmarks/suite.py --without entropy                          # ablate a rule
    python benchmarks/suite.py all --show                                 # train nothing

A score is 0 for doing nothing and 1 at the task's reference. See docs/suite.md.
"""

import argparse
import os
import tomllib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import suite_runs
from ablations import ABLATIONS
from suite_tasks import TASKS
from tables import merge_table, read_table

from fednpg.engines.processes import agent_environment, cores
from fednpg.errors import InputError
from fednpg.presets import resolve

SEEDS = (30, 31, 32)  # no rule or constant was chosen on these
TIERS = {
    "quick": [name for name, task in TASKS.items() if task.quick],
    "seen": [name for name, task in TASKS.items() if not task.unseen],
    "unseen": [name for name, task in TASKS.items() if task.unseen],
    "all": list(TASKS),
} | {
    family: [name for name, task in TASKS.items() if task.family == family]
    for family in dict.fromkeys(task.family for task in TASKS.values())
}


def recorded():
    """For each learner and task, the return of every seed."""
    learners = {}
    for row in read_table("suite"):
        returns = np.array(row["returns"].split(), float)
        learners.setdefault(row["learner"], {})[row["task"]] = returns
    return learners


def record(learner, returns, seeds):
    rows = [
        {
            "learner": learner,
            "task": task,
            "seeds": " ".join(map(str, seeds)),
            "returns": " ".join(f"{value:.7g}" for value in values),
        }
        for task, values in returns.items()
    ]
    merge_table("suite", rows, key=("learner", "task"), quiet=True)


def scales(names):
    """Each task's floor and reference. They are worked out once, and kept."""
    known = {row["task"] for row in read_table("suite-scales")}
    for name in names:
        if name not in known:
            floor, reference = suite_runs.floor(name), suite_runs.reference(name)
            row = {"task": name, "floor": f"{floor:.7g}", "reference": f"{reference:.7g}"}
            merge_table("suite-scales", [row], key=("task",), quiet=True)
    rows = read_table("suite-scales")
    return {row["task"]: (float(row["floor"]), float(row["reference"])) for row in rows}


def score(returns, floor, reference):
    """The mean over the seeds. Each is clipped, so that no one runaway decides the suite's mean."""
    return float(np.clip((returns - floor) / (reference - floor), 0, 1).mean())


def show(names, learners):
    """Print a Markdown table of scores and mean returns, and each learner's mean gap."""
    scale = scales(names)
    print("| Task | Floor | Reference |", *(f"{learner} |" for learner in learners))
    print("| --- " * (3 + len(learners)) + "|")
    for name in names:
        cells = [f"{round(value, 9) + 0:.5g}" for value in scale[name]]
        for returns in learners.values():
            if name in returns:
                mean = returns[name].mean()
                cells.append(f"{score(returns[name], *scale[name]):.2f} ({mean:.5g})")
            else:
                cells.append("")
        print(f"| {name} |", *(f"{cell} |" for cell in cells))
    common = [name for name in names if all(name in returns for returns in learners.values())]
    if common:
        gaps = [
            1 - np.mean([score(returns[name], *scale[name]) for name in common])
            for returns in learners.values()
        ]
        print(
            f"| Mean gap, where all have a score ({len(common)}) | | |",
            *(f"{gap:.3f} |" for gap in gaps),
        )


def trained(run, names, seeds, jobs):
    """For each task, what `run(task, seed)` gives for every seed."""
    os.environ.update(agent_environment())
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        futures = {name: [pool.submit(run, name, seed) for seed in seeds] for name in names}
        return {name: np.array([it.result() for it in each]) for name, each in futures.items()}


def setting(text):
    """KEY=VALUE, with the value as TOML has it."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise argparse.ArgumentTypeError(f'{text} is not like delta=0.1 or algo="fedppo"') from None


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "tasks",
        nargs="*",
        help=f"tasks, quoted if need be, or any of {', '.join(TIERS)}; default: quick",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help=f"default: {SEEDS}")
    parser.add_argument(
        "--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="a setting"
    )
    parser.add_argument("--without", choices=ABLATIONS, metavar="RULE", help=", ".join(ABLATIONS))
    parser.add_argument("--budget", type=float, default=1.0, help="a factor on each task's steps")
    parser.add_argument("--ppo", action="store_true", help="train Stable-Baselines3's PPO instead")
    parser.add_argument("--record", metavar="NAME", help="keep the returns in results/suite.csv")
    parser.add_argument("--show", action="store_true", help="only show what is recorded")
    parser.add_argument(
        "--beside", nargs="*", default=["fednpg", "ppo"], metavar="NAME", help="recorded learners"
    )
    parser.add_argument("--jobs", type=int, default=cores(), help="runs at a time")
    asked = parser.parse_args()
    if asked.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if asked.show and (asked.set or asked.ppo or asked.record or asked.seeds != SEEDS):
        parser.error("--show trains nothing, so it takes no --set, --seeds, --ppo or --record")
    if not asked.tasks:
        asked.tasks = ABLATIONS[asked.without].tasks if asked.without else ["quick"]
    asked.tasks = [name for word in asked.tasks for name in TIERS.get(word, [word])]
    for name in set(asked.tasks) - TASKS.keys():
        parser.error(f"there is no task {name!r}; the tasks are {', '.join(TASKS)}")
    for name in set(asked.beside) - recorded().keys():
        parser.error(f"nothing is recorded as {name!r}; there are {', '.join(recorded())}")
    return asked


def main():
    asked = arguments()
    learners = {name: recorded()[name] for name in asked.beside}
    if not asked.show:
        settings = {key: value for pair in asked.set for key, value in pair.items()}
        resolve(settings)  # which refuses a bad setting before any worker starts
        run = partial(
            suite_runs.ours, settings=settings, without=asked.without, budget=asked.budget
        )
        names = asked.tasks
        if asked.ppo:
            run = suite_runs.ppo
            names = [name for name in names if not TASKS[name].world]
        returns = trained(run, names, asked.seeds, asked.jobs)
        if asked.record:
            record(asked.record, returns, asked.seeds)
        learners = learners | {asked.record or "This run": returns}
    show(asked.tasks, learners)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(error) from None
