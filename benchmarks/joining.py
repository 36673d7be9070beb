"""Does joining pay? Each agent alone, under one policy, and with a code of its own.

Every choice gives an agent the same number of its own steps, and is at the defaults. The families
that differ are those of the suite. Name families or "late" to run only those.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
from families import rooms
from one_process import Federation
from suite_runs import controllers, mean_return
from suite_tasks import TASKS
from tables import listed, merge_table, write_table

from fednpg.engines.processes import prepare_this_process

SEEDS = range(30, 35)


def alike(task):
    """The same budget, with the second site's task at every site."""
    return replace(task, sites=[partial(task.sites[1]) for _ in task.sites])


FAMILIES = {name: TASKS[name] for name in ("rooms", "pendulums", "cheetahs")}
FAMILIES |= {f"{name}-alike": alike(TASKS[name]) for name in ("rooms", "pendulums")}


def federation(task, seed, personal):
    return Federation(task.sites, seed=seed, **task.settings | {"personal": personal})


def federated(task, seed, personal):
    """The mean of the agents' returns."""
    run = federation(task, seed, personal).trained(task.iterations)
    return mean_return(task, controllers(run))


def alone(task, seed):
    lone = [replace(task, sites=[site]) for site in task.sites]
    return np.mean([federated(one, 10 * seed + at, False) for at, one in enumerate(lone)])


def compared(family):
    task = FAMILIES[family]
    choices = {
        "alone": partial(alone, task),
        "one_policy": partial(federated, task, personal=False),
        "personal": partial(federated, task, personal=True),
    }
    if family.endswith("alike"):
        del choices["alone"]
    row = {"family": family}
    for name, choice in choices.items():
        returns = [choice(seed) for seed in SEEDS]
        row |= {name: round(np.mean(returns), 2), f"{name}_seeds": listed(returns)}
    return row


def late(seed):
    """A fifth building's return after some of its batches: joining a trained run, and alone."""
    task = FAMILIES["rooms"]
    new = replace(task, sites=[partial(rooms, 4 + seed)])
    joined = federation(replace(task, sites=[*task.sites, *new.sites]), seed, personal=True)
    joined.present = 4
    joined.trained(task.iterations)
    joined.present = 5
    row = {"seed": seed}
    for name, run, agent in (("late", joined, 4), ("alone", federation(new, seed, False), 0)):
        own = controllers(run)
        returns = []
        for batches in (1, 9, 10, 20):
            run.trained(batches)
            returns.append(mean_return(new, lambda _, env, own=own, agent=agent: own(agent, env)))
        row[f"{name}_after_1_10_20_40"] = listed(returns)
    return row


if __name__ == "__main__":
    prepare_this_process()
    for name in sys.argv[1:] or [*FAMILIES, "late"]:
        if name == "late":
            write_table("joining-late", [late(seed) for seed in SEEDS])
        else:
            merge_table("joining", [compared(name)], ("family",))
