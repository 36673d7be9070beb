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

if TYPE_CHECKING:  # The masks need the extra `sites`.
    from fednpg.aggregation.masks import Identity, KeyRing

T = TypeVar("T")

# A check takes some agents and a message, and raises `InputError` if that cannot be their total.
Check = Callable[[Sequence[int], T], None]


def stages(
    learning: Learning, keys: "KeyRing | None", past: Reputation | Nothing, guesses: bytes
) -> list[Stage]:
    """Choose a run's stages, in the order in which both sides run them.

    Only an agent has `keys`. Only the server has a `past` reputation and `guesses`.
    """
    chosen: list[Stage] = []
    if learning.epsilon:
        chosen += [Clip(), Noise(learning)]
    if learning.secure:
        secure = require("fednpg.aggregation.secure", "sites")
        chosen.append(secure.SecureSum(learning, keys, guesses))
    else:
        chosen.append(Quantise(Codec(learning.bits or 32, learning.seed)))
        chosen.append(RobustSum(learning, past) if learning.robust else Sum())
    return chosen


class Sum(Stage):
    """The plain sum. It goes in the agents' order, so the order of their replies changes no bit."""

    def receive(self, terms: Incoming) -> Incoming:
        total = [np.zeros(slot.shape) for slot in terms.slots]
        for arrays in terms.terms.values():
            for running, array in zip(total, arrays, strict=True):
                running += array
        return replace(terms, total=total)


@dataclass(frozen=True)
class Total(Generic[T]):
    """What the server makes of one exchange's terms.

    Attributes:
        sum: Their total, in float64.
        refused: The agents whose terms are not in it, each with the reason.
        terms: A function that gives each agent's term, unless the stages hide it. An algorithm
            never sees these.
    """

    sum: T
    refused: Mapping[int, str]
    terms: Callable[[], Mapping[int, T]]


class Aggregation:
    """The stages of one party, which is an agent or the server.

    Attributes:
        hides: Whether the server can read only totals, and no agent's term.
        linear: Whether a total is the sum of the terms as they were sent.
        keys: An agent's keys under secure aggregation, and otherwise None.
    """

    def __init__(
        self,
        learning: Learning,
        agent: int | None = None,
        identity: "Identity | None" = None,
        reputation: Reputation | Nothing = Nothing(),  # noqa: B008
        guesses: bytes = b"",
    ) -> None:
        """The server gives no `agent`, but the `reputation` and `guesses` of its last iteration."""
        self._agent = agent
        self.hides = bool(learning.secure)
        self.keys: KeyRing | None = None
        if self.hides and agent is not None:
            self.keys = require("fednpg.aggregation.masks", "sites").KeyRing(agent, identity)
        self.stages = stages(learning, self.keys, reputation, guesses)
        self.linear = all(stage.linear for stage in self.stages)

    @property
    def threshold(self) -> int:
        """At an agent, the fewest agents that must add to a statistic for it to be released."""
        return self.keys.participants.threshold if self.keys else 0

    def reputation(self) -> Reputation | Nothing:
        """Give the agents' reputation after the server's totals so far, if the run keeps one."""
        for stage in self.stages:
            if isinstance(stage, RobustSum):
                return stage.reputation()
        return Nothing()

    def guesses(self) -> bytes:
        """Give the server's guesses, from its totals so far, of the sizes of masked vectors."""
        return b"".join(stage.guesses() for stage in self.stages)

    def send(self, term: T, layout: Layout[T], at: Exchange) -> Encoded:
        """Pass an agent's term for the exchange `at` through the stages, and give it encoded."""
        assert self._agent is not None
        summed = len(self.keys.participants.agents) if self.keys else 1
        outgoing = Outgoing(
            at=at, slots=layout.slots, arrays=trees.leaves(term), agent=self._agent, summed=summed
        )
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
        """Pass the agents' payloads for the exchange `at` through the stages, and give the total.

        `check` is run on each term that the server can read, or else on the total. `follow_up`
        sends bytes to every agent and gives their replies, for an encoding in two parts.
        """
        incoming = Incoming(
            at=at,
            slots=layout.slots,
            payloads=dict(sorted(payloads.items())),
            check=lambda agents, arrays: check(agents, layout.tree(arrays)),
            follow_up=follow_up,
        )
        for stage in self.stages:
            incoming = stage.receive(incoming)
        assert incoming.total is not None

        def terms() -> dict[int, T]:
            return {agent: layout.tree(arrays) for agent, arrays in incoming.terms.items()}

        return Total(sum=layout.tree(incoming.total), refused=incoming.refused, terms=terms)

    def size(self, layout: Layout[object]) -> int:
        """Give the most bytes of an encoded term, or of a part of one."""
        return max(stage.size(layout.slots) for stage in self.stages)
