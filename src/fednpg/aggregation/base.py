"""What an aggregation is: it seals an agent's terms, and totals them over a cohort."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from fednpg.aggregation.layout import Layout
from fednpg.errors import InputError

T = TypeVar("T")

Check = Callable[[Sequence[int], T], None]  # raises `InputError` if their total cannot be this
FollowUp = Callable[[bytes], Mapping[int, bytes]]  # each agent's `Sealed.rest`


class Round(NamedTuple):
    iteration: int
    exchange: int


class Garbled(Exception):
    """A total is rubbish, and nothing shows whose term made it so."""


class Identity:
    """How an agent shows that a key is its own. One owner's agents need no proof."""

    min_sites = 1  # the smallest sum that it adds to

    def card(self, key: bytes) -> bytes:
        return key

    def read(self, card: bytes) -> tuple[str, bytes]:
        """Whose it is, and its key. Raises `InputError` if nothing vouches for it."""
        return card.hex(), card


class Sealed(ABC, Generic[T]):
    payload: bytes

    def rest(self, request: bytes) -> bytes:
        """The second part, for an aggregation that takes a term in two."""
        raise InputError("a request is for a part that the term does not have")

    @abstractmethod
    def counted(self) -> T:
        """The term, rounded as it entered the sum."""


class Sealer(ABC):
    """The agent's side."""

    @property
    def summed(self) -> int:
        """How many agents' terms are in the least that the server can read."""
        return 1

    @abstractmethod
    def seal(self, term: T, layout: Layout[T], at: Round) -> Sealed[T]: ...

    def begin(self, called: bytes) -> bool:
        """A new batch, for the cohort on this roll. False if it cannot seal for that."""
        return True

    def introduce(self) -> bytes:
        """Take a new key, and give the card that shows it."""
        raise InputError("a request is for a key, but this run has no masks")

    def meet(self, cards: Sequence[tuple[int, bytes]]) -> bool:
        """Other agents' cards. False if it has no key of its own."""
        return False


@dataclass(frozen=True)
class Total(Generic[T]):
    sum: T  # in float64
    refused: Mapping[int, str]  # the agents whose terms are not in it, and why
    # Each agent's term, unless the aggregation hides it. An algorithm never sees it.
    terms: Mapping[int, T]


class Aggregation(ABC):
    hides = False  # if so, a total needs every agent on the roll

    @abstractmethod
    def sealer(self, agent: int, identity: Identity) -> Sealer: ...

    @abstractmethod
    def size(self, layout: Layout[object]) -> int:
        """The most bytes of a sealed term, or of a part of one."""

    @abstractmethod
    def total(
        self,
        sealed: Mapping[int, bytes],
        layout: Layout[T],
        at: Round,
        check: Check[T],
        follow_up: FollowUp,
    ) -> Total[T]:
        """The result does not depend on the order in which the terms came."""
