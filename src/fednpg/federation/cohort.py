"""How the server reaches agents: a transport, and the cohort of one attempt at an iteration.

Bytes are counted here, and replies are checked here, so both are the same on every engine.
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

# These are two reasons for which an agent is left out of an iteration.
NO_REPLY = "no reply in time"
OUT_OF_SYNC = "out of sync"

_UNCOUNTED_FROM = 2**15  # Exchanges that are no part of an iteration are numbered from here.


class TooFewAgents(Exception):
    """An iteration could not go on, and does not count.

    Attributes:
        lost: The agents that failed in it, each with the reason. It is empty if none was asked.
    """

    def __init__(self, lost: Mapping[int, str]) -> None:
        super().__init__(describe_losses(lost))
        self.lost = lost


class Incomplete(Exception):
    """A secure sum lacks a term. Summing the same batches again would give that term away."""


def describe_losses(lost: Mapping[int, str]) -> str:
    """List some agents on one line, each with the reason why it was lost."""
    return "; ".join(f"agent {agent}: {reason}" for agent, reason in sorted(lost.items()))


class Status(IntEnum):
    """What the server knows of an agent that samples at its own pace.

    The last three have the values of the `Level` that the agent's buffer reports.
    """

    GONE = -3
    BUSY = -2  # It has yet to acknowledge a post.
    OUT_OF_SYNC = -1  # Its shared state is not what the last post assumed.
    EMPTY = 0  # It has yet to fill its first batch.
    STALE = 1  # It can fill a batch only with earlier steps.
    FRESH = 2  # It has a whole batch of new steps.


class Transport(ABC):
    """What delivers bytes to agents, and brings their replies back.

    Attributes:
        minimum: The fewest agents that an iteration goes on with.
        min_sites: The fewest agents that must add to a statistic for a secure sum to release it.
        remote: Whether the agents have other owners, who get the final policy.
    """

    minimum = 1
    min_sites = 2
    remote = False

    @abstractmethod
    def available(self) -> list[int]:
        """List the agents that can take part now, in order."""

    @abstractmethod
    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        """Send each agent its request, and give the replies. A lost or late agent has none."""

    def with_demos(self) -> Mapping[int, int]:
        """Give the available agents that have logs, each with the smallest secure sum it joins."""
        return {}

    def statuses(self) -> Mapping[int, Status]:
        """Give the status of each available agent that samples at its own pace.

        The server calls this in a loop, so it may pause for a moment.
        """
        return {}

    def post(self, requests: Mapping[int, bytes]) -> None:
        """Send requests to agents that sample at their own pace, and do not wait for replies."""

    def why_silent(self, agent: int) -> str:
        """Say why the last exchange brought no reply from this agent."""
        return NO_REPLY

    def refuse(self, agent: int, reason: str) -> None:
        """Deal with an agent that sent a bad message. Unless this raises, the run goes on."""
        raise AgentError(f"agent {agent}: {reason}")

    def expel(self, agent: int, reason: str) -> None:
        """Put an agent out of the run, as when it keeps spoiling the others' sums."""
        raise AgentError(f"agent {agent}: {reason}")

    def vouch(self, agent: int, signed_key: bytes) -> None:
        """Raise an `InputError` for a key that the other agents would not accept."""


@dataclass
class Traffic:
    """How many bytes went up to the server, and down to the agents."""

    up: int = 0
    down: int = 0

    def pack_and_count(self, requests: Mapping[int, Request], stamp: bytes) -> dict[int, bytes]:
        """Give each agent's request as bytes, and add those to `down`.

        An object that several agents get is serialised only once.
        """
        distinct = {id(request): request for request in requests.values()}
        packed = {key: messages.pack(stamp, request) for key, request in distinct.items()}
        sent = {agent: packed[id(request)] for agent, request in requests.items()}
        self.down += sum(map(len, sent.values()))
        return sent


