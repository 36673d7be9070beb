"""An agent's part in the shared critic: its advantages, and the samples that the fit is made on."""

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

_ROWS = 256  # at a time, so that the layers' values stay in the CPU's cache
_FEWEST = 64  # the moments of fewer samples would tell much of each


class SharedCriticView(Critic):
    """The shared critic, as one agent uses it. `fit_of` finds it in a shared state."""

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
        random = Stream.MINIBATCHES.generator(self._seed, self._agent, shared.iteration)
        states = self._features.expanded(batch.observations)
        return Targets(states, self._learning.thinning or 1, random, adjustments.code)

    def estimate(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments, targets: "Targets | None"
    ) -> Estimate:
        """Give the batch's advantages, and give the targets their λ-returns."""
        assert targets is not None
        learning = self._learning
        offset = adjustments.offset
        fit = self._fit_of(shared)
        converted = replace(batch, rewards=batch.rewards / adjustments.unit)
        scale = fit.state.scale.begun(converted, learning.gamma)

        states = np.concatenate([targets.states, self._features.expanded(batch.final_observations)])
        outputs = _outputs(targets.layers(fit), fit.mlp.activation, states)
        values, final_values = np.split(scale.unscaled(outputs), [len(batch)])
        estimates = advantages(converted, values + offset, final_values + offset, learning)

        # The policy learns from the true rewards, and the critic from those with no glitch.
        errors = estimates
        clipped = scale.without_glitches(converted, offset)
        if clipped is not converted:
            errors = advantages(clipped, values + offset, final_values + offset, learning)
        targets.returns = scale.bounded(values + errors)

        # Advantages are linear in the values, so values of 1 with no rewards show the slope.
        unpaid = replace(batch, rewards=np.zeros(len(batch)))
        raised = advantages(unpaid, np.ones(len(values)), np.ones(len(final_values)), learning)
        return Estimate(batch, estimates, slope=-float(raised.mean()))


def _activations(layers: list[Layer], activation: str, states: Array) -> list[Array]:
    """What each layer gets, and the outputs."""
    values = [states]
    for weights, bias in layers[:-1]:
        values.append(values[-1] @ weights)
        activate(values[-1], bias, activation == "relu")
    return [*values, values[-1] @ layers[-1].weights[:, 0] + layers[-1].bias]


def _outputs(layers: list[Layer], activation: str, states: Array) -> Array:
    blocks = (states[start : start + _ROWS] for start in range(0, len(states), _ROWS))
    return np.concatenate([_activations(layers, activation, block)[-1] for block in blocks])


class Linearised(NamedTuple):
    inputs: list[Array]  # of each layer, with a column of ones for its bias
    slopes: list[Array]  # the derivative of the value at each layer's outputs
    outputs: Array


class Targets:
    """One agent's states and their λ-returns, to which the shared critic is fitted."""

    def __init__(
        self, states: Array, thinning: int, random: np.random.Generator, code: Array | None = None
    ) -> None:
        """`code` is what the agent adds to the critic's weights, if anything."""
        self.states, self.returns = states, np.empty(0)
        self._code = code
        # Each round of the fit draws its own samples, and twice as many as the policy's curvature.
        self.rows: list[Array | slice] = [slice(None)] * ROUNDS
        if (count := max(2 * len(states) // thinning, _FEWEST)) < len(states):
            self.rows = [thinned(len(states), count, random) for _ in range(ROUNDS)]
        self._last: tuple[object, Linearised] | None = None

    def layers(self, fit: Fit) -> list[Layer]:
        """The critic as this agent has it."""
        if self._code is None or not self._code.size or not fit.state.scale.scale:
            return fit.layers
        code = self._code.copy()
        # A code's last layer is in units of reward, so that it holds as the values' scale moves.
        fit.mlp.matrices(code)[-1] /= fit.state.scale.scale
        return fit.mlp.unflatten(fit.state.parameters + code)

    def at(self, fit: Fit) -> Linearised:
        if self._last is None or self._last[0] is not fit.layers:
            layers = self.layers(fit)
            states = self.states[self.rows[fit.round]]
            *inputs, last = _activations(layers, fit.mlp.activation, states)
            slopes = [ones := np.ones((len(last), 1), np.float32)]
            for (weights, _), values in zip(layers[:0:-1], inputs[:0:-1], strict=True):
                single = len(slopes) == 1
                slopes.append(slopes[-1] * weights.T if single else slopes[-1] @ weights.T)
                backpropagate(slopes[-1], values, fit.mlp.activation == "relu")
            inputs = [np.concatenate([it, ones], axis=1) for it in inputs]
            self._last = fit.layers, Linearised(inputs, slopes[::-1], last)
        return self._last[1]

    def residuals(self, fit: Fit) -> Array:
        """In the values' scale. They are zero until there is one."""
        scale, outputs = fit.state.scale, self.at(fit).outputs
        if not scale.scale:
            return np.zeros_like(outputs)
        return np.asarray(scale.scaled(self.returns[self.rows[fit.round]]) - outputs)
