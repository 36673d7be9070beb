"""What every party builds alike from the settings and the spaces, and the limits that follow."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from fednpg.aggregation.codec import Codec
from fednpg.aggregation.layout import Layout, vectors
from fednpg.algorithms.base import Algorithm, AnyAlgorithm, LocalAlgorithm, SharedState
from fednpg.algorithms.catalogue import kind_of
from fednpg.algorithms.private_lean import build_method
from fednpg.arrays import Array
from fednpg.collectors.base import Behaviour
from fednpg.combinations import check_combination
from fednpg.config import MAX_STEPS, Learning
from fednpg.errors import InputError
from fednpg.federation.local_steps import Alone
from fednpg.federation.shared_state import StateMachine
from fednpg.learning.action_values import ActionValueNetwork, SharedActionValues
from fednpg.learning.fitting import FederatedCritic
from fednpg.learning.shared_critic import SharedCritic
from fednpg.policy.action_normaliser import ActionNormaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Spaces

MAX_SAMPLE_NUMBERS = 250_000_000  # This bounds a batch's steps times the network's total width.
MAX_BATCHES = 16  # A site at its own pace keeps this many batches' steps, and drops older ones.
MAX_TOTAL_PARAMETERS = 2 * 10**9  # This bounds the agents times the policy's parameters.


class Spec:
    """The parts of a run that the server and every agent build alike.

    A worker's agents share one, and so they share the work that its parts cache.

    Attributes:
        learning: The settings that every party knows.
        spaces: The environment's spaces.
        network: The policy's network.
        method: The run's algorithm, or under `--epsilon` the private method that replaces it.
        critic: The shared critic, or None if each agent has its own.
        codec: What encodes the server's messages.
        vector: The layout of a vector with one entry for each of the policy's parameters.
        states: The first shared state, and the rules by which it changes.
    """

    def __init__(self, learning: Learning, spaces: Spaces) -> None:
        """Build the parts. Raise an `InputError` if the settings clash, or ask for too much."""
        check_combination(learning)
        network = PolicyNetwork.build(spaces, learning)
        _check_total_parameters(learning, network)  # Both checks come before any weight is made.
        self._step_limit = _checked_step_limit(learning, network)
        if kind_of(learning.algo).needs_layers:
            network.mlp(learning.algo)  # This raises unless the network is an MLP.

        self.learning = learning
        self.spaces = spaces
        self.network = network
        self.method = build_method(learning, network)
        if learning.local_steps > 1 and not issubclass(kind_of(learning.algo), LocalAlgorithm):
            self.method = cast(AnyAlgorithm, Alone(self.algorithm))
        self.critic = _shared_critic(learning, network)
        self.codec = Codec(learning.bits or 32, learning.seed)
        self.vector: Layout[Array] = vectors(np.asarray, network.size)
        self.states = StateMachine(learning, network, self.method, self.critic, self.codec)

    @property
    def algorithm(self) -> AnyAlgorithm:
        """The `method` of a run that is not private."""
        assert isinstance(self.method, Algorithm)
        return self.method

    @property
    def tally_rows(self) -> int:
        """How many statistics an episode has: its return, and each logged entry of `info`."""
        return 1 + len(self.learning.measured)

    def most_steps(self, agent: int) -> int:
        """Give the most steps that a batch of this agent may have."""
        if self.learning.episodes:
            return self._step_limit
        batches = MAX_BATCHES if self.learning.own_pace else 1
        return min(self._step_limit, batches * self.learning.steps_of(agent))

    def weight(self, agent: int, steps: int) -> int:
        """Say for how many steps this agent's batch of `steps` steps counts in a mean.

        A fast site's long batch counts only as one of the usual length.
        """
        if self.learning.episodes:
            return steps
        return min(steps, self.learning.steps_of(agent))

    def most_weight(self, agent: int) -> int:
        """Give the largest weight that a batch of this agent may have."""
        return self.weight(agent, self.most_steps(agent))

    def behaviour(self, shared: SharedState, code: Array | None = None) -> Behaviour:
        """Give a shared state's policy with any agent's code, as a collector acts on it."""
        parameters = shared.parameters if code is None else shared.parameters + code
        return Behaviour(
            network=self.network,
            parameters=shared.action_normaliser.folded(self.network, parameters),
            normaliser=shared.normaliser,
        )

    def policy(self, shared: SharedState, samples: float) -> Policy:
        """Give a shared state's policy, in the form that is saved and handed to the user.

        `samples` is how many observations its normaliser stands for.
        """
        return Policy(
            spaces=self.spaces,
            network=self.network,
            parameters=self.behaviour(shared).parameters,
            normaliser=shared.normaliser,
            samples=samples,
            iterations=shared.iteration - 1,
            action_normaliser=shared.action_normaliser,
        )

    def with_policy(self, shared: SharedState, policy: Policy) -> SharedState:
        """Give a shared state with this policy's θ and its normalisers."""
        actions = policy.action_normaliser
        # The method of a private run takes its batches as they come.
        if actions is None or not isinstance(self.method, Algorithm):
            actions = ActionNormaliser.identity(self.network.draws)
        parameters = actions.unfolded(self.network, policy.parameters)
        return replace(
            shared, parameters=parameters, normaliser=policy.normaliser, action_normaliser=actions
        )


def _shared_critic(learning: Learning, network: PolicyNetwork) -> FederatedCritic[Any] | None:
    if learning.replay:
        ActionValueNetwork.beside(network, learning)  # This raises if it does not suit the policy.
    if learning.critic != "shared":
        return None
    if learning.replay:
        return SharedActionValues(network, learning)
    return SharedCritic(network.history.width, learning)


def _check_total_parameters(learning: Learning, network: PolicyNetwork) -> None:
    if learning.agents * network.size > MAX_TOTAL_PARAMETERS:
        raise InputError(
            f"{learning.agents:,} agents with d = {network.size:,} pass the limit of "
            f"{MAX_TOTAL_PARAMETERS:,} for agents × d"
        )


def _checked_step_limit(learning: Learning, network: PolicyNetwork) -> int:
    """Give the most steps that any batch may have, and refuse settings that ask for more."""
    critic_breadth = network.history.width + sum(learning.critic_hidden) + 1
    breadth = max(network.breadth, critic_breadth)
    limit = MAX_SAMPLE_NUMBERS // breadth
    asked = learning.episodes or max(learning.steps)  # Each episode has at least one step.
    if learning.replay:
        asked = max(asked, learning.replay_updates * learning.critic_batch)
    if asked > limit:
        raise InputError(
            f"{asked:,} steps through layers that hold {breadth:,} numbers pass the "
            f"limit of {MAX_SAMPLE_NUMBERS:,} numbers in a batch"
        )
    return min(limit, MAX_STEPS)
