"""Steps that a site takes at its own pace.

An iteration takes all the new ones. Where those are less than a batch, the latest earlier steps
fill it up, with importance weights, as in GeTRPO (Queeney et al., 2022).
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
        return cls(batch, behaviour.log_probabilities(batch))


class Sampler(Collector):
    """It runs beside the site's learning, on another thread or in another process."""

    @abstractmethod
    def feed(self, buffer: "Buffer", behaviour: Behaviour) -> None:
        """From now on, add steps under this policy to the buffer. It does not wait."""


class Buffer(Collector):
    def __init__(self, sampler: Sampler, full: int, most: int) -> None:
        """A batch has `full` steps. Of more than `most` new ones, the oldest are dropped."""
        self._sampler = sampler
        self.full = full
        self._most = most
        self._segments: deque[Segment] = deque()  # the new steps
        self._steps = 0  # how many those are
        self._last: Segment | None = None  # the last batch
        self._changed = Condition()
        self._report: Callable[[Level], None] = lambda _: None
        self._level = Level.EMPTY
        self._resting = False
        self._closed = False

    @property
    def wanted(self) -> int:
        """Of a sampler that can wait: up to a batch. One that keeps up rests until a new policy."""
        return 0 if self._resting else max(0, self.full - self._steps)

    def report_to(self, report: Callable[[Level], None]) -> None:
        """Its level now, and each change."""
        with self._changed:
            self._report = report
            report(self._level)

    def add(self, segment: Segment) -> None:
        with self._changed:
            self._segments.append(segment)
            self._steps += len(segment.batch.rewards)
            while self._steps > self._most and len(self._segments) > 1:
                self._steps -= len(self._segments.popleft().batch.rewards)
            self._note()

    def follow(self, behaviour: Behaviour) -> None:
        self._resting = False
        self._sampler.feed(self, behaviour)

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        """If a server asks before the first batch is full, it waits for that."""
        self.follow(behaviour)
        with self._changed:
            self._changed.wait_for(lambda: self._level or self._closed)
            if self._closed:
                raise AgentError("the site has left")
            segments = list(self._segments)
            missing = self.full - self._steps
            if missing > 0:
                assert self._last is not None
                earlier, log_probabilities = self._last
                segments.insert(0, Segment(earlier.reusable(missing), log_probabilities[-missing:]))
            batch = stitched([segment.batch for segment in segments])
            then = np.concatenate([segment.log_probabilities for segment in segments])
            self._last = Segment(batch, then)
            self._segments.clear()
            self._steps = 0
            self._resting = missing <= 0
            self._note()
        log_ratios = behaviour.log_probabilities(batch) - then
        return replace(batch, ratios=np.exp(np.minimum(log_ratios, 0)))

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        return self._sampler.episodes(behaviour, iteration)

    def warm_up(self, behaviour: Behaviour) -> None:
        self._sampler.warm_up(behaviour)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _note(self) -> None:
        level = Level.EMPTY if self._last is None else Level.STALE
        if self._steps >= self.full:
            level = Level.FRESH
        if level != self._level:
            self._level = level
            self._report(level)
            self._changed.notify_all()


def stitched(parts: Sequence[Batch]) -> Batch:
    """Joined, with no truncation where a part starts from the state that the last one led to."""
    batch = Batch.joined(parts)
    seams = np.isin(batch.truncations + 1, list(accumulate(len(it.rewards) for it in parts[:-1])))
    following = batch.observations[batch.truncations[seams] + 1]
    seams[seams] = (batch.final_observations[seams] == following).all(axis=1)
    batch.ends[batch.truncations[seams]] = False
    return replace(
        batch,
        truncations=batch.truncations[~seams],
        final_observations=batch.final_observations[~seams],
    )
