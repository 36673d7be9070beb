"""The engine that spreads a run's agents over worker processes on this machine.

The server's process sends a worker a method of `Host`, with an argument for each of several agents.
The worker runs it for one agent after another, and sends each result back as soon as it has it.
"""

import gc
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from fednpg.child import Child, calling
from fednpg.config import Settings
from fednpg.engines.host import Argument, Failure, Host, HostMethod, Result
from fednpg.engines.pool import CLOSE_SECONDS, WorkerPool
from fednpg.engines.processes import agent_environment, cores
from fednpg.envs.making import Source
from fednpg.errors import AgentError

# This signal makes a worker drop the work in hand. If it comes before the worker has set its
# handler, it ends the process with no traceback.
INTERRUPT = signal.SIGUSR1


class _Worker(Child):
    """The server's end of one worker process.

    Attributes:
        pending: The agents whose results are due, in the order in which they will come.
        waiting_since: When the wait for the next result began. It is 0 before any call.
        usable: False once the process has died or hung, or Ctrl-C has cut a message in two.
    """

    def __init__(self) -> None:
        super().__init__(calling("fednpg.engines.local:work"), agent_environment())
        self.pending: deque[int] = deque()
        self.waiting_since = 0.0
        self.usable = True

    def send(self, method: HostMethod[Argument, Result], arguments: Mapping[int, Argument]) -> None:
        """Ask the worker to run a method for each of these agents."""
        if not self.usable:
            raise AgentError(f"agent {min(arguments)}: its process is lost")
        self.usable = False  # It stays false if Ctrl-C comes in the middle of the message.
        with suppress(ConnectionError):  # `receive` reports a dead worker.
            self.connection.send((method, arguments))
        self.pending.extend(arguments)
        self.waiting_since = time.monotonic()
        self.usable = True

    def receive(self) -> tuple[int, object]:
        """Return the next pending agent and its result, which is a `Failure` if the worker died."""
        self.usable = False  # It stays false if Ctrl-C comes in the middle of the message.
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            return self.pending[0], Failure(f"its process {self.fate()}")
        agent = self.pending.popleft()
        self.waiting_since = time.monotonic()
        self.usable = True
        return agent, result


class LocalEngine(WorkerPool):
    """Agents in worker processes, of which there is one per core unless `workers` is set."""

    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        super().__init__(settings, sources)
        count = min(settings.workers or cores(), settings.agents)
        self._workers = [_Worker() for _ in range(count)]

    def call(
        self,
        method: HostMethod[Argument, Result],
        arguments: Mapping[int, Argument],
        seconds: float,
    ) -> dict[int, Result]:
        """Run a method on all the agents' workers at once. A lost or late worker is an error."""
        for worker, share in self._by_worker(arguments).items():
            worker.send(method, share)
        results = {}
        for agent, result in self._results(seconds):
            if isinstance(result, Failure):
                raise result.error(agent)
            results[agent] = cast(Result, result)
        return results

    def halt(self) -> None:
        """Interrupt the workers that are busy, and wait until they are idle."""
        super().halt()
        for worker in self._busy():
            worker.process.send_signal(INTERRUPT)
            worker.waiting_since = time.monotonic()
        self._drain()

    def close_environments(self) -> None:
        """Close the environments of every worker that has been called, and can still answer."""
        for worker, share in self._by_worker(dict.fromkeys(self.agents)).items():
            was_called = worker.waiting_since != 0
            if worker.usable and was_called:
                worker.send(Host.close, share)
        self._drain()

    def stop_workers(self) -> None:
        """Kill every worker process."""
        for worker in self._workers:
            worker.stop()

    def keep_one_worker(self) -> None:
        """Kill every worker process but the first, which then holds all the agents."""
        while len(self._workers) > 1:
            self._workers.pop().stop()

    def _worker_of(self, agent: int) -> _Worker:
        return self._workers[agent % len(self._workers)]

    def _by_worker(self, arguments: Mapping[int, Argument]) -> dict[_Worker, dict[int, Argument]]:
        shares: dict[_Worker, dict[int, Argument]] = {}
        for agent, argument in arguments.items():
            share = shares.setdefault(self._worker_of(agent), {})
            share[agent] = argument
        return shares

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.pending and worker.usable]

    def _results(self, seconds: float) -> Iterator[tuple[int, object]]:
        """Yield each pending agent with its result, as the results come.

        A result that takes over `seconds` is yielded as a `Failure`, and again and again until the
        caller stops or gives its worker up.
        """
        while True:
            busy = self._busy()
            if not busy:
                return
            slowest = min(busy, key=lambda worker: worker.waiting_since)
            seconds_left = slowest.waiting_since + seconds - time.monotonic()
            readable = wait([worker.connection for worker in busy], seconds_left)
            if not readable:
                yield slowest.pending[0], Failure(f"no reply within the timeout of {seconds:g} s")
            for worker in busy:
                if worker.connection in readable:
                    yield worker.receive()

    def _drain(self) -> None:
        """Read and drop the pending results, and give up on each worker that is late with one."""
        for agent, _ in self._results(CLOSE_SECONDS):
            worker = self._worker_of(agent)
            if time.monotonic() >= worker.waiting_since + CLOSE_SECONDS:
                worker.usable = False


class _InterruptibleHost(Host):
    """A host that breaks off its call at `INTERRUPT`, and from then on only saves and closes."""

    _ENDING_METHODS: tuple[object, ...] = (Host.save, Host.close)

    def __init__(self) -> None:
        super().__init__()
        self._working = False
        self._interrupted = False

    def serve(
        self, method: HostMethod[Argument, Result], agent: int, argument: Argument
    ) -> Result | Failure | None:
        """Run a method for an agent. Return None if an interrupt has stopped or forbidden it."""
        if method in self._ENDING_METHODS:
            return self.call(method, agent, argument)
        # The handler raises only while `_working` is set, so both assignments are inside the `try`.
        try:
            self._working = True
            result = None if self._interrupted else self.call(method, agent, argument)
            self._working = False
        except KeyboardInterrupt:
            if not self._interrupted:
                raise
            return None
        return result

    def interrupt(self, *_: object) -> None:
        """Handle `INTERRUPT`, by raising `KeyboardInterrupt` in the call in hand, if any."""
        self._interrupted = True
        if self._working:
            self._working = False
            raise KeyboardInterrupt


def work(connection: Connection) -> None:
    """Be a worker process: answer the calls that come over the connection, until it closes."""
    sys.stdout = sys.stderr
    sys.unraisablehook = _report_unless_interrupt
    host = _InterruptibleHost()
    signal.signal(INTERRUPT, host.interrupt)
    _schedule_as_batch()
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            for agent, argument in arguments.items():
                connection.send(host.serve(method, agent, argument))
            if method is Host.start:
                # Otherwise each full garbage collection would pause to walk all that was imported.
                gc.freeze()


def _report_unless_interrupt(error: "sys.UnraisableHookArgs") -> None:
    """Report an exception that Python had to ignore, unless it is our own interrupt.

    An interrupt can land in JAX's hook for garbage collections. The call in hand then finishes.
    """
    if error.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(error)


def _schedule_as_batch() -> None:
    """Keep a waking worker from taking the server's core before the rest have their requests."""
    with suppress(AttributeError, OSError):  # Only Linux has this policy.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
