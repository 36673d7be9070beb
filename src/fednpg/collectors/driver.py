"""Batches from environments that we step ourselves.

A driver runs a policy in some environments that step together, and records the transitions. There
are two: the one in Python, and the one that JAX compiles. `DriverCollector` cuts either's
transitions into batches or whole episodes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Behaviour, Collector, Streams
from fednpg.collectors.steps import Batch, Transitions
from fednpg.errors import InputError

STRETCH = 64  # steps at a time, while several episodes run to their ends


class Driver(ABC):
    """The loop that runs a policy in `width` environments. Episodes carry on from run to run.

    A driver replaces its fields and never changes them in place, so a shallow copy keeps a state.
    """

    divisible = False  # whether a run can have any length at no extra cost

    def __init__(self, width: int, costs: Sequence[str] = ()) -> None:
        """`costs` names the entries of `info` to keep of every step."""
        self.width = width
        self._costs = costs
        self._cost_totals = np.zeros((width, len(costs)))  # of each episode so far
        # Each episode's rewards so far, or NaN if it is not to be logged. None before a restart.
        self._totals: Array | None = None

    def restart(self, random: np.random.Generator, staggered: bool) -> None:
        """Begin a new episode in every environment.

        If they all began together, a batch would show only one stretch of an episode, and learning
        would forget the rest. So with `staggered`, and where it can be done, these first episodes
        are truncated at different lengths, and are not logged.
        """
        head_starts = self._reset(random, staggered)
        self._totals = np.where(head_starts, np.nan, 0)
        self._cost_totals = np.zeros_like(self._cost_totals)

    def abandon(self) -> None:
        """Forget the episodes in progress, so that the next run restarts."""
        self._totals = None

    def run(
        self, policies: Sequence[Behaviour], count: int, streams: Streams, one_episode: bool = False
    ) -> Transitions:
        """Take `count` steps in each environment, under one policy or under one for each.

        With `one_episode` it stops early if the environments come to their end together.
        """
        if self._totals is None:
            self.restart(streams.episodes, staggered=True)
        assert self._totals is not None
        transitions = self._advance(policies, count, streams, one_episode)
        transitions.check_finite(policies[0].network.features)
        self._totals = transitions.fill_returns(self._totals)
        if self._costs:
            self._cost_totals = transitions.fill_episode_costs(self._cost_totals)
        return transitions

    @property
    def stale(self) -> bool:
        """Whether the episodes should be abandoned before the next batch."""
        return False

    def warm_up(self, behaviour: Behaviour) -> None:
        """Compile what a run needs, and take no step."""

    def close(self) -> None:
        """Close the environments that belong to this driver."""

    @abstractmethod
    def save(self) -> Saved:
        """Give what is needed to go on with the episodes in progress."""

    @abstractmethod
    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Return to a saved state. Yield None at each pause, and the reason if it fails."""

    @abstractmethod
    def _reset(self, random: np.random.Generator, staggered: bool) -> Array:
        """Reset every environment, and give how many steps early each will be truncated."""

    @abstractmethod
    def _advance(
        self, policies: Sequence[Behaviour], count: int, streams: Streams, one_episode: bool
    ) -> Transitions:
        """Take the steps of `run`, and record all but the returns."""


class DriverCollector(Collector):
    """One agent's batches from a driver. `limit` is the most steps that an episode may have."""

    def __init__(self, driver: Driver, limit: int, seed: int | None, agent: int) -> None:
        self.driver = driver
        self.divisible = driver.divisible
        self._limit = limit
        self._seed = seed
        self._agent = agent

    def __copy__(self) -> "DriverCollector":
        return DriverCollector(copy(self.driver), self._limit, self._seed, self._agent)

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        streams = Streams.of(self._seed, self._agent, iteration)
        if self.driver.stale:
            self.driver.abandon()
        parts = []
        missing = steps
        while missing > 0:  # a step in which an environment only resets does not count
            count = math.ceil(missing / self.driver.width)
            parts.append(self.driver.run([behaviour], count, streams))
            missing -= int(parts[-1].real.sum())
        transitions = Transitions.joined(parts)
        # The last step of the environments together can give a few too many.
        kept = transitions.real & (transitions.real.cumsum() <= steps)
        return transitions.batch(kept)

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        """Yield each environment's first episode, and then restart them all.

        To take episodes as they end would favour the short ones.
        """
        streams = Streams.of(self._seed, self._agent, iteration)
        while True:
            transitions = self._until_all_have_ended(behaviour, streams)
            lengths = transitions.over.reshape(-1, self.driver.width).argmax(axis=0) + 1
            for index, length in enumerate(lengths):
                yield transitions.of_one(index, length).batch()

    def warm_up(self, behaviour: Behaviour) -> None:
        self.driver.warm_up(behaviour)

    def close(self) -> None:
        self.driver.close()

    def save(self) -> Saved:
        return self.driver.save()

    def restore(self, saved: Saved) -> Iterator[str | None]:
        return self.driver.restore(saved)

    def _until_all_have_ended(self, behaviour: Behaviour, streams: Streams) -> Transitions:
        driver = self.driver
        count = self._limit if driver.divisible else min(STRETCH, self._limit)
        driver.restart(streams.episodes, staggered=False)
        parts: list[Transitions] = []
        ended = np.zeros(driver.width, bool)
        while not ended.all():
            if len(parts) * count >= self._limit:
                raise endless(self._limit)
            parts.append(driver.run([behaviour], count, streams, one_episode=True))
            ended |= parts[-1].over.reshape(-1, driver.width).any(axis=0)
        driver.abandon()
        return Transitions.joined(parts)


def endless(limit: int) -> InputError:
    """Give the error for an episode that `--episodes` has waited for in vain."""
    return InputError(
        f"an episode has not ended after {limit:,} steps; with --episodes, give the "
        "environment a time limit, as with --env-arg max_episode_steps=N"
    )
