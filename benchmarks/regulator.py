"""Linear-quadratic tasks with unbounded actions: our cost over the Riccati controller's.

All is at its default, but half of the agents are drawn. Name the systems, or none for all:

    python benchmarks/regulator.py springs
"""

import os
import sys
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from scipy.linalg import expm, solve_discrete_are
from studies import carry_out, folder, seeded
from tables import listed, merge_table

import fednpg


class System(NamedTuple):
    """x ← Ax + Bu + noise, at a cost of |x|² + effort · |u|², from x uniform in [−1, 1]."""

    a: np.ndarray
    b: np.ndarray
    effort: float
    noise: float
    steps: int

    def optimal_gain(self):
        """K of the best stationary controller, u = −Kx, by the Riccati equation."""
        price = self.effort * np.eye(self.b.shape[1])
        value = solve_discrete_are(self.a, self.b, np.eye(len(self.a)), price)
        return np.linalg.solve(price + self.b.T @ value @ self.b, self.b.T @ value @ self.a)


def masses(springs, seconds):
    """The state is the positions and the velocities, and the action a force on each mass."""
    count = len(springs)
    flow = np.eye(3 * count, k=count)
    flow[count : 2 * count, :count] = springs
    return np.hsplit(expm(seconds * flow)[: 2 * count], [2 * count])


def drawn(seed, states, actions):
    random = np.random.default_rng(seed)
    a = random.normal(size=(states, states))
    return 0.98 * a / abs(np.linalg.eigvals(a)).max(), 0.3 * random.normal(size=(states, actions))


SYSTEMS = {
    "springs": System(*masses([[-2, 1], [1, -2]], 0.2), 1, 0.05, 50),
    "slow springs": System(*masses([[-1, 0.5], [0.5, -1]], 0.05), 1, 0.01, 200),
    "free mass": System(*masses([[0]], 0.1), 0.1, 0.02, 100),
    "unstable": System(np.eye(3) + 0.01 * (abs(np.c_[:3] - np.r_[:3]) < 2), np.eye(3), 1, 0.1, 100),
    "drawn, 4 states": System(*drawn(0, 4, 2), 1, 0.05, 100),
    "drawn, 8 states": System(*drawn(1, 8, 3), 0.1, 0.05, 50),
}


class Regulator(gym.Env):
    def __init__(self, system="springs"):
        self.system = SYSTEMS[system]
        self.observation_space, self.action_space = (
            gym.spaces.Box(-np.inf, np.inf, (size,), np.float64) for size in self.system.b.shape
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, len(self.system.a))
        return self.state, {}

    def step(self, action):
        (a, b, effort, noise, _), state = self.system, self.state
        self.state = a @ state + b @ action + self.np_random.normal(0, noise, len(a))
        return self.state, -(state @ state + effort * action @ action), False, False, {}


gym.register("Regulator-v0", Regulator, max_episode_steps=50, disable_env_checker=True)


def cost(system, controller, episodes=1000):
    """Every controller meets the same starts and noise."""
    (a, b, effort, noise, steps), random, total = system, np.random.default_rng(0), 0.0
    states = random.uniform(-1, 1, (episodes, len(a)))
    for _ in range(steps):
        actions = controller(states)
        total += np.sum(states**2) + effort * np.sum(actions**2)
        states = states @ a.T + actions @ b.T + random.normal(0, noise, states.shape)
    return total / episodes


def excess(system, policy):
    """In percent, over the optimal stationary controller."""
    gain = system.optimal_gain()
    ours = cost(system, lambda it: policy.predict(it, deterministic=True)[0])
    return 100 * (ours / cost(system, lambda it: -it @ gain.T) - 1)


if __name__ == "__main__":
    paths = str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # so that a run finds this file
    plan = {
        name: seeded(
            "regulator:Regulator-v0",
            env_args={"system": name, "max_episode_steps": SYSTEMS[name].steps},
            participation=0.5,
        )
        for name in sys.argv[1:] or SYSTEMS
    }
    carry_out(plan)
    for name, runs in plan.items():
        seeds = [excess(SYSTEMS[name], fednpg.load(folder(run))) for run in runs]
        row = {"system": name, "excess_percent": round(mean(seeds), 1), "seeds": listed(seeds)}
        merge_table("regulator", [row], key=("system",))
