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

SEEDS = 2**31 - 1  # Seeds are less than this, because many simulators take a signed 32-bit one.
APPLIED = "applied_action"  # In this entry of `info`, a simulator says what it really did.

Measured = Sequence[str | None]  # the entries of `info` to log, with None for one that is withheld

# How many values each method returns, and how an error names them.
_ANSWERS = {
    "reset": (2, "two: observation, info"),
    "step": (5, "five: observation, reward, terminated, truncated, info"),
}


@dataclass(frozen=True)
class GlobalState:
    """The states of `np.random` and `random`. Each agent keeps its own while the others step."""

    of_numpy: Mapping[str, object]
    of_python: tuple[object, ...]

    @classmethod
    def now(cls) -> "GlobalState":
        """Read the two generators' present states."""
        return cls(of_numpy=np.random.get_state(legacy=False), of_python=random.getstate())

    def restore(self) -> None:
        """Put the two generators back in these states."""
        np.random.set_state(self.of_numpy)  # type: ignore[arg-type]
        random.setstate(self.of_python)


class SeededOnce(Wrapper):
    """A wrapper that drops the seed, for a simulator that has had one and refuses another."""

    def reset(self, **_: object) -> tuple[Sample, Info]:
        return self.env.reset()


class ObservedMasks(Wrapper):
    """A wrapper whose `action_masks` gives the mask that the latest observation holds."""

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
    """Yield the wrappers from the outermost inwards, and last the environment itself."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def mask_reader(env: Env | Vector) -> Callable[[], Sample] | None:
    """Return a function that reads the environment's action masks, or None if it has none.

    The masks are the method, property or attribute `action_masks` of the outermost layer with one.
    """
    for layer in layers(env):
        # `hasattr(layer, ...)` would read a property, which may need a reset first.
        if hasattr(type(layer), "action_masks") or "action_masks" in vars(layer):
            return partial(_read_masks, layer)
    return None


def _read_masks(layer: Env | Vector) -> Sample:
    masks = layer.action_masks  # type: ignore[union-attr]
    return masks() if callable(masks) else masks


def spaces_of(env: Env) -> Spaces:
    """Return an environment's spaces. They are masked if it has masks and discrete actions."""
    spaces = Spaces(env.observation_space, env.action_space)
    return replace(spaces, masked=bool(spaces.action_map.groups and mask_reader(env)))


def check_answers(env: Env | Vector) -> None:
    """Have `reset` and `step` raise `InputError` from now on if they give too few or many values.

    The check has to come before one of Gymnasium's wrappers unpacks the values. It goes on the
    outermost layer that is the user's own, because that may be an adapter for those within it.
    """
    for name in _ANSWERS:
        for layer in layers(env):
            module = getattr(getattr(type(layer), name), "__module__", "")
            if not str(module).startswith("gymnasium."):
                method = getattr(layer, name)
                # Gymnasium's checker reads the method's signature, which `wraps` keeps.
                vars(layer)[name] = wraps(method)(partial(_checked_answer, name, method))
                break


def _checked_answer(
    name: str, method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    answer = method(*args, **kwargs)
    count, expected = _ANSWERS[name]
    if not isinstance(answer, tuple | list):
        raise InputError(f"{name}() gave one {type(answer).__name__}, and must give {expected}")
    if len(answer) != count:
        raise InputError(f"{name}() gave {len(answer)} values, and must give {expected}")
    return answer


def first_reset(env: Env, spaces: Spaces, seed: int) -> tuple[Sample, Info]:
    """Reset a new environment, and check that its observation and its masks fit the spaces."""
    seed_globals(seed)
    observation, info = env.reset(seed=seed)
    try:
        if len(spaces.flatten(observation)) != 1:
            raise ValueError(f"its shape is {np.shape(observation)}")
    except (ValueError, TypeError, LookupError) as error:
        raise spaces.misfit("reset() gave", observation, error) from None
    read_masks = mask_reader(env)
    if spaces.masked and read_masks:
        spaces.legal(read_masks())  # This raises if the masks do not fit, or allow nothing.
    return observation, info


def reseeded(env: Env, seed: int) -> tuple[Env, Sample]:
    """Reset with a later seed, and return the environment to go on with and its observation.

    If the reset fails only because of its seed, that environment is a `SeededOnce`.
    """
    seed_globals(seed)
    try:
        observation, _ = env.reset(seed=seed)
    except Exception:
        with suppress(Exception):
            observation, _ = env.reset()
            return SeededOnce(env), observation
        raise
    return env, observation


def as_reward(reward: object, call: str = "step() gave") -> float:
    """Convert a reward to a float, or raise an `InputError` that begins with `call`."""
    if isinstance(reward, float | int | np.number):
        return float(reward)
    number = _as_number(reward)
    if number is None:
        raise InputError(f"{call} the reward {reward!r:.60}, which is not one number")
    return number


def measures(info: object, keys: Measured) -> dict[str, float]:
    """Return those of these entries that an episode's last `info` has, and that are finite."""
    if not isinstance(info, Mapping):
        return {}
    found = {}
    for key in keys:
        if not key or info.get(key) is None:
            continue
        number = _as_number(info[key])
        # Nobody has asked for `is_success`, so it is no error if that is not a number.
        if number is None and key != SUCCESS:
            raise InputError(f"info[{key!r}] is a {type(info[key]).__name__}, not one number")
        if number is not None and math.isfinite(number):
            found[key] = number
    return found


def costs_in(info: object, keys: Sequence[str]) -> list[float]:
    """Return these entries of a step's `info`, with NaN for each that it lacks."""
    costs = []
    for key in keys:
        given = info.get(key) if isinstance(info, Mapping) else None
        cost = math.nan if given is None else _as_number(given)
        if cost is None or not (given is None or math.isfinite(cost)):
            raise InputError(f"info[{key!r}] is {given!r:.60}, and a cost is one finite number")
        costs.append(cost)
    return costs


def overrides_in(infos: Sequence[object]) -> dict[int, Sample] | None:
    """Return the applied action of each row whose `info` has one, or None if none has."""
    overrides = {
        row: info[APPLIED]
        for row, info in enumerate(infos)
        if isinstance(info, Mapping) and info.get(APPLIED) is not None
    }
    return overrides or None


def _as_number(value: object) -> float | None:
    """Convert whatever holds exactly one number. Return None for text, and for anything else."""
    with suppress(TypeError, ValueError):
        array = np.asarray(value)
        if array.dtype.kind not in "SU":
            return float(array.item())
    return None
