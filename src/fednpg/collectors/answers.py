"""What an environment's `reset` and `step` give, read as people really write them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from fednpg.collectors.naming import Env
from fednpg.collectors.randomness import seed_globals
from fednpg.config import SUCCESS
from fednpg.errors import InputError
from fednpg.policy.spaces import Spaces

SEEDS = 2**31 - 1  # many simulators take a signed 32-bit seed

_EXPECTED = {
    "2": "reset() gave {}, and must give two: observation, info",
    "5": "step() gave {}, and must give five: observation, reward, terminated, truncated, info",
}


class SeededOnce(gym.Wrapper[Any, Any, Any, Any]):
    """For a simulator that has had its seed, and refuses another."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset()


def spaces_of(env: Env) -> Spaces:
    spaces = Spaces(env.observation_space, env.action_space)
    masked = bool(spaces.action_map.groups) and any(
        hasattr(type(it), "action_masks") or "action_masks" in vars(it) for it in layers(env)
    )
    return replace(spaces, masked=masked)


def layers(env: Env) -> Iterator[Env]:
    """From the outermost wrapper inwards."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def masks_of(env: Env) -> Callable[[], Any]:
    """Of an environment whose spaces are masked."""

    def masks() -> Any:
        found = env.get_wrapper_attr("action_masks")
        return found() if callable(found) else found

    return masks


def first_reset(env: Env, spaces: Spaces, seed: int) -> Any:
    """The observation, once the answer is known to have the right form."""
    seed_globals(seed)
    with counted_answers():
        answer: Any = env.reset(seed=seed)
    if not (isinstance(answer, tuple | list) and len(answer) == 2):
        raise InputError(_EXPECTED["2"].format(f"one {type(answer).__name__}"))
    try:
        if len(spaces.flatten(answer[0])) != 1:
            raise ValueError(f"its shape is {np.shape(answer[0])}")
    except (ValueError, TypeError, LookupError) as error:
        raise spaces.misfit("reset() gave", answer[0], error) from None
    if spaces.masked:
        spaces.legal(masks_of(env)())
    return answer[0]


def reseeded(env: Env, seed: int) -> tuple[Env, Any]:
    """A later reset. One that fails only for its seed makes the environment a `SeededOnce`."""
    seed_globals(seed)
    try:
        return env, env.reset(seed=seed)[0]
    except Exception:
        with suppress(Exception):
            return SeededOnce(env), env.reset()[0]
        raise


@contextmanager
def counted_answers() -> Iterator[None]:
    """Any wrapper may unpack an answer, so only Python's own error shows its count."""
    try:
        yield
    except ValueError as error:
        found = re.search(r"values to unpack \(expected ([25])(?:, got (\d+))?\)", str(error))
        at = error.__traceback__
        while at and at.tb_next:
            at = at.tb_next
        ours = at and at.tb_frame.f_globals["__name__"].startswith(("gymnasium.", "fednpg."))
        if not (found and ours):
            raise
        raise InputError(_EXPECTED[found[1]].format(f"{found[2] or 'more'} values")) from None


def as_reward(reward: Any) -> float:
    if isinstance(reward, float | int | np.number):
        return float(reward)
    if (number := _number(reward)) is None:
        raise InputError(f"step() gave the reward {reward!r:.60}, and must give one number")
    return number


def measures(info: Any, keys: Sequence[str | None]) -> dict[str, float]:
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


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        array = np.asarray(value)
        return None if array.dtype.kind in "SU" else float(array.item())
    return None
