"""Gymnasium's vectors: stepping one of any kind, and using one as a single environment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from fednpg.arrays import Array
from fednpg.envs.groups import EnvGroup, Outcome, Turnover
from fednpg.envs.interface import APPLIED, SEEDS, check_answers, mask_reader, overrides_in
from fednpg.envs.naming import Env, Info, Vector
from fednpg.errors import InputError
from fednpg.policy.spaces import Sample, Spaces, assembled, leaves, part_at


@dataclass(frozen=True)
class _Infos(Sequence[Info]):
    """A vector's `info`, as one for each sub-environment. Each is made only if it is asked for."""

    infos: Info
    over: Array  # whether each sub-environment's episode has ended in this step

    def __len__(self) -> int:
        return len(self.over)

    def __getitem__(self, index: Any) -> Any:
        infos = self.infos.get("final_info", self.infos) if self.over[index] else self.infos
        if not isinstance(infos, Mapping):  # Older vectors give a list.
            return infos[index] or {}
        own = {}
        for key, values in infos.items():
            is_list = np.iterable(values) and not isinstance(values, Mapping | str)
            if not is_list or len(values) != len(self):
                continue
            # A vector says under _KEY which of its sub-environments have KEY.
            has_key = infos.get(f"_{key}")
            if has_key is None or has_key[index]:
                own[key] = values[index]
        return own

    def overrides(self, real: Array) -> dict[int, Sample] | None:
        """Give the applied action of each sub-environment that took a step and says what it was."""
        if APPLIED not in self.infos and not self.over.any():
            return None
        if isinstance(self.infos.get(APPLIED), Mapping):
            raise InputError(f"a vector's info[{APPLIED!r}] must be an array, and not a dict")
        rows = real if APPLIED in self.infos else self.over
        return overrides_in([self[row] if wanted else None for row, wanted in enumerate(rows)])


class VectorGroup(EnvGroup):
    """A Gymnasium vector as a group of environments, whichever way it resets.

    After an episode's end, a vector may reset that sub-environment in the next step, which then
    does not count. Or it resets in the same step, and gives the last observation in `info`. Or it
    leaves the reset to us.
    """

    def __init__(self, vector: Vector, spaces: Spaces) -> None:
        super().__init__(spaces, vector.num_envs)
        self.seeds = SEEDS - self.width  # Each sub-environment adds its number to the seed.
        check_answers(vector)
        self.vector = vector
        self.latest: Sample = None  # the latest observations, as the vector gave them
        self._read_masks = mask_reader(vector)
        mode = vector.metadata.get("autoreset_mode")
        self._autoreset = getattr(mode, "value", mode)  # NextStep, SameStep, Disabled or None

    def reset(self, seed: int | None) -> Array:
        self.acting = np.ones(self.width, bool)
        observations, _ = self.vector.reset(seed=seed)
        return self._take_in(observations)

    def step(self, actions: Array) -> Outcome:
        return self.step_with(self.spaces.as_action(actions))

    def step_with(self, actions: Sample) -> Outcome:
        """Take one step with a batch of actions in the vector's own space."""
        given, rewards, terminated, truncated, infos = self.vector.step(actions)
        real = self.acting
        over = np.logical_or(terminated, truncated) & real
        rewards = np.ravel(rewards)
        observations = following = self._take_in(given)
        if self._autoreset is None and rewards[~real].any():
            raise InputError(
                "the vector pays a reward just after an episode's end, so it seems to reset in the "
                "same step; give info['final_obs'], or say how it resets in "
                "metadata['autoreset_mode']"
            )

        finals = infos.get("final_obs", infos.get("final_observation"))
        if self._autoreset == "NextStep" or (self._autoreset is None and finals is None):
            self.acting = ~over
        elif over.any() and self._autoreset == "Disabled":
            given, _ = self.vector.reset(options={"reset_mask": over})
            observations = self._take_in(given)
        elif over.any():  # The vector has reset in this step.
            following = observations.copy()
            for index in np.flatnonzero(over).tolist():
                following[index] = self._final_observation(finals, index)
        turnover = Turnover(
            real=real, terminated=terminated, over=over, finished=over, observations=observations
        )
        own_infos = _Infos(infos, over)
        return Outcome(following, rewards, own_infos, turnover, own_infos.overrides(real))

    def legal(self) -> Array:
        # A sub-environment that waits for its reset ignores its action, and may allow none.
        legal = self.all_legal()
        acting = np.flatnonzero(self.acting)
        if len(acting):
            all_masks = self._masks()
            legal[acting] = self.spaces.legal([all_masks[index] for index in acting], len(acting))
        return legal

    def close(self) -> None:
        self.vector.close()

    def _masks(self) -> Sample:
        """Read all the masks: from the vector, its observations, or each sub-environment."""
        if self._read_masks:
            return self._read_masks()
        if self.spaces.observes_masks:
            observations = iterate(self.vector.observation_space, self.latest)
            return [self.spaces.masks_for(observation) for observation in observations]
        return self.vector.unwrapped.call("action_masks")

    def _final_observation(self, finals: Sample, index: int) -> Array:
        """Flatten the last observation of a sub-environment that has reset in this step.

        `finals` has an entry for each sub-environment, or is a batch of a Dict or a Tuple.
        """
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

    def _take_in(self, observations: Sample) -> Array:
        """Keep the vector's observations as the latest, and return them flattened."""
        self.latest = observations
        rows = np.array(self.spaces.flatten(observations))  # The vector may reuse its array.
        if len(rows) != self.width:
            raise InputError(f"a vector of {self.width} environments gave {len(rows)} observations")
        return rows


class FirstOfVector(Env):
    """A vector's first sub-environment as an ordinary environment, for checks and evaluation.

    The others have to step too. They take the same action, or under masks their first legal one.
    """

    def __init__(self, vector: Vector) -> None:
        self.vector = vector
        self.spec = vector.unwrapped.spec
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self._spaces = Spaces(self.observation_space, self.action_space)
        self._group = VectorGroup(vector, self._spaces)
        self._masked = self._spaces.action_map.groups and (
            mask_reader(vector) or self._spaces.observes_masks or self._all_have("action_masks")
        )
        if self._masked:
            self.action_masks = lambda: self._group.legal()[0]

    @property
    def time_limit(self) -> int | None:
        """The most steps that an episode can have, or None if there is no limit."""
        # The spec comes last, since `make_vec` leaves the registered limit in it whichever applies.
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
        others = self._others_legal_actions() if self._masked else [action] * (count - 1)
        blank: Sample = create_empty_array(self.action_space, count)
        actions = concatenate(self.action_space, [action, *others], blank)
        outcome = self._group.step_with(actions)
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
        return next(iter(iterate(self.vector.observation_space, self._group.latest)))

    def _all_have(self, name: str) -> bool:
        """Tell whether every sub-environment has this attribute.

        We cannot just try it, because the workers of an AsyncVectorEnv end if it is missing.
        """
        call = getattr(self.vector.unwrapped, "call", None)
        return bool(call and all(call("has_wrapper_attr", name)))

    def _others_legal_actions(self) -> list[Sample]:
        """Return the first legal action of each sub-environment but the first."""
        mapping = self._spaces.action_map
        legal = self._group.legal()
        by_group = np.hsplit(legal, np.cumsum(mapping.groups)[:-1])
        picks = [options.argmax(axis=1) for options in by_group]
        draws = np.zeros((len(legal), mapping.draws))
        actions = mapping(np.column_stack([draws, *picks]))
        return [self._spaces.as_action(action) for action in actions[1:]]
