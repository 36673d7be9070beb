"""Does joining pay? Each agent alone, under one policy, and with a personal part.

Every choice gives an agent the same number of its own steps. All runs share this process, since
starting one would cost more than they do. Name families, "late" or "critic" to run only those.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
from families import Paced, pendulum, rooms
from tables import listed, merge_table, write_table

from fednpg.collectors.choice import chosen_collector
from fednpg.engines.processes import prepare_this_process
from fednpg.envs.episodes import play
from fednpg.envs.interface import spaces_of
from fednpg.envs.making import Source
from fednpg.federation.client import Client
from fednpg.federation.dry_run import Direct
from fednpg.federation.server import Server
from fednpg.federation.spec import Spec
from fednpg.presets import resolve, with_defaults
from fednpg.runs.evaluation import usual_trial
from fednpg.studies.statistics import interval

SEEDS, EPISODES = range(30, 35), 6
SMALL = {"hidden": (32, 32), "critic_hidden": (32, 32)}
# Each γ is the default for the task's time limit.
ROOMS = SMALL | {"steps": 256, "iterations": 40, "gamma": 0.97}
PENDULUMS = SMALL | {"steps": 600, "iterations": 50, "gamma": 0.99}
CHEETAHS = SMALL | {"steps": 400, "iterations": 60, "gamma": 0.99}
MOTORS = (3, 1), (8, 0.7), (13, 1.5), (8, -1)  # gravity, and the motor's gain
FAMILIES = {
    "rooms": ([partial(rooms, it) for it in range(4)], ROOMS),
    "pendulums": ([partial(pendulum, *it) for it in MOTORS], PENDULUMS),
    "cheetahs": ([partial(Paced, it) for it in (-1, 0.5, 1, 2)], CHEETAHS),
    "rooms-alike": ([partial(rooms, 0)] * 4, ROOMS),
    "pendulums-alike": ([partial(pendulum, 10)] * 4, PENDULUMS),
}
# Half the default radius, which on other seeds suited a lone room and a lone pendulum better.
ALONE = {"rooms": {"delta": 0.025}, "pendulums": {"delta": 0.0125}, "cheetahs": {"delta": 0.0375}}


class Federation(Direct):
    """Only the first `present` agents take part."""

    def __init__(self, envs, preset=None, /, **asked):
        made = [Source(it, {}).make(0, 0) for it in envs]
        settings, spaces = resolve(asked | {"agents": len(envs)}, None, preset), spaces_of(made[0])
        self.settings = settings = with_defaults(settings, settings.gamma, spaces)
        self.envs, self.present, spec = envs, len(envs), Spec(settings.learning, spaces)
        clients, seed = [], settings.seed
        for at, (factory, env) in enumerate(zip(envs, made, strict=True)):
            collector = chosen_collector(
                Source(factory, {}), env, settings, seed, at, settings.measured
            )
            clients.append(Client(at, spec, collector, seed))
        super().__init__(clients)
        self.server = Server(settings, spec, self)

    def available(self):
        return list(range(self.present))

    def trained(self, iterations=None):
        for _ in range(iterations or self.settings.iterations):
            self.server.iterate()
        return self

    def returns(self, agent):
        common = self.server.policy()
        policy = replace(common, parameters=self.clients[agent].agent.own(common.parameters))
        return [it.total for it in play(usual_trial(policy, EPISODES), self.envs[agent]()) if it]


def returns(family, choice, seed, **more):
    """Each agent's."""
    envs, settings = FAMILIES[family]
    if choice == "alone":
        settings = settings | ALONE.get(family, {})
        runs = (Federation([it], seed=10 * seed + at, **settings) for at, it in enumerate(envs))
        return [np.mean(it.trained().returns(0)) for it in runs]
    run = Federation(envs, seed=seed, personal=choice == "personal", **settings | more).trained()
    return [np.mean(run.returns(agent)) for agent in range(len(envs))]


def compared(family):
    """A choice is beaten by those whose 95% interval over the seeds lies wholly above its own."""
    choices = ["alone"] * ("alike" not in family) + ["one_policy", "personal"]
    found = {it: np.array([returns(family, it, seed) for seed in SEEDS]) for it in choices}
    for agent in ("mean", *range(4)):
        own = {name: it.mean(1) if agent == "mean" else it[:, agent] for name, it in found.items()}
        row = {"family": family, "agent": agent}
        for name, values in own.items():
            winners = " ".join(it for it in own if interval(own[it])[0] > interval(values)[1])
            row |= {name: round(values.mean(), 2), f"{name}_beaten_by": winners}
            row[f"{name}_seeds"] = listed(values)
        yield row


def with_a_shared_critic(family):
    means = [np.mean(returns(family, "personal", seed, critic="shared")) for seed in SEEDS]
    return {"family": family, "personal": round(np.mean(means), 2), "seeds": listed(means)}


def late(seed):
    """A fifth building's return after each of its batches: joining a trained run, and alone."""
    envs, settings = FAMILIES["rooms"]
    new = partial(rooms, 4 + seed)
    joined = Federation([*envs, new], seed=seed, personal=True, **settings)
    joined.present = 4
    joined.trained().present = 5
    alone = Federation([new], seed=seed, **settings | ALONE.get("rooms", {}))
    curves = {
        name: np.array([np.mean(run.trained(1).returns(agent)) for _ in range(40)])
        for name, run, agent in (("late", joined, 4), ("alone", alone, 0))
    }
    good = curves["alone"][-5:].mean()  # what it earns alone at the family's length
    row = {"seed": seed, "good": round(good, 2)}
    for name, curve in curves.items():
        reached = np.flatnonzero(curve >= good)
        row[f"{name}_batches"] = reached[0] + 1 if len(reached) else ""
        row[f"{name}_after_1_10_20_40"] = listed(curve[[0, 9, 19, 39]])
    return row


if __name__ == "__main__":
    prepare_this_process()
    for name in sys.argv[1:] or [*FAMILIES, "late", "critic"]:
        if name == "late":
            write_table("joining-late", [late(seed) for seed in SEEDS])
        elif name == "critic":
            write_table("joining-critic", [with_a_shared_critic(it) for it in FAMILIES])
        else:
            merge_table("joining", list(compared(name)), ("family", "agent"))
