"""What a user might bring: tasks with pictures, masks and mixed actions, and classes."""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import fednpg


class Spot(gym.Env):
    """A bright square lies left or right. The best action says which, reversed if `flag` is set."""

    action_space = Discrete(2)

    def __init__(self, shape=(8, 8, 2), flagged=False):
        self.picture, self.flagged = Box(0, 255, shape, np.uint8), flagged
        both = Dict(flag=Box(-9, 9, (1,)), view=self.picture)
        self.observation_space = both if flagged else self.picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        view = self.np_random.integers(30, size=self.picture.shape, dtype=np.uint8)
        self.side, flag = self.np_random.integers(2, size=2)
        view[:3, self.side * 4 : self.side * 4 + 3] = 220
        self.best = self.side ^ flag if self.flagged else self.side
        return {"flag": np.array([5.0 * flag], "f"), "view": view} if self.flagged else view

    def step(self, action):
        reward, self.time = float(action == self.best), self.time + 1
        return self.observe(), reward, False, self.time == 7, {}


class Mixed(gym.Env):
    """It raises on an action that is not of its space, or is illegal, though that pays most."""

    observation_space = Box(-1, 1, (2,), np.float64)
    action_space = Dict(
        gear=Discrete(4, start=1),
        arm=Tuple([MultiBinary(1), Box(0, 4, (1, 2)), MultiDiscrete([2, 3])]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.state = self.np_random.uniform(-1, 1, 2)
        return self.state

    def action_masks(self):
        masks = {"gear": [1, 1, 1, self.state[1] > 0], "arm": [1, 1, 1, 1, 1, 0, 1]}
        return np.concatenate([masks[key] for key in self.action_space]).astype(bool)

    def step(self, action):
        assert self.action_space.contains(action)
        (switch,), reach, (_, grip) = action["arm"]
        assert grip != 1
        assert action["gear"] < 4 or self.state[1] > 0
        miss = reach[0, 0] - 2 - self.state[0]
        self.time += 1
        return self.observe(), action["gear"] + switch - miss**2, self.time == 5, False, {}


gym.register("Spot-v0", Spot, disable_env_checker=True)
gym.register("Mixed-v0", Mixed, disable_env_checker=True)


class Linear:
    def __init__(self, outputs):
        self.outputs = outputs

    def init(self, key, observations):
        width = sum(it[0].size for it in jax.tree.leaves(observations))
        slope = 0.01 * jax.random.normal(key, (width, self.outputs))
        return {"layer/slope": slope, "offsets": [jnp.zeros(self.outputs)]}

    def apply(self, weights, observations):
        inputs = jnp.hstack([it.reshape(len(it), -1) for it in jax.tree.leaves(observations)])
        return inputs @ weights["layer/slope"] + weights["offsets"][0]


@dataclass
class Count:
    steps: object


jax.tree_util.register_dataclass(Count, ["steps"], [])


class Rich(fednpg.Algorithm):
    """It has every kind of state and message, asks a question, and changes things in place."""

    class Options(fednpg.Options):
        rates: tuple[float, ...] = (0.01, 0.02)
        tag: str | None = None

    defaults: ClassVar = {"eta": 0.9}

    def __init__(self, learning, network):
        super().__init__(learning, network)
        self.adam = optax.inject_hyperparams(optax.adam)(self.options.rates[0])
        zeros = jnp.zeros(self.size)
        self.agent_state = {
            "a/b": self.adam.init(zeros),
            "count": Count(0),
            "mean": 0.0,
            "no": None,
        }
        self.server_state = self.adam.init(zeros)
        self.carried = [np.zeros(2, "f"), 0]

    def uplink(self, iteration):
        return fednpg.like((np.zeros(self.size), np.zeros((8, 9)), {"paid": 0.0}))

    def contribute(self, state, shared, problem, agent):
        change, state["a/b"] = self.adam.update(-problem.gradient, state["a/b"])
        state["count"].steps += 1
        state["mean"] = 0.3 * state["mean"] + problem.gradient
        ahead = shared.parameters
        ahead += np.asarray(change) * problem.random.uniform() / state["count"].steps
        gradient = problem.gradient_at(ahead) + 0.1 * state["mean"]
        return state, (gradient, np.ones((8, 9)), {"paid": problem.rewards.sum()})

    def answer(self, state, shared, problem, question):
        return problem.fisher(question)

    def combine(self, state, shared, terms, ask):
        gradient, _, sums = terms.mean
        change, state = self.adam.update(-gradient, state)
        metrics = {"paid": sums["paid"], "bend": change @ ask(change).mean, "no": np.nan}
        return state, fednpg.Proposal(change * (1 + 0.01 * shared.carried[1]), metrics=metrics)

    def direction(self, shared, broadcast):
        return broadcast, [broadcast[:2].astype(float), shared.carried[1] + 1]
