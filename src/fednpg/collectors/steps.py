"""The record of a step, and the two forms in which steps are held.

`Steps` names what the learner keeps of each step. An acting loop writes steps into `Transitions`,
in the order in which they happen. `Transitions.batch` turns those into a `Batch`, which lists one
trajectory after another.

To carry something new from the environment to the learner:

1. Add a field to `Steps`. Give it an empty default, as `legal` has, since other code makes batches
   without it, and older checkpoints hold such batches.
2. Make room for it in `Transitions.blank`. Fill that with NaN: MuJoCo's compiled loop never calls
   `write`, and so passes on whatever `blank` left. JAX's calls neither, and leaves the field empty.
3. Fill it in `Transitions.write`, before the early return. `Outcome.infos` says what to expect.
4. Make it up in `federation/dry_run.py`, on whose batches an algorithm runs before it trains.

All else here handles every field alike, except that `check_finite` names the ones that it checks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from fednpg.arrays import Array
from fednpg.envs.groups import Outcome
from fednpg.envs.interface import Measured, costs_in, measures
from fednpg.errors import AgentError
from fednpg.policy.action_normaliser import ActionNormaliser
from fednpg.policy.features import Features, Normaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import Spaces

Rows = Array | slice  # which rows of a record to take

_ROUNDING = 1e-6  # An applied action within this share of the asked one is the same.


@dataclass(frozen=True, kw_only=True)
class Steps:
    """What the learner keeps of some steps. Each field has a row for each step, or is empty."""

    observations: Array  # flattened, with any history, as `Features.packed` gives them
    choices: Array  # the policy's draws and picks, before they are mapped to actions
    rewards: Array
    # The action masks, with no columns if there are none.
    legal: Array = field(default_factory=lambda: np.zeros((0, 0), bool))
    # The entries of `info` that the agent has a limit on, with NaN where a step lacks one.
    costs: Array = field(default_factory=lambda: np.zeros((0, 0)))
    # The choices that stand for what was really done, or NaN where that is the policy's action.
    applied: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    # True where a fallback's controller acted in place of the policy.
    by_controller: Array = field(default_factory=lambda: np.zeros(0, bool))

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def taken(self) -> Array:
        """The choices that were carried out: the applied ones, and otherwise the policy's."""
        return _carried_out(self.choices, self.applied)

    @property
    def overridden(self) -> Array:
        """For each step, whether the policy acted and something else was done."""
        if not self.applied.size:
            return np.zeros(len(self), bool)
        return np.asarray(~np.isnan(self.applied[:, 0]) & ~self.by_controller)

    @property
    def policy_steps(self) -> int:
        """The number of steps in which the policy acted, and not a controller."""
        return len(self) - int(self.by_controller.sum())

    def columns(self, rows: Rows = slice(None)) -> dict[str, Any]:
        """Give these rows of each field of `Steps`, by the field's name."""
        return {column.name: _taken(getattr(self, column.name), rows) for column in fields(Steps)}


