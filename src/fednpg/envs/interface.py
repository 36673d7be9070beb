"""Gymnasium's interface as people really write it: seeds, masks, and what each call returns."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import gymnasium as gym
import numpy as np

from fednpg.config import SUCCESS
from fednpg.envs.naming import Env, Info, Vector, Wrapper
from fednpg.envs.simulator import seed_globals as seed_globals
from fednpg.errors import InputError
from fednpg.policy.spaces import MASK, Sample, Spaces

SEEDS = 2**31 - 1  # many simulators take a signed 32-bit seed

Measured = Sequence[str | None]  # entries of `info` to report; None for one that is withheld

_ANSWERS = {
    "reset": (2, "two: observation, info"),
    "step": (5, "five: observation, reward, terminated, truncated, info"),
}


@dataclass(frozen=True)
class GlobalState:
    """Each agent keeps its own while the others step."""

    of_numpy: Mapping[str, object]
    of_python: tuple[object, ...]

    @classmethod
    def now(cls) -> "GlobalState":
        return cls(np.random.get_state(legacy=False), random.getstate())

    def restore(self) -> None:
        np.random.set_state(self.of_numpy)  # type: ignore[arg-type]
        random.setstate(self.of_python)


class SeededOnce(Wrapper):
    """For a simulator that has had its seed, and refuses another."""

    def reset(self, **_: object) -> tuple[Sample, Info]:
        return self.env.reset()


class ObservedMasks(Wrapper):
    """It gives the action mask that the latest observation holds."""

    def reset(self, **arguments: Any) -> tuple[Sample, Info]:
        self._latest, info = self.env.reset(**arguments)
        return self._latest, info

    def step(self, action: Sample) -> Any:
        answer = self.env.step(action)
        self._latest = answer[0]
        return answer

    def action_masks(self) -> Sample:
        return self._latest[MASK]


def layers(env: Env | Vector) -> Iterator[Env | Vector]:
    """From the outermost wrapper inwards."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def masker(env: Env | Vector) -> Callable[[], Sample] | None:
    """What gives its action masks. A property is not read here, as it may need a reset first."""
    for layer in layers(env):
        if hasattr(type(layer), "action_masks") or "action_masks" in vars(layer):
            return partial(_masks, layer)
    return None


def _masks(layer: Env | Vector) -> Sample:
    found = layer.action_masks  # type: ignore[union-attr]
    return found() if callable(found) else found


def spaces_of(env: Env) -> Spaces:
    spaces = Spaces(env.observation_space, env.action_space)
    return replace(spaces, masked=bool(spaces.action_map.groups and masker(env)))


def count_answers(env: Env | Vector) -> None:
    """From now on, name a wrong number of values before one of Gymnasium's wrappers unpacks them.

    That is in the outermost layer of the user's own, which may be an adapter for those within it.
    """
    for method in _ANSWERS:
        for layer in layers(env):
            home = getattr(getattr(type(layer), method), "__module__", "")
            if not str(home).startswith("gymnasium."):
                call = getattr(layer, method)  # Gymnasium's checker reads its signature
                vars(layer)[method] = wraps(call)(partial(_counted, method, call))
                break


def _counted(method: str, call: Callable[..., object], /, *args: object, **kw: object) -> object:
    answer, (count, expected) = call(*args, **kw), _ANSWERS[method]
    if not isinstance(answer, tuple | list):
        raise InputError(f"{method}() gave one {type(answer).__name__}, and must give {expected}")
    if len(answer) != count:
        raise InputError(f"{method}() gave {len(answer)} values, and must give {expected}")
    return answer


def first_reset(env: Env, spaces: Spaces, seed: int) -> Sample:
    """The observation, once it is known to be of its space."""
    seed_globals(seed)
    observation, _ = env.reset(seed=seed)
    try:
        if len(spaces.flatten(observation)) != 1:
            raise ValueError(f"its shape is {np.shape(observation)}")
    except (ValueError, TypeError, LookupError) as error:
        raise spaces.misfit("reset() gave", observation, error) from None
    if spaces.masked and (masks := masker(env)):
        spaces.legal(masks())
    return observation


def reseeded(env: Env, seed: int) -> tuple[Env, Sample]:
    """A later reset. One that fails only for its seed makes the environment a `SeededOnce`."""
    seed_globals(seed)
    try:
        return env, env.reset(seed=seed)[0]
    except Exception:
        with suppress(Exception):
            return SeededOnce(env), env.reset()[0]
        raise


def as_reward(reward: object, call: str = "step() gave") -> float:
    """`call` says where it came from."""
    if isinstance(reward, float | int | np.number):
        return float(reward)
    if (number := _number(reward)) is None:
        raise InputError(f"{call} the reward {reward!r:.60}, which is not one number")
    return number


def measures(info: object, keys: Measured) -> dict[str, float]:
    """Those entries of an episode's last `info` that it has, and that are finite."""
    found = {}
    for key in filter(None, keys):
        if isinstance(info, Mapping) and info.get(key) is not None:
            number = _number(info[key])
            if number is None and key != SUCCESS:
                raise InputError(f"info[{key!r}] is a {type(info[key]).__name__}, not one number")
            if number is not None and math.isfinite(number):
                found[key] = number
    return found


def _number(value: object) -> float | None:
    with suppress(TypeError, ValueError):
        array = np.asarray(value)
        return None if array.dtype.kind in "SU" else float(array.item())
    return None
