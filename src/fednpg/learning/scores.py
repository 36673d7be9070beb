"""The policy gradient of one episode, in NumPy, so that no length of episode needs compiling."""

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Batch
from fednpg.policy.network import PolicyNetwork


def gradient(network: PolicyNetwork, parameters: Array, batch: Batch, advantages: Array) -> Array:
    """Σ ∇ log π(a | s) · Â over a normalised batch, for an MLP."""
    mlp, draws, result = network.mlp("a gradient in NumPy"), network.draws, np.empty(network.size)
    layers = mlp.unflatten(parameters)
    *inputs, outputs = mlp.activations(layers, batch.observations)
    scores, precision = np.empty_like(outputs), np.exp(-network.log_std(parameters))
    mean = np.tanh(outputs[:, :draws]) if network.squash else outputs[:, :draws]
    standard = (batch.choices[:, :draws] - mean) * precision
    scores[:, :draws] = standard * precision * (1 - mean**2 if network.squash else 1)
    network.log_std(result)[:] = advantages @ (standard**2 - 1)
    if batch.legal.size:
        network.forbid(outputs, batch.legal)
    for picked, span in zip(batch.choices[:, draws:].T, network.spans, strict=True):
        odds = np.exp(outputs[:, span] - outputs[:, span].max(axis=1, keepdims=True))
        chosen = picked[:, None] == np.arange(odds.shape[1])
        scores[:, span] = chosen - odds / odds.sum(axis=1, keepdims=True)
    slopes = mlp.backward(layers, inputs, scores * advantages[:, None].astype(scores.dtype))
    for block, values, slope in zip(mlp.matrices(result), inputs, slopes, strict=True):
        block[:-1], block[-1] = values.T @ slope, slope.sum(axis=0)
    return result
