"""Environments that step together, as the acting loop sees them: one row for each.

A single environment is a group of one, and a world's players are the rows of another. Gymnasium's
vectors are in `vectors.py`.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fednpg.arrays import Array
from fednpg.envs.bridge import with_every_info
from fednpg.envs.interface import (
    APPLIED,
    SEEDS,
    Measured,
    as_reward,
    mask_reader,
    overrides_in,
    spaces_of,
)
from fednpg.envs.naming import Env
from fednpg.envs.world import World
from fednpg.policy.spaces import Sample, Spaces


class Turnover(NamedTuple):
    """Which rows sat a step out, or came to an end in it. Each array has an entry for each row."""

    real: Array  # False where the environment only reset, or its player was absent
    terminated: Array
    over: Array  # whether the trajectory ends here, by termination or truncation
    finished: Array  # whether the episode's return is complete
    observations: Array | None  # to act on next; None if the group needs a reset first
    policy_took_part: bool = True  # False if the episode was all a fallback's controller's


class Outcome(NamedTuple):
    """What the environments made of one step's actions."""

    following: Array  # the flattened observations that the step led to, before any reset
    rewards: Array | float
    # Each row's `info`, which `interface.measures` reads numbers from. It may be None, and means
    # nothing for a row that sat the step out. A vector's lacks nested dicts. With no `--wrapper`,
    # it is empty from the MuJoCo stepper, and from a `Bridged` environment until an episode's end.
    infos: Sequence[Any]
    turnover: Turnover | None = None  # None if every row took the step, and goes on
    overrides: Mapping[int, Sample] | None = None  # what was really done, for the rows that say
    by_controller: bool = False  # whether a fallback's controller acted in place of the policy

    def under_fallback(self, action: Sample | None, policy_took_part: bool) -> "Outcome":
        """Add the action of a fallback's controller, if it acted, for a group of one."""
        turnover = self.turnover and self.turnover._replace(policy_took_part=policy_took_part)
        if action is None:
            return self._replace(turnover=turnover)
        # An interlock has the last word over the controller too.
        overrides = self.overrides or {0: action}
        return self._replace(turnover=turnover, overrides=overrides, by_controller=True)


def ending(terminated: bool) -> Turnover:
    """Give the turnover of a group of one whose episode has just ended."""
    yes = np.ones(1, bool)
    return Turnover(
        real=yes, terminated=yes & bool(terminated), over=yes, finished=yes, observations=None
    )


class EnvGroup(ABC):
    """`width` environments with the same spaces, whose observations come flattened."""

    seeds = SEEDS  # a seed of the group is less than this

    def __init__(self, spaces: Spaces, width: int) -> None:
        self.spaces = spaces
        self.width = width
        self.acting = np.ones(width, bool)  # the rows whose next action will count

    @abstractmethod
    def reset(self, seed: int) -> Array:
        """Begin a new episode everywhere, and give the observations."""

    @abstractmethod
    def legal(self) -> Array:
        """Give each row's action mask. A row that is not acting allows everything."""

    @abstractmethod
    def step(self, actions: Array) -> Outcome:
        """Take one step. `actions` has a row of numbers from the action map for each row."""

    def stagger(self) -> Array:
        """Have new episodes truncated at different lengths, if possible. Give how much early."""
        return np.zeros(self.width)

    def close(self) -> None:
        """Close the environments that were made for this group alone."""

    def no_observations(self) -> Array:
        """Give a row of zeros for each environment."""
        return np.zeros((self.width, self.spaces.features))

    def all_legal(self) -> Array:
        """Give action masks that allow everything."""
        return np.ones((self.width, sum(self.spaces.action_map.groups)), bool)


class Single(EnvGroup):
    """One environment, which gets a new seed for each episode.

    With `needs_every_step`, no fast path is taken that skips a step's `info`.
    """

    def __init__(self, env: Env, measured: Measured, needs_every_step: bool = False) -> None:
        super().__init__(spaces_of(env), width=1)
        self.observation: Sample = None  # the latest, as the environment gave it
        self._env = with_every_info(env) if needs_every_step else _with_fast_stepper(env, measured)
        self.accelerated = self._env is not env  # whether it has `stretch`
        self._masks = mask_reader(env)

    def reset(self, seed: int | None) -> Array:
        self.observation, _ = self._env.reset(seed=seed)
        return self.spaces.flatten(self.observation)

    def legal(self) -> Array:
        assert self._masks is not None
        return self.spaces.legal(self._masks())

    def step(self, actions: Array) -> Outcome:
        spaces = self.spaces
        observation, reward, terminated, truncated, info = self._env.step(
            spaces.as_action(actions[0])
        )
        self.observation = observation
        return Outcome(
            spaces.flatten(observation),
            reward if type(reward) is float else as_reward(reward),
            (info,),
            ending(terminated) if terminated or truncated else None,
            overrides_in((info,)) if type(info) is not dict or APPLIED in info else None,
        )

    def stretch(
        self, start: int, stop: int, rewards: Array, policy: tuple[object, ...]
    ) -> tuple[int, bool, bool]:
        """Run a policy for many steps in one call, as the MuJoCo stepper's `stretch` does."""
        return cast(
            tuple[int, bool, bool], cast(Any, self._env).stretch(start, stop, rewards, policy)
        )


