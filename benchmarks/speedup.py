"""Table 1's linear speedup: the samples per agent that bring a regulator to a fixed gap, against N.

As in the paper's bound, N agents split one batch. The settings are the `paper` preset's, with
Swimmer's ρ, small layers and unbounded actions. The gap is the policy's cost over the Riccati
controller's, with no exploration noise. A slope is fitted to the logarithms for each seed.

    python benchmarks/speedup.py
"""

import math
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import jax
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from regulator import SYSTEMS, Regulator, excess
from studies import FIGURES
from tables import listed, write_table

from fednpg.engines.processes import cores, prepare_this_process
from fednpg.presets import resolve
from fednpg.studies.figures import draw_scaling
from fednpg.studies.reproducing import NAMES
from fednpg.studies.statistics import interval
from fednpg.testing.federation import Federation

SYSTEM, EPISODES, GAP, MOST_ITERATIONS = SYSTEMS["springs"], 64, 5, 200
ALGORITHMS = {"fednpg-cg": {}, "fednpg-admm": {"rho": 0.1}}
AGENTS, SEEDS = (1, 2, 4, 8, 16, 32, 64), range(20)
SETTINGS = {"hidden": (16, 16), "critic_hidden": (16, 16), "squash": False}
_ROLLOUTS = {}  # all agents have the same task, so one compilation serves each number of envs


class Compiled(FuncEnv):
    observation_space, action_space = Regulator().observation_space, Regulator().action_space
    max_episode_steps = SYSTEM.steps

    def initial(self, rng, params=None):
        return jax.random.uniform(rng, self.observation_space.shape, minval=-1)

    def transition(self, state, action, rng, params=None):
        noise = SYSTEM.noise * jax.random.normal(rng, state.shape)
        return SYSTEM.a @ state + SYSTEM.b @ action + noise

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return -(state @ state + SYSTEM.effort * action @ action)

    def terminal(self, state, rng, params=None):
        return False


def iterations_to_gap(algo, agents, seed):
    """Infinite if it never gets there."""
    envs = EPISODES // agents
    shape = {"agents": agents, "envs": envs, "steps": envs * SYSTEM.steps, "seed": seed}
    run = resolve({"algo": algo} | SETTINGS | ALGORITHMS[algo] | shape, preset="paper")
    federation = Federation([Compiled], run)
    for collector in (client.agent.collector for client in federation.clients):
        own = collector._start, collector._roll
        collector._start, collector._roll = _ROLLOUTS.setdefault(envs, own)
    for iteration in range(1, MOST_ITERATIONS + 1):
        federation.iterate(1)
        if excess(SYSTEM, federation.server.policy(), episodes=200) <= GAP:
            return iteration
    return math.inf


if __name__ == "__main__":
    prepare_this_process()
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        runs = zip(*product(ALGORITHMS, AGENTS, SEEDS), strict=True)
        counts = np.reshape([*pool.map(iterations_to_gap, *runs)], (2, len(AGENTS), len(SEEDS)))
    rows, lines = [], {}
    for algo, iterations in zip(ALGORITHMS, counts, strict=True):
        samples = iterations * EPISODES * SYSTEM.steps / np.c_[list(AGENTS)]
        slopes = np.polyfit(np.log(AGENTS), np.log(samples), 1)[0]
        low, high = interval(slopes)
        fit = {"slope": f"{slopes.mean():.3f}", "low": f"{low:.3f}", "high": f"{high:.3f}"}
        means = dict(zip(AGENTS, samples.mean(axis=1), strict=True))
        lines[f"{NAMES[algo]}, slope {slopes.mean():.2f}"] = means
        rows += [
            {"algo": algo, "agents": agents, "samples_per_agent": round(means[agents])}
            | fit
            | {"iterations": listed(seeds)}
            for agents, seeds in zip(AGENTS, iterations, strict=True)
        ]
    write_table("speedup", rows)
    title = f"A regulator, to within {GAP}% of the optimum"
    figure = draw_scaling(title, "Agents, N", "Samples per agent (steps)", lines)
    (FIGURES / "speedup.png").write_bytes(figure["png"])
