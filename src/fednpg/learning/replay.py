"""An agent's critic under `--replay`: it keeps the agent's steps, and learns action values.

The advantages are not those of the batch. The agent draws stored states, and for each a few fresh
actions from the present policy. An action's advantage is its Q less the mean Q of its state's
actions, as in MPO (Abdolmaleki et al., 2018). Those samples are on-policy, so they make an ordinary
surrogate, on which any algorithm can run.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array, Saved
from fednpg.collectors.steps import Batch
from fednpg.config import REPLAY_ACTIONS, REPLAY_STATES, Learning
from fednpg.learning.action_values import (
    ACTION_GAIN,
    ActionValueNetwork,
    ActionValueState,
    LocalFit,
    scale_for,
)
from fednpg.learning.calibration import log_spread
from fednpg.learning.critics import Adjustments, Critic, Estimate
from fednpg.learning.descent import Adam, descend, initial_adam
from fednpg.learning.replay_buffer import ReplayBuffer
from fednpg.models.mlp import Layer
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

# Agents compare their units of reward on so many stored steps. A few would show only the moment.
FEWEST_UNIT_STEPS = 256
MOST_UNIT_STEPS = 4096

_LARGEST_DRAW = 1e38  # It stands for no bound, and fits in a float32.


class ReplayCritic(Critic):
    """One agent's buffer, and its use of an action-value critic.

    The critic's weights are the federation's, but for those that the agent keeps to itself. With
    `--critic own` it keeps them all. With `--personal` it keeps the biases and the last layer.

    The advantages come from the weights that the agent has just fitted, before they are averaged.
    To first order their mean gradient is the averaged critic's, and it comes an iteration sooner.

    Args:
        policy: The policy's network.
        learning: The run's settings.
        agent: The agent's index.
        seed: The seed of the agent's draws, or None for secret ones.
    """

    def __init__(
        self, policy: PolicyNetwork, learning: Learning, agent: int, seed: int | None
    ) -> None:
        self._policy = policy
        self._learning = learning
        self._agent = agent
        self._seed = seed
        self._network = ActionValueNetwork.beside(policy, learning)
        self._shares = learning.critic == "shared"
        self._private = _private_weights(self._network, self._shares, learning.personal)

        weights = self._network.init(Stream.CRITIC.generator(learning.seed))
        self._own_weights = self._network.flatten(weights)[self._private]
        self._adam = initial_adam(self._network.size)
        self._buffer = ReplayBuffer(learning.replay_size)
        self._stream = 0  # This is the number of the random stream of the batch in hand.
        self._fitted = ActionValueState(self._own_weights)  # This is the critic after its last fit.

    @property
    def stored_steps(self) -> int:
        """How many steps the buffer holds."""
        return len(self._buffer)

    def remember(self, batch: Batch, iteration: int, stream: int) -> None:
        assert self._learning.gamma is not None  # A run chooses it before it starts.
        self._buffer = self._buffer.extended(
            self._with_masks(batch), self._learning.gamma, iteration
        )
        self._stream = stream

    def log_spread(self, batch: Batch) -> float | None:
        """Give the spread of the latest stored rewards, once there are enough of them."""
        if len(self._buffer) < FEWEST_UNIT_STEPS:
            return None
        rewards, discounts = self._buffer.latest_rewards(MOST_UNIT_STEPS)
        return log_spread(rewards, terminations=int(np.sum(discounts == 0)))

    def begin(self, shared: SharedState, batch: Batch, adjustments: Adjustments) -> LocalFit | None:
        """Fit the critic to the stored steps, and give the agent's term if the critic is shared."""
        random = Stream.REPLAY.generator(self._seed, self._agent, self._stream, 1)
        local_fit = self.fit(shared, adjustments, random)
        return local_fit if self._shares else None

    def estimate(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments, targets: object
    ) -> Estimate:
        """Draw stored states and fresh actions, and give those with their advantages."""
        policy = self._policy

        random = Stream.REPLAY.generator(self._seed, self._agent, self._stream, 0)
        if len(self._buffer):
            stored = self._buffer.sample(REPLAY_STATES, random)
            states = shared.normaliser(stored.observations)
            legal = stored.legal
        else:  # With masks, a first batch of single steps has made no transition.
            rows = random.integers(len(batch), size=REPLAY_STATES)
            states = batch.observations[rows]
            legal = self._with_masks(batch).legal[rows]

        # Each state's actions lie in neighbouring rows. Their Gaussian draws are mirrored pairs,
        # whose difference in Q is that of a central difference.
        states = np.repeat(states, REPLAY_ACTIONS, axis=0)
        legal = np.repeat(legal, REPLAY_ACTIONS, axis=0)
        parameters = adjustments.acting(shared.parameters)
        noise = self._noise(parameters, legal, random)
        noise[1::2, : policy.draws] = -noise[::2, : policy.draws]

        choices, outputs = _act_and_value(
            policy,
            self._network,
            parameters,
            self._fitted.parameters,
            states,
            noise,
            self._bounds(shared),
        )
        advantages = self._advantages(outputs)
        samples = Batch(
            observations=states,
            choices=np.asarray(choices, np.float32),
            rewards=advantages,
            legal=legal,
            ends=np.ones(len(states), bool),
        )
        return Estimate(batch=samples, advantages=advantages)

    def advantages_of(
        self, samples: Batch, shared: SharedState, batch: Batch, adjustments: Adjustments
    ) -> Array:
        self.begin(shared, batch, adjustments)
        outputs = _value(
            self._policy,
            self._network,
            self._fitted.parameters,
            samples.observations,
            samples.choices,
            self._bounds(shared),
        )
        return self._advantages(outputs)

    def fit(
        self, shared: SharedState, adjustments: Adjustments, random: np.random.Generator
    ) -> LocalFit:
        """Take an iteration's Adam steps, and give the agent's term of the shared critic's fit.

        The targets come from the critic as it was before those steps, which so serves as a target
        network. The weights that the agent keeps to itself take their change at once.
        """
        state = self._before_fit(shared, adjustments)
        mean_square = self._mean_square(adjustments)
        self._fitted = state
        if not (state.scale and len(self._buffer)):
            return LocalFit.of(self._network, mean_square, np.zeros_like(state.parameters))

        learning = self._learning
        stored = self._buffer.sample(learning.replay_updates * learning.critic_batch, random)
        parameters = adjustments.acting(shared.parameters)
        rewards = self._buffer.level.errors(stored) / (adjustments.unit * state.scale)
        transitions = _Transitions(
            states=shared.normaliser(stored.observations),
            choices=shared.action_normaliser(stored.choices),
            rewards=rewards.astype(np.float32),
            discounts=stored.discounts.astype(np.float32),
            following=shared.normaliser(stored.following),
            following_noise=self._noise(parameters, stored.following_legal, random),
            bounds=self._bounds(shared),
        )
        after, self._adam = _fit(
            self._policy,
            self._network,
            learning.replay_updates,
            parameters,
            state.parameters,
            self._adam,
            transitions,
            learning.critic_lr,
        )
        after = np.asarray(after)
        self._own_weights = after[self._private]
        self._fitted = state._replace(parameters=after)
        change = np.where(self._private, 0, after - state.parameters)
        return LocalFit.of(self._network, mean_square, change)

    def save(self, since: int = 0) -> Saved:
        """Give the buffer, Adam's state and the weights that the agent keeps to itself."""
        return {
            "buffer": self._buffer.save(since),
            "adam": jax.device_get(self._adam._asdict()),
            "weights": self._own_weights,
        }

    def restore(self, saved: Saved) -> None:
        self._buffer = self._buffer.restored(saved.get("buffer", {}))
        self._adam = Adam(**saved["adam"])
        self._own_weights = np.array(saved["weights"])

    def _advantages(self, outputs: Array) -> Array:
        """Take the mean value of each state's actions off the value of each."""
        outputs = np.asarray(outputs, float).reshape(REPLAY_STATES, REPLAY_ACTIONS)
        values = self._fitted.scale * outputs
        return np.asarray(values - values.mean(axis=1, keepdims=True)).ravel()

    def _bounds(self, shared: SharedState) -> Array:
        """Give the lowest and the highest draws that are not clipped, in the learner's units."""
        history = self._policy.history
        bounds = shared.action_normaliser(np.array([history.low, history.high]))
        return bounds.clip(-_LARGEST_DRAW, _LARGEST_DRAW).astype(np.float32)

    def _with_masks(self, batch: Batch) -> Batch:
        """Give masks to a batch that has none, since a program may give them only at times."""
        if batch.legal.size:
            return batch
        return replace(batch, legal=np.ones((len(batch), sum(self._policy.groups)), bool))

    def _mean_square(self, adjustments: Adjustments) -> float:
        return self._buffer.level.mean_square / adjustments.unit**2

    def _before_fit(self, shared: SharedState, adjustments: Adjustments) -> ActionValueState:
        """Give the shared critic with the agent's own weights, and its own scale if need be."""
        own_scale = scale_for(self._mean_square(adjustments))
        if not isinstance(shared.critic, ActionValueState):
            return ActionValueState(parameters=self._own_weights, scale=own_scale)
        weights = shared.critic.parameters.copy()
        weights[self._private] = self._own_weights
        return ActionValueState(parameters=weights, scale=shared.critic.scale or own_scale)

    def _noise(self, parameters: Array, legal: Array, random: np.random.Generator) -> Array:
        """Draw what turns the policy's outputs into a legal action, for each row of masks."""
        noise = self._policy.noise(parameters, len(legal), random)
        if legal.size:
            self._policy.forbid(noise, legal)
        return noise


