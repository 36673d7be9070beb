"""Between one environment and a vector of them, in both directions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from fednpg.arrays import Array
from fednpg.collectors.answers import as_reward, masks_of, measures
from fednpg.collectors.lockstep import head_starts
from fednpg.collectors.naming import Env
from fednpg.errors import InputError
from fednpg.policy.spaces import Spaces

Vector = Any  # a gymnasium.vector.VectorEnv, whose type arguments differ between releases


class _Lane(gym.Wrapper[Any, Any, Any, Any]):
    """Its answers are in the strict form that a vector needs, whatever the environment's are."""

    def __init__(self, env: Env, spaces: Spaces, measured: Sequence[str | None]) -> None:
        super().__init__(env)
        self.observation_space = Box(-np.inf, np.inf, (spaces.features,), np.float64)
        self._flatten, self._measured, self.masks = spaces.flatten, measured, masks_of(env)
        self.left = math.inf  # steps, before this episode is cut

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.left = math.inf
        return self._flatten(self.env.reset(seed=seed)[0])[0], {}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        found = measures(info, self._measured) if terminated or truncated else {}
        row, self.left = self._flatten(observation)[0], self.left - 1
        return row, as_reward(reward), bool(terminated), bool(truncated or not self.left), found


class Copies(SyncVectorEnv):
    """Environments that step in turn. Its observations come flattened."""

    def __init__(
        self,
        envs: Sequence[Env],
        spaces: Spaces,
        time_limit: int | None,
        measured: Sequence[str | None],
    ) -> None:
        def lane(env: Env) -> Callable[[], Env]:
            return lambda: _Lane(env, spaces, measured)

        super().__init__([lane(it) for it in envs], copy=False)
        self._time_limit = time_limit

    def stagger(self) -> Array:
        """Cut the episodes that have just begun. It gives how many steps early."""
        lanes: Any = self.envs
        for lane, early in zip(
            lanes, starts := head_starts(len(lanes), self._time_limit), strict=True
        ):
            lane.left = self._time_limit - early if early else math.inf
        return starts

    def close_extras(self, **_: Any) -> None:
        """The first is its owner's to close."""
        for env in self.envs[1:]:
            env.close()


class FirstLane(gym.Env[Any, Any]):
    """A vector as one environment, for surveys and evaluation. The other lanes idle along."""

    def __init__(self, vector: Vector) -> None:
        self.vector, self.spec = vector, vector.unwrapped.spec
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        if _has_masks(vector):
            self.action_masks = lambda: _own_masks(vector)[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._first(self.vector.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> Any:
        count, masked = self.vector.num_envs, hasattr(self, "action_masks")
        others = self._first_legal() if masked else [action] * (count - 1)
        blank: Any = create_empty_array(self.action_space, count)
        actions = concatenate(self.action_space, [action, *others], blank)
        seen, rewards, terminated, truncated, infos = self.vector.step(actions)
        over = np.logical_or(terminated, truncated)
        if autoreset(self.vector) == "Disabled" and over.any() and not over[0]:
            self.vector.reset(options={"reset_mask": over})
        infos = infos.get("final_info", infos) if over[0] else infos
        info = info_of(infos, 0, [key for key in infos if not key.startswith("_")])
        return self._first(seen), rewards[0], terminated[0], truncated[0], info

    def render(self) -> Any:
        return self.vector.render()[0]

    def close(self) -> None:
        self.vector.close()

    def _first(self, observations: Any) -> Any:
        return next(iter(iterate(self.vector.observation_space, observations)))

    def _first_legal(self) -> list[Any]:
        """An action for each of the other lanes."""
        spaces, count = Spaces(self.observation_space, self.action_space), self.vector.num_envs
        mapping, masks = spaces.action_map, np.reshape(_own_masks(self.vector), (count, -1))
        picks = [it.argmax(axis=1) for it in np.hsplit(masks, np.cumsum(mapping.groups)[:-1])]
        draws = np.zeros((count, len(mapping.centre) - len(picks)))
        return list(map(spaces.as_action, mapping(np.column_stack([draws, *picks]))[1:]))


def autoreset(vector: Vector) -> str:
    """NextStep, SameStep or Disabled. A vector that does not say has the first."""
    mode = vector.metadata.get("autoreset_mode", "NextStep")
    return str(getattr(mode, "value", mode))


def rows_of(vector: Vector, spaces: Spaces, observations: Any, count: int | None = None) -> Array:
    rows = np.array(observations if isinstance(vector, Copies) else spaces.flatten(observations))
    if len(rows) != (count or vector.num_envs):
        raise InputError(
            f"a vector of {vector.num_envs} environments gave {len(rows)} observations"
        )
    return rows


def info_of(infos: Mapping[str, Any], lane: int, keys: Sequence[str | None]) -> dict[str, Any]:
    """One lane's part. A vector says under _KEY which lanes have KEY."""
    arrays = [key for key in keys if key and np.ndim(infos.get(key, 0))]
    return {key: infos[key][lane] for key in arrays if infos.get(f"_{key}", {lane: True})[lane]}


def masks_of_lanes(vector: Vector, spaces: Spaces, waiting: Array) -> Array:
    """A lane that waits for its reset ignores its action, and may allow none."""
    legal, playing = np.ones((len(waiting), sum(spaces.action_map.groups)), bool), ~waiting
    lanes = np.flatnonzero(playing)
    if isinstance(vector, Copies):
        envs: Any = vector.envs
        masks = [envs[lane].masks() for lane in lanes]
    else:
        every = _own_masks(vector)
        masks = [every[lane] for lane in lanes]
    if masks:
        legal[playing] = spaces.legal(
            [np.hstack(it) if _ragged(it) else it for it in masks], len(masks)
        )
    return legal


def _ragged(mask: Any) -> bool:
    return isinstance(mask, list | tuple) and bool(np.ndim(mask[0]))


def _has_masks(vector: Vector) -> bool:
    if hasattr(vector, "action_masks") or hasattr(vector.unwrapped, "action_masks"):
        return True
    # Asked for a missing attribute, the workers of an AsyncVectorEnv would end.
    call = getattr(vector.unwrapped, "call", None)
    return bool(
        call
        and hasattr(gym.Env, "has_wrapper_attr")
        and all(call("has_wrapper_attr", "action_masks"))
    )


def _own_masks(vector: Vector) -> Any:
    for layer in (vector, vector.unwrapped):
        if hasattr(layer, "action_masks"):
            return layer.action_masks()
    return vector.unwrapped.call("action_masks")
