"""Table 1's 1/N: the samples that each of N agents needs to come within a fixed gap of the optimum.

The task is the springs of regulator.py, compiled. The policy is linear, so the Riccati controller
is in its class. As in the paper's bound, the agents split one batch, and δ is constant. One agent
with a smaller batch is the control: it shows whether the gap needs so many samples at all.
Name "own" or "shared" for only that kind of critic.
"""

import csv
import sys
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from joining import Federation
from regulator import SYSTEMS, Regulator, excess
from studies import FIGURES
from tables import FOLDER, listed, merge_table

from fednpg.engines.processes import prepare_this_process
from fednpg.studies.figures import draw_scaling
from fednpg.studies.reproducing import NAMES
from fednpg.studies.statistics import interval

SYSTEM, SEEDS, AGENTS = SYSTEMS["springs"], range(20), (1, 2, 4, 8, 16, 32, 64)
EPISODES, GAP = 64, 2.0  # in a whole batch; in percent of the optimal cost
MOST_ITERATIONS = 100
KEY = "critic", "algo", "agents", "steps"
SETTINGS = {"hidden": (), "squash": False, "critic_hidden": (32,), "normalise": False}


class Springs(FuncEnv):
    observation_space, action_space = Regulator().observation_space, Regulator().action_space
    max_episode_steps = SYSTEM.steps

    def initial(self, rng, params=None):
        return jax.random.uniform(rng, (len(SYSTEM.a),), minval=-1)

    def transition(self, state, action, rng, params=None):
        noise = SYSTEM.noise * jax.random.normal(rng, state.shape)
        return SYSTEM.a @ state + SYSTEM.b @ action + noise

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return -(state @ state + SYSTEM.effort * action @ action)

    def terminal(self, state, rng, params=None):
        return jnp.array(False)


@cache
def rollout():
    """Compiled once, since a collector for each agent and seed would take longer than the runs."""
    collector = Federation([Springs], gamma=0.99).clients[0].agent.collector
    return collector._start, collector._roll


def iterations(critic, algo, agents, episodes, seed):
    """Until the gap is first met, or NaN."""
    case = {"critic": critic, "envs": episodes, "steps": episodes * SYSTEM.steps}
    run = Federation([Springs] * agents, "paper", algo=algo, seed=seed, **SETTINGS | case)
    for collector in (it.agent.collector for it in run.clients):
        collector._start, collector._roll = rollout()
    for done in range(1, MOST_ITERATIONS + 1):
        if excess(SYSTEM, run.trained(1).server.policy()) <= GAP:
            return done
    return np.nan


def row(critic, algo, agents, episodes):
    """A run that misses the gap counts as if it had met it last, so `samples` is a lower bound."""
    found = np.array([iterations(critic, algo, agents, episodes, seed) for seed in SEEDS])
    samples = np.nan_to_num(found, nan=MOST_ITERATIONS) * episodes * SYSTEM.steps
    case = dict(zip(KEY, (critic, algo, agents, episodes * SYSTEM.steps), strict=True))
    figures = {"missed": np.isnan(found).sum(), "samples": round(samples.mean())}
    merge_table("speedup", [case | figures | {"iterations_seeds": listed(found)}], key=KEY)
    return samples


def draw():
    lines = {}
    with (FOLDER / "speedup.csv").open() as file:
        for it in csv.DictReader(file):
            if int(it["agents"]) * int(it["steps"]) == EPISODES * SYSTEM.steps:
                line = lines.setdefault(
                    f"{NAMES[it['algo']].removeprefix('FedNPG-')}, {it['critic']}", {}
                )
                line[int(it["agents"])] = int(it["samples"])
    title = f"To within {GAP:g}% of the optimal cost"
    figure = draw_scaling(title, "Agents, N", "Samples per agent (steps)", lines)
    (FIGURES / "speedup.png").write_bytes(figure["png"])


if __name__ == "__main__":
    prepare_this_process()
    for critic in sys.argv[1:] or ("own", "shared"):
        for algo in ("fednpg", "fednpg-admm"):
            samples = [row(critic, algo, it, EPISODES // it) for it in AGENTS]
            each = np.polyfit(np.log(AGENTS), np.log(samples), 1)[0]  # of each seed
            slope, low, high = np.round([each.mean(), *interval(each)], 3)
            figures = {"critic": critic, "algo": algo, "slope": slope, "low": low, "high": high}
            merge_table("speedup-slopes", [figures], key=KEY[:2])
        for part in (8, 64) if critic == "own" else ():
            row(critic, "fednpg", 1, EPISODES // part)
    draw()