@cache
def _private_weights(network: ActionValueNetwork, shares: bool, personal: bool) -> Array:
    """Mark the critic's weights that an agent keeps to itself."""
    private = np.full(network.size, not shares)
    if personal:
        *hidden_layers, last_layer = network.matrices(private)  # They are views of the mask.
        for layer in hidden_layers:
            layer[-1] = True
        last_layer[:] = True
    return private


# The compiled functions.


class _Transitions(NamedTuple):
    """Stored transitions, with normalised states and with rewards on the network's scale."""

    states: Array
    choices: Array
    rewards: Array
    discounts: Array
    following: Array
    following_noise: Array
    bounds: Array  # of the draws


def _critic_inputs(policy: PolicyNetwork, states: Any, choices: Any, bounds: Any) -> Any:
    return jnp.hstack([states, ACTION_GAIN * policy.history.actions(choices, jnp, bounds)])


@partial(jax.jit, static_argnums=(0, 1))
def _value(
    policy: PolicyNetwork,
    network: ActionValueNetwork,
    weights: Any,
    states: Any,
    choices: Any,
    bounds: Any,
) -> Any:
    """Give the critic's output for each state and its choices."""
    inputs = _critic_inputs(policy, states, choices, bounds)
    return network.apply(network.unflatten(weights), inputs, jnp)[:, 0]


