"""A site: one agent in its owner's environment, which dials the server until the run ends."""

import logging
import secrets
import time
from collections.abc import Callable

from fednpg.engines.sites import wire
from fednpg.engines.sites.credentials import Credentials
from fednpg.engines.sites.dial import Stream, dial, tls_refusal
from fednpg.errors import AgentError, InputError, describe
from fednpg.experience.environments import Env
from fednpg.federation import messages
from fednpg.federation.agent import Agent
from fednpg.federation.protocol import Protocol
from fednpg.policy.spaces import Spaces

Record = Callable[[str, int], None]  # the kind and the bytes of a message that is being sent

RETRY_SECONDS = 0.5, 5.0  # the first and the longest pause

log = logging.getLogger(__name__)


class Site:
    def __init__(self, env: Env, record: Record) -> None:
        self._env, self._record = env, record
        self._spaces = Spaces(env.observation_space, env.action_space)
        self._hello = wire.Hello(spaces=self._spaces.describe(), process=secrets.token_hex(16))
        # These outlive a connection, so a site that returns keeps its critic and its episode.
        self._welcome: wire.Welcome | None = None
        self.agent: Agent | None = None
        self._heard = time.monotonic()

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

    def _converse(self, stream: Stream) -> None:
        hello = self._hello.pack()
        stream.send(hello)
        greeting = stream.receive()
        self._record("Hello", len(hello))
        if greeting is None:
            return
        try:
            agent = self._take_place(wire.Welcome.unpack(greeting))
            stream.assembler.limit = agent.protocol.largest_request()
            while (request := stream.receive()) is not None:
                try:
                    reply = agent.handle(request)
                except Exception as error:
                    raise AgentError(f"agent {agent.index}: {describe(error)}") from error
                self._record(messages.kind(reply).__name__, len(reply))
                stream.send(reply)
        finally:
            self._heard = time.monotonic()

    def _take_place(self, welcome: wire.Welcome) -> Agent:
        if self.agent is None or welcome != self._welcome:
            protocol = Protocol(welcome.learning, self._spaces)
            self._welcome, self.agent = welcome, Agent(welcome.agent, self._env, protocol)
        learning = welcome.learning
        log.info("joined as agent %d of %d, with %s", welcome.agent, learning.agents, learning.algo)
        return self.agent
