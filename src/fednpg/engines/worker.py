"""The main loop of a local worker process."""

import gc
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


def _unraisable(error: Any) -> None:
    """An interrupt can land in JAX's hook for collections. The call in hand then just finishes."""
    if error.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(error)


def main(connection: Connection) -> None:
    sys.stdout, sys.unraisablehook = sys.stderr, _unraisable

    from fednpg.engines.host import Host

    call = _Interruptible(Host().call)
    try:
        while True:
            method, arguments = connection.recv()
            for agent, argument in arguments.items():
                connection.send(call(method, agent, argument))
            if method == "start":
                gc.freeze()  # or each full collection would pause to walk all that was imported
    except (EOFError, ConnectionError):
        return
