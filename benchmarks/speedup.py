"""Table 1's 1/N: the samples that each of N agents needs to come within a fixed gap of the optimum.

The task is the springs of regulator.py, compiled. The policy is linear, so the Riccati controller
is in its class. As in the paper's bound, the agents split one batch, and δ is constant. One agent
with a smaller batch is the control: it shows whether the gap needs so many samples at all.
Name "own" or "shared" for only that kind of critic.
"""

import sys
from functools import cache
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from one_process import Federation
from regulator import SYSTEMS, Regulator, excess
from studies import FIGURES
from tables import listed, merge_table, read_table, write_table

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


def samples(found, steps):
    """Of each seed. A run that misses the gap counts as if it had met it last."""
    return np.nan_to_num(found, nan=MOST_ITERATIONS) * steps


def measure(critic, algo, agents, episodes):
    found = np.array([iterations(critic, algo, agents, episodes, seed) for seed in SEEDS])
    steps = episodes * SYSTEM.steps
    case = dict(zip(KEY, (critic, algo, agents, steps), strict=True))
    figures = {"missed": np.isnan(found).sum(), "samples": round(samples(found, steps).mean())}
    merge_table("speedup", [case | figures | {"iterations_seeds": listed(found)}], key=KEY)


def splits():
    """For each critic and algorithm in the table, each N's samples on every seed."""
    lines = {}
    for it in read_table("speedup"):
        agents, steps = int(it["agents"]), int(it["steps"])
        if agents * steps == EPISODES * SYSTEM.steps:
            found = np.array(it["iterations_seeds"].split(), float)
            lines.setdefault((it["critic"], it["algo"]), {})[agents] = samples(found, steps)
    return lines


def slopes(lines):
    for ((critic, algo), line), most in product(lines.items(), (16, 64)):
        agents = [it for it in line if it <= most]
        each = np.polyfit(np.log(agents), np.log([line[it] for it in agents]), 1)[0]
        slope, low, high = np.round([each.mean(), *interval(each)], 3)
        case = {"critic": critic, "algo": algo, "most_agents": most}
        yield case | {"slope": slope, "low": low, "high": high}


def draw(lines):
    means = {
        f"{NAMES[algo].removeprefix('FedNPG-')}, {critic}": {n: it.mean() for n, it in line.items()}
        for (critic, algo), line in lines.items()
    }
    title = f"To within {GAP:g}% of the optimal cost"
    figure = draw_scaling(title, "Agents, N", "Samples per agent (steps)", means)
    (FIGURES / "speedup.png").write_bytes(figure["png"])


if __name__ == "__main__":
    prepare_this_process()
    for critic in sys.argv[1:] or ("own", "shared"):
        for algo, agents in product(("fednpg", "fednpg-admm"), AGENTS):
            measure(critic, algo, agents, EPISODES // agents)
        for part in (8, 64) if critic == "own" else ():
            measure(critic, "fednpg", 1, EPISODES // part)
    lines = splits()
    write_table("speedup-slopes", list(slopes(lines)))
    draw(lines)
