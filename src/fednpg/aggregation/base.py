"""What an aggregation is: it seals an agent's terms, and totals them over a cohort."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from fednpg.aggregation.layout import Layout

T = TypeVar("T")

Check = Callable[[int, T], None]  # raises `InputError` if an agent's term cannot be true


class Round(NamedTuple):
    iteration: int
    exchange: int


@dataclass(frozen=True)
class Total(Generic[T]):
    sum: T  # in float64
    refused: Mapping[int, str]  # the agents whose terms are not in it, and why
    # Each agent's term, unless the aggregation hides it. It may be shown, never learned from.
    terms: Mapping[int, T]


class Aggregation(ABC):
    # The agent's side.

    @abstractmethod
    def seal(self, term: T, layout: Layout[T], at: Round, agent: int) -> bytes: ...

    @abstractmethod
    def counted(self, sealed: bytes, layout: Layout[T], at: Round, agent: int) -> T:
        """The agent's own term, rounded as it enters the sum."""

    # The server's side.

    @abstractmethod
    def size(self, layout: Layout[object]) -> int:
        """The bytes of a sealed term."""

    @abstractmethod
    def total(
        self, sealed: Mapping[int, bytes], layout: Layout[T], at: Round, check: Check[T]
    ) -> Total[T]:
        """The result does not depend on the order in which the terms came."""
