"""Gymnasium's vectors: stepping one of any kind, and using one as a single environment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from fednpg.arrays import Array
from fednpg.envs.groups import EnvGroup, Outcome, Turnover
from fednpg.envs.interface import SEEDS, count_answers, masker
from fednpg.envs.naming import Env, Info, Vector
from fednpg.errors import InputError
from fednpg.policy.spaces import Sample, Spaces, assembled, leaves, part_at


@dataclass(frozen=True)
class _Infos(Sequence[Info]):
    """A vector's `info`, read as one for each sub-environment, and only when that is asked for."""

    infos: Info
    over: Array

    def __len__(self) -> int:
        return len(self.over)

    def __getitem__(self, index: Any) -> Any:
        infos = self.infos.get("final_info", self.infos) if self.over[index] else self.infos
        if not isinstance(infos, Mapping):
            return infos[index] or {}
        own = {}
        for key, values in infos.items():
            listed = np.iterable(values) and not isinstance(values, Mapping | str)
            # A vector says under _KEY which of its sub-environments have KEY.
            having = infos.get(f"_{key}")
            if listed and len(values) == len(self) and (having is None or having[index]):
                own[key] = values[index]
        return own


class VectorGroup(EnvGroup):
    """A vector with any kind of autoreset, as a group."""

    def __init__(self, vector: Vector, spaces: Spaces) -> None:
        super().__init__(spaces, vector.num_envs)
        self.seeds = SEEDS - self.width  # each sub-environment adds its number to the seed
        count_answers(vector)
        self.vector = vector
        self.seen: Sample = None  # the latest observations, as the vector gave them
        self._masks = masker(vector)
        mode = vector.metadata.get("autoreset_mode")
        self._mode = getattr(mode, "value", mode)  # NextStep, SameStep, Disabled or None

    def reset(self, seed: int | None) -> Array:
        self.acting = np.ones(self.width, bool)
        observations, _ = self.vector.reset(seed=seed)
        return self._rows(observations)

    def step(self, actions: Array) -> Outcome:
        return self.step_with(self.spaces.as_action(actions))

    def step_with(self, actions: Sample) -> Outcome:
        """Take one step with a batch of actions in the vector's own space."""
        seen, rewards, terminated, truncated, infos = self.vector.step(actions)
        real = self.acting
        over = np.logical_or(terminated, truncated) & real
        rewards = np.ravel(rewards)
        observations = following = self._rows(seen)
        if self._mode is None and rewards[~real].any():
            raise InputError(
                "the vector pays a reward just after an episode's end, so it seems to reset in the "
                "same step; give info['final_obs'], or say how it resets in "
                "metadata['autoreset_mode']"
            )
        finals = infos.get("final_obs", infos.get("final_observation"))
        if self._mode == "NextStep" or (self._mode is None and finals is None):
            self.acting = ~over
        elif over.any() and self._mode == "Disabled":
            seen, _ = self.vector.reset(options={"reset_mask": over})
            observations = self._rows(seen)
        elif over.any():
            following = observations.copy()
            for index in np.flatnonzero(over).tolist():
                following[index] = self._final(finals, index)
        turnover = Turnover(
            real=real, terminated=terminated, over=over, finished=over, observations=observations
        )
        return Outcome(following, rewards, _Infos(infos, over), turnover)

    def legal(self) -> Array:
        # A sub-environment that waits for its reset ignores its action, and may allow none.
        legal = self.all_legal()
        acting = np.flatnonzero(self.acting)
        if not len(acting):
            return legal
        if self.spaces.observes_masks and not self._masks:
            observations = list(iterate(self.vector.observation_space, self.seen))
            masks = [self.spaces.masks_for(observations[index]) for index in acting]
        else:
            every = self._masks() if self._masks else self.vector.unwrapped.call("action_masks")
            masks = [every[index] for index in acting]
        legal[acting] = self.spaces.legal(masks, len(masks))
        return legal

    def close(self) -> None:
        self.vector.close()

    def _final(self, finals: Sample, index: int) -> Array:
        """`finals` has an entry for each sub-environment, or is a batch of a Dict or a Tuple."""
        if finals is None:
            raise InputError(
                "a vector that resets in the same step must give each episode's last observation "
                "in info['final_obs']"
            )
        space = self.spaces.observation
        if isinstance(finals, Mapping | tuple):
            final = assembled(space, (part_at(path, finals)[index] for path, _ in leaves(space)))
        else:
            final = finals[index]
        return self.spaces.flatten(final).ravel()

    def _rows(self, observations: Sample) -> Array:
        self.seen = observations
        rows = np.array(self.spaces.flatten(observations))  # the vector may reuse its array
        if len(rows) != self.width:
            raise InputError(f"a vector of {self.width} environments gave {len(rows)} observations")
        return rows


class FirstOfVector(Env):
    """A vector as one environment, for checks and evaluation. The others in it idle along."""

    def __init__(self, vector: Vector) -> None:
        self.vector, self.spec = vector, vector.unwrapped.spec
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self._spaces = Spaces(self.observation_space, self.action_space)
        self._group = VectorGroup(vector, self._spaces)
        self._masked = self._spaces.action_map.groups and (
            masker(vector) or self._spaces.observes_masks or self._all_have("action_masks")
        )
        if self._masked:
            self.action_masks = lambda: self._group.legal()[0]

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
        self._group.reset(seed)
        return self._first_observation(), {}

    def step(self, action: Sample) -> tuple[Sample, float, bool, bool, Info]:
        count = self.vector.num_envs
        others = self._first_legal() if self._masked else [action] * (count - 1)
        blank: Sample = create_empty_array(self.action_space, count)
        outcome = self._group.step_with(concatenate(self.action_space, [action, *others], blank))
        assert outcome.turnover is not None
        reward = np.ravel(outcome.rewards)[0]
        terminated = bool(outcome.turnover.terminated[0])
        truncated = bool(outcome.turnover.over[0]) and not terminated
        return self._first_observation(), reward, terminated, truncated, outcome.infos[0]

    def render(self) -> Array:
        return np.asarray(self.vector.render()[0])

    def close(self) -> None:
        self.vector.close()

    def _first_observation(self) -> Sample:
        return next(iter(iterate(self.vector.observation_space, self._group.seen)))

    def _all_have(self, name: str) -> bool:
        """Asked for a missing attribute, the workers of an AsyncVectorEnv would end."""
        call = getattr(self.vector.unwrapped, "call", None)
        return bool(call and all(call("has_wrapper_attr", name)))

    def _first_legal(self) -> list[Sample]:
        """An action for each of the other sub-environments."""
        mapping, legal = self._spaces.action_map, self._group.legal()
        picks = [it.argmax(axis=1) for it in np.hsplit(legal, np.cumsum(mapping.groups)[:-1])]
        draws = np.zeros((len(legal), len(mapping.centre) - len(picks)))
        return list(map(self._spaces.as_action, mapping(np.column_stack([draws, *picks]))[1:]))
