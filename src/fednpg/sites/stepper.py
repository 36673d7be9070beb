"""An environment runs on the thread that made it, while its site talks and learns on another."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.buffer import Buffer, Sampler, Segment
from fednpg.collectors.steps import Batch
from fednpg.engines.pool import CLOSE_SECONDS
from fednpg.errors import AgentError
from fednpg.sites.site import Site, explained

T = TypeVar("T")

# A segment should take about this long, because its steps count only once it has ended.
SEGMENT_SECONDS = 0.05
# A segment has at least this many steps, because each segment costs about a millisecond.
FEWEST_STEPS = 16
# A segment is at most this many times as long as the one before.
_MOST_GROWTH = 4
# With Python's usual interval, a simulator in Python would keep the GIL from each of NumPy's calls.
_SWITCH_SECONDS = 2e-4


class Feeding(NamedTuple):
    """A standing order to fill `buffer` from `collector`, acting by `behaviour`."""

    collector: Collector
    buffer: Buffer
    behaviour: Behaviour


class Stepper:
    """The loop of the environment's thread, which makes the calls that the site's thread submits.

    While `feeding` is set and no call is waiting, it samples segments for that buffer. `explain`
    turns an error of the environment into a message.
    """

    def __init__(self, explain: Callable[[BaseException], str]) -> None:
        self.feeding: Feeding | None = None
        self._explain = explain
        self._ended = False
        self._calls: SimpleQueue[tuple[Callable[[], object], Future[Any]]] = SimpleQueue()
        self._next_segment_steps = FEWEST_STEPS

    def call(self, function: Callable[[], T]) -> T:
        """From the site's thread, run `function` on the environment's, and return its result."""
        result = self._submit(function)
        if self._ended:
            raise AgentError("the site has left")
        return result.result()

    def wake(self) -> None:
        """Make the loop, if it is waiting for a call, look again at what it has to do."""
        self._submit(lambda: None)

    def run(self, site: Site, address: str) -> None:
        """Run `site` on a new thread, and serve it until its run ends or the environment fails."""
        ending = Future[None]()

        def talk() -> None:
            _resolve(ending, lambda: site.run(address))
            self.wake()

        thread = Thread(target=talk, daemon=True)
        thread.start()
        usual_interval = sys.getswitchinterval()
        result = Future[object]()  # This is the future of the latest call.
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            while not ending.done():
                if self.feeding and self.feeding.buffer.wanted and self._calls.empty():
                    with explained("the environment failed", self._explain):
                        self._sample_segment(self.feeding)
                else:
                    function, result = self._calls.get()
                    _resolve(result, function)
            ending.result()
        finally:
            self._ended = True
            site.leave()
            # The site's thread may be waiting for a call that Ctrl-C cut short, or a later one.
            result.cancel()
            self._cancel_waiting_calls()
            thread.join(CLOSE_SECONDS)
            sys.setswitchinterval(usual_interval)

    def _submit(self, function: Callable[[], T]) -> Future[T]:
        result = Future[T]()
        self._calls.put((function, result))
        return result

    def _cancel_waiting_calls(self) -> None:
        with suppress(Empty):
            while True:
                _, result = self._calls.get_nowait()
                result.cancel()

    def _sample_segment(self, feeding: Feeding) -> None:
        """Add one segment to the buffer, and size the next to take about `SEGMENT_SECONDS`."""
        collector, buffer, behaviour = feeding
        if collector.divisible:
            steps = max(1, min(self._next_segment_steps, buffer.wanted))
        else:
            steps = buffer.full
        began = time.monotonic()
        # A site at its own pace has no seed, so the number of the iteration has no effect.
        batch = collector.collect(behaviour, steps, 0)
        steps_in_time = int(steps * SEGMENT_SECONDS / (time.monotonic() - began))
        longest = min(steps_in_time, _MOST_GROWTH * self._next_segment_steps, buffer.full)
        self._next_segment_steps = max(FEWEST_STEPS, longest)
        buffer.add(Segment.of(batch, behaviour))


def _resolve(result: Future[T], function: Callable[[], T]) -> None:
    """Call `function`, and put its value or its error in `result`."""
    try:
        result.set_result(function())
    except (Exception, SystemExit) as error:
        result.set_exception(error)


@dataclass(frozen=True)
class Stepped(Sampler):
    """A collector for the site's thread, whose calls all run on the environment's thread."""

    stepper: Stepper
    collector: Collector

    def feed(self, buffer: Buffer, behaviour: Behaviour) -> None:
        self.stepper.feeding = Feeding(self.collector, buffer, behaviour)
        self.stepper.wake()

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        return self.stepper.call(lambda: self.collector.collect(behaviour, steps, iteration))

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        episodes = self.collector.episodes(behaviour, iteration)
        while True:
            yield self.stepper.call(episodes.__next__)

    def warm_up(self, behaviour: Behaviour) -> None:
        self.stepper.call(lambda: self.collector.warm_up(behaviour))
