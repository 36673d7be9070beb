"""The acting loop in Python, and the replay of its episodes after a resume.

It runs any `EnvGroup`: one environment, a vector of them, or the players of a world.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.acting import Workspace, actor, drawn_noise, kernel_arguments
from fednpg.collectors.base import Behaviour, Streams
from fednpg.collectors.driver import Driver
from fednpg.collectors.steps import Transitions, not_finite
from fednpg.envs.groups import EnvGroup, Single
from fednpg.envs.interface import GlobalState, Measured, seed_globals
from fednpg.models.mlp import MLP
from fednpg.policy.network import PolicyNetwork

MAX_REPLAY_STEPS = 100_000

NOT_REPLAYED = (
    "a new episode starts, so the resume is not exact: the environment does not repeat from a "
    f"seed and actions, or the episode has over {MAX_REPLAY_STEPS:,} steps"
)


class Trail(NamedTuple):
    """What has been done since the group's last seed. No environment is ever pickled."""

    seed: int
    length: int = 0
    actions: tuple[Array, ...] = ()  # in stretches; dropped once they are too many to replay


class PythonDriver(Driver):
    """A driver for environments that are stepped by calls in Python.

    A group that resets its own environments takes a seed only as a whole, and a resume replays it
    from there. So it is restarted once `restart_after` steps have passed since that seed.
    """

    def __init__(
        self,
        group: EnvGroup,
        measured: Measured,
        restart_after: int | None = None,
        costs: Sequence[str] = (),
    ) -> None:
        super().__init__(group.width, costs)
        self.group = group
        self.divisible = isinstance(group, Single)
        self._measured = measured
        self._restart_after = restart_after
        self._trail = Trail(seed=0)
        # The flattened observations to act on, with any history. None if a reset is due.
        self._observations: Array | None = None
        self._globals = GlobalState.now()

    @property
    def stale(self) -> bool:
        return self._trail.length >= (self._restart_after or math.inf)

    def warm_up(self, behaviour: Behaviour) -> None:
        mapping = self.group.spaces.action_map
        actions = np.tile(mapping.centre, (self.width, 1))
        workspace = Workspace(
            observations=behaviour.network.first_rows(self.group.no_observations()),
            noise=np.zeros((self.width, mapping.outputs), np.float32),
            choices=actions.astype(np.float32),
            actions=actions,
        )
        actor([behaviour], mapping, workspace)(0, self.width)
        if self._in_one_call(behaviour.network):
            assert isinstance(self.group, Single)
            self.group.stretch(0, 0, np.empty(0), kernel_arguments(behaviour, mapping, workspace))

    def close(self) -> None:
        self.group.close()

    def _reset(self, random: np.random.Generator, staggered: bool) -> Array:
        head_starts = self._begin(int(random.integers(self.group.seeds)), staggered)
        self._globals = GlobalState.now()
        return head_starts

    def _begin(self, seed: int, staggered: bool = True) -> Array:
        """Reset the group with this seed, and give how many steps early each episode will end."""
        seed_globals(seed)
        self._observations = self.group.reset(seed)
        self._trail = Trail(seed)
        return self.group.stagger() if staggered else np.zeros(self.width)

    def _advance(
        self, policies: Sequence[Behaviour], count: int, streams: Streams, one_episode: bool
    ) -> Transitions:
        network = policies[0].network
        spaces = self.group.spaces
        record = Transitions.blank(
            count,
            self.group.no_observations(),
            network,
            spaces.masked,
            self._measured,
            len(self._costs),
        )
        workspace = Workspace(
            observations=record.observations,
            noise=drawn_noise(policies, len(record), streams.actions),
            choices=record.choices,
            actions=np.empty(record.choices.shape),
        )
        if self._in_one_call(network):
            run_on = _CompiledLoop(self.group, policies, workspace, record).run
        else:
            run_on = _Loop(self.group, policies, workspace, record, self._measured, self._costs).run

        self._globals.restore()
        time = 0
        while time < count:
            if self._observations is None:
                self._begin(int(streams.episodes.integers(self.group.seeds)))
            assert self._observations is not None
            if not self._trail.length:
                self._observations = network.history.rows(self._observations)
            first = time
            time, self._observations = run_on(first, count, self._observations)
            self._extend_trail(workspace.actions[first * self.width : time * self.width])
            if one_episode:
                break
        self._globals = GlobalState.now()
        return record if time == count else record.rows(np.arange(time * self.width), self.width)

    def _in_one_call(self, network: PolicyNetwork) -> bool:
        """Whether our MuJoCo stepper can run the policy itself."""
        stock = isinstance(self.group, Single) and self.group.accelerated
        return stock and isinstance(network.model, MLP) and not network.history.length

    def _extend_trail(self, actions: Array) -> None:
        stretch = actions.reshape(-1, self.width, actions.shape[1])
        length = self._trail.length + len(stretch)
        replayable = length <= MAX_REPLAY_STEPS or self._restart_after is not None
        stretches = (*self._trail.actions, stretch) if replayable else ()
        self._trail = self._trail._replace(length=length, actions=stretches)

    def save(self) -> Saved:
        if self._totals is None or self._observations is None:
            return {}
        stretches = self._trail.actions
        return {
            "seed": self._trail.seed,
            "actions": np.concatenate(stretches) if stretches else np.empty(0),
            "observations": self._observations,
            "totals": self._totals,
            "cost_totals": self._cost_totals,
        }

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Replay the saved actions from the saved seed, and check that they lead where they did."""
        if "seed" not in saved:
            return
        group = self.group
        actions = _saved_actions(saved, group)
        self._begin(int(saved["seed"]))
        observations = self._observations
        totals = np.zeros(self.width)
        rounding = 0.0
        for step in actions:
            if observations is None:
                break
            outcome = group.step(step)
            observations = outcome.following
            paid = totals + outcome.rewards
            rounding += 1e-12 * np.abs(paid).sum()
            if outcome.turnover is not None:
                observations = outcome.turnover.observations
                paid = np.where(outcome.turnover.real, paid, totals)
                paid[outcome.turnover.finished] = 0
            totals = paid
            yield None

        if len(actions) and observations is not None:
            saved_observations, saved_totals = _saved_position(saved, group)
            seen = saved_observations[:, : group.spaces.features]
            paid_otherwise = np.abs(totals - saved_totals) > rounding  # never, for a total of NaN
            if np.array_equal(observations, seen) and not paid_otherwise.any():
                self._observations = saved_observations
                self._totals = saved_totals
                if self._costs:
                    self._cost_totals = saved["cost_totals"]
                self._trail = self._trail._replace(length=len(actions), actions=(actions,))
                self._globals = GlobalState.now()
                return
        self.abandon()
        yield NOT_REPLAYED


class _Loop:
    """The acting loop over one record: observe, act, step, write."""

    def __init__(
        self,
        group: EnvGroup,
        policies: Sequence[Behaviour],
        workspace: Workspace,
        record: Transitions,
        measured: Measured,
        costs: Sequence[str],
    ) -> None:
        self._costs = costs
        self._group = group
        self._network = policies[0].network
        self._workspace = workspace
        self._record = record
        self._measured = measured
        self._act = actor(policies, group.spaces.action_map, workspace)

    def run(self, first: int, count: int, observations: Array) -> tuple[int, Array | None]:
        """Take the steps from time `first` to `count`, or until the group needs a reset.

        It gives the time that it has reached, and the observations to act on then, if any.
        """
        # This loop is the cost of every step, so what it needs is looked up once.
        group = self._group
        width = group.width
        masked = group.spaces.masked
        record = self._record
        actions = self._workspace.actions
        history = self._network.history
        packed = self._network.features.packed

        rows = packed(observations)
        for time in range(first, count):
            now = slice(time * width, (time + 1) * width)
            record.observations[now] = rows
            if masked:
                record.legal[now] = group.legal()
                self._network.forbid(self._workspace.noise[now], record.legal[now])
            if not self._act(now.start, now.stop):
                self._check_observations(now, time)

            outcome = group.step(actions[now])
            if outcome.overrides:
                record.write_overrides(now, outcome, group.spaces)
            observations = outcome.following
            past = None
            if history.length:
                past = history.state(record.observations[now], record.taken_at(now))
                observations = history.rows(observations, past)
            rows = packed(observations)
            record.write(now, rows, outcome, self._measured, self._costs)

            turnover = outcome.turnover
            if turnover is not None:
                if turnover.observations is None:
                    return time + 1, None
                starting = turnover.over | ~turnover.real
                observations = history.rows(turnover.observations, past, starting)
                rows = packed(observations)
        return count, observations.copy()  # an environment may reuse its array

    def _check_observations(self, now: slice, time: int) -> None:
        """Send no environment an action that was made of NaN."""
        numbers = self._network.features.numbers(self._record.observations[now])
        if not np.isfinite(numbers[self._group.acting]).all():
            raise not_finite("an observation", time)


class _CompiledLoop:
    """The same for a stock MuJoCo task, whose stepper runs many steps in one call."""

    def __init__(
        self,
        group: EnvGroup,
        policies: Sequence[Behaviour],
        workspace: Workspace,
        record: Transitions,
    ) -> None:
        assert isinstance(group, Single)
        self._group = group
        self._record = record
        # The stepper writes each observation into the row after the one that it has acted on.
        self._seen = np.empty((len(record) + 1, record.observations.shape[1]))
        workspace = workspace._replace(observations=self._seen)
        self._policy = kernel_arguments(policies[0], group.spaces.action_map, workspace)

    def run(self, first: int, count: int, observations: Array) -> tuple[int, Array | None]:
        """Do as `_Loop.run` does."""
        record = self._record
        self._seen[first] = observations
        last, terminated, truncated = self._group.stretch(
            first, count, record.rewards, self._policy
        )
        stop = last + 1
        record.observations[first:stop] = self._seen[first:stop]
        record.following[first:stop] = self._seen[first + 1 : stop + 1]
        if not (terminated or truncated):
            return stop, self._seen[stop, None].copy()
        record.terminated[last] = terminated
        record.over[last] = record.finished[last] = True
        return stop, None


# Formats 1 to 3 saved one environment, a vector and a world each in its own way. What they mean
# depends on the environment's spaces and players, so they are read here, and not by a migration.


def _saved_actions(saved: Saved, group: EnvGroup) -> Array:
    """Give the actions to replay, indexed by the time and then by the environment."""
    mapping = group.spaces.action_map
    shape = -1, group.width, len(mapping.centre)
    if "choices" in saved:
        return mapping(saved["choices"].reshape(shape))
    return np.reshape(saved["actions"], shape)


def _saved_position(saved: Saved, group: EnvGroup) -> tuple[Array, Array]:
    """Give the observations and the episodes' totals to which the replay must have led."""
    if "observation" in saved:
        return saved["observation"][None], np.array([saved["return"]], float)
    if "outcome" not in saved:
        return saved["observations"], saved["totals"]
    totals, seen = np.split(saved["outcome"], [group.width])
    observations = np.zeros((group.width, len(seen) // group.acting.sum()))
    observations[group.acting] = np.resize(seen, observations[group.acting].shape)
    return observations, totals
