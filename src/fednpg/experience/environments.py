"""From what the user names to an environment per agent."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from fednpg.config import Settings
from fednpg.errors import InputError, unknown

Env = gym.Env[Any, Any]
EnvLike = str | Callable[..., Env]


@dataclass(frozen=True)
class Source:
    """A recipe for one agent's environment, which cloudpickle can carry to the owner's workers."""

    recipe: EnvSpec | Callable[..., Env]
    arguments: dict[str, Any]

    def make(self, **extra: Any) -> Env:
        arguments = self.arguments | extra
        if isinstance(self.recipe, EnvSpec):
            if str(self.recipe.entry_point).startswith("gymnasium.envs.mujoco"):
                # By default MuJoCo repeats each warning, and drops a log in the working folder.
                import_module("mujoco").set_mju_user_warning(warnings.warn)
            return gym.make(self.recipe, **arguments)
        env = self.recipe(**arguments)
        if not isinstance(env, gym.Env):
            raise InputError(f"the factory returned {type(env).__name__}, not a gymnasium.Env")
        return env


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
        Source(recipes[agent % len(recipes)], settings.env_args | arguments[agent % len(arguments)])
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
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            import_module(module)
        except Exception as error:
            raise InputError(
                f"cannot import {module!r} for the environment {env}: {error}"
            ) from error
    if name not in gym.registry:
        raise unknown("environment", name, gym.registry)
    spec = gym.registry[name]
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec
