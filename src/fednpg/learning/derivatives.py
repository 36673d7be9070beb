"""The derivatives of a policy whose model is an MLP, in NumPy.

They are its policy gradient, and a Kronecker-factored model of its Fisher matrix (K-FAC: Martens
and Grosse, 2015). A *score* is a derivative of log π(a | s).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.models.kronecker import Basis, Spectrum
from fednpg.policy.network import PolicyNetwork

SYNTHETIC_STATES = 512  # So many states are drawn for a model of the Fisher matrix.


def gradient(network: PolicyNetwork, parameters: Array, batch: Batch, advantages: Array) -> Array:
    """Compute Σ_t Â_t ∇ log π(a_t | s_t) over a batch whose observations are normalised."""
    mlp = network.mlp("a gradient in NumPy")
    layers = mlp.unflatten(parameters)
    *inputs, outputs = mlp.activations(layers, batch.observations)
    output_scores, log_std_scores = _scores_of_choices(network, parameters, outputs, batch)

    result = np.empty(network.size)
    network.log_std(result)[:] = advantages @ log_std_scores
    weighted = output_scores * advantages[:, None].astype(output_scores.dtype)
    slopes = mlp.backward(layers, inputs, weighted)
    for block, rows, slope in zip(mlp.matrices(result), inputs, slopes, strict=True):
        block[:-1] = rows.T @ slope
        block[-1] = slope.sum(axis=0)  # The last row is the bias.
    return result


def _scores_of_choices(
    network: PolicyNetwork, parameters: Array, outputs: Array, batch: Batch
) -> tuple[Array, Array]:
    """Give the scores of each step's action: by the last layer's outputs, and by log σ.

    The logits of illegal options are overwritten in `outputs`.
    """
    draws = network.draws
    scores = np.empty_like(outputs)

    # With z = (a − μ) / σ, a Gaussian draw has the score z / σ by μ, and z² − 1 by log σ.
    inverse_std = np.exp(-network.log_std(parameters))
    mean = np.tanh(outputs[:, :draws]) if network.squash else outputs[:, :draws]
    mean_slope = 1 - mean**2 if network.squash else 1
    standardised = (batch.choices[:, :draws] - mean) * inverse_std
    scores[:, :draws] = standardised * inverse_std * mean_slope

    # A pick's score by its group's logits is its one-hot vector, less the probabilities.
    if batch.legal.size:
        network.forbid(outputs, batch.legal)
    for picks, span in zip(batch.choices[:, draws:].T, network.spans, strict=True):
        probabilities = _softmax(outputs[:, span])
        one_hot = picks[:, None] == np.arange(probabilities.shape[1])
        scores[:, span] = one_hot - probabilities

    return scores, standardised**2 - 1


@dataclass(frozen=True)
class GaussianStates:
    """A Gaussian model of the states, whose covariance is `root.T @ root`."""

    mean: Array
    root: Array

    def drawn(self, random: np.random.Generator) -> Array:
        """Draw `SYNTHETIC_STATES` states, as rows."""
        noise = random.standard_normal((SYNTHETIC_STATES, len(self.mean)))
        return self.mean + noise @ self.root

    @cached_property
    def spectrum(self) -> Spectrum:
        """The spectrum of the second moment of the first layer's inputs, with a 1 for its bias.

        It is computed exactly, because a sample gives a poor one where the states are wide.
        """
        zeros = np.zeros((len(self.mean), 1))
        rows = np.block([[self.root, zeros], [self.mean, 1.0]])
        return Spectrum.of(rows.T @ rows)


def kronecker_basis(
    network: PolicyNetwork, parameters: Array, model: GaussianStates, random: np.random.Generator
) -> Basis:
    """Find a basis in which the policy's Fisher matrix is nearly diagonal, from no real state.

    Each layer's block is modelled as A ⊗ G. A is the second moment of the layer's inputs, and G is
    that of the scores at its outputs. Both are taken over states that are drawn from `model`.
    """
    mlp = network.mlp("a Kronecker model")
    parameters = parameters.astype(float)
    layers = mlp.unflatten(parameters)
    *inputs, outputs = mlp.activations(layers, model.drawn(random))
    scores = mlp.backward(layers, inputs, _random_scores(network, parameters, outputs, random))

    input_spectra = [model.spectrum]
    for activations in inputs[1:]:
        count = len(activations)
        rows = np.column_stack([activations, np.ones(count)]) / np.sqrt(count)
        input_spectra.append(Spectrum.of(rows.T @ rows))
    score_spectra = [Spectrum.of(rows.T @ rows / len(rows)) for rows in scores]
    factors = list(zip(input_spectra, score_spectra, strict=True))

    # The Fisher information of a log standard deviation is 2.
    log_std_curvature = np.full(network.size - mlp.size, 2.0)
    return Basis.of(mlp, factors, log_std_curvature)


def _random_scores(
    network: PolicyNetwork, parameters: Array, outputs: Array, random: np.random.Generator
) -> Array:
    """Draw for each state a vector whose covariance is the Fisher matrix of the outputs there."""
    draws = network.draws
    scores = random.standard_normal(outputs.shape)

    # The Fisher information of a Gaussian's mean is 1 / σ².
    scores[:, :draws] *= np.exp(-network.log_std(parameters))
    if network.squash:
        scores[:, :draws] *= 1 - np.tanh(outputs[:, :draws]) ** 2

    # The Fisher matrix of a group's logits is diag(p) − ppᵀ.
    for span in network.spans:
        probabilities = _softmax(outputs[:, span])
        weighted = np.sqrt(probabilities) * scores[:, span]
        scores[:, span] = weighted - probabilities * weighted.sum(axis=1, keepdims=True)
    return scores


def _softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
