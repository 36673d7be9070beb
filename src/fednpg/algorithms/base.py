"""What an algorithm is: an agent half, a server half, and the state that both know.

One iteration calls, in order:

    agent     contribute   from its fresh batch, its term
    server    combine      from the terms' mean, the broadcast; it may `ask` for more means
    everyone  direction    from the broadcast, the direction of the step
    agent     settle       its state, now that the direction is known

The methods are pure, and states and messages are trees. A mean is weighted by samples, and the
server half never sees one agent's term. Under `--bits`, `direction` and `settle` see each message
as its receiver decoded it, so the two sides stay consistent.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Layout, Nothing, vectors
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.learning.shared_critic import CriticState
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

Term = TypeVar("Term")
Broadcast = TypeVar("Broadcast")
AgentState = TypeVar("AgentState")
ServerState = TypeVar("ServerState")
Carried = TypeVar("Carried")


class Vector(NamedTuple):
    values: Array


@dataclass(frozen=True, eq=False)
class Shared(Generic[Carried]):
    """What the server and every agent that is up to date hold, bit for bit, in one iteration."""

    iteration: int
    parameters: Array
    normaliser: Normaliser
    critic: CriticState | Nothing
    carried: Carried  # the algorithm's
    restarts: int = 0  # how often an agent was lost, and every agent's algorithm restarted

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.snapshot()).digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shared) and self.digest == other.digest

    def blocks(self) -> dict[str, object]:
        """As a tree."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def snapshot(self) -> bytes:
        return b"".join(np.asarray(leaf).tobytes() for leaf in trees.leaves(self.blocks()))


@dataclass(frozen=True)
class Pooled(Generic[Term]):
    mean: Term
    samples: int


@dataclass(frozen=True)
class Sent(Generic[Term]):
    """An agent's messages, as they entered the means."""

    term: Term
    answer: Array | None = None  # its last


@dataclass(frozen=True)
class Proposal(Generic[Broadcast]):
    broadcast: Broadcast
    # An estimate of yᵀHy for the direction y, such as gᵀy. None if y is the step itself.
    curvature: float | None


Ask = Callable[[Array], Pooled[Array]]


class Algorithm(ABC, Generic[Term, Broadcast, AgentState, ServerState, Carried]):
    # The state that each side starts with.
    agent_state: AgentState
    server_state: ServerState
    carried: Carried

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        self.learning, self.network = learning, network

    @abstractmethod
    def uplink(self, iteration: int) -> Layout[Term]: ...

    @abstractmethod
    def downlink(self, iteration: int) -> Layout[Broadcast]: ...

    def largest_uplink(self) -> Layout[Term]:
        """It sets the limit on a site's messages."""
        return self.uplink(1)

    @abstractmethod
    def direction(self, shared: Shared[Carried], broadcast: Broadcast) -> tuple[Array, Carried]:
        """The float32 direction that a broadcast stands for, and the next carried state."""

    # The agent half.

    @abstractmethod
    def contribute(
        self, state: AgentState, shared: Shared[Carried], problem: "Surrogate", agent: int
    ) -> tuple[AgentState, Term]: ...

    def answer(
        self, state: AgentState, shared: Shared[Carried], problem: "Surrogate", question: Array
    ) -> Array:
        """The reply to the server's `ask`. Both have d numbers."""
        raise NotImplementedError(f"{self.learning.algo} answers no questions")

    def settle(self, state: AgentState, sent: Sent[Term], broadcast: Broadcast) -> AgentState:
        return state

    def restarted(self, state: AgentState) -> AgentState:
        """Some agent was lost, and the server half is back at its first state."""
        return state

    # The server half.

    @abstractmethod
    def combine(
        self, state: ServerState, shared: Shared[Carried], terms: Pooled[Term], ask: Ask
    ) -> tuple[ServerState, Proposal[Broadcast]]: ...


AnyAlgorithm = Algorithm[Any, Any, Any, Any, Any]


class Direct(Algorithm[Term, Vector, AgentState, Nothing, Nothing]):
    """An algorithm whose server keeps nothing, and broadcasts the direction itself."""

    server_state = carried = Nothing()

    def downlink(self, iteration: int) -> Layout[Vector]:
        return vectors(Vector, self.network.size)

    def direction(self, shared: Shared[Nothing], broadcast: Vector) -> tuple[Array, Nothing]:
        return broadcast.values, Nothing()
