"""A client: an agent's end of the protocol. It takes a request as bytes, and replies with bytes."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from fednpg.aggregation.masks import Identity

log = logging.getLogger(__name__)


class Client:
    def __init__(
        self,
        index: int,
        spec: Spec,
        collector: Collector,
        seed: int | None,
        identity: "Identity | None" = None,
        min_steps: int = 1,
    ) -> None:
        self.agent = Agent(index, spec, collector, seed, min_steps)
        self.replica = Replica(spec.states.initial)
        self._spec, self._aggregation = spec, Aggregation(spec.learning, index, identity)
        self._round: tuple[Conversation[None], AgentChannel] | None = None  # the one in hand
        self._sent: Encoded | None = None  # its last reply
        self.logs: Logs | None = None  # until its first iteration
        self._cloning = False  # whether it has ever begun that
        # The last iteration that it began, and the agent and its replica as they were before that.
        self._before: tuple[int, Agent, Replica] | None = None

    def handle(self, data: bytes) -> bytes:
        stamp, request = data[: messages.STAMP_BYTES], messages.unpack(data)
        if not isinstance(request, messages.Request):
            raise InputError(f"an agent takes no {type(request).__name__}")
        try:
            reply = self._reply(request, messages.number_of(stamp))
        except OutOfTurn:
            self._round = self._sent = None
            return messages.pack(stamp, messages.OutOfSync())
        return messages.pack(stamp, reply)

    def save(self, iteration: int) -> Saved:
        """Its state before this iteration, which an error may have cut short."""
        begun = self._before and self._before[0] == iteration
        agent, replica = self._before[1:] if self._before and begun else (self.agent, self.replica)
        return agent.save() | {"replica": replica.save()}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """It pauses after each step that it replays, and says if the replay fails."""
        self.replica = Replica.restored(self._spec.states, saved["replica"])
        return self.agent.restore(saved)

    def _reply(self, request: messages.Request, number: int) -> Terms:
        keys, kind = self._aggregation.keys, messages.REPLIES[type(request)]
        match request:
            case Begin() | Resync() if shared := self.replica.caught_up(self._spec.states, request):
                if isinstance(request, Begin) and self.replica.broadcast:
                    self.agent.stepped(request.updates[0].size)
                if request.participants is None:
                    self._follow(shared)
                    self.agent.collector.follow(self.agent.behaviour(shared))
                    return Noted(b"")
                if not keys or keys.begin(request.participants, shared.digest):
                    return kind(self._begin(shared))
            case Clone() if self.logs:
                return kind(self._clone(self.logs, request))
            case Proceed() if self._round:
                return kind(self._proceed(*self._round, request, number))
            case Grids() if self._sent and self._sent.rest:
                return kind(self._sent.rest(request.steps))
            case NewKey() if keys:
                self._round = None
                return kind(keys.new_key())
            case PeerKeys() if keys and keys.add_peers(request.keys):
                return kind(b"")
            case Finish():
                self._follow(self._spec.states.from_snapshot(request.snapshot))
                return kind(b"")
        raise OutOfTurn

    def _begin(self, shared: SharedState) -> bytes:
        self._before = shared.iteration, self.agent.frozen(), self.replica
        self._follow(shared)
        channel = AgentChannel(self._spec, self._aggregation, shared)
        play = round_of(self._spec).agent
        self._round = conversation, _ = play(self.agent, shared, channel), channel
        self._sent = next(conversation)
        return self._sent.payload

    def _clone(self, logs: Logs, request: Clone) -> bytes:
        """The replica stays as it is, so a site gets no policy before the fit has ended."""
        shared, keys = self._spec.states.initial, self._aggregation.keys
        if keys and not keys.begin(request.participants, shared.digest):
            raise OutOfTurn
        channel = AgentChannel(self._spec, self._aggregation, shared)
        random, self._cloning = self.agent.minibatches(again=self._cloning), True
        self._round = conversation, _ = agent_clone(self.agent, logs, random, channel), channel
        self._sent = next(conversation)
        return self._sent.payload

    def _proceed(
        self, conversation: Conversation[None], channel: AgentChannel, request: Proceed, number: int
    ) -> bytes:
        if request.critic:
            self.replica = replace(self.replica, fitting=(*self.replica.fitting, request.critic))
        if isinstance(request, Probe) and request.broadcast:
            self.replica = replace(self.replica, broadcast=request.broadcast)
        channel.at, channel.heard = channel.at._replace(number=number), self.replica.fitting
        self._sent = conversation.send(request)
        return self._sent.payload

    def _follow(self, shared: SharedState) -> None:
        if self.logs and not self.agent.cloned:
            log.warning("the run has its first policy already, so this site's demos are not used")
        self.logs = None
        self.agent.follow(self.replica.shared, shared)
        self.replica, self.agent.work, self._round, self._sent = Replica(shared), None, None, None
