"""An agent's part in the shared critic: its advantages, and the samples that the fit is made on.

The fit itself is in `shared_critic.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array, thinned
from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.learning.advantages import advantages
from fednpg.learning.critics import Adjustments, Critic, Estimate
from fednpg.learning.shared_critic import ROUNDS, Fit
from fednpg.models.kernels import activate, backpropagate
from fednpg.models.mlp import Layer
from fednpg.policy.features import Features
from fednpg.streams import Stream

_BLOCK_ROWS = 256  # So many states are evaluated at a time, so that they stay in the CPU's cache.
_FEWEST_SAMPLES = 64  # The moments of fewer samples would tell the server much of each.


class SharedCriticView(Critic):
    """The shared critic, as one agent uses it.

    Args:
        features: How the agent's observations are turned into a network's inputs.
        learning: The run's settings.
        agent: The agent's index.
        seed: The seed of the agent's draws of samples, or None for secret ones.
        fit_of: A function that gives the critic of a shared state, before any step of its fit.
    """

    def __init__(
        self,
        features: Features,
        learning: Learning,
        agent: int,
        seed: int | None,
        fit_of: Callable[[SharedState], Fit],
    ) -> None:
        self._features = features
        self._learning = learning
        self._agent = agent
        self._seed = seed
        self._fit_of = fit_of

    def begin(self, shared: SharedState, batch: Batch, adjustments: Adjustments) -> "Targets":
        """Give the batch's states as samples for the fit. `estimate` adds their λ-returns."""
        return Targets(
            states=self._features.expanded(batch.observations),
            thinning=self._learning.thinning or 1,
            random=Stream.MINIBATCHES.generator(self._seed, self._agent, shared.iteration),
            code=adjustments.code,
        )

    def estimate(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments, targets: "Targets | None"
    ) -> Estimate:
        """Give the batch's advantages, and fill in the λ-returns of `targets`."""
        assert targets is not None
        learning = self._learning
        offset = adjustments.offset
        fit = self._fit_of(shared)

        # 1. Put the rewards in the federation's unit.
        converted = replace(batch, rewards=batch.rewards / adjustments.unit)

        # 2. Find the value of each state, and of the final observation of each cut trajectory.
        scale = fit.state.scale.begun(converted, learning.gamma)
        final_states = self._features.expanded(batch.final_observations)
        states = np.concatenate([targets.states, final_states])
        outputs = _outputs(targets.layers(fit), fit.mlp.activation, states)
        shared_values, shared_final_values = np.split(scale.unscaled(outputs), [len(batch)])
        values = shared_values + offset
        final_values = shared_final_values + offset

        # 3. Estimate the advantages. The policy learns from those of the true rewards.
        estimates = advantages(converted, values, final_values, learning)

        # 4. Give the critic its λ-returns V + Â, with no glitch in the rewards and no offset.
        clipped = scale.without_glitches(converted, offset)
        if clipped is converted:
            errors = estimates
        else:
            errors = advantages(clipped, values, final_values, learning)
        targets.returns = scale.bounded(shared_values + errors)

        return Estimate(batch=batch, advantages=estimates, slope=_offset_slope(batch, learning))

    def warm_up(self, shared: SharedState, targets: "Targets") -> None:
        targets.linearised(self._fit_of(shared))


def _offset_slope(batch: Batch, learning: Learning) -> float:
    """Give how far the batch's mean advantage falls when every value rises by one.

    Advantages are linear in the values, so those of values of 1 with no rewards show the slope.
    """
    unpaid = replace(batch, rewards=np.zeros(len(batch)))
    values = np.ones(len(batch))
    final_values = np.ones(len(batch.truncations))
    return -float(advantages(unpaid, values, final_values, learning).mean())


class Linearised(NamedTuple):
    """The critic's network to first order in its weights, with a row for each of some states.

    For one state, the derivative of the output by a layer's weights is the outer product of that
    layer's row of `inputs` and its row of `slopes`.

    Attributes:
        inputs: Each layer's inputs, with a column of ones for its bias.
        slopes: The derivative of the network's output by each layer's outputs, before activation.
        outputs: The network's output.
    """

    inputs: list[Array]
    slopes: list[Array]
    outputs: Array


