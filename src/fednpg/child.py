"""A Python process that we talk to over a socket, and that ends when we do."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Thread
from typing import IO

# A child is a fresh interpreter: JAX does not survive a fork, and a script with no `__main__` guard
# must not be imported again. It drops the working folder from its path before any import.
# Then it starts a guard, which waits for our end of stdin to close, and then signals their group.
# A thread could not do that while an environment hangs with the GIL.
_PROLOGUE = """
import sys
sys.path[:] = filter(None, sys.path)
import os, subprocess
from multiprocessing.connection import Connection
guard = subprocess.Popen(["/bin/sh", "-c", f"read line; kill -{sys.argv.pop()} 0"])
connection = Connection(int(sys.argv.pop()))
os.set_inheritable(connection.fileno(), False)
"""


class Child:
    def __init__(
        self,
        program: str,
        variables: Mapping[str, str],
        output: int | IO[bytes] = 2,  # an environment's prints are not results
        ending: str = "KILL",
        python: Sequence[str] = (sys.executable,),
    ) -> None:
        """`program` has the other end of `connection`, and gets the signal `ending` if we die."""
        ours, theirs = socket.socketpair()
        paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self.process = subprocess.Popen(
                [*python, "-c", _PROLOGUE + program, str(theirs.fileno()), ending],
                env={**os.environ, **paths, **variables},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        self.connection = Connection(os.dup(ours.fileno()))
        Thread(target=self._hang_up_after, args=(ours,), daemon=True).start()

    def _hang_up_after(self, ours: socket.socket) -> None:
        """A helper that it has forked holds its end open, which would hide that it has died."""
        self.process.wait()
        with ours, suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)

    def fate(self) -> str:
        """How it ended, once it has."""
        code = self.process.wait()
        return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its environments started
        self.process.communicate()
        self.connection.close()


def calling(function: str) -> str:
    """The program that gives the connection to module:function."""
    return f"import pkgutil; pkgutil.resolve_name({function!r})(connection)"
