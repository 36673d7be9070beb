"""From what the user names to an environment for each agent.

`sources` turns a run's settings into a `Source` for each agent. That travels to the agent's worker,
where `Source.make` makes the environment. Whatever a factory gives, be it a vector, a `FuncEnv` or
a PettingZoo world, comes out as a `gymnasium.Env`.
"""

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
from fednpg.envs.bridge import Bridged, BridgedWorld
from fednpg.envs.interface import (
    APPLIED,
    ObservedMasks,
    check_answers,
    layers,
    mask_reader,
    seed_globals,
    spaces_of,
)
from fednpg.envs.naming import Env, EnvLike, FuncEnv, Origin, Recipe, Resolved, Vector
from fednpg.envs.vectors import FirstOfVector
from fednpg.envs.world import World
from fednpg.errors import FedNPGError, InputError, describe
from fednpg.importing import Named, imported
from fednpg.streams import Stream

# These are the wrappers that `gym.make` adds by itself.
_STOCK_WRAPPERS = (
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.TimeLimit,
)

Envs = EnvLike | Sequence[EnvLike]  # one environment for all agents, or one for each


@dataclass(frozen=True)
class Source:
    """All that it takes to make one agent's environment. Cloudpickle carries it to a worker."""

    recipe: Recipe
    arguments: Arguments = field(repr=False)  # These may be secret.
    wrappers: tuple[Callable[[Env], Env], ...] = ()
    name: str | None = None  # under which a run may store it
    # The ids that the owner's process has registered, with their pickled specs. A factory may ask
    # `gym.make` for any of them.
    registered: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)

    def make(self, seed: int | None = None, agent: int = 0, index: int = 0) -> Env:
        """Make an agent's environment. `index` tells apart the copies of an agent that has several.

        What the constructor draws from `np.random` or `random` follows from these three numbers.
        """
        self._prepare_process()
        if index:
            _seed_construction(seed, agent, index)
        else:
            _seed_construction(seed, agent)
        env = self._construct()

        if self.wrappers and isinstance(env, World):
            raise InputError("--wrapper is for Gymnasium; wrap a PettingZoo world in a factory")
        if isinstance(env, Bridged):
            env.last_info_only = not self.wrappers  # A wrapper may read any step's `info`.
        for wrapper in self.wrappers:
            env = wrapper(env)
        check_answers(env)
        return ObservedMasks(env) if _has_masks_only_in_observations(env) else env

    def make_vector(self, num_envs: int, seed: int | None, agent: int) -> Vector | None:
        """Make the task's own vector form, or return None if it has none that is the same task."""
        _seed_construction(seed, agent)
        arguments = self._copied_arguments()
        if self.wrappers:
            return None
        if isinstance(self.recipe, EnvSpec):
            return _registered_vector(self.recipe, num_envs, arguments)
        if not _takes_num_envs(self.recipe):
            return None
        made: object = self.recipe(**arguments | {"num_envs": num_envs})
        if isinstance(made, gym.Env):
            made.close()
        return made if isinstance(made, gym.vector.VectorEnv) else None

    def explain(self, error: BaseException) -> str:
        """Describe an error of this environment in one line, without its arguments' values."""
        text = describe(error)
        return text if isinstance(error, FedNPGError) else redacted(text, self.arguments)

    def _prepare_process(self) -> None:
        """Register the owner's ids in this process, and import a registered task's module."""
        for name, pickled in self.registered:
            if name not in gym.registry:
                with suppress(Exception):  # A factory that needs it then says that it is missing.
                    gym.registry[name] = cloudpickle.loads(pickled)
        entry_point = self.recipe.entry_point if isinstance(self.recipe, EnvSpec) else None
        if not isinstance(entry_point, str):
            return
        # An import may draw random numbers, and happens only for a worker's first agent. So it has
        # to come before the seeding.
        load_env_creator(entry_point)
        if entry_point.startswith("gymnasium.envs.mujoco"):
            # By default MuJoCo repeats each warning, and drops a log in the working folder.
            import_module("mujoco").set_mju_user_warning(warnings.warn)

    def _construct(self) -> Env:
        arguments = self._copied_arguments()
        if isinstance(self.recipe, EnvSpec):
            return gym.make(self.recipe, **arguments)
        if _takes_num_envs(self.recipe):
            arguments = {"num_envs": 1} | arguments
        return _as_env(self.recipe(**arguments))

    def _copied_arguments(self) -> Arguments:
        """Copy the arguments, because an environment may change the tables that it is given."""
        return deepcopy(self.arguments)


