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
# Then it starts a guard: a shell that waits for our end of stdin to close, and then signals the
# child's process group. A thread could not do that while an environment hangs with the GIL.
_PROLOGUE = """
import sys
sys.path[:] = filter(None, sys.path)
import os, subprocess
from multiprocessing.connection import Connection
guard = subprocess.Popen(["/bin/sh", "-c", f"read line; kill -{sys.argv.pop()} 0"])
connection = Connection(int(sys.argv.pop()))
os.set_inheritable(connection.fileno(), False)
"""

_STDERR = 2  # A child prints here by default, because an environment's prints are not results.


class Child:
    """A new Python process in a session of its own, and a `connection` to it.

    Args:
        program: The source code to run. It has its end of the socket as `connection`.
        variables: Environment variables, which are laid over those of this process.
        output: The file or descriptor to which the child's stdout and stderr go.
        ending: The name of the signal that the child's process group gets if this process dies.
        python: The command that starts the interpreter.
    """

    def __init__(
        self,
        program: str,
        variables: Mapping[str, str],
        output: int | IO[bytes] = _STDERR,
        ending: str = "KILL",
        python: Sequence[str] = (sys.executable,),
    ) -> None:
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
                start_new_session=True,  # Ctrl-C is for this process to handle.
            )
        self.connection = Connection(os.dup(ours.fileno()))
        Thread(target=self._hang_up_after, args=(ours,), daemon=True).start()

    def _hang_up_after(self, ours: socket.socket) -> None:
        """Shut the socket once the child has ended.

        A process that the child has forked holds the other end open, which would hide its death.
        """
        self.process.wait()
        with ours, suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)

    def fate(self) -> str:
        """Wait for the child to end, and say how it did, as in "exited with code 1"."""
        code = self.process.wait()
        if code < 0:
            return f"was killed ({signal.strsignal(-code)})"
        return f"exited with code {code}"

    def stop(self) -> None:
        """Kill the child and whatever its environments started, and close the connection."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.connection.close()


def calling(function: str) -> str:
    """Write a program for `Child` that calls `function`, a module:name, with the connection."""
    return f"import pkgutil; pkgutil.resolve_name({function!r})(connection)"
