"""A real server and its sites on loopback."""

import re
import socket
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread

from checks import logged, wait_until
from toys import SMALL, SMALL_FLAGS

import fednpg
from fednpg.engines.grpc.credentials import Credentials
from fednpg.sites import authority

# Most tests have two sites, whose episodes take no time.
CONSENT = {"min_sites": 2, "reply_after": 3}
CONSENT_FLAGS = ["--min-sites=2", "--reply-after=3"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def says(process, pattern):
    """Wait for a line in a process's output."""
    return wait_until(lambda: re.search(pattern, process.log.read_text()))


def in_thread(function, *arguments, **options):
    """A daemon, so that a failed test does not wait for it."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


class Deployment:
    """`serve` and `join` start commands. `serving` and `joining` start threads, which is faster."""

    def __init__(self, folder, spawn=None, sites="abcd"):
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
        place = self.address, env, "--certs", self.certs / site, *CONSENT_FLAGS
        return self._spawn("join", *place, *flags, program=program)

    def serving(self, **settings):
        settings = SMALL | {"out": self.run, "progress": False} | settings
        return self.listening(
            in_thread(fednpg.serve, self.address, self.certs / "server", **settings)
        )

    def resuming(self, **settings):
        return self.listening(in_thread(fednpg.resume, self.run, progress=False, **settings))

    def listening(self, server):
        def is_open():
            with suppress(OSError), socket.create_connection(self.address.split(":")):
                return True

        wait_until(lambda: server.done() or is_open())
        return server

    def joining(self, site, env="toys:Target-v0", **options):
        options = {"certs": self.certs / site, "patience": 60} | CONSENT | options
        return in_thread(fednpg.join, self.address, env, **options)

    def credentials(self, site):
        return Credentials.read(self.certs / site)

    def next_iteration(self, condition):
        """Wait for an iteration, later than now, whose metrics meet the condition."""
        seen = len(logged(self.run))
        return wait_until(lambda: next(filter(condition, logged(self.run)[seen:]), None))