def _seed_construction(seed: int | None, *indices: int) -> None:
    random = Stream.CONSTRUCTION.generator(seed, *indices)
    seed_globals(int(random.integers(2**63)))


def _takes_num_envs(factory: Callable[..., object]) -> bool:
    with suppress(ValueError):  # A compiled extension's callable has no signature.
        return "num_envs" in inspect.signature(factory).parameters
    return False


def _has_masks_only_in_observations(env: Env) -> bool:
    if isinstance(env, World) or mask_reader(env):
        return False
    return isinstance(env.observation_space, Dict) and spaces_of(env).observes_masks


def _registered_vector(spec: EnvSpec, num_envs: int, arguments: Arguments) -> Vector | None:
    """Make the vector form that is registered with a task, if it does what `gym.make` would."""
    if spec.additional_wrappers or not spec.vector_entry_point:
        return None
    # The vector form of Gymnasium's JAX tasks stops every sub-environment while one resets.
    if "gymnasium.envs.phys2d" in str(spec.vector_entry_point):
        return None
    # To `gym.make`, a limit of -1 is none and None is the registered one. A vector knows neither.
    limit = arguments.pop("max_episode_steps", None)
    if limit == -1:
        return None
    if limit is not None:
        arguments["max_episode_steps"] = limit
    try:
        return gym.make_vec(spec, num_envs, "vector_entry_point", **arguments)
    except TypeError:  # The vector form lacks one of the arguments.
        return None


def _as_env(made: object) -> Env:
    """Present whatever a factory has returned as one Gymnasium environment."""
    if isinstance(made, gym.vector.VectorEnv):
        return FirstOfVector(made)
    if naming.is_functional(type(made)):
        return _stepped(made)
    if naming.has_players(made) and hasattr(made, "possible_agents"):
        try:
            return World(made)
        except InputError:
            if isinstance(made, BridgedWorld):  # Its process would otherwise live on.
                made.close()
            raise
    if not isinstance(made, gym.Env):
        raise InputError(
            f"the factory returned {type(made).__name__}, not a gymnasium.Env, nor a PettingZoo "
            "ParallelEnv with possible_agents"
        )
    return made


def _stepped(functions: FuncEnv) -> Env:
    """Turn a `FuncEnv` into an ordinary environment, for the checks and for evaluation.

    The `FuncEnv` may have the attributes `max_episode_steps` and `action_masks`.
    """
    import jax
    from gymnasium.envs.functional_jax_env import FunctionalJaxEnv

    functions = copy(functions)
    params = getattr(functions, "default_params", None)
    bound = {} if params is None else {"params": params}
    for name in ("initial", "transition", "observation", "reward", "terminal", "transition_info"):
        function = partial(getattr(functions, name), **bound)
        setattr(functions, name, jax.jit(function))
    env: FunctionalJaxEnv[object] = FunctionalJaxEnv(functions)
    if hasattr(functions, "action_masks"):
        masks_of = jax.jit(functions.action_masks)
        vars(env)["action_masks"] = lambda: masks_of(env.state)
    limit = getattr(functions, "max_episode_steps", None)
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def functions_of(env: Env) -> FuncEnv | None:
    """Return an environment's `FuncEnv`, if that and a time limit are all that there is to it.

    Only then does a compiled rollout of the functions do what the environment does.
    """
    module = sys.modules.get("gymnasium.envs.functional_jax_env")
    *wrappers, inner = layers(env)
    if module is None or any(type(wrapper) not in _STOCK_WRAPPERS for wrapper in wrappers):
        return None
    for name in ("step", "reset"):
        method = getattr(getattr(inner, name), "__func__", None)
        if method is not getattr(module.FunctionalJaxEnv, name):
            return None
    functions = getattr(inner, "func_env", None)
    agree_on_masks = bool(mask_reader(env)) == hasattr(functions, "action_masks")
    return functions if agree_on_masks else None


