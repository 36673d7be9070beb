"""From what the user names to an environment per agent."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from fednpg.arguments import Arguments, merged, redacted
from fednpg.collectors.randomness import seed_globals
from fednpg.config import Settings
from fednpg.errors import FedNPGError, InputError, describe, unknown
from fednpg.streams import Stream

Env = gym.Env[Any, Any]
EnvLike = str | Callable[..., Env]


@dataclass(frozen=True)
class Source:
    """A recipe for one agent's environment, which cloudpickle can carry to the owner's workers."""

    recipe: EnvSpec | Callable[..., Env]
    arguments: Arguments = field(repr=False)

    def make(self, seed: int | None = None, agent: int = 0) -> Env:
        """What the constructor draws from `np.random` or `random` follows the seed and agent."""
        spec = self.recipe if isinstance(self.recipe, EnvSpec) else None
        if spec and isinstance(spec.entry_point, str):
            load_env_creator(spec.entry_point)  # only a worker's first agent would pay its draws
            if spec.entry_point.startswith("gymnasium.envs.mujoco"):
                # By default MuJoCo repeats each warning, and drops a log in the working folder.
                import_module("mujoco").set_mju_user_warning(warnings.warn)
        seed_globals(int(Stream.CONSTRUCTION.generator(seed, agent).integers(2**63)))
        arguments = deepcopy(self.arguments)  # an environment may change its tables
        if isinstance(self.recipe, EnvSpec):
            return gym.make(self.recipe, **arguments)
        env = self.recipe(**arguments)
        if not isinstance(env, gym.Env):
            raise InputError(f"the factory returned {type(env).__name__}, not a gymnasium.Env")
        return env

    def explain(self, error: BaseException) -> str:
        """One line for an error in this environment, without the values of its arguments."""
        text = describe(error)
        return text if isinstance(error, FedNPGError) else redacted(text, self.arguments)


def sources(settings: Settings, env: EnvLike | Sequence[EnvLike] | None = None) -> list[Source]:
    """One source per agent. `env` stands in for the ids in the settings."""
    chosen = settings.env if env is None else env
    if chosen is None:
        raise InputError("no environment is named: give an id, or a factory from Python")
    named = [chosen] if isinstance(chosen, str) or not isinstance(chosen, Sequence) else chosen
    if len(named) not in (1, settings.agents):
        raise InputError(f"{len(named)} environments were given for {settings.agents} agents")
    recipes = [recipe(one) for one in named]
    arguments = settings.agent_env_args or ({},)
    return [
        Source(
            recipes[agent % len(recipes)],
            merged(settings.env_args, arguments[agent % len(arguments)]),
        )
        for agent in range(settings.agents)
    ]


def recipe(env: EnvLike) -> EnvSpec | Callable[..., Env]:
    """Look an id up in this process, because a worker knows nothing that a script registered."""
    if callable(env):
        return env
    if not isinstance(env, str):
        raise InputError(
            f"an environment is an id or a factory, such as lambda: MyEnv(): {env!r:.60}"
        )
    module, _, name = env.rpartition(":")
    if module:
        if os.getcwd() not in sys.path and not is_installed(module):
            sys.path.append(os.getcwd())
        try:
            import_module(module)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"cannot import {module!r} for the environment {env}: {describe(error)}"
            ) from error
    if name not in gym.registry:
        raise unknown("environment", name, gym.registry)
    spec = gym.registry[name]
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec


def is_installed(module: str) -> bool:
    """Whether Python finds its package with no help. This runs none of its code."""
    package = module.partition(".")[0]
    return package in sys.modules or (bool(package) and find_spec(package) is not None)


def time_limit(env: Env) -> int | None:
    """The most steps that an episode can have, whether an id or a wrapper sets that."""
    limits = [env.unwrapped.spec.max_episode_steps] if env.unwrapped.spec else []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(filter(None, limits), default=None)
