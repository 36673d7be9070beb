"""Starting a process of ours that ends when we do, however we die.

It is a fresh interpreter: JAX does not survive a fork, and a script with no `__main__` guard must
not be imported again.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO

# First it starts a guard, which waits for our end of stdin to close, and then signals their group.
# A thread could not do that while an environment hangs with the GIL.
_PROGRAM = """
import os, pkgutil, subprocess, sys
from multiprocessing.connection import Connection
main, socket, ending = sys.argv[1:]
guard = subprocess.Popen(["/bin/sh", "-c", f"read line; kill -{ending} 0"])
os.set_inheritable(int(socket), False)
pkgutil.resolve_name(main)(Connection(int(socket)))
"""


class Child:
    def __init__(
        self,
        main: str,
        variables: Mapping[str, str],
        output: int | IO[bytes] = 2,  # an environment's prints are not results
        ending: str = "KILL",
    ) -> None:
        """`main` is module:function, and gets the other end of `connection`.

        `ending` is the signal that it gets if we die.
        """
        ours, theirs = socket.socketpair()
        paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, main, str(theirs.fileno()), ending],
                env={**os.environ, **variables, **paths},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        self.connection = Connection(ours.detach())

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its environments started
        self.process.communicate()
        self.connection.close()
