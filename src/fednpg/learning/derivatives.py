"""The derivatives of a policy whose model is an MLP, in NumPy: its gradient, and a Fisher model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.models.kronecker import Basis, Spectrum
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


SYNTHETIC_STATES = 512


@dataclass(frozen=True)
class GaussianStates:
    mean: Array
    root: Array  # of the covariance

    def drawn(self, random: np.random.Generator) -> Array:
        return self.mean + random.standard_normal((SYNTHETIC_STATES, len(self.mean))) @ self.root

    @cached_property
    def spectrum(self) -> Spectrum:
        """Of the first layer's A. It is known exactly, and a sample of a wide one is poor."""
        rows = np.block([[self.root, np.zeros((len(self.mean), 1))], [self.mean, 1.0]])
        return Spectrum.of(rows.T @ rows)


def kronecker_basis(
    network: PolicyNetwork, parameters: Array, model: GaussianStates, random: np.random.Generator
) -> Basis:
    mlp, parameters = network.mlp("a Kronecker model"), parameters.astype(float)
    layers = mlp.unflatten(parameters)
    *inputs, outputs = mlp.activations(layers, model.drawn(random))
    scores = mlp.backward(layers, inputs, _output_scores(network, parameters, outputs, random))
    rows = (np.column_stack([it, np.ones(len(it))]) / np.sqrt(len(it)) for it in inputs[1:])
    inner = [model.spectrum, *(Spectrum.of(it.T @ it) for it in rows)]
    outer = [Spectrum.of(it.T @ it / len(it)) for it in scores]
    # The Fisher information of a log standard deviation is 2.
    return Basis.of(
        mlp, list(zip(inner, outer, strict=True)), np.full(network.size - mlp.size, 2.0)
    )


def _output_scores(
    network: PolicyNetwork, parameters: Array, outputs: Array, random: np.random.Generator
) -> Array:
    """Random vectors whose covariance is the Fisher matrix at the last layer's outputs."""
    scores = random.standard_normal(outputs.shape)
    draws = scores[:, : network.draws]
    draws *= np.exp(-network.log_std(parameters))
    if network.squash:
        draws *= 1 - np.tanh(outputs[:, : network.draws]) ** 2
    for span in network.spans:
        odds = np.exp(outputs[:, span] - outputs[:, span].max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        weighted = np.sqrt(chances) * scores[:, span]
        scores[:, span] = weighted - chances * weighted.sum(axis=1, keepdims=True)
    return scores
