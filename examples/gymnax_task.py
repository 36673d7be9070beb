"""Any task of gymnax (1.0 or later) as a `FuncEnv`, which fednpg compiles with the policy.

fednpg train gymnax_task:Gymnax --env-arg name=Acrobot-v1 --envs 8 --iterations 5
"""

from typing import Any, NamedTuple

import gymnax
import jax.numpy as jnp
from gymnasium.experimental.functional import FuncEnv
from gymnax.environments.spaces import gymnax_space_to_gym_space


class State(NamedTuple):
    """One call of gymnax gives what a `FuncEnv` is asked for in four."""

    observation: Any
    inner: Any
    reward: Any = 0.0
    terminated: Any = False


class Gymnax(FuncEnv):
    def __init__(self, name="CartPole-v1"):
        super().__init__()
        self.env, self.params = gymnax.make(name)
        self.observation_space = gymnax_space_to_gym_space(self.env.observation_space(self.params))
        self.action_space = gymnax_space_to_gym_space(self.env.action_space(self.params))
        self.max_episode_steps = int(self.params.max_steps_in_episode)

    def initial(self, rng, params=None):
        return State(*self.env.reset_env(rng, self.params))

    def transition(self, state, action, rng, params=None):
        # Not `step`, which resets by itself.
        *results, _ = self.env.step_env(rng, state.inner, action, self.params)
        return State(*results)

    def observation(self, state, rng, params=None):
        return state.observation

    def reward(self, state, action, next_state, rng, params=None):
        return jnp.squeeze(next_state.reward)

    def terminal(self, state, rng, params=None):
        return state.terminated
