"""From what the user names to an environment per agent."""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib import import_module

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.spaces import Dict

from fednpg.arguments import Arguments, merged, redacted
from fednpg.config import MAX_EPISODE_STEPS, MAX_STEPS, Settings
from fednpg.envs import naming
from fednpg.envs.bridge import Bridged
from fednpg.envs.interface import (
    ObservedMasks,
    count_answers,
    layers,
    masker,
    seed_globals,
    spaces_of,
)
from fednpg.envs.naming import Env, EnvLike, FuncEnv, Origin, Recipe, Vector
from fednpg.envs.vectors import FirstOfVector
from fednpg.envs.world import World
from fednpg.errors import FedNPGError, InputError, describe
from fednpg.streams import Stream

_STOCK = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, gym.wrappers.TimeLimit)

Envs = EnvLike | Sequence[EnvLike]


@dataclass(frozen=True)
class Source:
    """A recipe for one agent's environment, which cloudpickle can carry to the owner's workers."""

    recipe: Recipe
    arguments: Arguments = field(repr=False)
    wrappers: tuple[Callable[[Env], Env], ...] = ()
    name: str | None = None  # under which a run may store it
    # The specs, pickled, that the owner's process has registered: a factory may ask for any.
    registered: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)

    def make(self, seed: int | None = None, agent: int = 0, index: int = 0) -> Env:
        """What the constructor draws from `np.random` or `random` follows the seed and agent."""
        for name, pickled in self.registered:
            if name not in gym.registry:
                with suppress(Exception):  # a factory that needs it then says that it is missing
                    gym.registry[name] = cloudpickle.loads(pickled)
        spec = self.recipe if isinstance(self.recipe, EnvSpec) else None
        if spec and isinstance(spec.entry_point, str):
            load_env_creator(spec.entry_point)  # only a worker's first agent would pay its draws
            if spec.entry_point.startswith("gymnasium.envs.mujoco"):
                # By default MuJoCo repeats each warning, and drops a log in the working folder.
                import_module("mujoco").set_mju_user_warning(warnings.warn)
        arguments = self._begin(seed, agent, *[index] * bool(index))
        if isinstance(self.recipe, EnvSpec):
            env = gym.make(self.recipe, **arguments)
        else:
            env = _as_env(
                self.recipe(**({"num_envs": 1} if self._takes_a_count else {}) | arguments)
            )
        if self.wrappers and isinstance(env, World):
            raise InputError("--wrapper is for Gymnasium; wrap a PettingZoo world in a factory")
        if isinstance(env, Bridged):
            env.brief = not self.wrappers
        for wrapper in self.wrappers:
            env = wrapper(env)
        count_answers(env)
        if isinstance(env, World) or masker(env) or not isinstance(env.observation_space, Dict):
            return env
        return ObservedMasks(env) if spaces_of(env).observes_masks else env

    def native(self, num_envs: int, seed: int | None, agent: int) -> Vector | None:
        """The task's own vector form, if it has one that is the same task."""
        spec, arguments = self.recipe, self._begin(seed, agent)
        if self.wrappers:
            return None
        if not isinstance(spec, EnvSpec):
            made = spec(**arguments | {"num_envs": num_envs}) if self._takes_a_count else None
            if isinstance(made, gym.Env):
                made.close()
            return made if isinstance(made, gym.vector.VectorEnv) else None
        if spec.additional_wrappers or not spec.vector_entry_point:
            return None
        # That of Gymnasium's JAX tasks stops every sub-environment while one resets.
        if "gymnasium.envs.phys2d" in str(spec.vector_entry_point):
            return None
        # To `gym.make`, -1 is no limit and None the registered one. A vector form knows neither.
        if (limit := arguments.pop("max_episode_steps", None)) == -1:
            return None
        arguments |= {} if limit is None else {"max_episode_steps": limit}
        with suppress(TypeError):  # it lacks one of the arguments
            return gym.make_vec(spec, num_envs, "vector_entry_point", **arguments)
        return None

    @property
    def _takes_a_count(self) -> bool:
        assert callable(self.recipe)
        with suppress(ValueError):  # a compiled extension's callable has no signature
            return "num_envs" in inspect.signature(self.recipe).parameters
        return False

    def _begin(self, seed: int | None, *indices: int) -> Arguments:
        seed_globals(int(Stream.CONSTRUCTION.generator(seed, *indices).integers(2**63)))
        return deepcopy(self.arguments)  # an environment may change its tables

    def explain(self, error: BaseException) -> str:
        """One line for an error in this environment, without the values of its arguments."""
        text = describe(error)
        return text if isinstance(error, FedNPGError) else redacted(text, self.arguments)


