"""The main loop of a local worker process."""

import fcntl
import os
import sys
from multiprocessing.connection import Connection


def main() -> None:
    # Have the kernel end this process group when the parent's end of our stdin closes, even if an
    # environment hangs while it holds the GIL. The default action of SIGIO is to terminate.
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    sys.stdout = sys.stderr

    from fednpg.engines.host import Host

    os.set_inheritable(int(sys.argv[1]), False)
    connection, host = Connection(int(sys.argv[1])), Host()
    try:
        while True:
            method, calls = connection.recv()
            for agent, argument in calls:
                connection.send(host.call(method, agent, argument))
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main()
