"""A real server and its sites on loopback."""

import re
import socket

from checks import logged, wait_until
from toys import SMALL_FLAGS

from fednpg.engines.sites import authority
from fednpg.engines.sites.credentials import Credentials


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def says(process, pattern):
    """Wait for a line in a process's output."""
    return wait_until(lambda: re.search(pattern, process.log.read_text()))


class Deployment:
    def __init__(self, folder, spawn, sites="abcd"):
        self.certs, self.run, self._spawn = folder / "certs", folder / "served", spawn
        self.address = f"127.0.0.1:{free_port()}"
        authority.issue(self.certs, ["127.0.0.1"], list(sites), days=1)

    def serve(self, *flags):
        place = ["--listen", self.address, "--certs", self.certs / "server", "--out", self.run]
        server = self._spawn("serve", *place, *SMALL_FLAGS, *flags)
        says(server, "listening on")
        return server

    def join(self, site, *flags, env="toys:Target-v0", odd=None):
        """`odd` is how the site misbehaves, as in odd_site.py."""
        program = ("-m", "odd_site", odd) if odd else ("-m", "fednpg")
        place = self.address, env, "--certs", self.certs / site
        return self._spawn("join", *place, *flags, program=program)

    def credentials(self, site):
        return Credentials.read(self.certs / site)

    def next_iteration(self, condition):
        """Wait for an iteration, later than now, whose metrics meet the condition."""
        seen = len(logged(self.run))
        return wait_until(lambda: next(filter(condition, logged(self.run)[seen:]), None))