@dataclass(frozen=True, kw_only=True)
class Batch(Steps):
    """An agent's steps of one iteration, as one trajectory after another."""

    ends: Array  # True where the next row does not follow on: an episode's end, or the batch's
    # The rows of the ends that are not terminal, and the observation after each of those.
    truncations: Array = field(default_factory=lambda: np.zeros(0, int))
    final_observations: Array = field(default_factory=lambda: np.zeros(0))
    # The returns of the episodes that ended.
    returns: Array = field(default_factory=lambda: np.zeros(0))
    # The sum of each limited cost in each of those episodes.
    episode_costs: Array = field(default_factory=lambda: np.zeros((0, 0)))
    # For each entry of `info` that is logged: how many of those episodes had it, and its sum.
    measures: Array = field(default_factory=lambda: np.zeros((1, 2)))
    # If some steps were taken under an earlier policy μ, each step's min(1, π/μ).
    ratios: Array = field(default_factory=lambda: np.zeros(0))
    reused: int = 0  # how many of the steps an earlier iteration has learned from

    @classmethod
    def joined(cls, parts: Sequence["Batch"]) -> "Batch":
        """Put several batches one after another."""
        starts = np.cumsum([0, *map(len, parts[:-1])])
        truncations = [part.truncations + start for part, start in zip(parts, starts, strict=True)]
        names = [column.name for column in fields(Steps)]
        names += ["ends", "final_observations", "returns", "episode_costs", "ratios"]
        return cls(
            **_concatenated(parts, names),
            truncations=np.concatenate(truncations),
            measures=np.sum([part.measures for part in parts], axis=0),
            reused=sum(part.reused for part in parts),
        )

    def reusable(self, count: int) -> "Batch":
        """Give the last `count` steps for a later iteration, which does not log their episodes."""
        first = len(self) - count
        kept = self.truncations >= first
        return Batch(
            **self.columns(slice(first, None)),
            ends=self.ends[first:],
            truncations=self.truncations[kept] - first,
            final_observations=self.final_observations[kept],
            episode_costs=self.episode_costs[:0],
            measures=np.zeros_like(self.measures),
            reused=count,
        )

    def normalised(
        self, features: Features, normaliser: Normaliser, actions: ActionNormaliser | None = None
    ) -> "Batch":
        """Give the batch with its observations as a network takes them, and its actions too."""
        return replace(
            self,
            choices=actions(self.choices) if actions else self.choices,
            applied=actions(self.applied) if actions else self.applied,
            observations=features.normalised(self.observations, normaliser),
            final_observations=features.normalised(self.final_observations, normaliser),
        )

    @property
    def new_steps(self) -> int:
        """The number of steps that no earlier iteration has learned from."""
        return len(self) - self.reused

    @property
    def importance(self) -> Array:
        """Each step's truncated importance weight. That of a controller's step is zero."""
        weights = self.ratios if len(self.ratios) else np.ones(len(self))
        return np.where(self.by_controller, 0, weights) if self.by_controller.any() else weights

    @property
    def is_on_policy(self) -> bool:
        """Whether the present policy is known to have taken every step."""
        return not (len(self.ratios) or self.by_controller.any())

    @property
    def terminations(self) -> int:
        """The number of steps that ended an episode in a terminal state."""
        return int(self.ends.sum()) - len(self.truncations)

    @property
    def tally(self) -> Array:
        """A count of episodes and a sum, first for the return and then for each of `measures`."""
        return np.vstack([[len(self.returns), self.returns.sum()], self.measures])


