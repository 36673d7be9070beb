"""What every party builds alike from the settings and the spaces, and the limits that follow."""

import numpy as np

from fednpg.aggregation.codec import Codec
from fednpg.aggregation.layout import Layout, vectors
from fednpg.algorithms.base import Algorithm, AnyAlgorithm, SharedState
from fednpg.algorithms.catalogue import kind_of
from fednpg.algorithms.private_lean import build_method
from fednpg.arrays import Array
from fednpg.collectors.base import Behaviour
from fednpg.combinations import check_combination
from fednpg.config import MAX_STEPS, Learning
from fednpg.errors import InputError
from fednpg.federation.shared_state import StateMachine
from fednpg.learning.shared_critic import SharedCritic
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Spaces

MAX_SAMPLE_NUMBERS = 250_000_000  # steps × the network's total width, in one agent's batch
MAX_BATCHES = 16  # whose steps a site keeps at its own pace; older ones are dropped
MAX_TOTAL_PARAMETERS = 2 * 10**9  # agents × d


class Spec:
    """A worker's agents share one, and so the work that its parts cache."""

    def __init__(self, learning: Learning, spaces: Spaces) -> None:
        check_combination(learning)
        self.learning, self.spaces = learning, spaces
        self.network = network = PolicyNetwork.build(spaces, learning)
        self._most_steps = self._checked_size()
        if kind_of(learning.algo).needs_layers:
            network.mlp(learning.algo)
        self.method = build_method(learning, network)
        shares = learning.critic == "shared"
        self.critic = SharedCritic(network.history.width, learning) if shares else None
        self.codec = Codec(learning.bits or 32, learning.seed)
        self.vector: Layout[Array] = vectors(np.asarray, network.size)
        self.states = StateMachine(learning, network, self.method, self.critic, self.codec)

    @property
    def algorithm(self) -> AnyAlgorithm:
        assert isinstance(self.method, Algorithm)
        return self.method

    def most_steps(self, agent: int) -> int:
        """In a batch."""
        if self.learning.episodes:
            return self._most_steps
        batches = MAX_BATCHES if self.learning.own_pace else 1
        return min(self._most_steps, batches * self.learning.steps_of(agent))

    def weight(self, agent: int, steps: int) -> int:
        """For how many steps a batch of so many counts. A fast site's long batch counts as one."""
        return steps if self.learning.episodes else min(steps, self.learning.steps_of(agent))

    def most_weight(self, agent: int) -> int:
        return self.weight(agent, self.most_steps(agent))

    def behaviour(self, shared: SharedState) -> Behaviour:
        return Behaviour(self.network, shared.parameters, shared.normaliser)

    def policy(self, shared: SharedState, samples: float) -> Policy:
        """`samples` is how many observations the normaliser stands for."""
        parts = shared.parameters, shared.normaliser, samples, shared.iteration - 1
        return Policy(self.spaces, self.network, *parts)

    def _checked_size(self) -> int:
        """Before any weight is made. It gives the most steps that a batch may have."""
        learning, network = self.learning, self.network
        if learning.agents * network.size > MAX_TOTAL_PARAMETERS:
            raise InputError(
                f"{learning.agents:,} agents with d = {network.size:,} pass the limit of "
                f"{MAX_TOTAL_PARAMETERS:,} for agents × d"
            )
        breadth = max(network.breadth, network.history.width + sum(learning.critic_hidden) + 1)
        most, asked = MAX_SAMPLE_NUMBERS // breadth, learning.episodes or max(learning.steps)
        if asked > most:
            raise InputError(
                f"{asked:,} steps through layers that hold {breadth:,} numbers pass the "
                f"limit of {MAX_SAMPLE_NUMBERS:,} numbers in a batch"
            )
        return min(most, MAX_STEPS)
