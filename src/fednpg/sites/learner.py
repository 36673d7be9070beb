"""The process that learns and talks to the server, on behalf of a program that called `connect`.

The program sends it a `SiteSpec`, then its logs if it has any, and then batches or segments. Its
fallback's accounts may come at any time. The learner sends orders, policies, log records and
perhaps an error. Its last message is None.
"""

import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from threading import Thread, Timer
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fednpg import limits
from fednpg.collectors.fallback import Account, FallbackRecord
from fednpg.collectors.logs import Logs
from fednpg.collectors.own_loop import Ordering
from fednpg.config import Learning
from fednpg.envs.checking import EnvCheck, discount
from fednpg.errors import AgentError, FedNPGError, describe
from fednpg.policy.spaces import Spaces
from fednpg.sites.record import site_record

if TYPE_CHECKING:
    from fednpg.engines.grpc.conditions import Conditions
    from fednpg.engines.grpc.credentials import Credentials

_NICENESS = 10  # The program's own loop comes first.


@dataclass(frozen=True, repr=False)
class SiteSpec:
    """What the learner needs to know of its site, from the arguments of `connect`."""

    address: str
    spaces: Spaces
    time_limit: int | None
    conditions: "Conditions"
    credentials: "Credentials"
    out: str | Path | None
    log: str | Path | None
    has_demos: bool  # If so, the program sends its logs next, before any batch.
    limit: tuple[str, ...] = ()  # as the setting has it
    fallback: FallbackRecord | None = None  # The program sends each new account of it.


def learn(program: Connection) -> None:
    """Take part as the site that `program` describes, until the run ends or SIGTERM comes."""

    def send(message: object) -> None:
        # If the program has gone, the site's folder must still be written.
        with suppress(OSError):
            program.send(message)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    os.nice(_NICENESS)
    _relay_log_records(send)
    try:
        _take_part(program.recv(), program, send)
    except KeyboardInterrupt:
        pass
    except FedNPGError as error:
        send(error)
    except Exception as error:
        send(AgentError(describe(error)))
    send(None)


def _interrupt_again(error: "sys.UnraisableHookArgs") -> None:
    """Repeat a SIGTERM that landed where Python must ignore it, as in JAX's garbage collections."""
    if error.exc_type is KeyboardInterrupt:
        Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        sys.__unraisablehook__(error)


def _relay_log_records(send: Callable[[object], None]) -> None:
    queue: Any = SimpleNamespace(put_nowait=send)
    logger = logging.getLogger("fednpg")
    logger.addHandler(QueueHandler(queue))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _take_part(spec: SiteSpec, program: Connection, send: Callable[[object], None]) -> None:
    ordering = Ordering(send)

    logs_received = SimpleQueue[Logs]()

    def receive() -> None:
        with suppress(EOFError, OSError):
            while True:
                message = program.recv()
                if isinstance(message, Logs):
                    logs_received.put(message)
                elif not isinstance(message, Account):
                    ordering.take(message)
                elif spec.fallback:
                    spec.fallback.account = message

    def sampler(learning: Learning, agent: int, measured: Sequence[str | None]) -> Ordering:
        ordering.measured = measured
        return ordering

    own: dict[str, object] = {"limit": spec.limit}
    with site_record(spec.out, spec.log, own, spec.spaces, spec.conditions.network) as record:
        record.watch(spec.credentials.name, spec.fallback)
        Thread(target=receive, daemon=True).start()
        record.on_policy = send
        if record.joined.policy:
            send(record.joined.policy)
        # This import is slow, so the program gets its stored policy first.
        from fednpg.sites.site import Site

        check = EnvCheck(spec.spaces, discount(spec.time_limit))
        site = Site(
            check,
            sampler,
            spec.conditions,
            spec.credentials,
            record,
            logs=logs_received.get() if spec.has_demos else None,
            limits=limits.of_agent(spec.limit, 0),
            has_fallback=spec.fallback is not None,
        )
        record.site = site
        site.run(spec.address)
