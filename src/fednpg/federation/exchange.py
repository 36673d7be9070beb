"""What the server needs from an engine, and one iteration's use of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeVar

from fednpg.errors import AgentError, InputError
from fednpg.federation import messages
from fednpg.federation.messages import Message, OutOfSync

Expected = TypeVar("Expected", bound=Message)
Result = TypeVar("Result")

NO_REPLY = "no reply in time"
OUT_OF_SYNC = "out of sync"


class TooFewAgents(Exception):
    """An iteration could not go on, and does not count."""

    def __init__(self, lost: Mapping[int, str]) -> None:
        """`lost` is the agents that failed in it, and why. It is empty if none was asked."""
        super().__init__("; ".join(f"agent {agent}: {why}" for agent, why in sorted(lost.items())))
        self.lost = lost


class Transport(ABC):
    """Delivers bytes to agents, and brings their replies back."""

    minimum = 1  # the fewest agents that an iteration goes on with

    @abstractmethod
    def available(self) -> list[int]:
        """The agents that can take part now, in order."""

    @abstractmethod
    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        """Each agent's reply to its request. An agent that is lost or late has none."""

    def refuse(self, agent: int, reason: str) -> None:
        """An agent sent a bad message. The server leaves it out, unless this raises."""
        raise AgentError(f"agent {agent}: {reason}")


class Exchanges:
    """The exchanges of one iteration. Every byte is counted here, and every reply checked."""

    def __init__(self, transport: Transport, iteration: int) -> None:
        self._transport, self._iteration = transport, iteration
        self.count, self.bytes_up, self.bytes_down = 0, 0, 0
        self.lost: dict[int, str] = {}  # the agents that failed an exchange, and why

    def run(
        self,
        requests: Mapping[int, Message],
        expected: type[Expected],
        read: Callable[[int, Expected], Result],
    ) -> dict[int, Result]:
        """What `read` makes of each good reply, in the order of the agents."""
        stamp = messages.stamp(self._iteration, self.count)
        self.count += 1
        distinct = {id(request): request for request in requests.values()}
        packed = {key: messages.pack(stamp, request) for key, request in distinct.items()}
        sent = {agent: packed[id(request)] for agent, request in requests.items()}
        replies = dict(self._transport.exchange(sent))
        self.bytes_down += sum(map(len, sent.values()))
        self.bytes_up += sum(map(len, replies.values()))

        results = {}
        for agent in sorted(requests):
            self.lost.pop(agent, None)
            if agent not in replies:
                self.lost[agent] = NO_REPLY
                continue
            try:
                if not replies[agent].startswith(stamp):
                    raise InputError("a reply is for another iteration or exchange")
                reply = messages.unpack(replies.pop(agent))
                if isinstance(reply, OutOfSync):
                    self.lost[agent] = OUT_OF_SYNC
                elif isinstance(reply, expected):
                    results[agent] = read(agent, reply)
                else:
                    raise InputError(
                        f"a {type(reply).__name__} came instead of a {expected.__name__}"
                    )
            except InputError as error:
                self.lost[agent] = str(error)
                self._transport.refuse(agent, str(error))
        return results
