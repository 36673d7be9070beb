"""What a stage of aggregation is, and what passes through one.

An agent runs each stage's `send` in order, and one of the stages encodes the term. The server then
runs each stage's `receive` in the same order, and one of them makes the total. A stage sees a term
as a list of arrays, one for each slot of the message's layout, and knows nothing of their meaning.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import Slot
from fednpg.arrays import Array

# Packed participants start with the attempt, the threshold, and the bytes of the agents' bitmap.
_HEADER = struct.Struct("<IHH")


class Exchange(NamedTuple):
    """One request to the agents, and their replies."""

    iteration: int
    number: int


class Participants(NamedTuple):
    """Who is in the sums of one attempt at an iteration, under secure aggregation.

    Attributes:
        attempt: A number that rises with each attempt, so that no masks serve twice.
        threshold: The fewest agents that must add to a statistic for it to be released.
        agents: The numbers of the agents.
        guesses: The server's guesses of how large the vectors will be.
    """

    attempt: int
    threshold: int
    agents: Sequence[int]
    guesses: bytes = b""

    def pack(self) -> bytes:
        """Give the bytes that the server sends: a header, a bitmap of agents, and the guesses."""
        bitmap = np.packbits(np.isin(range(max(self.agents) + 1), self.agents))
        header = _HEADER.pack(self.attempt, self.threshold, len(bitmap))
        return header + bitmap.tobytes() + self.guesses

    @classmethod
    def unpack(cls, data: bytes) -> "Participants":
        """Read what `pack` gave. Data that are too short give a list with no agents."""
        header = data[: _HEADER.size].ljust(_HEADER.size, b"\0")
        attempt, threshold, bitmap_size = _HEADER.unpack(header)
        body = data[_HEADER.size :]
        present = np.unpackbits(np.frombuffer(body[:bitmap_size], np.uint8))
        agents = np.flatnonzero(present).tolist()
        return cls(attempt, threshold, agents, guesses=body[bitmap_size:])


class Encoded(NamedTuple):
    """An agent's term, ready to be sent.

    Attributes:
        payload: The bytes to send.
        rounded: A function that gives the term as it enters the total.
        rest: For an encoding in two parts, a function that gives the second from the server's
            answer to the first.
    """

    payload: bytes
    rounded: Callable[[], list[Array]]
    rest: Callable[[bytes], bytes] | None = None


@dataclass(frozen=True)
class Outgoing:
    """One agent's term, on its way to the server.

    Attributes:
        at: The exchange that the term is for.
        slots: The slots of the message's layout.
        arrays: The term, as one array for each slot.
        agent: The number of the agent that sends it.
        summed: How many agents' terms are in the smallest sum that the server can read.
        encoded: The term as bytes, once a stage has encoded it.
    """

    at: Exchange
    slots: Sequence[Slot]
    arrays: list[Array]
    agent: int
    summed: int
    encoded: Encoded | None = None


@dataclass(frozen=True)
class Incoming:
    """A cohort's terms, on their way to a total. Each mapping is by agent, in order.

    Attributes:
        at: The exchange that the terms are for.
        slots: The slots of the message's layout.
        payloads: The bytes that each agent sent.
        check: A function of some agents and some arrays. It raises an `InputError` if the arrays
            cannot be the total of those agents.
        follow_up: A function that asks each agent for its `Encoded.rest`, and gives the replies.
        terms: The decoded terms, where the server can read them.
        refused: The agents whose terms are left out, each with the reason.
        total: One float64 array for each slot, once a stage has made the total.
    """

    at: Exchange
    slots: Sequence[Slot]
    payloads: Mapping[int, bytes]
    check: Callable[[Sequence[int], list[Array]], None]
    follow_up: Callable[[bytes], Mapping[int, bytes]]
    terms: Mapping[int, list[Array]] = field(default_factory=dict)
    refused: Mapping[int, str] = field(default_factory=dict)
    total: list[Array] | None = None


class Stage:
    """One step on the way from the agents' terms to their total.

    Each agent has its own stages, and the server new ones for each attempt at an iteration.
    """

    # This is False if the total is not the sum of the terms as they were sent. Agents then keep no
    # ADMM duals, and leave features in other units to the stage.
    linear = True

    def send(self, term: Outgoing) -> Outgoing:
        """Process a term at its agent, and give it back with any changed fields replaced."""
        return term

    def receive(self, terms: Incoming) -> Incoming:
        """Process the terms at the server, and give them back with any changed fields replaced."""
        return terms

    def guesses(self) -> bytes:
        """Give what the server tells the agents' stage with their next list of participants."""
        return b""

    def size(self, slots: Sequence[Slot]) -> int:
        """Give the most bytes of a payload if this is the stage that encodes, and else zero."""
        return 0


class CorruptSum(Exception):
    """A total is rubbish, and nothing shows whose term made it so."""
