"""The call by which a program that owns its loop takes part in a federation.

The site itself runs in another process, so that learning never holds this one's GIL.
"""

import logging
import math
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from subprocess import TimeoutExpired
from threading import Event, Thread
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import Space

from fednpg.child import Child, calling
from fednpg.collectors.base import Behaviour
from fednpg.collectors.buffer import Segment
from fednpg.collectors.demos import Demonstrator, of_site
from fednpg.collectors.logs import Logs
from fednpg.collectors.own_loop import Order, Ordering, Recorder
from fednpg.collectors.steps import Batch
from fednpg.config import MIN_SITES, REPLY_AFTER, Learning
from fednpg.engines.processes import agent_environment
from fednpg.envs.checking import EnvCheck, discount
from fednpg.errors import AgentError, FedNPGError, InputError, describe, require
from fednpg.policy.saved import Policy, load
from fednpg.policy.spaces import Spaces
from fednpg.runs.folder import RunFolder
from fednpg.sites.record import site_record
from fednpg.storage.files import absolute

if TYPE_CHECKING:
    from fednpg.engines.grpc.conditions import Conditions
    from fednpg.engines.grpc.credentials import Credentials

_NICENESS = 10  # the program's own loop comes first
_ENDING_SECONDS = 60.0  # for the site's folder to be written
_QUIET_SECONDS = 10.0  # after which a wait for the first policy is explained

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class SiteSpec:
    address: str
    spaces: Spaces
    time_limit: int | None
    conditions: "Conditions"
    credentials: "Credentials"
    out: str | Path | None
    log: str | Path | None
    has_demos: bool  # the logs then follow, before any batch


def connect(
    address: str,
    observation_space: Space[Any],
    action_space: Space[Any],
    *,
    certs: str | Path,
    out: str | Path | None = None,
    init_policy: str | Path | Policy | None = None,
    demos: object = None,
    time_limit: int | None = None,
    action_masks: bool = False,
    algo: str | type | None = None,
    network: str | type | None = None,
    info: str | Sequence[str] = (),
    min_steps: int = 64,
    min_sites: int = MIN_SITES,
    max_epsilon: float | None = None,
    honest: int | None = None,
    reply_after: float = REPLY_AFTER,
    log: str | Path | None = None,
    patience: float = math.inf,
) -> "Connected":
    """Take part as one site, for the length of a `with` block. What is not listed is as for `join`.

    Entering the block waits for a first policy, unless `out` or `init_policy` has one, or `demos`
    is a controller.

    Args:
        init_policy: What to act on until the federation's policy comes.
        demos: Logs, or a controller. `act` follows a controller until a policy comes, and the site
            joins once it has logged enough of those steps.
        time_limit: The most steps of an episode, from which the server chooses an unset γ.
        action_masks: Whether `act` will be given them, so that the policy's file can say so.
    """
    require("fednpg.engines.grpc.credentials", "sites")
    from fednpg.engines.grpc import conditions, credentials, wire

    wire.split_address(address)
    # The program's simulator may change the working folder at any time.
    certs, out, log = absolute(certs), out and absolute(out), log and absolute(log)
    spaces = Spaces.from_description(
        Spaces(observation_space, action_space, action_masks).describe()
    )
    limits = {"min_steps": min_steps, "min_sites": min_sites, "max_epsilon": max_epsilon}
    ours = conditions.Conditions.of(
        algo,
        network,
        info=info,
        honest=honest,
        reply_after=reply_after,
        patience=patience,
        **limits,
    )
    first = load(init_policy, ours.network) if isinstance(init_policy, str | Path) else init_policy
    if first is not None and first.spaces != spaces:
        raise InputError(f"init_policy has {first.spaces}, but the site has {spaces}")
    identity = credentials.Credentials.read(certs)
    given = of_site(demos, spaces, bool(first or (out and RunFolder(out).policy.exists())))
    spec = SiteSpec(address, spaces, time_limit, ours, identity, out, log, bool(given))
    return Connected(spec, first, given)


