"""A site: one agent on its owner's data, which dials the server until the run ends."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event, Timer
from typing import NamedTuple, Protocol

from fednpg.aggregation.privacy import privacy_of
from fednpg.collectors.base import Collector
from fednpg.collectors.buffer import Buffer, Sampler
from fednpg.collectors.logs import Logs
from fednpg.config import SUCCESS, Learning
from fednpg.engines.grpc import wire
from fednpg.engines.grpc.conditions import Conditions, breach, smallest_sum
from fednpg.engines.grpc.credentials import Credentials, Revocations
from fednpg.engines.grpc.dial import Connection, NameTaken, dial, tls_refusal
from fednpg.engines.grpc.signed_keys import CertifiedIdentity
from fednpg.envs.checking import EnvCheck
from fednpg.errors import AgentError, InputError, describe
from fednpg.federation import messages
from fednpg.federation.agent import Agent
from fednpg.federation.client import Client
from fednpg.federation.dry_run import warm_up
from fednpg.federation.messages import Begin, Resync
from fednpg.federation.spec import Spec
from fednpg.limits import Limits

# A site makes its sampler from the settings, the agent's number, and the entries of `info` to
# report, in which None stands for one that is withheld.
MakeSampler = Callable[[Learning, int, Sequence[str | None]], Sampler]

# The pause between two attempts to reach the server grows from the first to the longest.
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 5.0
_PAUSE_GROWTH = 1.5

# A site whose name is taken tries again for this long, because a server notices within a minute
# that the site's earlier process has vanished.
TAKEN_SECONDS = 90.0

_PROCESS_ID_BYTES = 16

log = logging.getLogger(__name__)


class Observer(Protocol):
    """What a site tells of its part in a run, so that a record can be kept."""

    def greeted(self, hello: bytes) -> None:
        """Note that a server has received the site's greeting."""

    def welcomed(self, run: str) -> None:
        """Note the run's id before the site takes any part in it, or raise to refuse the run."""

    def started(self, agent: Agent) -> None:
        """Note a new agent, before its first request."""

    def replied(self, client: Client, request: bytes, reply: bytes) -> None:
        """Note a reply, before it is sent."""


class _Place(NamedTuple):
    """A site's place in a run. Its agent is kept for as long as this stays the same."""

    agent: int
    settings_digest: bytes


