"""Agents spread over worker processes on this machine."""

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
from fednpg.engines.host import A, Failure, Host, HostCall, R
from fednpg.engines.pool import CLOSE_SECONDS, WorkerPool
from fednpg.engines.processes import agent_environment, cores
from fednpg.envs.making import Source
from fednpg.errors import AgentError

INTERRUPT = signal.SIGUSR1  # until a worker handles it, it ends the process with no traceback


class _Worker(Child):
    def __init__(self) -> None:
        super().__init__(calling("fednpg.engines.local:work"), agent_environment())
        self.queue: deque[int] = deque()  # the agents whose results are due, in order
        self.since = 0.0  # when we began to wait for the next one; 0 before any call
        # False once it has died or hung, or Ctrl-C has cut a message to or from it in two.
        self.sound = True

    def send(self, method: HostCall[A, R], arguments: Mapping[int, A]) -> None:
        if not self.sound:
            raise AgentError(f"agent {min(arguments)}: its process is lost")
        self.sound = False
        with suppress(ConnectionError):  # a dead worker is reported when it is read
            self.connection.send((method, arguments))
        self.queue.extend(arguments)
        self.since, self.sound = time.monotonic(), True

    def receive(self) -> tuple[int, object]:
        self.sound = False
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            return self.queue[0], Failure(f"its process {self.fate()}")
        agent = self.queue.popleft()
        self.since, self.sound = time.monotonic(), True
        return agent, result


class LocalEngine(WorkerPool):
    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        super().__init__(settings, sources)
        self._workers = [
            _Worker() for _ in range(min(settings.workers or cores(), settings.agents))
        ]

    def call(
        self, method: HostCall[A, R], arguments: Mapping[int, A], seconds: float
    ) -> dict[int, R]:
        for worker, share in self._shares(arguments).items():
            worker.send(method, share)
        results = {}
        for agent, result in self._results(seconds):
            if isinstance(result, Failure):
                raise result.error(agent)
            results[agent] = cast(R, result)
        return results

    def halt(self) -> None:
        super().halt()
        for worker in self._busy():
            worker.process.send_signal(INTERRUPT)
            worker.since = time.monotonic()
        self._drain()

    def close_environments(self) -> None:
        for worker, share in self._shares(dict.fromkeys(self.agents)).items():
            if worker.sound and worker.since:
                worker.send(Host.close, share)
        self._drain()

    def stop_workers(self) -> None:
        for worker in self._workers:
            worker.stop()

    def keep_one_worker(self) -> None:
        while self._workers[1:]:
            self._workers.pop().stop()

    def _worker_of(self, agent: int) -> _Worker:
        return self._workers[agent % len(self._workers)]

    def _shares(self, arguments: Mapping[int, A]) -> dict[_Worker, dict[int, A]]:
        shares: dict[_Worker, dict[int, A]] = {}
        for agent, argument in arguments.items():
            shares.setdefault(self._worker_of(agent), {})[agent] = argument
        return shares

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.queue and worker.sound]

    def _results(self, seconds: float) -> Iterator[tuple[int, object]]:
        """Each result that is due, as it comes. One that is late comes as a `Failure`."""
        while busy := self._busy():
            slowest = min(busy, key=lambda worker: worker.since)
            ready = wait([it.connection for it in busy], slowest.since + seconds - time.monotonic())
            if not ready:
                late = Failure(f"no reply within the timeout of {seconds:g} s")
                yield slowest.queue[0], late
            yield from (worker.receive() for worker in busy if worker.connection in ready)

    def _drain(self) -> None:
        """Wait for the results that are due, and give up on each worker that has none in time."""
        for agent, _ in self._results(CLOSE_SECONDS):
            worker = self._worker_of(agent)
            worker.sound &= time.monotonic() < worker.since + CLOSE_SECONDS


class _InterruptibleHost(Host):
    """After `INTERRUPT`, the call in hand is broken off, and only a run's ending is served."""

    _ENDING: tuple[object, ...] = Host.save, Host.close
    _working = _interrupted = False

    def serve(self, method: HostCall[A, R], agent: int, argument: A) -> R | Failure | None:
        if method in self._ENDING:
            return self.call(method, agent, argument)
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
        self._interrupted, working, self._working = True, self._working, False
        if working:
            raise KeyboardInterrupt


def _unraisable(error: "sys.UnraisableHookArgs") -> None:
    """An interrupt can land in JAX's hook for collections. The call in hand then just finishes."""
    if error.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(error)


def work(connection: Connection) -> None:
    """The main loop of a worker process."""
    sys.stdout, sys.unraisablehook, host = sys.stderr, _unraisable, _InterruptibleHost()
    signal.signal(INTERRUPT, host.interrupt)
    # Or, on waking, it takes the server's core before the other workers have their requests.
    with suppress(AttributeError, OSError):  # only Linux has it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            for agent, argument in arguments.items():
                connection.send(host.serve(method, agent, argument))
            if method is Host.start:
                gc.freeze()  # or each full collection would pause to walk all that was imported