class Connected:
    """`act` and `observe` alternate, on one thread. Neither ever waits."""

    def __init__(
        self, spec: SiteSpec, first: Policy | None, demos: Logs | Demonstrator | None
    ) -> None:
        self._spec, self.policy = spec, first  # the latest that it was given
        self._outbox: SimpleQueue[Callable[[], Batch | Segment | Logs] | None] = SimpleQueue()
        self._controller = demos if isinstance(demos, Demonstrator) else None
        if isinstance(demos, Logs):
            self._outbox.put(lambda: demos)
        self._recorder = Recorder(spec.spaces, self._outbox.put)
        self._ready, self._ended, self._leaving = Event(), Event(), False
        self._threads: list[Thread] = []
        self._between_episodes = True
        self._error: FedNPGError | None = None
        if first is not None:
            self._take(first)

    @property
    def running(self) -> bool:
        """False once the run has finished, or the site has failed. `act` works all the same."""
        return not self._ended.is_set()

    def act(self, observation: object, action_masks: object = None) -> Any:
        """An action drawn from the latest policy, with its exploration noise, among the legal."""
        if (controller := self._controller) and self._recorder.posted is None:
            was_full = controller.full
            action = controller.act(observation, action_masks, self._between_episodes)
            if controller.full and not was_full:
                self._outbox.put(controller.logs)
            return action
        if controller:  # the policy takes over, perhaps within an episode
            self._controller = None
            self._recorder.truncate(over=self._between_episodes)
        if self._recorder.posted is None:
            raise InputError("there is no policy yet: use `with fednpg.connect(...) as site`")
        return self._recorder.act(observation, action_masks)

    def observe(
        self,
        reward: object,
        next_observation: object,
        terminated: bool,
        truncated: bool,
        info: object = None,
    ) -> None:
        """What the last action led to. If that is refused, the next `act` drops the step."""
        self._between_episodes = bool(terminated or truncated)
        if not self._controller:
            self._recorder.observe(reward, next_observation, terminated, truncated, info)

    def __enter__(self) -> Self:
        if self._threads:
            raise InputError("a connection serves one `with` block; call fednpg.connect() again")
        self._child = Child(
            calling("fednpg.sites.connecting:learn"), agent_environment(), ending="TERM"
        )
        self._child.connection.send(self._spec)
        self._threads = [Thread(target=it, daemon=True) for it in (self._listen, self._send)]
        for thread in self._threads:
            thread.start()
        if self._controller:
            return self
        try:
            if not self._ready.wait(_QUIET_SECONDS):
                _log.warning(
                    "waiting for a first policy, which the server at %s sends once enough sites "
                    "have joined; if this program is several of them, give each its own thread",
                    self._spec.address,
                )
            self._ready.wait()
            if self._recorder.posted is None:
                raise self._error or AgentError("the run ended before it gave this site a policy")
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """It raises what made the site fail, if anything did."""
        self._close()
        if self._error and kind is None:
            raise self._error

    def _close(self) -> None:
        self._leaving = True
        self._outbox.put(None)
        if self.running:
            self._child.process.terminate()
        with suppress(TimeoutExpired):
            self._child.process.wait(_ENDING_SECONDS)
        self._child.process.kill()
        for thread in self._threads:
            thread.join()
        self._child.stop()

    def _take(self, policy: Policy) -> None:
        self.policy = policy
        behaviour = Behaviour(policy.network, policy.parameters, policy.normaliser)
        posted = self._recorder.posted
        self._post(
            replace(posted, behaviour=behaviour) if posted and posted.endless else Order(behaviour)
        )

    def _post(self, order: Order) -> None:
        """The user's network compiles at its first call, and `act` must not wait for that."""
        behaviour, posted = order.behaviour, self._recorder.posted
        if posted is None or posted.behaviour.network != behaviour.network:
            row = behaviour.network.first_rows(np.zeros((1, self._spec.spaces.features)))
            behaviour.network.outputs(behaviour.parameters, behaviour.inputs(row))
        self._recorder.posted = order
        self._ready.set()

    def _listen(self) -> None:
        """The learner's last word is its error, or None."""
        try:
            while (word := self._child.connection.recv()) is not None:
                if isinstance(word, Order):
                    first = Policy(self._spec.spaces, **vars(word.behaviour), samples=0)
                    self.policy = self.policy or first
                    self._post(word)
                elif isinstance(word, Policy):
                    self._take(word)
                elif isinstance(word, logging.LogRecord):
                    if (logger := logging.getLogger(word.name)).isEnabledFor(word.levelno):
                        logger.handle(word)
                else:
                    self._error = word
        except (EOFError, OSError):
            if not self._leaving:
                self._error = AgentError("the site's learning process died")
        self._ended.set()
        self._ready.set()

    def _send(self) -> None:
        with suppress(OSError):
            for batch in iter(self._outbox.get, None):
                self._child.connection.send(batch())


def learn(program: Connection) -> None:
    """The main function of the process that learns, and talks to the server."""

    def tell(word: object) -> None:
        with suppress(OSError):  # the program has gone, and the folder must still be written
            program.send(word)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.nice(_NICENESS)
    relay: Any = SimpleNamespace(put_nowait=tell)
    logger = logging.getLogger("fednpg")
    logger.addHandler(QueueHandler(relay))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        _take_part(program.recv(), program, tell)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        tell(error if isinstance(error, FedNPGError) else AgentError(describe(error)))
    tell(None)


def _take_part(spec: SiteSpec, program: Connection, tell: Callable[[object], None]) -> None:
    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                ordering.take(program.recv())

    def collector(_: Learning, agent: int, measured: Sequence[str | None]) -> Ordering:
        ordering.measured = measured
        return ordering

    ordering = Ordering(tell)
    with site_record(spec.out, spec.log, {}, spec.spaces, spec.conditions.network) as record:
        record.on_policy = tell
        if record.joined.policy:
            tell(record.joined.policy)
        from fednpg.sites.site import Site  # slow, so the program has its policy first

        check = EnvCheck(spec.spaces, discount(spec.time_limit))
        logs = program.recv() if spec.has_demos else None
        Thread(target=listen, daemon=True).start()
        site = Site(check, collector, spec.conditions, spec.credentials, record, logs=logs)
        site.run(spec.address)
