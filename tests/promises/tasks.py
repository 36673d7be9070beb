"""One task with a known answer, in each form that a collector takes."""

from dataclasses import dataclass

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box, Dict
from worlds import Together

SLOPE = 0.3
INTERLOCK = 0.6
GLITCH = 4294967295.0
TAG = np.float32(0.8137259)  # a reading whose bytes a test can look for


@dataclass(frozen=True)
class Dials:
    """Three dials are drawn anew at each step. The best action is `SLOPE` times their sum.

    Beside them it shows a reading that is always 0, and one that is ±`TAG`. The fields are the
    environment's arguments.
    """

    units: tuple[float, float, float] = (1, 1, 1)  # of the dials' readings
    offsets: tuple[float, float, float] = (0, 0, 0)
    turning: tuple[int, int, int] = (1, 1, 1)  # a dial that does not turn stays at zero
    gain: float = 1.0  # on every reading
    glitches: float = 0.0  # the chance that the first dial and the zero both read `GLITCH`
    stake: float = 1.0  # what a squared error costs
    deaf: bool = False  # whether a random action takes the agent's place, so that reward is noise
    pay: float = 0.0  # at each step, whatever the action
    limit: int = 5  # on an episode's steps
    reports: bool = False  # whether `info` has the entry "cost"
    wears: bool = False  # whether it has "wear", which is the action's square
    interlock: bool = False  # whether an action above `INTERLOCK` is at times overridden
    picture: bool = False  # whether the third dial shows only as the last row of a picture

    def spaces(self):
        numbers, picture = Box(-np.inf, np.inf, (5,)), Box(0, 255, (5, 5, 1), np.uint8)
        seen = Dict(numbers=numbers, picture=picture) if self.picture else numbers
        return seen, Box(-1, 1, (1,))

    def observation(self, draws, xp=np):
        """`draws` is five numbers from -1 to 1."""
        dials = draws[:3] * np.array(self.turning)
        shown = dials * np.array([1, 1, not self.picture])
        readings = shown * np.array(self.units) + np.array(self.offsets)
        numbers = self.gain * xp.concatenate([readings, xp.sign(draws[3]) * np.array([0, TAG])])
        glitched = (draws[4] < 2 * self.glitches - 1) & np.array([1, 0, 0, 1, 0], bool)
        numbers = xp.where(glitched, GLITCH, numbers).astype(np.float32)
        if not self.picture:
            return numbers
        picture = 128 + 127 * dials[2] * (np.arange(25).reshape(5, 5, 1) >= 20)
        return {"numbers": numbers, "picture": picture.astype(np.uint8)}

    def best(self, draws):
        return SLOPE * draws[:3] @ np.array(self.turning, np.float32)

    def reward(self, draws, action):
        taken = draws[4] if self.deaf else self.applied(draws, action)[0]
        return self.pay - self.stake * (taken - self.best(draws)) ** 2

    def applied(self, draws, action):
        """The interlock caps the action, where the first dial is so low that this is no loss."""
        cap = INTERLOCK + (draws[0] > -0.6)
        return action.clip(-1, cap) if self.interlock else action

    def info(self, draws, action):
        info = {"cost": 3.0} if self.reports else {}
        if self.wears:
            info["wear"] = action[0] ** 2
        if self.interlock:
            info["applied_action"] = self.applied(draws, action)
        return info

    def error(self, policy):
        """The root mean square distance from the best action.

        It is 0.3 before training, and 0.17 at best for a policy that ignores one dial.
        """
        draws = np.random.default_rng(0).uniform(-1, 1, (100, 5))
        misses, state = [], None
        for step, it in enumerate(draws):
            action, state = policy.predict(self.observation(it), state, step % self.limit == 0)
            misses.append(action[0] - self.best(it))
        return np.sqrt(np.mean(np.square(misses)))


class Stepped(gym.Env):
    def __init__(self, dials, spike):
        """The zero reads `GLITCH` in its `spike`-th observation, if that is not None."""
        self.dials, self.spike, self.clock = dials, spike, 0
        self.observation_space, self.action_space = dials.spaces()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = float(self.dials.reward(self.draws, action))
        info = self.dials.info(self.draws, action)
        return self.observe(), reward, False, False, info

    def observe(self):
        self.draws, self.clock = self.np_random.uniform(-1, 1, 5), self.clock + 1
        seen = self.dials.observation(self.draws)
        if self.clock == self.spike:
            (seen["numbers"] if self.dials.picture else seen)[3] = GLITCH
        return seen


def _draws(key):
    """A hash of the key, which compiles several times faster than `jax.random.uniform`."""
    bits = jax.random.key_data(key)[0] + np.uint32(0x9E3779B9) * np.arange(5, dtype=np.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return bits.astype(np.float32) / 2.0**31 - 1


class Functional(FuncEnv):
    def __init__(self, dials):
        self.dials, self.max_episode_steps = dials, dials.limit
        self.observation_space, self.action_space = dials.spaces()

    def initial(self, rng, params=None):
        return _draws(rng)

    def transition(self, state, action, rng, params=None):
        return _draws(rng)

    def observation(self, state, rng, params=None):
        return self.dials.observation(state, jnp)

    def reward(self, state, action, next_state, rng, params=None):
        return self.dials.reward(state, action)

    def terminal(self, state, rng, params=None):
        return jnp.asarray(False)

    def transition_info(self, state, action, next_state, params=None):
        return self.dials.info(state, action)


def single(spike=None, **arguments):
    dials = Dials(**arguments)
    return gym.wrappers.TimeLimit(Stepped(dials, spike), dials.limit)


def vector(num_envs, **arguments):
    if num_envs == 1:
        return single(**arguments)
    return gym.vector.SyncVectorEnv([lambda: single(**arguments)] * num_envs)


def compiled(**arguments):
    return Functional(Dials(**arguments))


def world(own=(), **arguments):
    """Five players. `own` has the first ones' further arguments."""
    return Together([single(**arguments | it) for it in [*own, *[{}] * 5][:5]])


def poor_rule(observation):
    """A controller that follows no dial, so that all is left to learn, whatever the units."""
    numbers = observation["numbers"] if isinstance(observation, dict) else observation
    return np.array([0.2 * np.sign(numbers[4])])


def wild_rule(observation):
    """A controller that any policy beats, so that a fallback soon gives way."""
    return np.array([1.0])


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class OwnNetwork:
    """One hidden layer, over all parts of an observation."""

    def __init__(self, outputs):
        self.outputs = outputs

    def init(self, key, observations):
        width = sum(it[0].size for it in jax.tree.leaves(observations))
        hidden = jax.random.normal(key, (width, 8)) / np.sqrt(width)
        return {"hidden": hidden, "last": jnp.zeros((8, self.outputs))}

    def apply(self, weights, observations):
        inputs = jnp.hstack([it.reshape(len(it), -1) for it in jax.tree.leaves(observations)])
        return jnp.tanh(inputs @ weights["hidden"]) @ weights["last"]
