"""Agents spread over worker processes on this machine.

A worker is a fresh interpreter: JAX does not survive a fork, and a script with no `__main__`
guard must not be imported again.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from fednpg.config import Settings
from fednpg.engines.pool import Failure, Pool
from fednpg.engines.process_setup import agent_environment, cores
from fednpg.errors import AgentError
from fednpg.experience.environments import Source


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fednpg.engines.worker", str(theirs.fileno())],
                env=os.environ
                | agent_environment()
                | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # the worker ends when this closes, however we die
                stdout=2,  # an environment's prints are not results
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        self.connection = Connection(ours.detach())
        self.queue: deque[int] = deque()  # the agents whose results are due, in order
        self.since = 0.0

    def death(self) -> AgentError:
        code = self.process.wait()
        how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return AgentError(f"agent {self.queue[0]}: its process {how}")

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its environments started
        self.process.communicate()
        self.connection.close()


class LocalEngine(Pool):
    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        super().__init__(settings, sources)
        self._workers = [
            _Worker() for _ in range(min(settings.workers or cores(), settings.agents))
        ]

    def call(self, method: str, arguments: Mapping[int, Any], seconds: float) -> dict[int, Any]:
        for agent in arguments:
            self._workers[agent % len(self._workers)].queue.append(agent)
        busy = [worker for worker in self._workers if worker.queue]
        for worker in busy:
            with suppress(ConnectionError):  # a dead worker is reported when it is read
                worker.connection.send(
                    (method, [(agent, arguments[agent]) for agent in worker.queue])
                )
            worker.since = time.monotonic()

        results = {}
        while busy := [worker for worker in busy if worker.queue]:
            slowest = min(busy, key=lambda worker: worker.since)
            ready = wait([it.connection for it in busy], slowest.since + seconds - time.monotonic())
            if not ready:
                raise AgentError(
                    f"agent {slowest.queue[0]}: no reply within the timeout of {seconds:g} s"
                )
            for worker in (it for it in busy if it.connection in ready):
                try:
                    result = worker.connection.recv()
                except (EOFError, ConnectionError):
                    raise worker.death() from None
                agent, worker.since = worker.queue.popleft(), time.monotonic()
                if isinstance(result, Failure):
                    raise result.error(agent)
                results[agent] = result
        return results

    def stop_workers(self) -> None:
        for worker in self._workers:
            worker.stop()
