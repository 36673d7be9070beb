"""How the server reaches agents: a transport, and the cohort of one attempt at an iteration.

Bytes are counted here, and replies checked, so both are the same on every engine.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from fednpg.aggregation.base import Exchange
from fednpg.aggregation.layout import Layout
from fednpg.aggregation.pipeline import Aggregation, Check, Total
from fednpg.errors import AgentError, InputError
from fednpg.federation import messages
from fednpg.federation.messages import Grids, OutOfSync, Request, Terms

T = TypeVar("T")

NO_REPLY = "no reply in time"
OUT_OF_SYNC = "out of sync"
_ASIDE = 2**15  # exchanges that are no part of an iteration are numbered from here


class TooFewAgents(Exception):
    """An iteration could not go on, and does not count."""

    def __init__(self, lost: Mapping[int, str]) -> None:
        """`lost` is the agents that failed in it, and why. It is empty if none was asked."""
        super().__init__("; ".join(f"agent {agent}: {why}" for agent, why in sorted(lost.items())))
        self.lost = lost


class Status(IntEnum):
    """Of an agent that samples at its own pace. The last three are its buffer's `Level`."""

    GONE = -3
    BUSY = -2  # it has yet to acknowledge a post
    OUT_OF_SYNC = -1
    EMPTY = 0
    STALE = 1
    FRESH = 2


class Transport(ABC):
    """Delivers bytes to agents, and brings their replies back."""

    minimum = 1  # the fewest agents that an iteration goes on with
    min_sites = 2  # the fewest agents whose figures a secure sum may release
    remote = False  # whether the agents have other owners, who get the final policy

    @abstractmethod
    def available(self) -> list[int]:
        """The agents that can take part now, in order."""

    @abstractmethod
    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        """Each agent's reply to its request. An agent that is lost or late has none."""

    def with_demos(self) -> Mapping[int, int]:
        """The agents at hand that have logs, each with the smallest secure sum that it adds to."""
        return {}

    def statuses(self) -> Mapping[int, Status]:
        """Of the available agents that sample at their own pace. It may pause for a moment."""
        return {}

    def post(self, requests: Mapping[int, bytes]) -> None:
        """Send requests to such agents, and do not wait."""

    def why_silent(self, agent: int) -> str:
        """Why the last exchange brought no reply from this agent."""
        return NO_REPLY

    def refuse(self, agent: int, reason: str) -> None:
        """An agent sent a bad message. The server leaves it out, unless this raises."""
        raise AgentError(f"agent {agent}: {reason}")

    def expel(self, agent: int, reason: str) -> None:
        """An agent keeps spoiling the others' sums."""
        raise AgentError(f"agent {agent}: {reason}")

    def vouch(self, agent: int, signed_key: bytes) -> None:
        """Raises `InputError` for a key that the other agents would not accept."""
        return


@dataclass
class Traffic:
    up: int = 0
    down: int = 0

    def packed(self, requests: Mapping[int, Request], stamp: bytes) -> dict[int, bytes]:
        """It counts them. An object that several agents get is serialised once."""
        distinct = {id(request): request for request in requests.values()}
        packed = {key: messages.pack(stamp, request) for key, request in distinct.items()}
        sent = {agent: packed[id(request)] for agent, request in requests.items()}
        self.down += sum(map(len, sent.values()))
        return sent


class Incomplete(Exception):
    """A secure sum lacks a term. Summing the same batches again would give that term away."""


class Cohort:
    """Its members are fixed before any of them sends a term. It can lose some, but gains none."""

    def __init__(
        self,
        transport: Transport,
        aggregation: Aggregation,
        iteration: int,
        drawn: Sequence[int],
        needed: int,
        traffic: Traffic,
    ) -> None:
        self._transport, self.aggregation, self._traffic = transport, aggregation, traffic
        self.drawn, self.needed = drawn, needed
        self.next, self._aside = Exchange(iteration, 0), _ASIDE
        self.lost: dict[int, str] = {}  # the agents that failed an exchange, and why
        self.silent: set[int] = set()  # those of them that were late, or left
        self.listed: Sequence[int] = ()  # under secure aggregation, those that every sum needs
        self.threshold = 0  # and the fewest of them that must add to a figure

    @property
    def members(self) -> list[int]:
        return [agent for agent in self.drawn if agent not in self.lost]

    def deliver(self, requests: Mapping[int, Request]) -> dict[int, bytes]:
        """One exchange. It gives the encoded terms of the agents that replied as they should."""
        at, self.next = self.next, self.next._replace(number=self.next.number + 1)
        return self._exchange(requests, messages.stamp(*at), self._traffic)

    def aside(self, requests: Mapping[int, Request]) -> dict[int, bytes]:
        """An exchange that a resume repeats, and that no metric counts."""
        self._aside += 1
        return self._exchange(requests, messages.stamp(self.next.iteration, self._aside), Traffic())

    def total(
        self, payloads: Mapping[int, bytes], layout: Layout[T], at: Exchange, check: Check[T]
    ) -> Total[T]:
        """Over the members that are left, if those are enough."""
        self.check_members()
        total = self.aggregation.total(payloads, layout, at, check, self._follow_up)
        for agent, reason in total.refused.items():
            self.refuse(agent, reason)
        self.check_members()
        return total

    def check_members(self) -> None:
        if len(self.members) < self.needed:
            raise TooFewAgents(self.lost)
        if self.lost.keys() & self.listed:
            raise Incomplete

    def refuse(self, agent: int, reason: str) -> None:
        self.lost[agent] = reason
        self._transport.refuse(agent, reason)

    def _follow_up(self, steps: bytes) -> dict[int, bytes]:
        payloads = self.deliver(dict.fromkeys(self.members, Grids(steps)))
        self.check_members()
        return payloads

    def _exchange(
        self, requests: Mapping[int, Request], stamp: bytes, traffic: Traffic
    ) -> dict[int, bytes]:
        sent = traffic.packed(requests, stamp)
        replies = dict(self._transport.exchange(sent)) if sent else {}
        traffic.up += sum(map(len, replies.values()))

        payloads = {}
        for agent in sorted(requests):
            self.lost.pop(agent, None)
            if agent not in replies:
                self.lost[agent] = self._transport.why_silent(agent)
                self.silent.add(agent)
                continue
            expected = messages.REPLIES[type(requests[agent])]
            try:
                if not replies[agent].startswith(stamp):
                    raise InputError("a reply is for another iteration or exchange")
                reply = messages.unpack(replies.pop(agent))
                if isinstance(reply, OutOfSync):
                    self.lost[agent] = OUT_OF_SYNC
                elif isinstance(reply, Terms) and type(reply) is expected:
                    payloads[agent] = reply.payload
                else:
                    raise InputError(
                        f"a {type(reply).__name__} came instead of a {expected.__name__}"
                    )
            except InputError as error:
                self.refuse(agent, str(error))
        return payloads