def overrides_actions(functions: FuncEnv) -> bool:
    """Tell whether a `FuncEnv` gives an applied action, which a compiled rollout would not keep."""
    import jax

    def info_of_a_step(key: jax.Array) -> object:
        state = functions.initial(key)
        action = jax.tree.map(jax.numpy.asarray, deepcopy(functions.action_space).sample())
        return functions.transition_info(state, action, functions.transition(state, action, key))

    return APPLIED in jax.eval_shape(info_of_a_step, jax.random.PRNGKey(0))


def loaded_in(env: Env | None, name: str) -> object:
    """Load the controller module:name. If `env` has a Python of its own, it may live there."""
    if isinstance(name, Named):
        return name.kind
    inner = env.unwrapped if env else None
    return inner.controller(name) if isinstance(inner, Bridged) else imported(name)


def sources(
    settings: Settings, env: Envs | None = None, origin: Origin = Origin.RUN
) -> list[Source]:
    """Return a source for each agent. Agents that are alike get the same object.

    Args:
        settings: The run's settings, which name the environments, their arguments and wrappers.
        env: The user's own environments, which stand in for those that the settings name.
        origin: Who wrote the names in the settings.
    """
    if env is None:
        resolved = _resolve_all(settings, settings.env, origin)
    else:
        resolved = _resolve_all(settings, env, Origin.USER)
    wrappers = tuple(map(naming.resolve_wrapper, settings.wrapper))
    has_a_factory = not all(one.name for one in resolved)
    registered = _pickled_registry(*map(id, gym.registry.values())) if has_a_factory else ()

    # Each of these two lists has one entry for all agents, or one for each.
    agent_arguments = settings.agent_env_args or ({},)
    distinct = []
    for agent in range(max(len(resolved), len(agent_arguments))):
        own = resolved[agent % len(resolved)]
        own_arguments = agent_arguments[agent % len(agent_arguments)]
        source = Source(
            recipe=own.recipe,
            arguments=merged(settings.env_args, own_arguments),
            wrappers=wrappers,
            name=own.name,
            registered=registered,
        )
        distinct.append(source)
    return [distinct[agent % len(distinct)] for agent in range(settings.agents)]


def _resolve_all(settings: Settings, given: Envs | None, origin: Origin) -> list[Resolved]:
    """Resolve the one environment of all agents, or that of each."""
    if given is None:
        raise InputError("no environment is named: give an id, or a factory as module:function")
    envs = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
    if len(envs) not in (1, settings.agents):
        raise InputError(f"{len(envs)} environments were given for {settings.agents} agents")
    python = settings.env_python
    if python:
        return [naming.resolve_bridged(env, origin, python, settings.timeout) for env in envs]
    return [naming.resolve(env, origin) for env in envs]


@lru_cache(maxsize=1)
def _pickled_registry(*_spec_ids: int) -> tuple[tuple[str, bytes], ...]:
    """Pickle each registered spec. The arguments only renew the cache when the registry changes."""
    specs = []
    for name in gym.registry:
        with suppress(Exception):  # Few factories need a spec that cannot be pickled.
            spec = naming.resolve(name, Origin.USER).recipe
            specs.append((name, cloudpickle.dumps(spec)))
    return tuple(specs)


def stored_names(made: Sequence[Source]) -> str | tuple[str, ...] | None:
    """Return the setting `env` of a run with these sources, or None: a factory is never stored."""
    names = tuple(source.name for source in made if source.name)
    if len(names) < len(made):
        return None
    return names[0] if len(set(names)) == 1 else names


def time_limit(env: Env) -> int | None:
    """Return the most steps that an episode can have, whether an id or a wrapper sets that."""
    inner = env.unwrapped
    limits = []
    if isinstance(inner, FirstOfVector | Bridged):
        limits.append(inner.time_limit)
    elif inner.spec:
        limits.append(inner.spec.max_episode_steps)
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            limits.append(layer._max_episode_steps)
    return min(filter(None, limits), default=None)


def longest_episode(env: Env) -> int:
    """Return the most steps that an episode may have in a batch of whole episodes."""
    return min(time_limit(env) or MAX_EPISODE_STEPS, MAX_STEPS)
