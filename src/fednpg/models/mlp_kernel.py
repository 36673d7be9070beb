"""One action of a policy whose model is an MLP, as a compiled kernel."""

import numpy as np
from numba import njit

from fednpg.arrays import Array
from fednpg.models.compiling import compiled

F = np.float32


@njit(inline="always", error_model="numpy")
def _tanh(x: np.float32) -> np.float32:
    """tanh to 1e-6, in arithmetic that vectorises: a Padé form at x/4, then two doublings."""
    x = min(max(x, F(-9)), F(9)) * F(0.25)
    s = x * x
    t = x * (F(135135) + s * (F(17325) + s * (F(378) + s)))
    t /= F(135135) + s * (F(62370) + s * (F(3150) + s * F(28)))
    t = (t + t) / (F(1) + t * t)
    return (t + t) / (F(1) + t * t)


@compiled
def act(
    step: int,
    observations: Array,
    normaliser: Array,
    clip: float,
    parameters: Array,
    widths: Array,
    relu: bool,
    squash: bool,
    groups: Array,
    noise: Array,
    action_map: Array,
    choices: Array,
    actions: Array,
) -> bool:
    """Fill row `step` of `choices` and `actions`. False if the observation is not finite.

    `normaliser` has the rows mean and scale, and `action_map` centre, scale, low and high.
    """
    values = np.empty(widths[0], F)
    finite = True
    for i in range(widths[0]):
        finite &= np.isfinite(observations[step, i])
        scaled = (observations[step, i] - normaliser[0, i]) / normaliser[1, i]
        values[i] = min(max(scaled, -clip), clip)

    start = 0
    for depth in range(1, len(widths)):
        inputs, outputs = widths[depth - 1], widths[depth]
        layer = parameters[start : start + (inputs + 1) * outputs].reshape(inputs + 1, outputs)
        start += layer.size
        sums = layer[inputs].copy()
        for i in range(inputs):
            value = values[i]
            if value != 0:
                for j in range(outputs):
                    sums[j] += value * layer[i, j]
        last = depth == len(widths) - 1
        if squash if last else not relu:
            for j in range(outputs):
                sums[j] = _tanh(sums[j])
        elif not last:
            for j in range(outputs):
                sums[j] = max(sums[j], F(0))
        values = sums

    for j in range(len(values)):
        values[j] += noise[step, j]
    start = 0
    for j in range(choices.shape[1]):
        if len(groups):
            best = 0
            for k in range(groups[j]):
                if values[start + k] > values[start + best]:
                    best = k
            choices[step, j] = best
            start += groups[j]
        else:
            choices[step, j] = values[j]
        action = action_map[0, j] + action_map[1, j] * choices[step, j]
        actions[step, j] = min(max(action, action_map[2, j]), action_map[3, j])
    return finite
