"""Running the policy in many environments, through Gymnasium's vector interface."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.acting import actor, rehearse
from fednpg.collectors.answers import SEEDS, counted_answers, measures
from fednpg.collectors.base import Behaviour, Streams
from fednpg.collectors.gymnasium_env import NOT_REPLAYED
from fednpg.collectors.lanes import Copies, Vector, autoreset, info_of, masks_of_lanes, rows_of
from fednpg.collectors.lockstep import Lockstep, Steps
from fednpg.collectors.randomness import GlobalState, seed_globals
from fednpg.policy.spaces import Spaces

# A vector takes a seed only for all its lanes at once, and a resume replays it from there. So it
# gets a new one after this many episodes of the greatest length.
REPLAYED_EPISODES = 10


class VectorCollector(Lockstep):
    def __init__(
        self,
        vector: Vector,
        spaces: Spaces,
        limit: int,
        seed: int | None,
        agent: int,
        measured: Sequence[str | None],
    ) -> None:
        super().__init__(vector.num_envs, limit, seed, agent)
        self._vector, self._spaces, self._measured = vector, spaces, measured
        self._mode = autoreset(vector)
        self._rows = np.empty((0, 0))  # each lane's flattened observation
        self._waiting = np.zeros(self.lanes, bool)  # the lanes whose next step is their reset
        self._first_seed, self._length = 0, 0
        self._history: tuple[Array, ...] = ()  # the choices since that seed
        self._globals = GlobalState.now()

    def rehearse(self, behaviour: Behaviour) -> None:
        rehearse(behaviour, self._spaces, self.lanes)

    def close(self) -> None:
        self._vector.close()

    def save(self) -> Saved:
        if not (saved := super().save()):
            return {}
        choices = np.concatenate(self._history)
        return saved | {"seed": self._first_seed, "choices": choices, "observations": self._rows}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        if not saved:
            return
        self._reset(int(saved["seed"]))
        for choices in saved["choices"]:
            self._step(self._spaces.action_map(choices))
            yield None
        if np.array_equal(self._rows, saved["observations"]):
            self._totals, self._history = saved["totals"], (saved["choices"],)
            self._length, self._globals = len(saved["choices"]), GlobalState.now()
        else:
            yield NOT_REPLAYED

    @property
    def _stale(self) -> bool:
        return self._length >= REPLAYED_EPISODES * self._limit

    def _restart(self, random: np.random.Generator, staggered: bool) -> Array:
        seed = int(random.integers(SEEDS - self.lanes))  # each lane adds its number
        return self._reset(seed, staggered)

    def _reset(self, seed: int, staggered: bool = True) -> Array:
        seed_globals(seed)
        self._rows = rows_of(self._vector, self._spaces, self._vector.reset(seed=seed)[0])
        self._first_seed, self._length, self._history = seed, 0, ()
        self._waiting, self._globals = np.zeros(self.lanes, bool), GlobalState.now()
        if staggered and isinstance(self._vector, Copies):  # no other vector can end one lane
            return self._vector.stagger()
        return np.zeros(self.lanes)

    @counted_answers()
    def _advance(self, behaviour: Behaviour, count: int, streams: Streams) -> Steps:
        network, spaces, lanes = behaviour.network, self._spaces, self.lanes
        mapping, packed, total = spaces.action_map, network.features.packed, count * lanes
        first = packed(self._rows)
        observations, following = np.empty((2, total, first.shape[1]), first.dtype)
        actions = np.empty((total, len(mapping.centre)))
        choices = np.empty(actions.shape, np.float32)
        noise = network.noise(behaviour.parameters, total, streams.actions)
        act = actor(behaviour, mapping, observations, noise, choices, actions)
        legal = np.empty((total, sum(mapping.groups) * spaces.masked), bool)
        rewards, (terminated, over, real) = np.empty(total), np.empty((3, total), bool)
        found = np.full((total, len(self._measured)), np.nan)

        self._globals.restore()
        for start in range(0, total, lanes):
            now = slice(start, start + lanes)
            observations[now], real[now] = first, ~self._waiting
            if spaces.masked:
                legal[now] = masks_of_lanes(self._vector, spaces, self._waiting)
                network.forbid(noise[now], legal[now])
            act(start, start + lanes)
            finals, rewards[now], terminated[now], over[now], infos = self._step(actions[now])
            following[now] = first = packed(finals)
            if finals is not self._rows:
                first = packed(self._rows)
            for lane in np.flatnonzero(over[now]).tolist() if infos else ():
                known = measures(info_of(infos, lane, self._measured), self._measured)
                found[start + lane] = [known.get(key or "", np.nan) for key in self._measured]

        fields = observations, legal, choices, rewards, following, terminated, over, real, found
        steps = Steps._make(it.reshape(count, lanes, *it.shape[1:]) for it in fields)
        self._history, self._length = (*self._history, steps.choices), self._length + count
        self._globals = GlobalState.now()
        return steps

    def _step(self, numbers: Array) -> tuple[Array, Array, Array, Array, Mapping[str, Any]]:
        """What it led to before any reset, the rewards, the terminations, the ends and the info."""
        vector, spaces = self._vector, self._spaces
        seen, rewards, terminated, truncated, infos = vector.step(spaces.as_action(numbers))
        over = np.logical_or(terminated, truncated) & ~self._waiting
        self._rows = finals = rows_of(vector, spaces, seen)
        if self._mode == "NextStep":
            self._waiting = over
        elif over.any() and self._mode == "SameStep":
            finals = finals.copy()
            for lane in np.flatnonzero(over):
                finals[lane] = rows_of(vector, spaces, infos["final_obs"][lane], 1)
            infos = infos.get("final_info", infos)
        elif over.any():
            self._rows = rows_of(vector, spaces, vector.reset(options={"reset_mask": over})[0])
        return finals, np.ravel(rewards), terminated, over, infos
