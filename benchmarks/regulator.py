"""A linear-quadratic task: two masses on springs, to be brought to rest against noise."""

import gymnasium as gym
import numpy as np
from scipy.linalg import expm, solve_discrete_are

STEP_SECONDS, STEPS, NOISE = 0.2, 50, 0.05
SPRINGS = np.array([[-2.0, 1.0], [1.0, -2.0]])
# The state is two positions and two velocities, and the action is a force on each mass.
_FLOW = np.zeros((6, 6))
_FLOW[:2, 2:4], _FLOW[2:4, :2], _FLOW[2:4, 4:] = np.eye(2), SPRINGS, np.eye(2)
A, B = np.hsplit(expm(STEP_SECONDS * _FLOW)[:4], [4])


class Regulator(gym.Env):
    """x ← Ax + Bu + noise, at a cost of |x|² + |u|²."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 4)
        return self.state, {}

    def step(self, action):
        cost = self.state @ self.state + action @ action
        self.state = A @ self.state + B @ action + self.np_random.normal(0, NOISE, 4)
        return self.state, -cost, False, False, {}


def riccati_cost(seeds):
    """The mean cost of an episode under the optimal stationary controller."""
    value = solve_discrete_are(A, B, np.eye(4), np.eye(2))
    gain = np.linalg.solve(np.eye(2) + B.T @ value @ B, B.T @ value @ A)
    env, total = Regulator(), 0.0
    for seed in seeds:
        state, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            state, reward, *_ = env.step(-gain @ state)
            total -= reward
    return total / len(seeds)


gym.register("Regulator-v0", Regulator, max_episode_steps=STEPS, disable_env_checker=True)