@partial(jax.jit, static_argnums=(0, 1))
def _act_and_value(
    policy: PolicyNetwork,
    network: ActionValueNetwork,
    parameters: Any,
    weights: Any,
    states: Any,
    noise: Any,
    bounds: Any,
) -> tuple[Any, Any]:
    """Give the policy's choices in these states under this noise, and the critic's outputs."""
    choices = policy.mode(policy.apply(policy.unflatten(parameters), states, jnp) + noise, jnp)
    return choices, _value(policy, network, weights, states, choices, bounds)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _fit(
    policy: PolicyNetwork,
    network: ActionValueNetwork,
    updates: int,
    parameters: Any,
    weights: Any,
    adam: Adam,
    transitions: _Transitions,
    rate: float,
) -> tuple[Array, Adam]:
    """Regress on the n-step returns, by an Adam step on each of `updates` equal minibatches."""
    _, following_values = _act_and_value(
        policy,
        network,
        parameters,
        weights,
        transitions.following,
        transitions.following_noise,
        transitions.bounds,
    )
    targets = transitions.rewards + transitions.discounts * following_values
    inputs = _critic_inputs(policy, transitions.states, transitions.choices, transitions.bounds)
    minibatches = inputs.reshape(updates, -1, inputs.shape[1]), targets.reshape(updates, -1)

    def loss(current: list[Layer], minibatch: Any) -> jax.Array:
        rows, returns = minibatch
        return jnp.mean((network.apply(current, rows, jnp)[:, 0] - returns) ** 2)

    return descend(network, loss, weights, adam, minibatches, rate)
