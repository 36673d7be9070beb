"""Gymnasium's vectors: reading any kind, making one of copies, and playing in one."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from fednpg.arrays import Array
from fednpg.envs.interface import Measured, as_reward, count_answers, masker, measures
from fednpg.envs.naming import Env, Info, Vector, Wrapper
from fednpg.errors import InputError
from fednpg.policy.spaces import Sample, Spaces, assembled, leaves, part_at


class Outcome(NamedTuple):
    """Of one step of a vector. Each array has a row for each sub-environment."""

    observations: Array  # to act on next
    following: Array  # the observations that the step led to, before any reset
    rewards: Array
    terminated: Array
    over: Array  # terminated or truncated
    infos: Info

    def info(self, index: int) -> Info:
        """One sub-environment's. A vector says under _KEY which of them have KEY."""
        infos = self.infos.get("final_info", self.infos) if self.over[index] else self.infos
        if not isinstance(infos, Mapping):
            return infos[index] or {}
        listed: Info = {key: it for key, it in infos.items() if np.iterable(it)}
        return {
            key: values[index]
            for key, values in listed.items()
            if not isinstance(values, Mapping | str)
            if len(values) == len(self.over) and infos.get(f"_{key}", {index: True})[index]
        }


class Stepping:
    """A vector with any kind of autoreset, whose observations come flattened."""

    def __init__(self, vector: Vector, spaces: Spaces) -> None:
        count_answers(vector)
        self.vector, self._spaces, self._masks = vector, spaces, masker(vector)
        mode = vector.metadata.get("autoreset_mode")
        self._mode = getattr(mode, "value", mode)  # NextStep, SameStep, Disabled or None
        self.waiting = np.zeros(vector.num_envs, bool)  # those whose next step is their reset
        self.seen: Sample = None  # the latest observations, as the vector gave them

    def reset(self, seed: int | None) -> Array:
        self.waiting = np.zeros_like(self.waiting)
        return self._rows(self.vector.reset(seed=seed)[0])

    def step(self, actions: Sample) -> Outcome:
        seen, rewards, terminated, truncated, infos = self.vector.step(actions)
        over, rewards = np.logical_or(terminated, truncated) & ~self.waiting, np.ravel(rewards)
        rows = following = self._rows(seen)
        if self._mode is None and rewards[self.waiting].any():
            raise InputError(
                "the vector pays a reward just after an episode's end, so it seems to reset in the "
                "same step; give info['final_obs'], or say how it resets in "
                "metadata['autoreset_mode']"
            )
        finals = infos.get("final_obs", infos.get("final_observation"))
        if self._mode == "NextStep" or (self._mode is None and finals is None):
            self.waiting = over
        elif over.any() and self._mode == "Disabled":
            rows = self._rows(self.vector.reset(options={"reset_mask": over})[0])
        elif over.any():
            following = rows.copy()
            following[over] = [self._final(finals, it) for it in np.flatnonzero(over).tolist()]
        return Outcome(rows, following, rewards, terminated, over, infos)

    def legal(self) -> Array:
        """A sub-environment that waits for its reset ignores its action, and may allow none."""
        legal = np.ones((len(self.waiting), sum(self._spaces.action_map.groups)), bool)
        if len(playing := np.flatnonzero(~self.waiting)):
            if isinstance(self.vector, Copies):
                masks: list[Sample] = [self.vector.copies[it].masks() for it in playing]
            elif self._spaces.observes_masks and not self._masks:
                each = list(iterate(self.vector.observation_space, self.seen))
                masks = [self._spaces.masks_for(each[it]) for it in playing]
            else:
                every = self._masks() if self._masks else self.vector.unwrapped.call("action_masks")
                masks = [every[it] for it in playing]
            legal[playing] = self._spaces.legal(masks, len(masks))
        return legal

    def _final(self, finals: Sample, index: int) -> Array:
        """`finals` has an entry for each sub-environment, or is a batch of a Dict or a Tuple."""
        if finals is None:
            raise InputError(
                "a vector that resets in the same step must give each episode's last observation "
                "in info['final_obs']"
            )
        space = self._spaces.observation
        if isinstance(finals, Mapping | tuple):
            final = assembled(space, (part_at(path, finals)[index] for path, _ in leaves(space)))
        else:
            final = finals[index]
        return self._spaces.flatten(final).ravel()

    def _rows(self, observations: Sample) -> Array:
        self.seen, flat = observations, isinstance(self.vector, Copies)
        rows = np.array(observations if flat else self._spaces.flatten(observations))
        if len(rows) != (count := len(self.waiting)):
            raise InputError(f"a vector of {count} environments gave {len(rows)} observations")
        return rows


