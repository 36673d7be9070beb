"""Batches from one world. The first agent to ask runs it for all, each player by its own policy."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from fednpg.arrays import Saved
from fednpg.collectors.base import Behaviour, Collector, Streams
from fednpg.collectors.driver import STRETCH, endless
from fednpg.collectors.python_driver import PythonDriver
from fednpg.collectors.steps import Batch, Transitions
from fednpg.config import MAX_EPISODE_STEPS, Learning
from fednpg.envs.groups import Players
from fednpg.envs.naming import Env
from fednpg.envs.world import World
from fednpg.errors import AgentError

_FEWEST = 2  # steps in a batch

# Takes the agent that asks. Gives its iteration, and a function for each agent's policy in that.
Policies = Callable[[int], tuple[int, Callable[[int], Behaviour]]]


class Rollouts:
    """A world's steps, dealt out to its players. An episode carries on from batch to batch."""

    def __init__(
        self, env: Env, learning: Learning, policies: Policies, costs: Sequence[str] = ()
    ) -> None:
        self.driver = PythonDriver(Players(env), learning.measured, costs=costs)
        self._names = cast(World, env.unwrapped).names
        self._learning = learning
        self._policies = policies
        self._iteration = 0
        self._streams = Streams.of(learning.seed, 0, 0)
        self._waiting: list[deque[Batch]] = []  # for each agent, of this iteration's policy
        self._before: Saved = {}  # the driver's state before this iteration

    def take(self, agent: int) -> Batch:
        """Give the agent's next batch, or under `--episodes` its next episode."""
        learning = self._learning
        iteration, policy_of = self._policies(agent)
        if iteration != self._iteration:
            self._before = self.driver.save()
            self._iteration = iteration
            self._streams = Streams.of(learning.seed, 0, iteration)
            self._waiting = [deque() for _ in self._names]
        if not self._waiting[agent]:
            players = range(learning.agents) if learning.personal else [agent]
            policies = [policy_of(player) for player in players]
            if learning.episodes:
                self._deal(self._whole_episodes(policies, agent))
            else:
                self._deal(self._usual_steps(policies))
        return self._waiting[agent].popleft()

    def save(self, iteration: int) -> Saved:
        """Give the episode that was in progress before this iteration."""
        return self._before if iteration == self._iteration else self.driver.save()

    def _usual_steps(self, policies: Sequence[Behaviour]) -> Transitions:
        """Run for `steps` of the world's clock, and on until every player has had a few."""
        usual = max(self._learning.steps)
        parts = [self.driver.run(policies, usual, self._streams)]
        taken = parts[0].real.reshape(usual, -1).sum(axis=0)
        while taken.min() < _FEWEST:
            if len(parts) > MAX_EPISODE_STEPS:
                raise self._no_part(int(taken.argmin()), usual + len(parts))
            parts.append(self.driver.run(policies, 1, self._streams))
            taken += parts[-1].real
        return Transitions.joined(parts)

    def _whole_episodes(self, policies: Sequence[Behaviour], asker: int) -> Transitions:
        """Run episodes of the world until one has ended in which the asker had a part."""
        width = self.driver.width
        parts = []
        clock = 0
        took_part = False
        while clock <= MAX_EPISODE_STEPS:
            part = self.driver.run(policies, STRETCH, self._streams, one_episode=True)
            parts.append(part)
            if part.finished[asker::width].any():
                return Transitions.joined(parts)
            clock += len(part) // width
            took_part |= bool(part.real[asker::width].any())
        raise endless(MAX_EPISODE_STEPS) if took_part else self._no_part(asker, clock)

    def _deal(self, transitions: Transitions) -> None:
        for player, waiting in enumerate(self._waiting):
            own = transitions.of_one(player)
            if not own.real.any():
                continue
            if self._learning.episodes:
                waiting.append(own.batch())
            else:
                waiting.append(self._at_most(own, self._learning.steps_of(player)))

    def _at_most(self, own: Transitions, most: int) -> Batch:
        """Of too many steps, keep a random stretch, so that no part of an episode is shunned."""
        rows = np.flatnonzero(own.real)
        if len(rows) > most:
            rows = np.roll(rows, -self._streams.actions.integers(len(rows)))[:most]
        kept = np.zeros(len(own), bool)
        kept[rows] = True
        own.returns[np.flatnonzero(own.finished)[:-most]] = np.nan  # no more episodes than steps
        return own.batch(kept)

    def _no_part(self, player: int, clock: int) -> AgentError:
        return AgentError(f"the player {self._names[player]!r} has had no part in {clock:,} steps")


class PlayerCollector(Collector):
    """One player's batches from the rollouts that all players share."""

    def __init__(self, rollouts: Rollouts, agent: int) -> None:
        self._rollouts = rollouts
        self._agent = agent

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        return self._rollouts.take(self._agent)

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        while True:
            yield self._rollouts.take(self._agent)

    def warm_up(self, behaviour: Behaviour) -> None:
        self._rollouts.driver.warm_up(behaviour)

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Only the first agent's state holds anything, and that is the world's."""
        return self._rollouts.driver.restore(saved)
