"""Numba kernels: the actions of a policy whose model is an MLP, and its activations."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

import numpy as np
from numba import njit

from fednpg.arrays import Array

Function = TypeVar("Function", bound=Callable[..., object])


def compiled(function: Function) -> Function:
    """Compile with Numba, and cache on disk unless the install and the home are both read-only."""
    kernel = njit(error_model="numpy")(function)
    with suppress(RuntimeError):
        kernel.enable_caching()
    return cast(Function, kernel)


F = np.float32  # a bare literal would make Numba compute in float64


@njit(inline="always", error_model="numpy")
def _tanh(x: np.float32) -> np.float32:
    """Return tanh to 1e-6, in arithmetic that vectorises: a Padé form at x/4, doubled twice."""
    x = min(max(x, F(-9)), F(9)) * F(0.25)
    s = x * x
    t = x * (F(135135) + s * (F(17325) + s * (F(378) + s)))
    t /= F(135135) + s * (F(62370) + s * (F(3150) + s * F(28)))
    t = (t + t) / (F(1) + t * t)
    return (t + t) / (F(1) + t * t)


@njit(inline="always", error_model="numpy")
def _affine(values: Array, layer: Array, sums: Array) -> None:
    """Fill `sums` with a layer's outputs, before its activation.

    It takes four inputs at a time, so that a sum is read and written less often.
    """
    inputs, outputs = len(values), len(sums)
    rows = layer.reshape(inputs + 1, outputs)
    for j in range(outputs):
        sums[j] = rows[inputs, j]
    whole = inputs - inputs % 4
    for i in range(0, whole, 4):
        a, b, c, d = values[i], values[i + 1], values[i + 2], values[i + 3]
        for j in range(outputs):
            sums[j] += (a * rows[i, j] + b * rows[i + 1, j]) + (
                c * rows[i + 2, j] + d * rows[i + 3, j]
            )
    for i in range(whole, inputs):
        value = values[i]
        for j in range(outputs):
            sums[j] += value * rows[i, j]


@compiled
def act(
    first: int,
    stop: int,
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
    """Fill the rows from `first` to `stop` of `choices` and `actions`, from those observations.

    Return whether every observation was finite. `normaliser` has the rows mean and scale, and
    `action_map` the rows centre, scale, low and high.
    """
    buffers = np.empty((2, widths.max()), F)  # each layer reads one row, and writes the other
    finite = True
    draws = choices.shape[1] - len(groups)
    for step in range(first, stop):
        # 1. Normalise the observation.
        values = buffers[0, : widths[0]]
        for i in range(widths[0]):
            finite &= np.isfinite(observations[step, i])
            scaled = (observations[step, i] - normaliser[0, i]) / normaliser[1, i]
            values[i] = min(max(scaled, -clip), clip)

        # 2. Apply the layers.
        start = 0
        for depth in range(1, len(widths)):
            inputs, outputs = widths[depth - 1], widths[depth]
            layer = parameters[start : start + (inputs + 1) * outputs]
            start += layer.size
            sums = buffers[depth % 2, :outputs]
            _affine(values, layer, sums)
            is_last = depth == len(widths) - 1
            takes_tanh = squash if is_last else not relu
            if takes_tanh:
                for j in range(draws if is_last else outputs):  # logits are never squashed
                    sums[j] = _tanh(sums[j])
            elif not is_last:
                for j in range(outputs):
                    sums[j] = max(sums[j], F(0))
            values = sums

        # 3. Add the noise, pick the best option of each group, and map the choices to actions.
        for j in range(len(values)):
            values[j] += noise[step, j]
        start = draws
        for j in range(choices.shape[1]):
            if j >= draws:
                best = 0
                for k in range(groups[j - draws]):
                    if values[start + k] > values[start + best]:
                        best = k
                choices[step, j] = best
                start += groups[j - draws]
            else:
                choices[step, j] = values[j]
            action = action_map[0, j] + action_map[1, j] * choices[step, j]
            actions[step, j] = min(max(action, action_map[2, j]), action_map[3, j])
    return finite


@compiled
def activate(sums: Array, bias: Array, relu: bool) -> None:
    """Add the bias to each row of `sums`, and apply the activation, in place."""
    for row in range(len(sums)):
        values = sums[row]
        if relu:
            for j in range(len(values)):
                values[j] = max(values[j] + bias[j], F(0))
        else:
            for j in range(len(values)):
                values[j] = _tanh(values[j] + bias[j])


@compiled
def backpropagate(slopes: Array, activations: Array, relu: bool) -> None:
    """Turn a derivative after an activation into the one before it, in place."""
    flat = slopes.reshape(-1)
    values = activations.reshape(-1)
    if relu:
        for i in range(len(flat)):
            flat[i] = flat[i] if values[i] > 0 else F(0)
    else:
        for i in range(len(flat)):
            flat[i] *= F(1) - values[i] * values[i]