class _Copy(Wrapper):
    """Its answers are in the strict form that a vector needs, whatever the environment's are."""

    def __init__(self, env: Env, spaces: Spaces, measured: Measured) -> None:
        super().__init__(env)
        self.observation_space = Box(-np.inf, np.inf, (spaces.features,), np.float64)
        self._flatten, self._measured, self.masks = spaces.flatten, measured, masker(env) or list
        self.left = math.inf  # steps, before this episode is truncated

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Array, Info]:
        self.left = math.inf
        return self._flatten(self.env.reset(seed=seed)[0])[0], {}

    def step(self, action: Sample) -> tuple[Array, float, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        found = measures(info, self._measured) if terminated or truncated else {}
        row, self.left = self._flatten(observation)[0], self.left - 1
        return row, as_reward(reward), bool(terminated), bool(truncated or not self.left), found


def head_starts(num_envs: int, time_limit: int | None) -> Array:
    return np.arange(num_envs) * (time_limit or 0) // num_envs


class Copies(SyncVectorEnv):
    """Environments that step in turn. Its observations come flattened."""

    def __init__(
        self, envs: Sequence[Env], spaces: Spaces, time_limit: int | None, measured: Measured
    ) -> None:
        self.copies, self._time_limit = [_Copy(it, spaces, measured) for it in envs], time_limit
        super().__init__([partial(self.copies.__getitem__, it) for it in range(len(envs))], False)

    def stagger(self) -> Array:
        """Truncate the episodes that have just begun. It gives how many steps early."""
        starts = head_starts(self.num_envs, self._time_limit)
        for copy, early in zip(self.copies, starts, strict=True):
            copy.left = self._time_limit - early if early else math.inf
        return starts

    def close_extras(self, **_: object) -> None:
        """The first is its owner's to close."""
        for env in self.copies[1:]:
            env.close()


class FirstOfVector(Env):
    """A vector as one environment, for checks and evaluation. The others in it idle along."""

    def __init__(self, vector: Vector) -> None:
        self.vector, self.spec = vector, vector.unwrapped.spec
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self._spaces = Spaces(self.observation_space, self.action_space)
        self._stepping = Stepping(vector, self._spaces)
        self._masked = self._spaces.action_map.groups and (
            masker(vector) or self._spaces.observes_masks or self._all_have("action_masks")
        )
        if self._masked:
            self.action_masks = lambda: self._stepping.legal()[0]

    @property
    def time_limit(self) -> int | None:
        """`make_vec` leaves the registered one in the spec, whichever it applies."""
        if self._all_have("_max_episode_steps"):
            return int(max(self.vector.unwrapped.call("_max_episode_steps")))
        if self.spec is None:
            return None
        limit = self.spec.kwargs.get("max_episode_steps") or self.spec.max_episode_steps
        return None if limit == -1 else limit

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Sample, Info]:
        self._stepping.reset(seed)
        return self._first_observation(), {}

    def step(self, action: Sample) -> tuple[Sample, float, bool, bool, Info]:
        count = self.vector.num_envs
        others = self._first_legal() if self._masked else [action] * (count - 1)
        blank: Sample = create_empty_array(self.action_space, count)
        outcome = self._stepping.step(concatenate(self.action_space, [action, *others], blank))
        terminated, over = bool(outcome.terminated[0]), bool(outcome.over[0])
        seen = self._first_observation()
        return seen, outcome.rewards[0], terminated, over and not terminated, outcome.info(0)

    def render(self) -> Array:
        return np.asarray(self.vector.render()[0])

    def close(self) -> None:
        self.vector.close()

    def _first_observation(self) -> Sample:
        return next(iter(iterate(self.vector.observation_space, self._stepping.seen)))

    def _all_have(self, name: str) -> bool:
        """Asked for a missing attribute, the workers of an AsyncVectorEnv would end."""
        call = getattr(self.vector.unwrapped, "call", None)
        return bool(call and all(call("has_wrapper_attr", name)))

    def _first_legal(self) -> list[Sample]:
        """An action for each of the other sub-environments."""
        mapping, legal = self._spaces.action_map, self._stepping.legal()
        picks = [it.argmax(axis=1) for it in np.hsplit(legal, np.cumsum(mapping.groups)[:-1])]
        draws = np.zeros((len(legal), len(mapping.centre) - len(picks)))
        return list(map(self._spaces.as_action, mapping(np.column_stack([draws, *picks]))[1:]))
