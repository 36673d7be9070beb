"""A client: an agent's end of the protocol. It takes a request as bytes, and replies with bytes."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from fednpg.aggregation.base import Encoded
from fednpg.aggregation.pipeline import Aggregation
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Saved
from fednpg.collectors.base import Collector
from fednpg.collectors.logs import Logs
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.agent import Agent
from fednpg.federation.channel import AgentChannel, Conversation, OutOfTurn
from fednpg.federation.cloning import agent_clone
from fednpg.federation.messages import (
    Begin,
    Clone,
    Finish,
    Grids,
    NewKey,
    Noted,
    PeerKeys,
    Probe,
    Proceed,
    Resync,
    Terms,
)
from fednpg.federation.private_round import round_of
from fednpg.federation.spec import Spec
from fednpg.federation.sync import Replica
from fednpg.limits import Limits

if TYPE_CHECKING:
    from fednpg.aggregation.masks import Identity

log = logging.getLogger(__name__)


class _Ongoing(NamedTuple):
    """The agent's side of an iteration, or of cloning, while it waits for the next request."""

    conversation: Conversation[None]
    channel: AgentChannel


class _Before(NamedTuple):
    """The agent and its replica, as they were before an iteration began."""

    iteration: int
    agent: Agent
    replica: Replica


class Client:
    """What runs an agent: it keeps the shared state up to date, and feeds requests to the round.

    Attributes:
        agent: The agent.
        replica: The agent's copy of the shared state.
        logs: The logs that the agent can be cloned from, until the first iteration begins.
    """

    def __init__(
        self,
        index: int,
        spec: Spec,
        collector: Collector,
        seed: int | None,
        identity: "Identity | None" = None,
        min_steps: int = 1,
        limits: Limits | None = None,
    ) -> None:
        """Make a client with a new `Agent`. A site's `identity` signs its keys for secure sums."""
        self.agent = Agent(index, spec, collector, seed, min_steps, limits)
        self.replica = Replica(spec.states.initial)
        self.logs: Logs | None = None
        self._spec = spec
        self._aggregation = Aggregation(spec.learning, index, identity)
        self._ongoing: _Ongoing | None = None
        self._last_reply: Encoded | None = None
        self._began_cloning = False
        self._before: _Before | None = None  # This is for the last iteration that the agent began.

    def take_logs(self, logs: Logs | None) -> None:
        """Keep the agent's logs, if it has any. Its owner calls this before the first request."""
        self.logs = logs
        if logs:
            self.agent.remember_logs(logs)

    def handle(self, data: bytes) -> bytes:
        """Give the packed reply to a packed request.

        The reply is `OutOfSync` if the request does not fit the agent's state. Bytes that are not
        a valid request raise an `InputError`.
        """
        stamp = data[: messages.STAMP_BYTES]
        request = messages.unpack(data)
        if not isinstance(request, messages.Request):
            raise InputError(f"an agent takes no {type(request).__name__}")
        try:
            reply = self._reply(request, messages.number_of(stamp))
        except OutOfTurn:
            self._drop_conversation()
            return messages.pack(stamp, messages.OutOfSync())
        return messages.pack(stamp, reply)

    def save(self, iteration: int, since: int = 0) -> Saved:
        """Give the state from before this iteration, which an error may have cut short.

        It leaves out the chunks of stored steps that the state from before `since` had already.
        """
        before = self._before
        if before and before.iteration == iteration:
            return before.agent.save(since) | {"replica": before.replica.save()}
        return self.agent.save(since) | {"replica": self.replica.save()}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Take up what `save` gave, and replay any episode that was in progress.

        The iterator yields None after each step that it replays, and a notice if the replay fails.
        """
        self.replica = Replica.restored(self._spec.states, saved["replica"])
        return self.agent.restore(saved)

    def _reply(self, request: messages.Request, exchange_number: int) -> Terms:
        """Serve a request, or raise `OutOfTurn` if the agent is in no state to."""
        keys = self._aggregation.keys
        kind = messages.REPLIES[type(request)]
        match request:
            case Begin() | Resync():
                shared = self._catch_up(request)
                if request.participants is None:
                    self._adopt(shared)
                    self.agent.collector.follow(self.agent.behaviour(shared))
                    return Noted(b"")
                self._take_masks(request.participants, shared)
                return kind(self._begin_iteration(shared))
            case Clone() if self.logs:
                return kind(self._begin_cloning(self.logs, request))
            case Proceed() if self._ongoing:
                return kind(self._proceed(self._ongoing, request, exchange_number))
            case Grids() if self._last_reply and self._last_reply.rest:
                return kind(self._last_reply.rest(request.steps))
            case NewKey() if keys:
                self._ongoing = None
                return kind(keys.new_key())
            case PeerKeys() if keys:
                if keys.add_peers(request.keys):
                    return kind(b"")
            case Finish():
                self._adopt(self._spec.states.from_snapshot(request.snapshot))
                return kind(b"")
        raise OutOfTurn

    def _catch_up(self, request: Begin | Resync) -> SharedState:
        """Work out the server's shared state from the request, but do not adopt it yet."""
        shared = self.replica.caught_up(self._spec.states, request)
        if shared is None:
            raise OutOfTurn
        if isinstance(request, Begin) and self.replica.broadcast:
            # The first update is that of the last iteration in which the agent took part.
            self.agent.note_step_size(request.updates[0].size)
        return shared

    def _take_masks(self, participants: bytes, shared: SharedState) -> None:
        """Under secure aggregation, take new masks for sums among these participants."""
        keys = self._aggregation.keys
        if keys and not keys.begin(participants, shared.digest):
            raise OutOfTurn

    def _begin_iteration(self, shared: SharedState) -> bytes:
        self._before = _Before(
            iteration=shared.iteration, agent=self.agent.frozen(), replica=self.replica
        )
        self._adopt(shared)
        channel = AgentChannel(self._spec, self._aggregation, shared)
        conversation = round_of(self._spec).agent(self.agent, shared, channel)
        return self._start(conversation, channel)

    def _begin_cloning(self, logs: Logs, request: Clone) -> bytes:
        # The replica stays as it is, so that a site gets no policy before the cloning has ended.
        shared = self._spec.states.initial
        self._take_masks(request.participants, shared)
        channel = AgentChannel(self._spec, self._aggregation, shared)
        random = self.agent.cloning_generator(again=self._began_cloning)
        self._began_cloning = True
        return self._start(agent_clone(self.agent, logs, random, channel), channel)

    def _start(self, conversation: Conversation[None], channel: AgentChannel) -> bytes:
        """Run a new conversation up to its first reply, and give that reply's payload."""
        self._ongoing = _Ongoing(conversation, channel)
        self._last_reply = next(conversation)
        return self._last_reply.payload

    def _proceed(self, ongoing: _Ongoing, request: Proceed, exchange_number: int) -> bytes:
        """Run the conversation up to its next reply, and give that reply's payload."""
        # The replica keeps these messages, since the next update will not repeat them.
        if request.critic:
            fit_messages = (*self.replica.fit_messages, request.critic)
            self.replica = replace(self.replica, fit_messages=fit_messages)
        if isinstance(request, Probe) and request.broadcast:
            self.replica = replace(self.replica, broadcast=request.broadcast)

        channel = ongoing.channel
        channel.at = channel.at._replace(number=exchange_number)
        channel.fit_messages = self.replica.fit_messages
        self._last_reply = ongoing.conversation.send(request)
        return self._last_reply.payload

    def _adopt(self, shared: SharedState) -> None:
        """Make this the agent's shared state, and drop all that belongs to the last one."""
        if self.logs and not (self.agent.cloned or self.agent.has_experience):
            log.warning("the run has its first policy already, so this site's demos are not used")
        self.logs = None
        self.agent.follow(self.replica.shared, shared)
        self.agent.work = None
        self.replica = Replica(shared)
        self._drop_conversation()

    def _drop_conversation(self) -> None:
        self._ongoing = None
        self._last_reply = None
