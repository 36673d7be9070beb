"""What an algorithm is: an agent half, a server half, and the state that both know.

One iteration calls, in order:

    agent     contribute   from its fresh batch, the vectors to send up
    server    combine      from those, the vectors to send down; it may `ask` agents for more
    everyone  direction    from the vectors sent down, the direction of the step
    agent     settle       } each side's state, now that the direction is known
    server    record       }

The methods are pure. States and messages are frozen dataclasses of arrays. Under `--bits`, every
method sees a message as its receiver decoded it, so the two sides stay consistent.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.config import Learning
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate


class Nothing(NamedTuple):
    """The state of a side that keeps none."""


class Vector(NamedTuple):
    values: Array


@dataclass(frozen=True)
class Layout:
    """A message's class, and the length of each of its fields."""

    kind: type
    lengths: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Shared:
    """What the server and every agent that is up to date hold, bit for bit, in one iteration."""

    iteration: int
    parameters: Array
    normaliser: Normaliser
    carried: Any  # the algorithm's own float32 arrays

    def arrays(self) -> list[Array]:
        return [self.parameters, *vars(self.normaliser).values(), *self.carried]

    def save(self) -> Saved:
        return {
            "iteration": self.iteration,
            "parameters": self.parameters,
            "normaliser": vars(self.normaliser),
            "carried": self.carried._asdict(),
        }

    def restored(self, saved: Saved) -> "Shared":
        """What `save` gave, with a carried state of this one's kind."""
        carried = type(self.carried)(**saved.get("carried", {}))
        normaliser = Normaliser(**saved["normaliser"])
        return Shared(int(saved["iteration"]), saved["parameters"], normaliser, carried)

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(self.iteration.to_bytes(8))
        for array in self.arrays():
            digest.update(array.data)
        return digest.digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shared) and self.digest == other.digest


@dataclass(frozen=True)
class Reply:
    agent: int
    samples: int
    message: Any


@dataclass(frozen=True)
class Proposal:
    broadcast: Any
    # An estimate of yᵀHy for the direction y, such as gᵀy. None if y is the step itself.
    curvature: float | None


Ask = Callable[[Array], Sequence[Reply]]


def pooled(replies: Sequence[Reply], field: str) -> Array:
    """The mean of one field, weighted by samples, in float64 and in the order of the agents."""
    total = np.zeros(np.shape(getattr(replies[0].message, field)))
    for reply in replies:
        total += np.multiply(getattr(reply.message, field), reply.samples, dtype=float)
    return total / sum(reply.samples for reply in replies)


class Algorithm(ABC):
    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        self.learning, self.network = learning, network

    def zeros(self) -> Array:
        return np.zeros(self.network.size, np.float32)

    def uplink(self, iteration: int) -> Layout:
        return Layout(Vector, (self.network.size,))

    def downlink(self, iteration: int) -> Layout:
        return Layout(Vector, (self.network.size,))

    def initial_carried(self) -> Any:
        return Nothing()

    def direction(self, shared: Shared, broadcast: Any) -> tuple[Array, Any]:
        """The float32 direction that a broadcast stands for, and the next carried state."""
        return broadcast.values, shared.carried

    # The agent half.

    def initial_agent_state(self) -> Any:
        return Nothing()

    @abstractmethod
    def contribute(
        self, state: Any, shared: Shared, problem: "Surrogate", agent: int
    ) -> tuple[Any, Any]:
        """The agent's next state, and its message."""

    def answer(self, problem: "Surrogate", question: Array) -> Array:
        """The reply to the server's `ask`. Both have d numbers."""
        raise ValueError(f"{self.learning.algo} answers no questions")

    def settle(self, state: Any, sent: Any, broadcast: Any) -> Any:
        return state

    # The server half.

    def initial_server_state(self) -> Any:
        return Nothing()

    @abstractmethod
    def combine(self, state: Any, shared: Shared, replies: Sequence[Reply], ask: Ask) -> Proposal:
        """`replies` is in the order of the agents, and never empty."""

    def record(self, state: Any, replies: Sequence[Reply], broadcast: Any) -> Any:
        return state

    def forget(self, state: Any, agents: Sequence[int]) -> Any:
        """These agents were lost. If they return, it is with their initial state."""
        return state
