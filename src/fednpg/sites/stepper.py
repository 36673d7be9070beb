"""An environment runs on the thread that made it, while its site talks and learns on another."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.buffer import Buffer, Sampler, Segment
from fednpg.collectors.steps import Batch
from fednpg.engines.pool import CLOSE_SECONDS
from fednpg.errors import AgentError
from fednpg.sites.site import Site, explained

T = TypeVar("T")

SEGMENT_SECONDS = 0.05  # a segment's steps count only once it has ended
FEWEST_STEPS = 16  # of a segment, since each costs about a millisecond
_SWITCH_SECONDS = 2e-4  # or a simulator in Python would keep the GIL from each of NumPy's calls


class Stepper:
    def __init__(self, explain: Callable[[BaseException], str]) -> None:
        self._explain, self._ended = explain, False
        self._calls: SimpleQueue[tuple[Callable[[], object], Future[Any]]] = SimpleQueue()
        self.feeding: tuple[Collector, Buffer, Behaviour] | None = None
        self._length = FEWEST_STEPS  # of the next segment

    def call(self, function: Callable[[], T]) -> T:
        """From the site's thread."""
        result = self.submit(function)
        if self._ended:
            raise AgentError("the site has left")
        return result.result()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        self._calls.put((function, result := Future[T]()))
        return result

    def run(self, site: Site, address: str) -> None:
        """Until the site's run ends, or the environment fails."""
        ending = Future[None]()

        def talk() -> None:
            _resolve(ending, lambda: site.run(address))
            self.submit(lambda: None)

        (thread := Thread(target=talk, daemon=True)).start()
        interval, result = sys.getswitchinterval(), Future[object]()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            while not ending.done():
                if self.feeding and self.feeding[1].wanted and self._calls.empty():
                    with explained("the environment failed", self._explain):
                        self._sample(*self.feeding)
                else:
                    function, result = self._calls.get()
                    _resolve(result, function)
            ending.result()
        finally:
            self._ended = True
            site.leave()
            with suppress(Empty):
                while True:
                    result.cancel()
                    _, result = self._calls.get_nowait()
            thread.join(CLOSE_SECONDS)
            sys.setswitchinterval(interval)

    def _sample(self, collector: Collector, buffer: Buffer, behaviour: Behaviour) -> None:
        steps = max(1, min(self._length, buffer.wanted)) if collector.divisible else buffer.full
        began = time.monotonic()
        batch = collector.collect(behaviour, steps, 0)  # with no seed, the iteration picks nothing
        fitting = steps * SEGMENT_SECONDS / (time.monotonic() - began)
        self._length = max(FEWEST_STEPS, min(int(fitting), 4 * self._length, buffer.full))
        buffer.add(Segment.of(batch, behaviour))


def _resolve(result: Future[T], function: Callable[[], T]) -> None:
    try:
        result.set_result(function())
    except (Exception, SystemExit) as error:
        result.set_exception(error)


@dataclass(frozen=True)
class Stepped(Sampler):
    """A collector, as the site's thread uses it."""

    stepper: Stepper
    collector: Collector

    def feed(self, buffer: Buffer, behaviour: Behaviour) -> None:
        self.stepper.feeding = self.collector, buffer, behaviour
        self.stepper.submit(lambda: None)

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        return self.stepper.call(lambda: self.collector.collect(behaviour, steps, iteration))

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        episodes = self.collector.episodes(behaviour, iteration)
        while True:
            yield self.stepper.call(episodes.__next__)

    def warm_up(self, behaviour: Behaviour) -> None:
        self.stepper.call(lambda: self.collector.warm_up(behaviour))
