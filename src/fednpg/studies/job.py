"""One run of a sweep, in a process of its own."""

import signal
import sys
from multiprocessing.connection import Connection

import cloudpickle

from fednpg.config import INCIDENTAL
from fednpg.errors import FedNPGError
from fednpg.presets import Request
from fednpg.runs.folder import RunFolder
from fednpg.runs.launch import begin, carry_on


def main(sweep: Connection) -> None:
    """What it unpickles comes from the sweep's own process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        path, settings, sources = cloudpickle.loads(sweep.recv_bytes())
        folder = RunFolder(path)
        if folder.config.exists():
            own = {"network": settings.network} if settings.network else {}
            stored = folder.read_settings(
                **{key: getattr(settings, key) for key in (*INCIDENTAL, "algo")} | own
            )
            carry_on(folder, stored, sources, None, True)
        else:
            begin(folder, Request(settings.values(), None, frozenset()), sources)
    except (FedNPGError, OSError) as error:
        sys.exit(" ".join(["fednpg:", *str(error).split()]))
    except KeyboardInterrupt:
        sys.exit("fednpg: interrupted; what was saved can be resumed")