@dataclass(frozen=True, kw_only=True)
class Transitions(Steps):
    """Steps of `width` environments as they happen. Row `time * width + i` is environment i's."""

    width: int
    following: Array  # the observation that the step led to, before any reset
    real: Array  # False where the environment only reset, or its player was absent
    terminated: Array
    over: Array  # whether the trajectory ends here, by termination or truncation
    finished: Array  # whether the episode's return is complete. In a world, that is at its end.
    returns: Array  # of each finished episode that is logged, and otherwise NaN
    episode_costs: Array  # the sum of each cost over each finished episode
    policy_took_part: Array  # False at the end of an episode that was all a controller's
    measures: Array  # the logged entries of a finished episode's last `info`, and otherwise NaN

    @classmethod
    def blank(
        cls,
        count: int,
        observations: Array,
        network: PolicyNetwork,
        masked: bool,
        measured: Measured,
        costs: int = 0,
    ) -> Self:
        """Make room for `count` steps of each environment, all real and with no end so far.

        `observations` has a flattened one for each environment, and is read only for its shape.
        `costs` is how many of those the agent has a limit on.
        """
        width = len(observations)
        rows = count * width
        like = network.first_rows(np.zeros_like(observations[:1]))
        choices = np.empty((rows, network.draws + len(network.groups)), np.float32)
        return cls(
            observations=np.empty((rows, like.shape[1]), like.dtype),
            choices=choices,
            rewards=np.empty(rows),
            legal=np.empty((rows, sum(network.groups) if masked else 0), bool),
            costs=np.full((rows, costs), np.nan),
            applied=np.full_like(choices, np.nan),
            by_controller=np.zeros(rows, bool),
            width=width,
            following=np.empty((rows, like.shape[1]), like.dtype),
            real=np.ones(rows, bool),
            terminated=np.zeros(rows, bool),
            over=np.zeros(rows, bool),
            finished=np.zeros(rows, bool),
            returns=np.full(rows, np.nan),
            episode_costs=np.zeros((rows, costs)),
            policy_took_part=np.ones(rows, bool),
            measures=np.full((rows, len(measured)), np.nan),
        )

    def write_overrides(self, now: slice, outcome: Outcome, spaces: Spaces) -> None:
        """Record in the rows `now` what was done in place of the policy's actions."""
        assert outcome.overrides is not None
        self.by_controller[now] = outcome.by_controller
        mapping = spaces.action_map
        for index, action in outcome.overrides.items():
            row = now.start + index
            numbers = spaces.numbers_of(action, "the applied action is")
            asked = spaces.numbers_of(spaces.as_action(mapping(np.nan_to_num(self.choices[row]))))
            same = np.abs(numbers - asked) <= _ROUNDING * np.abs(asked)
            if outcome.by_controller:
                self.applied[row] = mapping.inverse(numbers)
            elif not same.all():
                self.applied[row] = np.where(same, self.choices[row], mapping.inverse(numbers))

    def taken_at(self, now: slice) -> Array:
        """Give the choices that were carried out in the rows `now`."""
        return _carried_out(self.choices[now], self.applied[now])

    def write(
        self,
        now: slice,
        following: Array,
        outcome: Outcome,
        measured: Measured,
        costs: Sequence[str] = (),
    ) -> None:
        """Record in the rows `now` what the environments made of one step's actions.

        `following` is the outcome's observations in the form of a row. `measured` names the entries
        of `info` to log at an episode's end, and `costs` those to keep of every step.
        """
        self.following[now] = following
        self.rewards[now] = outcome.rewards
        if costs:
            self.costs[now] = [costs_in(outcome.infos[row], costs) for row in range(self.width)]
        turnover = outcome.turnover
        if turnover is None:
            return
        self.real[now] = turnover.real
        self.terminated[now] = turnover.terminated
        self.over[now] = turnover.over
        self.finished[now] = turnover.finished
        self.policy_took_part[now] = turnover.policy_took_part
        for index in np.flatnonzero(turnover.finished).tolist():
            found = measures(outcome.infos[index], measured)
            self.measures[now.start + index] = [found.get(key or "", np.nan) for key in measured]

    @classmethod
    def joined(cls, parts: Sequence["Transitions"]) -> "Transitions":
        """Put consecutive stretches of the same environments' steps together."""
        if len(parts) == 1:
            return parts[0]
        return replace(parts[0], **_concatenated(parts, _ARRAYS))

    def rows(self, rows: Rows, width: int) -> "Transitions":
        """Give only these rows, which must be whole steps of `width` environments."""
        arrays: dict[str, Any] = {name: _taken(getattr(self, name), rows) for name in _ARRAYS}
        return Transitions(width=width, **arrays)

    def of_one(self, index: int, count: int | None = None) -> "Transitions":
        """Give the steps of one environment: all, or the first `count`."""
        return self.rows(np.arange(index, len(self), self.width)[:count], width=1)

    def fill_returns(self, totals: Array) -> Array:
        """Write the return of each finished episode, and give the sums of those that go on.

        `totals` is each environment's sum of rewards in its episode before these steps. A total
        of NaN stands for an episode that is not to be logged.
        """
        return self._fill_sums(self.rewards, totals, self.returns)

    def fill_episode_costs(self, totals: Array) -> Array:
        """Do as `fill_returns` does for each cost. `totals` has a column for each."""
        totals = totals.copy()
        for column, costs in enumerate(np.nan_to_num(self.costs).T):
            sums = np.zeros(len(self))
            totals[:, column] = self._fill_sums(costs, totals[:, column], sums)
            self.episode_costs[:, column] = sums
        return totals

    def _fill_sums(self, values: Array, totals: Array, episode_sums: Array) -> Array:
        """Sum each finished episode's values into `episode_sums`, and give the other episodes'."""
        values = np.where(self.real, values, 0).reshape(-1, self.width).T
        finished = self.finished.reshape(-1, self.width).T
        # Each environment has a row, which is cut after every finished episode. The zero at its
        # end leaves something after the last cut.
        addends = np.column_stack([totals, values, np.zeros(self.width)])
        starts = np.column_stack([np.ones(self.width, bool), np.zeros(self.width, bool), finished])
        sums = np.add.reduceat(addends.ravel(), np.flatnonzero(starts))
        unfinished = starts.sum(axis=1).cumsum() - 1
        episode_sums.reshape(-1, self.width).T[finished] = np.delete(sums, unfinished)
        return np.asarray(sums[unfinished])

    def check_finite(self, features: Features) -> None:
        """Raise an `AgentError` if a step has NaN or infinity in anything that the learner uses."""
        for what, values in (
            ("an observation", features.numbers(self.observations)),
            ("a reward", self.rewards[:, None]),
        ):
            finite = np.isfinite(values)
            if not finite.all():
                _refuse(what, self.real & ~finite.all(axis=1), self.width)
        bootstrapped = self.over & ~self.terminated
        bootstrapped[-self.width :] = self.real[-self.width :] & ~self.terminated[-self.width :]
        rows = np.flatnonzero(bootstrapped)
        bad = rows[~np.isfinite(features.numbers(self.following[rows])).all(axis=1)]
        if len(bad):
            raise not_finite("an observation", int(bad[0]) // self.width + 1)

    def batch(self, kept: Array | None = None) -> Batch:
        """Give the real steps, or those that are `kept`, as one environment's after another's.

        Wherever the next step of a trajectory is not kept, the trajectory is truncated. Every
        finished episode of the policy's is logged, even if its last step is not kept.
        """
        kept = self.real if kept is None else kept
        all_places = np.arange(len(self)).reshape(-1, self.width).T.ravel()
        places = all_places[kept[all_places]]
        in_order = self.width == 1 and len(places) == len(self)
        columns = self.columns(slice(None) if in_order else places)
        columns["rewards"] = np.asarray(columns["rewards"], float)

        ends = self.over[places]
        ends[:-1] |= np.diff(places) != self.width
        ends[-1] = True
        truncations = np.flatnonzero(ends & ~self.terminated[places])
        final_observations = self.following[places[truncations]]

        is_logged = ~np.isnan(self.returns) & self.policy_took_part
        logged = all_places[is_logged[all_places]]
        found = self.measures[is_logged]
        known = np.isfinite(found)
        sums = np.where(known, found, 0).sum(axis=0, dtype=float)
        return Batch(
            **columns,
            ends=ends,
            truncations=truncations,
            final_observations=final_observations.astype(self.observations.dtype, copy=False),
            returns=self.returns[logged],
            episode_costs=self.episode_costs[logged],
            measures=np.column_stack([known.sum(axis=0), sums]),
        )


_ARRAYS = [column.name for column in fields(Transitions) if column.name != "width"]


def not_finite(what: str, step: int) -> AgentError:
    """Give the error for an environment that gave NaN or infinity at this step."""
    return AgentError(f"the environment gave {what} with NaN or infinity at step {step} of a batch")


def _refuse(what: str, bad: Array, width: int) -> None:
    if bad.any():
        raise not_finite(what, int(bad.argmax()) // width)


def _carried_out(choices: Array, applied: Array) -> Array:
    return np.where(np.isnan(applied), choices, applied) if applied.size else choices


def _taken(column: Array, rows: Rows) -> Array:
    if not len(column):
        return column
    return column[rows] if isinstance(rows, slice) else column.take(rows, axis=0)


def _concatenated(parts: Sequence[Steps], names: Sequence[str]) -> dict[str, Any]:
    return {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
