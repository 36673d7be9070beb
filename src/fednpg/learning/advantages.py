"""Generalised advantage estimation (GAE; Schulman et al., 2016), by an own or the shared critic."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array, thinned
from fednpg.collectors.base import Batch
from fednpg.config import Learning
from fednpg.learning.calibration import AdvantageSums, Calibration
from fednpg.learning.shared_critic import ROUNDS, Fit
from fednpg.models.kernels import activate, backpropagate, compiled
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
    shortfall: float  # of the rewards, in that unit
    lever: float = 0.0  # how far the mean advantage falls when the agent's offset rises by one

    @cached_property
    def sums(self) -> AdvantageSums:
        squares = float(self.advantages @ self.advantages)
        return AdvantageSums(self.advantages.sum(), squares, self.shortfall)


def by_shared_critic(
    fit: Fit,
    targets: "Targets",
    features: Features,
    batch: Batch,
    calibration: Calibration,
    learning: Learning,
) -> tuple[Array, float]:
    """The advantages, and their `lever`. It also gives the targets their returns."""
    paid = batch._replace(rewards=batch.rewards / calibration.unit)
    scale = fit.state.scale.begun(paid, learning.gamma)
    states = np.concatenate([targets.states, features.expanded(batch.final_observations)])
    values, final_values = np.split(scale.unscaled(_outputs(fit, states)), [len(targets.states)])
    offset = calibration.offset
    estimates = errors = advantages(paid, values + offset, final_values + offset, learning)
    if (clipped := scale.without_glitches(paid, offset)) is not paid:
        errors = advantages(clipped, values + offset, final_values + offset, learning)
    unpaid = batch._replace(rewards=np.zeros(len(values)))
    raised = advantages(unpaid, np.ones(len(values)), np.ones(len(final_values)), learning)
    targets.returns = scale.bounded(values + errors)
    return estimates, -float(raised.mean())


def _activations(fit: Fit, states: Array) -> list[Array]:
    """What each layer gets, and the outputs."""
    values, relu = [states], fit.mlp.activation == "relu"
    for weights, bias in fit.layers[:-1]:
        values.append(values[-1] @ weights)
        activate(values[-1], bias, relu)
    return [*values, values[-1] @ fit.layers[-1].weights[:, 0] + fit.layers[-1].bias]


def _outputs(fit: Fit, states: Array) -> Array:
    starts = range(0, len(states), _ROWS)
    return np.concatenate([_activations(fit, states[at : at + _ROWS])[-1] for at in starts])


class Linearised(NamedTuple):
    inputs: list[Array]  # of each layer, with a column of ones for its bias
    slopes: list[Array]  # the derivative of the value at each layer's outputs
    outputs: Array


class Targets:
    """One agent's states and their λ-returns, to which the shared critic is fitted."""

    def __init__(self, states: Array, thinning: int, random: np.random.Generator) -> None:
        self.states, self.returns = states, np.empty(0)
        # Each round of the fit draws its own samples, and twice as many as the policy's curvature.
        self.rows: list[Array | slice] = [slice(None)] * ROUNDS
        if (count := max(2 * len(states) // thinning, _FEWEST)) < len(states):
            self.rows = [thinned(len(states), count, random) for _ in range(ROUNDS)]
        self._last: tuple[object, Linearised] | None = None

    def at(self, fit: Fit) -> Linearised:
        if self._last is None or self._last[0] is not fit.layers:
            *inputs, last = _activations(fit, self.states[self.rows[fit.round]])
            slopes = [ones := np.ones((len(last), 1), np.float32)]
            for (weights, _), values in zip(fit.layers[:0:-1], inputs[:0:-1], strict=True):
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
