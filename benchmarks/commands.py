"""Running the fednpg command as a user would, and reading a run's pace."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fednpg.runs.metrics import read_metrics


class Scratch:
    """A temporary folder, and the commands that run in it."""

    def __init__(self, path, stack):
        self.path, self._stack = path, stack

    def start(self, *arguments, **settings):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        log = self._stack.enter_context((self.path / "log.txt").open("a"))
        command = [sys.executable, "-m", "fednpg", *arguments, *flags]
        process = subprocess.Popen(command, cwd=self.path, stdout=log, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def finish(self, process):
        if process.wait():
            raise RuntimeError((self.path / "log.txt").read_text())

    def certify(self, sites):
        names = [f"site{number:03}" for number in range(sites)]
        self.finish(self.start("certs", *names, out="certs", host="127.0.0.1"))
        return [self.path / "certs" / name for name in names]

    def serve(self, port, **settings):
        listen = f"127.0.0.1:{port}"
        return self.start("serve", listen=listen, certs="certs/server", out="run", **settings)

    @property
    def metrics(self):
        return read_metrics(self.path / "run" / "metrics.jsonl")


@contextmanager
def scratch():
    with TemporaryDirectory() as path, ExitStack() as stack:
        yield Scratch(Path(path), stack)


def trained(env, **settings):
    with scratch() as place:
        place.finish(place.start("train", env, out="run", **settings))
        return place.metrics


def pace(metrics, warm_up=3):
    """Training steps a second, after the iterations that compile."""
    first, last = metrics[warm_up - 1], metrics[-1]
    return (last.env_steps - first.env_steps) / (last.seconds - first.seconds)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