def _as_env(made: object) -> Env:
    if isinstance(made, gym.vector.VectorEnv):
        return FirstOfVector(made)
    if naming.is_functional(type(made)):
        return _stepped(made)
    if naming.has_players(made) and hasattr(made, "possible_agents"):
        return World(made)
    if not isinstance(made, gym.Env):
        raise InputError(
            f"the factory returned {type(made).__name__}, not a gymnasium.Env, nor a PettingZoo "
            "ParallelEnv with possible_agents"
        )
    return made


def _stepped(functions: FuncEnv) -> Env:
    """An ordinary environment, for checks and evaluation. `max_episode_steps` is its limit."""
    import jax
    from gymnasium.envs.functional_jax_env import FunctionalJaxEnv

    functions, params = copy(functions), getattr(functions, "default_params", None)
    bound = {} if params is None else {"params": params}
    for name in ("initial", "transition", "observation", "reward", "terminal", "transition_info"):
        setattr(functions, name, jax.jit(partial(getattr(functions, name), **bound)))
    env: FunctionalJaxEnv[object] = FunctionalJaxEnv(functions)
    if hasattr(functions, "action_masks"):
        masks = jax.jit(functions.action_masks)
        vars(env)["action_masks"] = lambda: masks(env.state)
    limit = getattr(functions, "max_episode_steps", None)
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def functions_of(env: Env) -> FuncEnv | None:
    """Its `FuncEnv`, if that and a time limit are all there is to it."""
    module = sys.modules.get("gymnasium.envs.functional_jax_env")
    *wrappers, inner = layers(env)
    if module is None or not all(type(it) in _STOCK for it in wrappers):
        return None
    stock = all(
        getattr(getattr(inner, name), "__func__", None) is getattr(module.FunctionalJaxEnv, name)
        for name in ("step", "reset")
    )
    functions = getattr(inner, "func_env", None) if stock else None
    return functions if bool(masker(env)) == hasattr(functions, "action_masks") else None


def sources(
    settings: Settings, env: Envs | None = None, origin: Origin = Origin.RUN
) -> list[Source]:
    """One source per agent, and the same object for agents that are alike.

    `env` is the user's, and stands in for the names in the settings. `origin` is who wrote those.
    """
    chosen, origin = (settings.env, origin) if env is None else (env, Origin.USER)
    if chosen is None:
        raise InputError("no environment is named: give an id, or a factory as module:function")
    named = [chosen] if isinstance(chosen, str) or not isinstance(chosen, Sequence) else chosen
    if len(named) not in (1, settings.agents):
        raise InputError(f"{len(named)} environments were given for {settings.agents} agents")
    there = partial(naming.bridged, python=settings.env_python or "", timeout=settings.timeout)
    recipes = [(there if settings.env_python else naming.recipe)(one, origin) for one in named]
    wrappers = tuple(map(naming.wrapper, settings.wrapper))
    registered = (
        () if all(name for _, name in recipes) else _registered(*map(id, gym.registry.values()))
    )
    arguments, distinct = settings.agent_env_args or ({},), []
    for at in range(max(len(recipes), len(arguments))):
        recipe, name = recipes[at % len(recipes)]
        own = merged(settings.env_args, arguments[at % len(arguments)])
        distinct.append(Source(recipe, own, wrappers, name, registered))
    return [distinct[agent % len(distinct)] for agent in range(settings.agents)]


def stored_names(made: Sequence[Source]) -> str | tuple[str, ...] | None:
    """The setting `env` of a run with these sources. A factory is never stored."""
    names = tuple(source.name for source in made if source.name)
    return None if len(names) < len(made) else names[0] if len(set(names)) == 1 else names


def time_limit(env: Env) -> int | None:
    """The most steps that an episode can have, whether an id or a wrapper sets that."""
    inner = env.unwrapped
    registered = inner.spec.max_episode_steps if inner.spec else None
    limits = [inner.time_limit if isinstance(inner, FirstOfVector | Bridged) else registered]
    limits += [
        it._max_episode_steps for it in layers(env) if isinstance(it, gym.wrappers.TimeLimit)
    ]
    return min(filter(None, limits), default=None)


def longest_episode(env: Env) -> int:
    """That a batch of whole episodes may hold."""
    return min(time_limit(env) or MAX_EPISODE_STEPS, MAX_STEPS)


@lru_cache(maxsize=1)
def _registered(*_: int) -> tuple[tuple[str, bytes], ...]:
    """Its arguments change when the registry does."""
    specs = []
    for name in gym.registry:
        with suppress(Exception):  # few factories need one that cannot be pickled
            specs.append((name, cloudpickle.dumps(naming.recipe(name, Origin.USER)[0])))
    return tuple(specs)