class Cohort:
    """The agents that take part in one attempt at an iteration.

    They are fixed before any of them sends a term. A cohort can lose members, but gains none.

    Attributes:
        aggregation: The stages that make a total of the members' terms.
        drawn: The agents that it started with.
        needed: The fewest members that the attempt goes on with.
        next: The exchange that comes next.
        lost: The agents that failed an exchange, each with the reason.
        silent: Those of the lost agents that were late, or left.
        masked: Under secure aggregation, the agents whose masks cancel, so that every sum needs
            them all.
        threshold: Under secure aggregation, the fewest agents that must add to a statistic for it
            to be released.
    """

    def __init__(
        self,
        transport: Transport,
        aggregation: Aggregation,
        iteration: int,
        drawn: Sequence[int],
        needed: int,
        traffic: Traffic,
    ) -> None:
        self._transport = transport
        self._traffic = traffic
        self._last_uncounted = _UNCOUNTED_FROM
        self.aggregation = aggregation
        self.drawn = drawn
        self.needed = needed
        self.next = Exchange(iteration, number=0)
        self.lost: dict[int, str] = {}
        self.silent: set[int] = set()
        self.masked: Sequence[int] = ()
        self.threshold = 0

    @property
    def members(self) -> list[int]:
        """The agents that were drawn, and have not been lost."""
        return [agent for agent in self.drawn if agent not in self.lost]

    def deliver(self, requests: Mapping[int, Request]) -> dict[int, bytes]:
        """Run one exchange, and give the payloads of the agents that replied as they should."""
        at = self.next
        self.next = at._replace(number=at.number + 1)
        return self._exchange(requests, messages.stamp(at.iteration, at.number), self._traffic)

    def deliver_to_all(self, request: Request) -> dict[int, bytes]:
        """Run one exchange in which every member gets the same request."""
        return self.deliver(dict.fromkeys(self.members, request))

    def deliver_uncounted(self, requests: Mapping[int, Request]) -> dict[int, bytes]:
        """Run an exchange that is no part of the iteration, such as one of keys.

        A resume repeats such exchanges, so they take none of the iteration's numbers, and no metric
        counts their bytes.
        """
        self._last_uncounted += 1
        stamp = messages.stamp(self.next.iteration, self._last_uncounted)
        return self._exchange(requests, stamp, Traffic())

    def total(
        self, payloads: Mapping[int, bytes], layout: Layout[T], at: Exchange, check: Check[T]
    ) -> Total[T]:
        """Total the payloads of an exchange, and lose each member whose term is refused.

        It raises as `check_members` does if the members that are left are not enough.
        """
        self.check_members()
        total = self.aggregation.total(payloads, layout, at, check, self._follow_up)
        for agent, reason in total.refused.items():
            self.refuse(agent, reason)
        self.check_members()
        return total

    def check_members(self) -> None:
        """Raise `TooFewAgents` if too few are left, or `Incomplete` if a secure sum lacks one."""
        if len(self.members) < self.needed:
            raise TooFewAgents(self.lost)
        if self.lost.keys() & self.masked:
            raise Incomplete

    def refuse(self, agent: int, reason: str) -> None:
        """Lose a member that sent a bad message, and tell the transport."""
        self.lost[agent] = reason
        self._transport.refuse(agent, reason)

    def _follow_up(self, grid_steps: bytes) -> dict[int, bytes]:
        """Ask for the second part of each term, which a secure sum needs for its vectors."""
        payloads = self.deliver_to_all(Grids(grid_steps))
        self.check_members()
        return payloads

    def _exchange(
        self, requests: Mapping[int, Request], stamp: bytes, traffic: Traffic
    ) -> dict[int, bytes]:
        sent = traffic.pack_and_count(requests, stamp)
        replies = dict(self._transport.exchange(sent)) if sent else {}
        traffic.up += sum(map(len, replies.values()))

        payloads = {}
        for agent in sorted(requests):
            self.lost.pop(agent, None)  # An agent that was out of sync gets a second request.
            if agent not in replies:
                self.lost[agent] = self._transport.why_silent(agent)
                self.silent.add(agent)
                continue
            try:
                reply = _read_reply(replies.pop(agent), requests[agent], stamp)
            except InputError as error:
                self.refuse(agent, str(error))
                continue
            if isinstance(reply, OutOfSync):
                self.lost[agent] = OUT_OF_SYNC
            else:
                payloads[agent] = reply.payload
        return payloads


def _read_reply(data: bytes, request: Request, stamp: bytes) -> Terms | OutOfSync:
    """Unpack a reply. Raise an `InputError` if it cannot be one to this request."""
    if not data.startswith(stamp):
        raise InputError("a reply is for another iteration or exchange")
    reply = messages.unpack(data)
    if isinstance(reply, OutOfSync):
        return reply
    expected = messages.REPLIES[type(request)]
    if isinstance(reply, Terms) and type(reply) is expected:
        return reply
    raise InputError(f"a {type(reply).__name__} came instead of a {expected.__name__}")
