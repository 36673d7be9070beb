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


class Exchange(NamedTuple):
    """One request to the agents, and their replies."""

    iteration: int
    number: int


class Participants(NamedTuple):
    """Who is in the sums of one attempt at an iteration, under secure aggregation."""

    attempt: int
    threshold: int  # the fewest agents that must add to a figure for it to be released
    agents: Sequence[int]
    guesses: bytes = b""  # the server's, of how large the vectors will be

    def pack(self) -> bytes:
        present = np.packbits(np.isin(range(max(self.agents) + 1), self.agents))
        head = struct.pack("<IHH", self.attempt, self.threshold, len(present))
        return head + present.tobytes() + self.guesses

    @classmethod
    def unpack(cls, data: bytes) -> "Participants":
        attempt, threshold, size = struct.unpack("<IHH", data[:8].ljust(8, b"\0"))
        present = np.unpackbits(np.frombuffer(data[8 : 8 + size], np.uint8))
        return cls(attempt, threshold, np.flatnonzero(present).tolist(), data[8 + size :])


class Encoded(NamedTuple):
    payload: bytes
    rounded: Callable[[], list[Array]]  # the term as it enters the total
    # For an encoding in two parts: the second, from the server's answer to the first.
    rest: Callable[[bytes], bytes] | None = None


@dataclass(frozen=True)
class Outgoing:
    """One agent's term, on its way to the server."""

    at: Exchange
    slots: Sequence[Slot]
    arrays: list[Array]
    agent: int
    summed: int  # how many agents' terms are in the least that the server can read
    encoded: Encoded | None = None


@dataclass(frozen=True)
class Incoming:
    """A cohort's terms, on their way to a total. Each mapping is by agent, in order."""

    at: Exchange
    slots: Sequence[Slot]
    payloads: Mapping[int, bytes]
    # It raises `InputError` if these arrays cannot be the total of these agents.
    check: Callable[[Sequence[int], list[Array]], None]
    follow_up: Callable[[bytes], Mapping[int, bytes]]  # asks each agent for its `Encoded.rest`
    terms: Mapping[int, list[Array]] = field(default_factory=dict)  # where they can be read
    refused: Mapping[int, str] = field(default_factory=dict)  # whose are left out, and why
    total: list[Array] | None = None  # in float64


class Stage:
    """Each agent has its own, and the server a new one for each attempt at an iteration.

    Either method gives its argument back, with fields replaced.
    """

    # False if the total is not the sum of the terms as they were sent. Agents then keep no ADMM
    # duals, and leave features in other units to the stage.
    linear = True

    def send(self, term: Outgoing) -> Outgoing:
        """At an agent."""
        return term

    def receive(self, terms: Incoming) -> Incoming:
        """At the server."""
        return terms

    def guesses(self) -> bytes:
        """At the server, what this stage at the agents is to be told with their next list."""
        return b""

    def size(self, slots: Sequence[Slot]) -> int:
        """The most bytes of a payload, if this stage is the one that encodes."""
        return 0


class CorruptSum(Exception):
    """A total is rubbish, and nothing shows whose term made it so."""
