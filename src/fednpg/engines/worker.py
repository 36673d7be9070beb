"""The main loop of a local worker process."""

import fcntl
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

INTERRUPT = signal.SIGUSR1  # until we handle it, it ends the process with no traceback
_ENDING = ("save", "close")


class _Interruptible:
    """After `INTERRUPT`, the call in hand is broken off, and only a run's ending is served."""

    def __init__(self, call: Callable[[str, int, Any], Any]) -> None:
        self._call, self._working, self._interrupted = call, False, False
        signal.signal(INTERRUPT, self._interrupt)

    def __call__(self, method: str, agent: int, argument: Any) -> Any:
        if method in _ENDING:
            return self._call(method, agent, argument)
        try:
            self._working = True
            result = None if self._interrupted else self._call(method, agent, argument)
            self._working = False
        except KeyboardInterrupt:
            if not self._interrupted:
                raise
            return None
        return result

    def _interrupt(self, *_: object) -> None:
        self._interrupted, working, self._working = True, self._working, False
        if working:
            raise KeyboardInterrupt


def main() -> None:
    # Have the kernel end this process group when the parent's end of our stdin closes, even if an
    # environment hangs while it holds the GIL. The default action of SIGIO is to terminate.
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    sys.stdout = sys.stderr

    from fednpg.engines.host import Host

    os.set_inheritable(int(sys.argv[1]), False)
    connection, call = Connection(int(sys.argv[1])), _Interruptible(Host().call)
    try:
        while True:
            method, arguments = connection.recv()
            for agent, argument in arguments.items():
                connection.send(call(method, agent, argument))
    except (EOFError, ConnectionError):
        return
