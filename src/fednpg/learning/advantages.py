"""Generalised advantage estimation (GAE; Schulman et al., 2016), by an own or the shared critic."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array, thinned
from fednpg.collectors.base import Batch
from fednpg.config import Learning
from fednpg.learning.calibration import AdvantageSums
from fednpg.learning.shared_critic import ROUNDS, Fit
from fednpg.models.kernels import activate, backpropagate, compiled
from fednpg.models.mlp import Layer
from fednpg.policy.features import Features


def advantages(batch: Batch, values: Array, final_values: Array, learning: Learning) -> Array:
    """Â_t = δ_t + γλ Â_{t+1}, with δ_t = r_t + γ V(s_{t+1}) − V(s_t).

    The trace stops at every end. V(s_{t+1}) is 0 after a terminal step, and the value of the final
    observation after a time limit. A step that was taken under an earlier policy has its Â_t
    multiplied by its truncated importance weight, as in V-trace (Espeholt et al., 2018).
    """
    gamma, lam = learning.gamma, learning.gae_lambda
    assert gamma is not None  # a run chooses both before it starts
    assert lam is not None
    following = np.zeros(len(values))
    following[batch.truncations] = final_values
    rewards, ends = batch.rewards.astype(float), batch.ends.copy()
    return _traces(
        rewards, values.astype(float), following, ends, batch.importance.copy(), gamma, lam
    )


def trace_shares(batch: Batch, learning: Learning) -> Array | None:
    """How much of each step's trace the importance weights leave. None if the batch has none."""
    if not len(batch.ratios):
        return None
    paid = batch._replace(rewards=np.ones(len(batch.rewards)))
    values, final_values = np.zeros(len(batch.rewards)), np.zeros(len(batch.truncations))
    weighted = advantages(paid, values, final_values, learning)
    whole = advantages(paid._replace(ratios=np.zeros(0)), values, final_values, learning)
    return np.asarray(weighted / whole)


@compiled
def _traces(
    rewards: Array,
    values: Array,
    following: Array,
    ends: Array,
    ratios: Array,
    gamma: float,
    lam: float,
) -> Array:
    """`following` is the value after each end."""
    traces, trace, after = np.empty(len(rewards)), 0.0, 0.0
    for step in range(len(rewards) - 1, -1, -1):
        if ends[step]:
            trace, after = 0.0, following[step]
        trace = ratios[step] * (rewards[step] + gamma * after - values[step] + gamma * lam * trace)
        traces[step], after = trace, values[step]
    return traces


_ROWS = 256  # at a time, so that the layers' values stay in the CPU's cache
_FEWEST = 64  # the moments of fewer samples would tell much of each


@dataclass(frozen=True)
class Estimate:
    batch: Batch  # normalised
    advantages: Array  # in the federation's unit of reward
    slope: float = 0.0  # how far the mean advantage falls when the agent's offset rises by one

    @cached_property
    def sums(self) -> AdvantageSums:
        squares = float(self.advantages @ self.advantages)
        return AdvantageSums(self.advantages.sum(), squares)


def by_shared_critic(
    fit: Fit,
    targets: "Targets",
    features: Features,
    batch: Batch,
    offset: float,
    learning: Learning,
) -> tuple[Array, float]:
    """The advantages, and their `slope`. It also gives the targets their returns.

    The batch's rewards are in the federation's unit, and `offset` is added to each value.
    """
    scale = fit.state.scale.begun(batch, learning.gamma)
    states = np.concatenate([targets.states, features.expanded(batch.final_observations)])
    outputs = _outputs(targets.layers(fit), fit.mlp.activation, states)
    values, final_values = np.split(scale.unscaled(outputs), [len(targets.states)])
    estimates = errors = advantages(batch, values + offset, final_values + offset, learning)
    if (clipped := scale.without_glitches(batch, offset)) is not batch:
        errors = advantages(clipped, values + offset, final_values + offset, learning)
    unpaid = batch._replace(rewards=np.zeros(len(values)))
    raised = advantages(unpaid, np.ones(len(values)), np.ones(len(final_values)), learning)
    targets.returns = scale.bounded(values + errors)
    return estimates, -float(raised.mean())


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
