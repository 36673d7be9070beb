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
from fednpg.policy.action_normaliser import ActionNormaliser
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
SomeOptions = TypeVar("SomeOptions", bound=config.Options)

_NO_ACTIONS = ActionNormaliser.identity(0)


@dataclass(frozen=True, eq=False)
class Shared(Generic[Held]):
    """What the server and every agent that is up to date hold, bit for bit, in one iteration.

    Attributes:
        iteration: The iteration's number, counted from 1.
        parameters: θ, as a flat vector.
        normaliser: What scales the observations before the network sees them.
        critic: The shared critic's state, or `Nothing` if the run has none.
        carried: The state that the algorithm's `direction` gave in the last iteration.
        restarts: How often an agent was lost, so that every agent's algorithm restarted.
        action_normaliser: The units of the actions that θ gives, which a run takes from its logs.
    """

    iteration: int
    parameters: Array
    normaliser: Normaliser
    critic: object
    carried: Held
    restarts: int = 0
    action_normaliser: ActionNormaliser = _NO_ACTIONS

    @cached_property
    def digest(self) -> bytes:
        """The hash by which two parties check that they hold the same state."""
        return hashlib.sha256(self.snapshot()).digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shared) and self.digest == other.digest

    def blocks(self) -> dict[str, object]:
        """Give the fields by name, which makes a tree of the state."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def snapshot(self) -> bytes:
        """Give the bytes of all its arrays, one after another."""
        return b"".join(np.asarray(leaf).tobytes() for leaf in trees.leaves(self.blocks()))


SharedState = Shared[object]  # This is the shared state of any algorithm.


@dataclass(frozen=True)
class Pooled(Generic[Term]):
    """The mean of the agents' messages, and how many samples stand behind it."""

    mean: Term
    samples: int


@dataclass(frozen=True)
class Sent(Generic[Term]):
    """An agent's messages, as they entered the means.

    Attributes:
        term: What `contribute` gave.
        answer: Its last answer, or None if it was asked nothing.
        share: The problem's `share`. It is 0 where the means are robust ones, which no term is
            sure to be in.
    """

    term: Term
    answer: Array | None = None
    share: float = 1.0


@dataclass(frozen=True)
class Proposal(Generic[Broadcast]):
    """What the server half makes of an iteration.

    Attributes:
        broadcast: The message from which everyone works out the direction y.
        curvature: An estimate of yᵀHy, such as gᵀy. With None, y is the step itself.
        metrics: Numbers to be logged.
    """

    broadcast: Broadcast
    curvature: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)


class Ask(Protocol):
    """The function through which `combine` puts a question to the agents."""

    def __call__(self, vector: Array, fisher: bool = False) -> Pooled[Array]:
        """Give the mean of the agents' answers to a vector v, or with `fisher` of their H_i v."""


class Method(ABC, Generic[Term, Broadcast, AgentState, ServerState, Carried]):
    """The messages and the states of an algorithm, or of its counterpart under `--epsilon`.

    Attributes:
        defaults: Its own defaults for general settings, where those differ.
        ignores: The general settings that have no effect on it.
        uses_critic: Whether a run of it has a critic.
        agent_state: The state that each agent starts with.
        server_state: The state that the server starts with.
        carried: The first value of the state that everyone holds.
    """

    defaults: ClassVar[Mapping[str, object]] = {}
    ignores: ClassVar[tuple[str, ...]] = ()
    uses_critic: ClassVar[bool] = True

    agent_state: AgentState = Nothing()  # type: ignore[assignment]
    server_state: ServerState = Nothing()  # type: ignore[assignment]
    carried: Carried = Nothing()  # type: ignore[assignment]

    @abstractmethod
    def uplink(self, iteration: int) -> Layout[Term]:
        """Give the layout of an agent's term in this iteration."""

    @abstractmethod
    def downlink(self, iteration: int) -> Layout[Broadcast]:
        """Give the layout of the server's broadcast in this iteration."""

    def largest_uplink(self) -> Layout[Term]:
        """Give the layout of the largest term, which sets the limit on a site's messages."""
        return self.uplink(1)

    def direction(self, shared: Shared[Carried], broadcast: Broadcast) -> tuple[Array, Carried]:
        """Give the float32 direction that a broadcast stands for, and the next carried state."""
        return broadcast, shared.carried  # type: ignore[return-value]

    def restarted(self, state: AgentState) -> AgentState:
        """Give an agent's state once some agent was lost, and the server half has started again."""
        return state


