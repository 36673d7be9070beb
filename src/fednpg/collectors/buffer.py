"""Batches from the steps that a site takes at its own pace.

A `Sampler` adds steps to a `Buffer` all the time, under the latest policy that it has heard of. An
iteration takes all the new ones. Where those are less than a batch, the latest earlier steps fill
it up, with importance weights, as in GeTRPO (Queeney et al., 2022).
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import accumulate
from threading import Condition
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.steps import Batch
from fednpg.errors import AgentError


class Level(IntEnum):
    """All that a server is told of how many steps a site has."""

    EMPTY = 0  # it has yet to fill its first batch
    STALE = 1  # it can fill a batch only with earlier steps
    FRESH = 2  # it has a whole batch of new steps


class Segment(NamedTuple):
    """Steps, and the log probability of each action under the policy that took it."""

    batch: Batch
    log_probabilities: Array

    @classmethod
    def of(cls, batch: Batch, behaviour: Behaviour) -> "Segment":
        """Make a segment of steps that were taken under `behaviour`."""
        return cls(batch, behaviour.log_probabilities(batch))


class Sampler(Collector):
    """A collector that runs beside the site's learning, in another thread or process."""

    @abstractmethod
    def feed(self, buffer: "Buffer", behaviour: Behaviour) -> None:
        """Add steps under this policy to the buffer from now on, and return at once."""


class Buffer(Collector):
    """The steps that a sampler has taken since the last iteration. Any thread may add to them.

    Args:
        sampler: What takes the steps.
        full: How many steps a batch has.
        capacity: How many new steps are kept. Beyond that, the oldest are dropped.
    """

    def __init__(self, sampler: Sampler, full: int, capacity: int) -> None:
        self._sampler = sampler
        self.full = full
        self._capacity = capacity
        self._segments: deque[Segment] = deque()  # the new steps
        self._new_steps = 0  # how many those are
        self._last_batch: Segment | None = None
        self._changed = Condition()
        self._report: Callable[[Level], None] = lambda _: None
        self._level = Level.EMPTY
        self._resting = False
        self._closed = False

    @property
    def wanted(self) -> int:
        """How many more steps a sampler should take, if it is one that can wait.

        That is up to a batch. A sampler that has kept up rests until there is a new policy.
        """
        if self._resting:
            return 0
        return max(0, self.full - self._new_steps)

    def report_to(self, report: Callable[[Level], None]) -> None:
        """Call `report` with the buffer's level now, and again whenever that changes."""
        with self._changed:
            self._report = report
            report(self._level)

    def add(self, segment: Segment) -> None:
        """Add new steps, and drop the oldest segments if there are then too many."""
        with self._changed:
            self._segments.append(segment)
            self._new_steps += len(segment.batch)
            while self._new_steps > self._capacity and len(self._segments) > 1:
                oldest = self._segments.popleft()
                self._new_steps -= len(oldest.batch)
            self._update_level()

    def follow(self, behaviour: Behaviour) -> None:
        self._resting = False
        self._sampler.feed(self, behaviour)

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        """Give all the new steps, and enough earlier ones for a batch, with importance weights.

        If a server asks before the first batch is full, this waits for that batch.
        """
        self.follow(behaviour)
        with self._changed:
            self._changed.wait_for(lambda: self._level != Level.EMPTY or self._closed)
            if self._closed:
                raise AgentError("the site has left")
            taken = self._take()
        log_ratios = behaviour.log_probabilities(taken.batch) - taken.log_probabilities
        return replace(taken.batch, ratios=np.exp(np.minimum(log_ratios, 0)))

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        return self._sampler.episodes(behaviour, iteration)

    def warm_up(self, behaviour: Behaviour) -> None:
        self._sampler.warm_up(behaviour)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _take(self) -> Segment:
        """Empty the buffer into a batch, which the end of the last one fills up if need be."""
        segments = list(self._segments)
        missing = self.full - self._new_steps
        if missing > 0:
            last = self._last_batch
            assert last is not None
            earlier = Segment(last.batch.reusable(missing), last.log_probabilities[-missing:])
            segments.insert(0, earlier)
        taken = Segment(
            batch=stitched([segment.batch for segment in segments]),
            log_probabilities=np.concatenate([segment.log_probabilities for segment in segments]),
        )
        self._last_batch = taken
        self._segments.clear()
        self._new_steps = 0
        self._resting = missing <= 0
        self._update_level()
        return taken

    def _update_level(self) -> None:
        if self._new_steps >= self.full:
            level = Level.FRESH
        elif self._last_batch is not None:
            level = Level.STALE
        else:
            level = Level.EMPTY
        if level != self._level:
            self._level = level
            self._report(level)
            self._changed.notify_all()


def stitched(parts: Sequence[Batch]) -> Batch:
    """Join batches. Where one starts from the state that the last led to, a trajectory goes on."""
    batch = Batch.joined(parts)
    part_starts = list(accumulate(len(part) for part in parts[:-1]))
    next_rows = batch.truncations + 1
    # Both of these masks have an entry for each truncation.
    at_seam = np.isin(next_rows, part_starts)
    goes_on = np.zeros_like(at_seam)
    next_observations = batch.observations[next_rows[at_seam]]
    goes_on[at_seam] = (batch.final_observations[at_seam] == next_observations).all(axis=1)

    batch.ends[batch.truncations[goes_on]] = False
    return replace(
        batch,
        truncations=batch.truncations[~goes_on],
        final_observations=batch.final_observations[~goes_on],
    )