class Site:
    """One agent, which answers a server's requests and dials again when the connection is lost.

    Args:
        check: The spaces of the site's environment, and the discount that suits it.
        make_sampler: A function that makes the source of the agent's batches.
        conditions: What the site's owner has decided, whatever the server asks.
        credentials: The site's key and certificates.
        observer: What is told of each step of the site's part.
        explain: A function that turns an error in the owner's code into a message.
        logs: The site's demonstrations, if it has any.
        limits: The site's limits on its costs.
        has_fallback: Whether a controller takes some of its steps.
    """

    def __init__(
        self,
        check: EnvCheck,
        make_sampler: MakeSampler,
        conditions: Conditions,
        credentials: Credentials,
        observer: Observer,
        explain: Callable[[BaseException], str] = describe,
        logs: Logs | None = None,
        limits: Limits | None = None,
        has_fallback: bool = False,
    ) -> None:
        if logs and len(logs.choices) < conditions.min_steps:
            raise InputError(
                f"the demos have {len(logs.choices)} rows, under this site's --min-steps of "
                f"{conditions.min_steps}; a report on so few would give them away"
            )
        conditions = conditions.model_copy(update={"demos": bool(logs)})
        self._spaces = check.spaces
        self._make_sampler = make_sampler
        self._conditions = conditions
        self._credentials = credentials
        self._observer = observer
        self._explain = explain
        self._logs = logs
        self._limits = limits
        self._has_fallback = has_fallback
        self._revocations = Revocations(credentials)
        self._hello = wire.Hello(
            spaces=check.spaces.describe(),
            discount=check.discount,
            process=secrets.token_hex(_PROCESS_ID_BYTES),
            seeded=conditions.seed is not None,
            **conditions.model_dump(include=set(wire.Limits.model_fields)),
        )

        # These outlive a connection, so a site that returns keeps its critic and its episode.
        self._place: _Place | None = None
        self._client: Client | None = None
        self._buffer: Buffer | None = None  # Only an agent at its own pace has one.

        self._last_heard = time.monotonic()
        self._stream: Connection | None = None
        self._is_connected = False
        self._leaving = Event()

    @property
    def is_connected(self) -> bool:
        """Whether a server has given the site a place, and the connection still stands."""
        return self._is_connected

    def leave(self) -> None:
        """Make `run` return. It is called from another thread."""
        self._leaving.set()
        if self._stream:
            self._stream.cancel()
        if self._buffer:
            self._buffer.close()

    def run(self, address: str) -> None:
        """Take part until the run has finished, or the server at `address` is gone for too long."""
        retries = _Retries(address, self._credentials, self._conditions.patience)
        proxied = False
        while not self._leaving.is_set():
            heard_before = self._last_heard
            try:
                with dial(address, self._credentials, proxied) as stream:
                    self._stream = stream
                    self._converse(stream)
                    return
            except NameTaken as error:
                self._leaving.wait(retries.pause_while_taken(error))
                continue
            except ConnectionError as error:
                cause = str(error)
                retries.forget_taken()
            if self._leaving.is_set():
                return

            if self._last_heard != heard_before:
                retries.begin_anew()
            else:
                # A proxy for the internet may not reach this server, so the site tries both
                # without the proxy and with it before each pause.
                proxied = not proxied
                if proxied:
                    continue
            self._leaving.wait(retries.pause_after_failure(cause, self._last_heard))

    def _converse(self, stream: Connection) -> None:
        """Greet the server, and answer its requests until it ends the stream."""
        hello = self._hello.pack()
        stream.send(hello)
        welcome = stream.receive()
        self._observer.greeted(hello)
        if welcome is None:
            return
        try:
            client = self._take_place(wire.Welcome.unpack(welcome))
            self._is_connected = True
            stream.assembler.limit = wire.largest_request(client.agent.spec)
            if self._buffer:
                self._buffer.report_to(lambda level: stream.send(wire.ready(level)))
            for request in iter(stream.receive, None):
                with (
                    self._padded_in_time(client, request, stream),
                    explained(f"agent {client.agent.index}", self._explain),
                ):
                    reply = client.handle(request)
                self._observer.replied(client, request, reply)
                stream.send(reply)
        finally:
            self._is_connected = False
            self._last_heard = time.monotonic()

    @contextmanager
    def _padded_in_time(self, client: Client, request: bytes, stream: Connection) -> Iterator[None]:
        """Under ε, make sampling take a fixed time, which tells nothing of the episodes' length.

        A site that needs longer hangs up just then, and never sends that term.
        """
        pads = privacy_of(client.agent.spec.learning).pads_reply_time
        if not (pads and messages.kind(request) in (Begin, Resync)):
            yield
            return
        allowed = self._conditions.reply_after
        began = time.monotonic()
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
        """Check the server's plan against the site's conditions, and return the client for it."""
        objection = breach(self._conditions, welcome)
        if objection:
            raise InputError(objection)
        learning = self._conditions.with_own_code(welcome.learning)
        if (self._limits or self._has_fallback) and not privacy_of(learning).allows_demos:
            raise InputError(
                "the run has --epsilon, which cannot account for a limit or a fallback, since with "
                "those each episode shapes later ones; join with no --limit, and --fallback none"
            )
        place = _Place(agent=welcome.agent, settings_digest=welcome.digest())
        if self._client is None or place != self._place:
            self._observer.welcomed(welcome.run)
            self._client = self._new_client(learning, welcome)
            self._place = place

        aggregation = "with" if learning.secure else "without"
        manner = f"{learning.algo}, {aggregation} secure aggregation"
        if learning.replay:
            manner += ", and with replay, for which this site stores its steps"
        guarantee = privacy_of(learning).description
        if guarantee:
            manner += f", at {guarantee}"
        log.info("joined as agent %d of %d: %s", welcome.agent, learning.agents, manner)
        return self._client

    def _new_client(self, learning: Learning, welcome: wire.Welcome) -> Client:
        conditions = self._conditions
        spec = Spec(learning, self._spaces)
        if spec.network.size != welcome.size:
            raise InputError(
                f"the server's policy has {welcome.size:,} parameters, but this site's "
                f"{learning.network} has {spec.network.size:,}; both need the same source"
            )
        collector = self._new_collector(spec, welcome.agent)
        least = smallest_sum(conditions, learning)
        identity = CertifiedIdentity(self._credentials, self._revocations, welcome.digest(), least)
        client = Client(
            welcome.agent,
            spec,
            collector,
            conditions.seed,
            identity,
            conditions.min_steps,
            self._limits,
        )
        self._observer.started(client.agent)
        client.take_logs(self._logs)
        warm_up(client.agent)
        return client

    def _new_collector(self, spec: Spec, agent: int) -> Collector:
        """Make the agent's sampler, with a buffer around it if the site goes at its own pace."""
        learning = spec.learning
        measured = self._allowed_info(learning)
        with explained("cannot make the environments", self._explain):
            sampler = self._make_sampler(learning, agent, measured)
        if learning.own_pace and self._conditions.seed is None:
            self._buffer = Buffer(sampler, learning.steps_of(agent), spec.most_steps(agent))
            return self._buffer
        self._buffer = None
        return sampler

    def _allowed_info(self, learning: Learning) -> list[str | None]:
        """List the entries of `info` that the server logs, with None for each that is withheld."""
        allowed = {SUCCESS, *self._conditions.info}
        for key in sorted(set(learning.measured) - allowed):
            log.warning("the server logs %r, which this site withholds; --info allows it", key)
        return [key if key in allowed else None for key in learning.measured]


