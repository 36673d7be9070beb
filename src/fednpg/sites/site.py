"""A site: one agent on its owner's data, which dials the server until the run ends."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event, Timer
from typing import Protocol

from fednpg.aggregation.privacy import privacy_of
from fednpg.collectors.base import Collector
from fednpg.collectors.buffer import Buffer, Sampler
from fednpg.collectors.logs import Logs
from fednpg.config import SUCCESS, Learning
from fednpg.engines.grpc import wire
from fednpg.engines.grpc.conditions import Conditions, breach, smallest_sum
from fednpg.engines.grpc.credentials import Credentials, Revocations
from fednpg.engines.grpc.dial import Connection, Taken, dial, tls_refusal
from fednpg.engines.grpc.signed_keys import Certified
from fednpg.envs.checking import EnvCheck
from fednpg.errors import AgentError, InputError, describe
from fednpg.federation import messages
from fednpg.federation.agent import Agent
from fednpg.federation.client import Client
from fednpg.federation.dry_run import warm_up
from fednpg.federation.messages import Begin, Resync
from fednpg.federation.spec import Spec

# From the settings, the agent's number, and the entries of `info` to report.
MakeCollector = Callable[[Learning, int, Sequence[str | None]], Sampler]

RETRY_SECONDS = 0.5, 5.0  # the first and the longest pause
TAKEN_SECONDS = 90.0  # a server notices within a minute that a site has vanished

log = logging.getLogger(__name__)


class Observer(Protocol):
    def greeted(self, hello: bytes) -> None: ...

    def welcomed(self, run: str) -> None:
        """Called before the site takes any part in that run. It may refuse to."""

    def started(self, agent: Agent) -> None:
        """Called with each new agent, before its first request."""

    def replied(self, agent: Client, request: bytes, reply: bytes) -> None:
        """Called before the reply is sent."""


class Site:
    def __init__(
        self,
        check: EnvCheck,
        collector: MakeCollector,
        conditions: Conditions,
        credentials: Credentials,
        observer: Observer,
        explain: Callable[[BaseException], str] = describe,
        logs: Logs | None = None,
    ) -> None:
        if logs and len(logs.choices) < conditions.min_steps:
            raise InputError(
                f"the demos have {len(logs.choices)} rows, under this site's --min-steps of "
                f"{conditions.min_steps}; a report on so few would give them away"
            )
        self._logs, conditions = logs, conditions.model_copy(update={"demos": bool(logs)})
        self._spaces, self._collector, self._conditions = check.spaces, collector, conditions
        self._credentials, self._observer, self._explain = credentials, observer, explain
        self._revocations = Revocations(credentials)
        self._hello = wire.Hello(
            spaces=check.spaces.describe(),
            discount=check.discount,
            process=secrets.token_hex(16),
            seeded=conditions.seed is not None,
            **conditions.model_dump(include=set(wire.Limits.model_fields)),
        )
        # These outlive a connection, so a site that returns keeps its critic and its episode.
        self._place: tuple[int, bytes] | None = None  # its number, and the settings' digest
        self.agent: Client | None = None
        self._buffer: Buffer | None = None  # the agent's, at its own pace
        self._heard = time.monotonic()
        self._stream: Connection | None = None
        self._leaving = Event()

    def leave(self) -> None:
        """From another thread, end `run`."""
        self._leaving.set()
        if self._stream:
            self._stream.cancel()
        if self._buffer:
            self._buffer.close()

    def run(self, address: str) -> None:
        """Take part until the run has finished, or the server is gone for too long."""
        credentials, patience = self._credentials, self._conditions.patience
        pause, said, refused, proxied = RETRY_SECONDS[0], False, False, False
        taken_since = None
        while not self._leaving.is_set():
            heard = self._heard
            try:
                with dial(address, credentials, proxied) as stream:
                    self._stream = stream
                    return self._converse(stream)
            except Taken as error:
                seconds = min(TAKEN_SECONDS, patience)
                if taken_since is None:
                    taken_since = time.monotonic()
                    text = "%s; in case that is its earlier process, it tries again for %g s"
                    log.warning(text, error, seconds)
                if time.monotonic() - taken_since >= seconds:
                    raise
                self._leaving.wait(min(RETRY_SECONDS[1], seconds))
                continue
            except ConnectionError as error:
                cause = str(error)
                taken_since = None
            if self._leaving.is_set():
                return
            if heard != self._heard:
                pause, said = RETRY_SECONDS[0], False
            elif proxied := not proxied:  # a proxy for the internet may not reach this server
                continue
            refusal = tls_refusal(address, credentials)
            if refusal and refused:  # once could be a server that died in the handshake
                raise InputError(refusal)
            refused = refusal is not None
            if time.monotonic() - self._heard > patience and not refused:
                raise AgentError(f"no server at {address} for {patience:g} s: {cause}")
            if not said and not refused:
                limit = f" for up to {patience:g} s" * math.isfinite(patience)
                log.warning("no server at %s; trying again%s", address, limit)
                said = True
            self._leaving.wait(pause)
            pause = min(1.5 * pause, RETRY_SECONDS[1])

    def _converse(self, stream: Connection) -> None:
        hello = self._hello.pack()
        stream.send(hello)
        greeting = stream.receive()
        self._observer.greeted(hello)
        if greeting is None:
            return
        try:
            agent = self._take_place(wire.Welcome.unpack(greeting))
            stream.assembler.limit = wire.largest_request(agent.agent.spec)
            if self._buffer:
                self._buffer.report_to(lambda level: stream.send(wire.ready(level)))
            while (request := stream.receive()) is not None:
                with (
                    self._timed(agent, request, stream),
                    explained(f"agent {agent.agent.index}", self._explain),
                ):
                    reply = agent.handle(request)
                self._observer.replied(agent, request, reply)
                stream.send(reply)
        finally:
            self._heard = time.monotonic()

    @contextmanager
    def _timed(self, agent: Client, request: bytes, stream: Connection) -> Iterator[None]:
        """Under ε, sampling takes a fixed time, or the time would give the episodes' length away.

        A site that needs longer hangs up just then, and never sends that term.
        """
        padded = privacy_of(agent.agent.spec.learning).pads_reply_time
        if not (padded and messages.kind(request) in (Begin, Resync)):
            yield
            return
        allowed, began = self._conditions.reply_after, time.monotonic()
        hanging_up = Timer(allowed, stream.cancel)
        hanging_up.start()
        try:
            yield
        finally:
            hanging_up.cancel()
        needed = time.monotonic() - began
        if needed >= allowed:
            raise InputError(
                "under --epsilon a site replies at a fixed time, which then tells nothing of its "
                f"episodes. These took {needed:.3g} s, and --reply-after is {allowed:g}; set that "
                "above the longest that they can take, and the server's --timeout above that"
            )
        self._leaving.wait(allowed - needed)

    def _take_place(self, welcome: wire.Welcome) -> Client:
        if why := breach(self._conditions, welcome):
            raise InputError(why)
        learning = self._conditions.with_own_code(welcome.learning)
        place = welcome.agent, welcome.digest()
        if self.agent is None or place != self._place:
            self._observer.welcomed(welcome.run)
            self.agent, self._place = self._new_agent(learning, welcome), place
        manner = f"{learning.algo}, with{'' if learning.secure else 'out'} secure aggregation"
        guarantee = privacy_of(learning).description
        if guarantee:
            manner += f", at {guarantee}"
        log.info("joined as agent %d of %d: %s", welcome.agent, learning.agents, manner)
        return self.agent

    def _new_agent(self, learning: Learning, welcome: wire.Welcome) -> Client:
        ours, spec = self._conditions, Spec(learning, self._spaces)
        if spec.network.size != welcome.size:
            raise InputError(
                f"the server's policy has {welcome.size:,} parameters, but this site's "
                f"{learning.network} has {spec.network.size:,}; both need the same source"
            )
        allowed = {SUCCESS, *ours.info}
        for key in sorted({*learning.measured} - allowed):
            log.warning("the server logs %r, which this site withholds; --info allows it", key)
        measured = [it if it in allowed else None for it in learning.measured]
        with explained("cannot make the environments", self._explain):
            sampler = self._collector(learning, welcome.agent, measured)
        lengths = learning.steps_of(welcome.agent), spec.most_steps(welcome.agent)
        self._buffer = (
            Buffer(sampler, *lengths) if learning.own_pace and ours.seed is None else None
        )
        collector: Collector = self._buffer or sampler
        least = smallest_sum(ours, learning)
        identity = Certified(self._credentials, self._revocations, welcome.digest(), least)
        agent = Client(welcome.agent, spec, collector, ours.seed, identity, ours.min_steps)
        agent.logs = self._logs
        self._observer.started(agent.agent)
        warm_up(agent.agent)
        return agent


@contextmanager
def explained(context: str, explain: Callable[[BaseException], str]) -> Iterator[None]:
    """An error in the owner's own code becomes one of ours."""
    try:
        yield
    except (Exception, SystemExit) as error:
        kind = InputError if isinstance(error, InputError) else AgentError
        raise kind(f"{context}: {explain(error)}") from None
