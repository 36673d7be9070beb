"""Table 1's 1/N: the samples that each of N agents needs to come within a fixed gap of the optimum.

The task is the springs of regulator.py, compiled. The policy is linear, so the Riccati controller
is in its class. As in the paper's bound, the agents split one batch, and δ is constant. One agent
with a smaller batch is the control: it shows whether the gap needs so many samples at all.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from joining import Federation
from regulator import SYSTEMS, Regulator, excess
from studies import FIGURES
from tables import listed, write_table

from fednpg.engines.processes import prepare_this_process
from fednpg.studies.figures import draw_scaling
from fednpg.studies.reproducing import NAMES
from fednpg.studies.statistics import interval

SYSTEM, SEEDS, AGENTS = SYSTEMS["springs"], range(20), (1, 2, 4, 8, 16, 32, 64)
EPISODES, GAP = 64, 2.0  # in a whole batch; in percent of the optimal cost
MOST_ITERATIONS = 100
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


def iterations(algo, agents, episodes, seed):
    """Until the gap is first met, or NaN."""
    batch = {"envs": episodes, "steps": episodes * SYSTEM.steps}
    run = Federation([Springs] * agents, "paper", algo=algo, seed=seed, **SETTINGS | batch)
    for collector in (it.agent.collector for it in run.clients):
        collector._start, collector._roll = rollout()
    for done in range(1, MOST_ITERATIONS + 1):
        if excess(SYSTEM, run.trained(1).server.policy()) <= GAP:
            return done
    return np.nan


def row(algo, agents, episodes):
    """A run that misses the gap counts as if it had met it last, so `samples` is a lower bound."""
    found = np.array([iterations(algo, agents, episodes, seed) for seed in SEEDS])
    samples = np.nan_to_num(found, nan=MOST_ITERATIONS) * episodes * SYSTEM.steps
    figures = {"algo": algo, "agents": agents, "steps": episodes * SYSTEM.steps}
    figures |= {"missed": np.isnan(found).sum(), "samples": round(samples.mean())}
    return figures | {"iterations_seeds": listed(found)}, samples


if __name__ == "__main__":
    prepare_this_process()
    rows, slopes, lines = [], [], {}
    for algo in ("fednpg", "fednpg-admm"):
        own, samples = zip(*(row(algo, it, EPISODES // it) for it in AGENTS), strict=True)
        rows += own
        each = np.polyfit(np.log(AGENTS), np.log(samples), 1)[0]  # of each seed
        slope, low, high = np.round([each.mean(), *interval(each)], 3)
        slopes.append({"algo": algo, "slope": slope, "low": low, "high": high})
        lines[f"{NAMES[algo]}, slope {slope:.2f}"] = {it["agents"]: it["samples"] for it in own}
    write_table("speedup", rows + [row("fednpg", 1, EPISODES // it)[0] for it in (8, 64)])
    write_table("speedup-slopes", slopes)
    title = f"To within {GAP:g}% of the optimal cost"
    figure = draw_scaling(title, "Agents, N", "Samples per agent (steps)", lines)
    (FIGURES / "speedup.png").write_bytes(figure["png"])
