"""Which stages a run has, and a term's way through them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import Encoded, Exchange, Incoming, Outgoing, Stage
from fednpg.aggregation.codec import Codec, Quantise
from fednpg.aggregation.layout import Layout, Nothing
from fednpg.aggregation.noise import Clip, Noise
from fednpg.aggregation.robust import Reputation, RobustSum
from fednpg.config import Learning
from fednpg.errors import require

if TYPE_CHECKING:  # they need an extra
    from fednpg.aggregation.masks import Identity, KeyRing

T = TypeVar("T")

Check = Callable[[Sequence[int], T], None]  # raises `InputError` if their total cannot be this


def stages(
    learning: Learning, keys: "KeyRing | None", past: Reputation | Nothing, guesses: bytes
) -> list[Stage]:
    """In the order in which both sides run them. Only an agent has `keys`."""
    chosen: list[Stage] = []
    if learning.epsilon:
        chosen += [Clip(), Noise(learning)]
    if learning.secure:
        chosen += [require("fednpg.aggregation.secure", "sites").SecureSum(learning, keys, guesses)]
    else:
        chosen += [Quantise(Codec(learning.bits or 32, learning.seed))]
        chosen += [RobustSum(learning, past) if learning.robust else Sum()]
    return chosen


class Sum(Stage):
    """In the order of the agents, so that the order of their replies changes no bit."""

    def receive(self, terms: Incoming) -> Incoming:
        total = [np.zeros(slot.shape) for slot in terms.slots]
        for arrays in terms.terms.values():
            for running, array in zip(total, arrays, strict=True):
                running += array
        return replace(terms, total=total)


@dataclass(frozen=True)
class Total(Generic[T]):
    sum: T  # in float64
    refused: Mapping[int, str]  # the agents whose terms are not in it, and why
    # Each agent's term, unless the stages hide it. An algorithm never sees it.
    terms: Callable[[], Mapping[int, T]]


class Aggregation:
    """One party's stages."""

    def __init__(
        self,
        learning: Learning,
        agent: int | None = None,
        identity: "Identity | None" = None,
        reputation: Reputation | Nothing = Nothing(),  # noqa: B008
        guesses: bytes = b"",
    ) -> None:
        """`agent` is None at the server, which gives the last two from its last iteration."""
        self._agent, self.hides = agent, bool(learning.secure)
        self.keys: KeyRing | None = None
        if self.hides and agent is not None:
            self.keys = require("fednpg.aggregation.masks", "sites").KeyRing(agent, identity)
        self.stages = stages(learning, self.keys, reputation, guesses)
        self.linear = all(stage.linear for stage in self.stages)

    @property
    def threshold(self) -> int:
        """At an agent, the fewest agents that must add to a figure for it to be released."""
        return self.keys.participants.threshold if self.keys else 0

    def reputation(self) -> Reputation | Nothing:
        """At the server, after the totals so far."""
        return next((it.reputation() for it in self.stages if isinstance(it, RobustSum)), Nothing())

    def guesses(self) -> bytes:
        """At the server, after the totals so far: how large a secure sum's vectors will be."""
        return b"".join(stage.guesses() for stage in self.stages)

    def send(self, term: T, layout: Layout[T], at: Exchange) -> Encoded:
        assert self._agent is not None
        summed = len(self.keys.participants.agents) if self.keys else 1
        outgoing = Outgoing(at, layout.slots, trees.leaves(term), self._agent, summed)
        for stage in self.stages:
            outgoing = stage.send(outgoing)
        assert outgoing.encoded is not None
        return outgoing.encoded

    def total(
        self,
        payloads: Mapping[int, bytes],
        layout: Layout[T],
        at: Exchange,
        check: Check[T],
        follow_up: Callable[[bytes], Mapping[int, bytes]],
    ) -> Total[T]:
        incoming = Incoming(
            at,
            layout.slots,
            dict(sorted(payloads.items())),
            lambda agents, arrays: check(agents, layout.tree(arrays)),
            follow_up,
        )
        for stage in self.stages:
            incoming = stage.receive(incoming)
        assert incoming.total is not None

        def terms() -> dict[int, T]:
            return {agent: layout.tree(arrays) for agent, arrays in incoming.terms.items()}

        return Total(layout.tree(incoming.total), incoming.refused, terms)

    def size(self, layout: Layout[object]) -> int:
        """The most bytes of an encoded term, or of a part of one."""
        return max(stage.size(layout.slots) for stage in self.stages)
