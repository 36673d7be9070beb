"""What an algorithm is: an agent half, a server half, and the state that both know.

One iteration calls, in order:

    agent     contribute   from its fresh batch, its term
    server    combine      from the terms' mean, the broadcast; it may `ask` for more means
    everyone  direction    from the broadcast, the direction of the step
    agent     settle       its state, now that the direction is known
    server    measured     its state, now that the direction's true curvature is known

The methods are pure, and states and messages are trees. A mean is weighted by samples, and the
server half never sees one agent's term. Under `--bits`, `direction` and `settle` see each message
as its receiver decoded it, so the two sides stay consistent.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from fednpg import config, trees
from fednpg.aggregation.layout import Layout, Nothing, vectors
from fednpg.arrays import Array
from fednpg.config import Learning, validated
from fednpg.learning.shared_critic import CriticState
from fednpg.policy.features import Normaliser
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

Term = TypeVar("Term")
Broadcast = TypeVar("Broadcast")
AgentState = TypeVar("AgentState")
ServerState = TypeVar("ServerState")
Carried = TypeVar("Carried")
Held = TypeVar("Held", covariant=True)


@dataclass(frozen=True, eq=False)
class Shared(Generic[Held]):
    """What the server and every agent that is up to date hold, bit for bit, in one iteration."""

    iteration: int
    parameters: Array
    normaliser: Normaliser
    critic: CriticState | Nothing
    carried: Held  # the algorithm's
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


SharedState = Shared[object]  # of any algorithm


@dataclass(frozen=True)
class Pooled(Generic[Term]):
    mean: Term
    samples: int


@dataclass(frozen=True)
class Sent(Generic[Term]):
    """An agent's messages, as they entered the means."""

    term: Term
    answer: Array | None = None  # its last
    # The problem's share. It is 0 where the means are robust ones, which no term is sure to be in.
    share: float = 1.0


@dataclass(frozen=True)
class Proposal(Generic[Broadcast]):
    broadcast: Broadcast
    # An estimate of yᵀHy for the direction y, such as gᵀy. None if y is the step itself.
    curvature: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)  # to be logged


class Ask(Protocol):
    def __call__(self, vector: Array, fisher: bool = False) -> Pooled[Array]:
        """The mean of the agents' answers to a vector v, or with `fisher` that of their H_i v."""


class Method(ABC, Generic[Term, Broadcast, AgentState, ServerState, Carried]):
    """The messages and the states of an algorithm, or of its counterpart under `--epsilon`."""

    defaults: ClassVar[Mapping[str, object]] = {}  # of general settings, where its own differ
    ignores: ClassVar[tuple[str, ...]] = ()  # the general settings that have no effect on it
    uses_critic: ClassVar[bool] = True
    can_keep_outputs: ClassVar[bool] = True  # whether θ may move with the normaliser

    # The state that each side starts with.
    agent_state: AgentState = Nothing()  # type: ignore[assignment]
    server_state: ServerState = Nothing()  # type: ignore[assignment]
    carried: Carried = Nothing()  # type: ignore[assignment]

    @abstractmethod
    def uplink(self, iteration: int) -> Layout[Term]: ...

    @abstractmethod
    def downlink(self, iteration: int) -> Layout[Broadcast]: ...

    def largest_uplink(self) -> Layout[Term]:
        """It sets the limit on a site's messages."""
        return self.uplink(1)

    def direction(self, shared: Shared[Carried], broadcast: Broadcast) -> tuple[Array, Carried]:
        """The float32 direction that a broadcast stands for, and the next carried state."""
        return broadcast, shared.carried  # type: ignore[return-value]

    def restarted(self, state: AgentState) -> AgentState:
        """Some agent was lost, and the server half is back at its first state."""
        return state


class Algorithm(Method[Term, Broadcast, AgentState, ServerState, Carried]):
    """As it stands, a term and a broadcast are d numbers, and the broadcast is the direction."""

    Options: ClassVar[type[config.Options]] = config.Options  # its own settings
    needs_layers: ClassVar[bool] = False  # it takes only an MLP
    own_critic_steps: ClassVar[float] = float("inf")  # from this batch on, an unset critic is own
    asks_gradient: ClassVar[bool] = False  # its question, if it has one, is the mean gradient
    usual_bits: ClassVar[int] = 32  # if `bits` is unset

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        self.learning, self.network, self.size = learning, network, network.size
        own = {key: it for key, it in learning.options.items() if key in self.Options.model_fields}
        self.options: Any = validated(self.Options, own)

    def uplink(self, iteration: int) -> Layout[Term]:
        return vectors(np.asarray, self.size)  # type: ignore[arg-type]

    def downlink(self, iteration: int) -> Layout[Broadcast]:
        return vectors(np.asarray, self.size)  # type: ignore[arg-type]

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

    @property
    def answers(self) -> bool:
        return type(self).answer is not Algorithm.answer

    def settle(self, state: AgentState, sent: Sent[Term], broadcast: Broadcast) -> AgentState:
        return state

    # The server half.

    @abstractmethod
    def combine(
        self, state: ServerState, shared: Shared[Carried], terms: Pooled[Term], ask: Ask
    ) -> tuple[ServerState, Proposal[Broadcast]]: ...

    def measured(self, state: ServerState, excess: float) -> ServerState:
        """`excess` is yᵀHy, by the KL of the step that is taken, over the proposal's curvature."""
        return state


# Outside an algorithm, its messages and states are opaque trees.
AnyMethod = Method[object, object, object, object, object]
AnyAlgorithm = Algorithm[object, object, object, object, object]