class Targets:
    """One agent's states and their λ-returns, to which the shared critic is fitted.

    Args:
        states: The critic's input for each step of a batch.
        thinning: The factor by which the policy's curvature has fewer samples than the batch.
        random: The generator from which the fit's samples are drawn.
        code: What the agent adds to the critic's weights, if anything.

    Attributes:
        returns: The λ-return of each state. It is empty until the advantages are estimated.
        rows: For each round of the fit, the states that it uses.
    """

    def __init__(
        self, states: Array, thinning: int, random: np.random.Generator, code: Array | None = None
    ) -> None:
        self.states = states
        self.returns = np.empty(0)
        self._code = code

        # Each round of the fit draws its own samples, and twice as many as the policy's curvature.
        count = max(2 * len(states) // thinning, _FEWEST_SAMPLES)
        self.rows: list[Array | slice]
        if count < len(states):
            self.rows = [thinned(len(states), count, random) for _ in range(ROUNDS)]
        else:
            self.rows = [slice(None)] * ROUNDS

        # The steps of one round share a linearisation. Their fits have the very same `layers`.
        self._linearised: Linearised | None = None
        self._linearised_for: list[Layer] | None = None

    def layers(self, fit: Fit) -> list[Layer]:
        """Give the critic's layers as this agent has them, with its code added."""
        scale = fit.state.scale.scale
        if self._code is None or not self._code.size or not scale:
            return fit.layers
        code = self._code.copy()
        # A code's last layer is in units of reward, so that it holds as the values' scale moves.
        fit.mlp.matrices(code)[-1] /= scale
        return fit.mlp.unflatten(fit.state.parameters + code)

    def linearised(self, fit: Fit) -> Linearised:
        """Linearise the agent's critic at the states of the fit's present round."""
        if self._linearised is None or self._linearised_for is not fit.layers:
            states = self.states[self.rows[fit.round]]
            self._linearised = _linearise(self.layers(fit), fit.mlp.activation, states)
            self._linearised_for = fit.layers
        return self._linearised

    def residuals(self, fit: Fit) -> Array:
        """Give the λ-return less the value, at each state of the fit's present round.

        The residuals are divided by the values' scale, and are zero until there is one.
        """
        scale = fit.state.scale
        outputs = self.linearised(fit).outputs
        if not scale.scale:
            return np.zeros_like(outputs)
        returns = self.returns[self.rows[fit.round]]
        return np.asarray(scale.scaled(returns) - outputs)


def _forward(layers: list[Layer], activation: str, states: Array) -> tuple[list[Array], Array]:
    """Give each layer's inputs, and the network's one output for each state."""
    *hidden, last = layers
    inputs = [states]
    for layer in hidden:
        sums = inputs[-1] @ layer.weights
        activate(sums, layer.bias, activation == "relu")
        inputs.append(sums)
    return inputs, inputs[-1] @ last.weights[:, 0] + last.bias


def _outputs(layers: list[Layer], activation: str, states: Array) -> Array:
    """Give the network's output for each state, a block of states at a time."""
    blocks = []
    for start in range(0, len(states), _BLOCK_ROWS):
        _, outputs = _forward(layers, activation, states[start : start + _BLOCK_ROWS])
        blocks.append(outputs)
    return np.concatenate(blocks)


def _linearise(layers: list[Layer], activation: str, states: Array) -> Linearised:
    """Run the network forward, and then backpropagate each state's output."""
    inputs, outputs = _forward(layers, activation, states)
    ones = np.ones((len(outputs), 1), np.float32)

    slopes = [ones]  # They are found from the last layer to the first.
    for depth in reversed(range(1, len(layers))):
        weights = layers[depth].weights
        # The last layer has one output, so its matrix product is a plain broadcast.
        is_last = depth == len(layers) - 1
        slope = slopes[-1] * weights.T if is_last else slopes[-1] @ weights.T
        backpropagate(slope, inputs[depth], activation == "relu")
        slopes.append(slope)

    return Linearised(
        inputs=[np.concatenate([rows, ones], axis=1) for rows in inputs],
        slopes=slopes[::-1],
        outputs=outputs,
    )