class _Retries:
    """A site's failed attempts to take part, which decide how long it pauses and when it gives up.

    Args:
        address: The server, as HOST:PORT.
        credentials: The site's key and certificates.
        patience: The seconds for which the site dials a server that is down.
    """

    def __init__(self, address: str, credentials: Credentials, patience: float) -> None:
        self._address = address
        self._credentials = credentials
        self._patience = patience
        self._pause = FIRST_PAUSE_SECONDS
        self._has_warned = False
        self._was_refused = False
        self._taken_since: float | None = None

    def pause_while_taken(self, error: NameTaken) -> float:
        """Return the pause after the site's name was found taken, or raise if it stays taken."""
        seconds = min(TAKEN_SECONDS, self._patience)
        if self._taken_since is None:
            self._taken_since = time.monotonic()
            text = "%s; in case that is its earlier process, it tries again for %g s"
            log.warning(text, error, seconds)
        if time.monotonic() - self._taken_since >= seconds:
            raise error
        return min(LONGEST_PAUSE_SECONDS, seconds)

    def forget_taken(self) -> None:
        """Note that the last attempt did not find the site's name taken."""
        self._taken_since = None

    def begin_anew(self) -> None:
        """Start again from the first pause, because the server did answer the last attempt."""
        self._pause = FIRST_PAUSE_SECONDS
        self._has_warned = False

    def pause_after_failure(self, cause: str, last_heard: float) -> float:
        """Return the pause after a connection failed, or raise if it is no use to try again."""
        refusal = tls_refusal(self._address, self._credentials)
        # A single refusal could come from a server that died in the handshake.
        if refusal and self._was_refused:
            raise InputError(refusal)
        self._was_refused = refusal is not None
        if not self._was_refused:
            if time.monotonic() - last_heard > self._patience:
                raise AgentError(f"no server at {self._address} for {self._patience:g} s: {cause}")
            self._warn_once()

        pause = self._pause
        self._pause = min(_PAUSE_GROWTH * pause, LONGEST_PAUSE_SECONDS)
        return pause

    def _warn_once(self) -> None:
        if not self._has_warned:
            limit = f" for up to {self._patience:g} s" if math.isfinite(self._patience) else ""
            log.warning("no server at %s; trying again%s", self._address, limit)
            self._has_warned = True


@contextmanager
def explained(context: str, explain: Callable[[BaseException], str]) -> Iterator[None]:
    """Turn an error in the owner's code into one of ours, whose message starts with `context`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        kind = InputError if isinstance(error, InputError) else AgentError
        raise kind(f"{context}: {explain(error)}") from None
