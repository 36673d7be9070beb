"""The agents of one attempt at an iteration. Bytes are counted here, and replies checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fednpg.aggregation.base import Check, Round, Total
from fednpg.aggregation.layout import Layout
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.messages import OutOfSync, Request, Terms
from fednpg.federation.rules import Rules
from fednpg.federation.transport import TooFewAgents, Transport

T = TypeVar("T")

NO_REPLY = "no reply in time"
OUT_OF_SYNC = "out of sync"


@dataclass
class Traffic:
    up: int = 0
    down: int = 0


class Cohort:
    """Its members are fixed before any of them sends a term. It can lose some, but gains none."""

    def __init__(
        self,
        transport: Transport,
        rules: Rules,
        iteration: int,
        drawn: Sequence[int],
        traffic: Traffic,
    ) -> None:
        self._transport, self._rules, self._traffic = transport, rules, traffic
        self._drawn, self._needed = drawn, min(transport.minimum, len(drawn))
        self.next = Round(iteration, 0)
        self.lost: dict[int, str] = {}  # the agents that failed an exchange, and why

    @property
    def members(self) -> list[int]:
        return [agent for agent in self._drawn if agent not in self.lost]

    @property
    def samples(self) -> int:
        return sum(map(self._rules.learning.steps_of, self.members))

    def deliver(self, requests: Mapping[int, Request]) -> dict[int, bytes]:
        """One exchange. It gives the sealed terms of the agents that replied as they should."""
        stamp = messages.stamp(*self.next)
        self.next = self.next._replace(exchange=self.next.exchange + 1)
        distinct = {id(request): request for request in requests.values()}
        packed = {key: messages.pack(stamp, request) for key, request in distinct.items()}
        sent = {agent: packed[id(request)] for agent, request in requests.items()}
        replies = dict(self._transport.exchange(sent))
        self._traffic.down += sum(map(len, sent.values()))
        self._traffic.up += sum(map(len, replies.values()))

        sealed = {}
        for agent in sorted(requests):
            self.lost.pop(agent, None)
            if agent not in replies:
                self.lost[agent] = NO_REPLY
                continue
            expected = messages.REPLIES[type(requests[agent])]
            try:
                if not replies[agent].startswith(stamp):
                    raise InputError("a reply is for another iteration or exchange")
                reply = messages.unpack(replies.pop(agent))
                if isinstance(reply, OutOfSync):
                    self.lost[agent] = OUT_OF_SYNC
                elif isinstance(reply, Terms) and type(reply) is expected:
                    sealed[agent] = reply.sealed
                else:
                    raise InputError(
                        f"a {type(reply).__name__} came instead of a {expected.__name__}"
                    )
            except InputError as error:
                self._refuse(agent, str(error))
        return sealed

    def total(
        self, sealed: Mapping[int, bytes], layout: Layout[T], at: Round, check: Check[T]
    ) -> Total[T]:
        """Over the members that are left. Raises `TooFewAgents` if those are too few."""
        total = self._rules.aggregation.total(sealed, layout, at, check)
        for agent, reason in total.refused.items():
            self._refuse(agent, reason)
        if len(self.members) < self._needed:
            raise TooFewAgents(self.lost)
        return total

    def _refuse(self, agent: int, reason: str) -> None:
        self.lost[agent] = reason
        self._transport.refuse(agent, reason)