class Algorithm(Method[Term, Broadcast, AgentState, ServerState, Carried]):
    """The base of every algorithm. A subclass writes at least `contribute` and `combine`.

    Unless it overrides more, a term and a broadcast are vectors of `size` numbers, and the
    broadcast is the direction.

    Attributes:
        Options: The class that declares the algorithm's own settings.
        needs_layers: Whether it works only with an MLP.
        own_critic_steps: The batch size from which each agent has its own critic, if `critic` is
            unset.
        asks_gradient: Whether its question, if it has one, is the mean gradient.
        usual_bits: The bits for each number of a message, if `bits` is unset.
        learning: The run's settings.
        network: The policy's network.
        size: The number of parameters, d.
        options: The values of the algorithm's own settings.
    """

    Options: ClassVar[type[config.Options]] = config.Options
    needs_layers: ClassVar[bool] = False
    own_critic_steps: ClassVar[float] = float("inf")
    asks_gradient: ClassVar[bool] = False
    usual_bits: ClassVar[int] = 32

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        self.learning = learning
        self.network = network
        self.size = network.size
        self.options: Any = options_from(learning, self.Options)

    def uplink(self, iteration: int) -> Layout[Term]:
        return vectors(np.asarray, self.size)  # type: ignore[arg-type]

    def downlink(self, iteration: int) -> Layout[Broadcast]:
        return vectors(np.asarray, self.size)  # type: ignore[arg-type]

    # The agent half.

    @abstractmethod
    def contribute(
        self, state: AgentState, shared: Shared[Carried], problem: "Surrogate", agent: int
    ) -> tuple[AgentState, Term]:
        """Give the next state and the term of agent number `agent`, from its batch `problem`."""

    def answer(
        self, state: AgentState, shared: Shared[Carried], problem: "Surrogate", question: Array
    ) -> Array:
        """Reply to a question that `combine` asks. Question and reply each have d numbers."""
        raise NotImplementedError(f"{self.learning.algo} answers no questions")

    @property
    def answers(self) -> bool:
        """Whether the class has an `answer` of its own."""
        return type(self).answer is not Algorithm.answer

    def settle(self, state: AgentState, sent: Sent[Term], broadcast: Broadcast) -> AgentState:
        """Give an agent's next state, from its messages and the broadcast as they arrived."""
        return state

    # The server half.

    @abstractmethod
    def combine(
        self, state: ServerState, shared: Shared[Carried], terms: Pooled[Term], ask: Ask
    ) -> tuple[ServerState, Proposal[Broadcast]]:
        """Give the server's next state and its proposal, from the mean of the agents' terms."""

    def measured(self, state: ServerState, excess: float) -> ServerState:
        """Give the server's next state, once the step is sized.

        `excess` is yᵀHy, by the KL of the step that is taken, over the proposal's curvature.
        """
        return state


class LocalAlgorithm(Algorithm[Array, Array, AgentState, ServerState, Carried]):
    """The base of an algorithm whose agents move their own θ, and whose server averages.

    A subclass writes `local_step`. An iteration has `local_steps` of those, each on a fresh batch.
    An agent's term is the sum of their changes, and the step is `eta` times the terms' mean.
    """

    ignores: ClassVar[tuple[str, ...]] = (
        "delta",
        "delta_halflife",
        "true_curvature",
        "line_search",
    )

    @abstractmethod
    def local_step(
        self, state: AgentState, shared: Shared[Carried], problem: "Surrogate", agent: int
    ) -> tuple[AgentState, Array]:
        """Give the agent's next state, and the change to its own θ.

        `problem.parameters` is that θ, and `shared.parameters` is the one that it began from.
        """

    def contribute(
        self, state: AgentState, shared: Shared[Carried], problem: "Surrogate", agent: int
    ) -> tuple[AgentState, Array]:
        state, change = self.local_step(state, shared, problem, agent)
        return state, problem.parameters - shared.parameters + change

    def combine(
        self, state: ServerState, shared: Shared[Carried], terms: Pooled[Array], ask: Ask
    ) -> tuple[ServerState, Proposal[Array]]:
        return state, Proposal(terms.mean)


def options_from(learning: Learning, model: type[SomeOptions]) -> SomeOptions:
    """Pick the settings that `model` declares out of a run's, and validate them."""
    own = {key: value for key, value in learning.options.items() if key in model.model_fields}
    return validated(model, own)


# Outside an algorithm, its messages and states are opaque trees.
AnyMethod = Method[object, object, object, object, object]
AnyAlgorithm = Algorithm[object, object, object, object, object]
