"""A site: one agent in its owner's environment, which dials the server until the run ends."""

import logging
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from fednpg.collectors.environments import Source
from fednpg.collectors.gymnasium_env import GymnasiumCollector
from fednpg.collectors.survey import Survey
from fednpg.engines.pool import CLOSE_SECONDS
from fednpg.engines.sites import wire
from fednpg.engines.sites.credentials import Credentials
from fednpg.engines.sites.dial import Connection, dial, tls_refusal
from fednpg.errors import AgentError, InputError
from fednpg.federation import messages
from fednpg.federation.agent import Agent
from fednpg.federation.rules import Rules

Recorder = Callable[[str, int], None]  # the kind and the bytes of a message that is being sent

RETRY_SECONDS = 0.5, 5.0  # the first and the longest pause

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Terms:
    """What a site's owner decides, whatever the server asks."""

    min_steps: int
    seed: int | None = None  # None keeps its episodes and actions secret


class Site:
    """It closes its environment on leaving a `with` block, which needs the main thread."""

    def __init__(self, source: Source, terms: Terms, record: Recorder) -> None:
        self._source, self._terms, self._record = source, terms, record
        with self._explained("cannot make the environment"):
            self._env = source.make(terms.seed)
        with ExitStack() as stack, self._explained("cannot reset the environment"):
            stack.push(self)
            survey = Survey.of(self._env)
            stack.pop_all()
        if survey.fault:
            log.warning("%s", survey.fault)
        self._spaces = survey.spaces
        self._hello = wire.Hello(
            spaces=survey.spaces.describe(),
            discount=survey.discount,
            min_steps=terms.min_steps,
            process=secrets.token_hex(16),
        )
        # These outlive a connection, so a site that returns keeps its critic and its episode.
        self._welcome: wire.Welcome | None = None
        self.agent: Agent | None = None
        self._heard = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, CLOSE_SECONDS)
        with suppress(BaseException):  # its work is done, and how the run ended matters more
            self._env.close()
        signal.setitimer(signal.ITIMER_REAL, 0)

    def run(self, address: str, credentials: Credentials, patience: float) -> None:
        """Take part until the run has finished, or the server is gone for `patience` seconds."""
        pause, said, refused = RETRY_SECONDS[0], False, False
        while True:
            heard = self._heard
            try:
                with dial(address, credentials) as stream:
                    return self._converse(stream)
            except ConnectionError as error:
                cause = str(error)
            if heard != self._heard:
                pause, said = RETRY_SECONDS[0], False
            refusal = tls_refusal(address, credentials)
            if refusal and refused:  # once could be a server that died in the handshake
                raise InputError(refusal)
            refused = refusal is not None
            if time.monotonic() - self._heard > patience and not refused:
                raise AgentError(f"no server at {address} for {patience:g} s: {cause}")
            if not said and not refused:
                log.warning("no server at %s; trying again for up to %g s", address, patience)
                said = True
            time.sleep(pause)
            pause = min(1.5 * pause, RETRY_SECONDS[1])

    @contextmanager
    def _explained(self, context: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            kind = InputError if isinstance(error, InputError) else AgentError
            raise kind(f"{context}: {self._source.explain(error)}") from None

    def _converse(self, stream: Connection) -> None:
        hello = self._hello.pack()
        stream.send(hello)
        greeting = stream.receive()
        self._record("Hello", len(hello))
        if greeting is None:
            return
        try:
            agent = self._take_place(wire.Welcome.unpack(greeting))
            stream.assembler.limit = agent.rules.largest_request()
            while (request := stream.receive()) is not None:
                with self._explained(f"agent {agent.index}"):
                    reply = agent.handle(request)
                self._record(messages.kind(reply).__name__, len(reply))
                stream.send(reply)
        finally:
            self._heard = time.monotonic()

    def _take_place(self, welcome: wire.Welcome) -> Agent:
        learning, terms = welcome.learning, self._terms
        if (steps := learning.steps_of(welcome.agent)) < terms.min_steps:
            raise InputError(
                f"the server asks for batches of {steps} steps, under this site's --min-steps of "
                f"{terms.min_steps}; a report on so few steps would give them away"
            )
        if self.agent is None or welcome != self._welcome:
            rules = Rules(learning, self._spaces)
            self._welcome = welcome
            collector = GymnasiumCollector(self._env, terms.seed, welcome.agent)
            self.agent = Agent(welcome.agent, collector, rules, terms.seed)
        log.info("joined as agent %d of %d, with %s", welcome.agent, learning.agents, learning.algo)
        return self.agent