class Copies(EnvGroup):
    """Copies of one environment, which step in turn. After its end, each takes a step to reset."""

    def __init__(
        self,
        envs: Sequence[Env],
        time_limit: int | None,
        measured: Measured,
        needs_every_step: bool = False,
    ) -> None:
        super().__init__(spaces_of(envs[0]), len(envs))
        self.seeds = SEEDS - self.width  # each copy adds its number to the seed
        self._envs = envs
        self._copies = [Single(env, measured, needs_every_step) for env in envs]
        self._time_limit = time_limit
        self._steps_left = [math.inf] * self.width  # before we truncate each episode

    def reset(self, seed: int) -> Array:
        self.acting = np.ones(self.width, bool)
        self._steps_left = [math.inf] * self.width
        observations = self.no_observations()
        for index, copy in enumerate(self._copies):
            observations[index] = copy.reset(seed + index)
        return observations

    def stagger(self) -> Array:
        starts = head_starts(self.width, self._time_limit)
        for index in np.flatnonzero(starts).tolist():
            self._steps_left[index] = self._time_limit - starts[index]
        return starts

    def legal(self) -> Array:
        legal = self.all_legal()
        for index in np.flatnonzero(self.acting).tolist():
            legal[index] = self._copies[index].legal()
        return legal

    def step(self, actions: Array) -> Outcome:
        real = self.acting
        following = self.no_observations()
        rewards = np.zeros(self.width)
        infos: list[object] = [None] * self.width
        terminated = np.zeros(self.width, bool)
        over = np.zeros(self.width, bool)
        for index, copy in enumerate(self._copies):
            if not real[index]:
                following[index] = copy.reset(None)
                self._steps_left[index] = math.inf
                continue
            outcome = copy.step(actions[index : index + 1])
            following[index] = outcome.following
            rewards[index] = outcome.rewards
            infos[index] = outcome.infos[0]
            self._steps_left[index] -= 1
            if outcome.turnover is not None:
                terminated[index] = outcome.turnover.terminated[0]
            if outcome.turnover is not None or not self._steps_left[index]:
                over[index] = True
        self.acting = ~over
        overrides = overrides_in(infos)
        turnover = Turnover(
            real=real, terminated=terminated, over=over, finished=over, observations=following
        )
        return Outcome(following, rewards, infos, turnover, overrides)

    def close(self) -> None:
        for env in self._envs[1:]:  # the first is its owner's to close
            env.close()


class Players(EnvGroup):
    """The players of a world. One may leave and come back, and its return waits for the world."""

    def __init__(self, env: Env) -> None:
        self._env = env
        self._world = cast(World, env.unwrapped)
        super().__init__(spaces_of(env), len(self._world.names))
        self._last_infos: dict[int, object] = {}  # of the players that have left this episode

    def reset(self, seed: int) -> Array:
        self._env.reset(seed=seed)
        self._last_infos = {}
        return self._look()

    def legal(self) -> Array:
        legal = self.all_legal()
        for player, view in self._world.live.items():
            legal[player] = view.legal
        return legal

    def step(self, actions: Array) -> Outcome:
        real = self.acting
        following = self.no_observations()
        rewards = np.zeros(self.width)
        infos: list[object] = [None] * self.width
        terminated = np.zeros(self.width, bool)
        over = np.zeros(self.width, bool)
        chosen = {player: self.spaces.as_action(actions[player]) for player in self._world.live}
        for player, step in self._world.advance(chosen).items():
            following[player] = step.flat
            rewards[player] = step.reward
            infos[player] = step.info
            terminated[player] = step.terminated
            over[player] = step.over
            if step.over:  # the world may reuse its table
                is_table = isinstance(step.info, Mapping)
                self._last_infos[player] = dict(cast(Any, step.info)) if is_table else None

        overrides = overrides_in(infos)
        finished = np.zeros(self.width, bool)
        observations = self._look() if self._world.live else None
        if observations is None:
            for player, info in self._last_infos.items():
                finished[player] = True
                infos[player] = info
        turnover = Turnover(
            real=real,
            terminated=terminated,
            over=over,
            finished=finished,
            observations=observations,
        )
        return Outcome(following, rewards, infos, turnover, overrides)

    def _look(self) -> Array:
        """Note who is live, and give their observations. An absent player's are zeros."""
        self.acting = np.zeros(self.width, bool)
        observations = self.no_observations()
        for player, view in self._world.live.items():
            self.acting[player] = True
            observations[player] = view.flat
        return observations


def head_starts(width: int, time_limit: int | None) -> Array:
    """Give how many steps early to truncate each first episode, so that they are spread evenly."""
    return np.arange(width) * (time_limit or 0) // width


def _with_fast_stepper(env: Env, measured: Measured) -> Env:
    """Give a stock MuJoCo task our stepper, unless an entry of its `info` is wanted."""
    wants_info = any(measured[1:])  # the first is `is_success`, which these tasks do not have
    if "mujoco" not in sys.modules or wants_info:
        return env
    from fednpg.envs.mujoco_stepper import accelerated

    return accelerated(env)
