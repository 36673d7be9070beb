"""What a name on the command line, or in a file, stands for: an environment or a wrapper."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator

from fednpg.envs.bridge import Bridge, looked_up
from fednpg.errors import InputError, unknown
from fednpg.importing import imported, is_module, is_users

Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]
Vector: TypeAlias = Any  # a gymnasium.vector.VectorEnv, whose type arguments differ by release
FuncEnv: TypeAlias = Any  # Gymnasium's, which cannot be imported without loading JAX
Info = dict[str, Any]
Recipe = EnvSpec | Callable[..., Env]  # what makes an environment: a registered spec, or a factory
EnvLike = str | Recipe

_WORLD_FACTORY = "parallel_env"  # PettingZoo's name for the factory in a world's module


class Origin(Enum):
    """Who wrote an environment's name. Each value says which functions that author may name.

    A function is called with the environment's arguments, and it could be `os:system`. So the less
    that an author is trusted, the less it may name.
    """

    USER = "any function"  # on the command line, or in a call
    FILE = "only a function of your own, outside Python's libraries"  # in a config or a sweep
    RUN = "no function"  # in a run's folder


class Resolved(NamedTuple):
    """What the user's name for an environment stands for."""

    recipe: Recipe
    name: str | None = None  # under which a run may store it; a function or an object has none


def resolve(env: EnvLike, origin: Origin) -> Resolved:
    """Find the recipe for an id, a module:name or a world's module. A recipe stands for itself.

    The result carries the spec or the class itself, since a worker knows nothing that a script has
    registered or defined. A name that is unknown, or that `origin` may not use, is an error.
    """
    if isinstance(env, EnvSpec) or callable(env):
        return Resolved(env)
    if not isinstance(env, str):
        raise InputError(
            f"an environment is an id or a factory, such as lambda: MyEnv(): {env!r:.60}"
        )
    module, _, name = env.rpartition(":")
    found: Any = imported(env) if module else None  # This may register the id, so it goes first.
    spec = _registered_spec(name)

    # A bare name may be a world's module. A stored run may not have one imported in that way.
    if not module and not spec and origin is not Origin.RUN and is_module(name):
        found = imported(f"{name}:")
    if inspect.ismodule(found) and not spec:
        if not hasattr(found, _WORLD_FACTORY):
            raise InputError(f"{env} is a module with no {_WORLD_FACTORY}; write module:Name")
        name = _WORLD_FACTORY
        env = f"{found.__name__}:{name}"
        found = getattr(found, name)

    # A module's own class CartPole is not Gymnasium's, though that name would find an id too.
    if spec and (not callable(found) or spec.entry_point in (found, env, own_name(found))):
        return Resolved(spec, name=f"{module}:{spec.id}" if module else spec.id)
    if not callable(found):
        if module:
            hint = f"{module} has no such function either"
        else:
            hint = f"if a package registers it, name that too, as in package:{name}"
        raise InputError(f"{unknown('environment', name, gym.registry)}; {hint}")
    if name == _WORLD_FACTORY or _is_env_class(found):
        return Resolved(found, name=env)
    file = found.__globals__.get("__file__") if inspect.isfunction(found) else None
    _check_function(env, file, origin)
    return Resolved(found)


def resolve_bridged(env: EnvLike, origin: Origin, python: str, timeout: float) -> Resolved:
    """Do as `resolve` does, for a name that the interpreter `python` looks up and runs."""
    if isinstance(env, Bridge):
        bridge = env
    elif isinstance(env, str):
        if origin is not Origin.RUN and _is_bare_module(env):
            env = f"{env}:{_WORLD_FACTORY}"
        bridge = Bridge.of(env, python, timeout)
    else:
        raise InputError(
            "with env_python, name the environment as text, such as module:function, since no "
            "object of this process can run in that one"
        )
    found = looked_up(bridge)
    if found.is_function:
        _check_function(bridge.name, found.file, origin)
        return Resolved(cast(Recipe, bridge))
    return Resolved(cast(Recipe, bridge), name=bridge.name)


def resolve_wrapper(name: str) -> Callable[[Env], Env]:
    """Import the wrapper that module:Class names. It must need no argument but the environment."""
    found = cast(Callable[[Env], Env], imported(name) if ":" in name else None)
    if not _is_subclass(found, gym.Wrapper):
        raise InputError(
            f"{name!r} names no subclass of gymnasium.Wrapper; "
            "write module:Class, as in gymnasium.wrappers:ClipAction"
        )
    try:
        inspect.signature(found).bind(None)
    except TypeError as error:
        raise InputError(f"the wrapper {name} needs arguments ({error}); use a factory") from None
    return found


def own_name(found: object) -> str:
    """Return the module:name under which a class or a function was defined."""
    return f"{getattr(found, '__module__', '')}:{getattr(found, '__qualname__', '')}"


def is_functional(kind: object) -> bool:
    """Tell whether this is a subclass of Gymnasium's `FuncEnv`, without loading JAX."""
    module = sys.modules.get("gymnasium.experimental.functional")
    return module is not None and _is_subclass(kind, module.FuncEnv)


def has_players(env: object) -> bool:
    """Tell whether an environment, or its class, has PettingZoo's methods for a player's spaces."""
    return all(callable(getattr(env, name, None)) for name in ("observation_space", "action_space"))


def _registered_spec(name: str) -> EnvSpec | None:
    """Look an id up in Gymnasium's registry. As in `gym.make`, no version means the latest."""
    spec = gym.registry.get(name)
    if spec is None:
        namespace, _, task = name.rpartition("/")
        latest = find_highest_version(namespace or None, task)
        spec = gym.registry.get(f"{name}-v{latest}")
    # A worker's `__main__` is not the user's script, so the spec has to carry the class itself.
    if spec and isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec


def _check_function(name: str, file: str | None, origin: Origin) -> None:
    """Refuse a function, defined in `file`, that the author of its name may not have called."""
    if origin is Origin.RUN or (origin is Origin.FILE and not is_users(file)):
        raise InputError(
            f"{name} is a function, and this file may name {origin.value}; "
            "if you trust it, give it on the command line"
        )


def _is_bare_module(name: str) -> bool:
    """Tell a module's name from an id. A dotted one may be installed only in the other Python."""
    return is_module(name) or ("." in name and name.replace(".", "").isidentifier())


def _is_env_class(found: object) -> bool:
    if not isinstance(found, type):
        return False
    return issubclass(found, gym.Env) or is_functional(found) or has_players(found)


def _is_subclass(found: object, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)
