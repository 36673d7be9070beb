"""A basis in which the Fisher matrix is nearly diagonal, computed from θ and synthetic states.

Each layer's block is modelled as A ⊗ G (K-FAC: Martens and Grosse, 2015), where A is the second
moment of the layer's inputs and G that of the score at its outputs. The basis is the product of
their eigenvectors, and a coordinate's curvature is the product of two eigenvalues.

Sites must compute the same basis on different CPUs. So all is in float64, and `_eigen` removes the
two jumps of an eigendecomposition: the sign of a vector, and the order of equal eigenvalues.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fednpg.arrays import Array
from fednpg.policy.network import PolicyNetwork

SYNTHETIC_STATES = 512


@dataclass(frozen=True)
class Basis:
    network: PolicyNetwork
    factors: list[tuple[Array, Array]]  # the eigenvectors of A and of G, per layer
    curvature: Array  # per coordinate

    def coordinates(self, vector: Array) -> Array:
        result = vector.astype(float)
        for block, (inner, outer) in zip(self.network.layers(result), self.factors, strict=True):
            block[:] = inner.T @ block @ outer
        return result

    def vector(self, coordinates: Array) -> Array:
        result = coordinates.astype(float)
        for block, (inner, outer) in zip(self.network.layers(result), self.factors, strict=True):
            block[:] = inner @ block @ outer.T
        return result


@dataclass(frozen=True)
class GaussianStates:
    mean: Array
    root: Array  # of the covariance

    @cached_property
    def eigen(self) -> tuple[Array, Array]:
        """Of the first layer's A. It is known exactly, and a sample of a wide one is poor."""
        rows = np.block([[self.root, np.zeros((len(self.mean), 1))], [self.mean, 1.0]])
        return _eigen(rows.T @ rows)


def kronecker_basis(
    network: PolicyNetwork, parameters: Array, model: GaussianStates, random: np.random.Generator
) -> Basis:
    parameters = parameters.astype(float)
    states = model.mean + random.standard_normal((SYNTHETIC_STATES, len(model.mean))) @ model.root
    *inputs, outputs = network.activations(parameters, states)
    scores = _output_scores(network, parameters, outputs, random)
    curvature = np.full(network.size, 2.0)  # the log standard deviations keep this value
    factors = []
    layers = zip(network.layers(parameters), inputs, network.layers(curvature), strict=True)
    for layer, values, block in reversed(list(layers)):
        if values is states:
            inner_values, inner = model.eigen
        else:
            rows = np.column_stack([values, np.ones(len(values))]) / np.sqrt(len(values))
            inner_values, inner = _eigen(rows.T @ rows)
        outer_values, outer = _eigen(scores.T @ scores / len(scores))
        block[:] = np.outer(inner_values, outer_values)
        factors.append((inner, outer))
        if values is not states:
            slopes = 1 - values**2 if network.activation == "tanh" else values > 0
            scores = scores @ layer[:-1].T * slopes
    return Basis(network, factors[::-1], curvature)


def _output_scores(
    network: PolicyNetwork, parameters: Array, outputs: Array, random: np.random.Generator
) -> Array:
    """Random vectors whose covariance is the Fisher matrix at the last layer's outputs."""
    scores = random.standard_normal(outputs.shape)
    if not network.groups:
        scores *= np.exp(-network.log_std(parameters))
        return np.asarray(scores * (1 - np.tanh(outputs) ** 2) if network.squash else scores)
    for span in network.spans:
        odds = np.exp(outputs[:, span] - outputs[:, span].max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        weighted = np.sqrt(chances) * scores[:, span]
        scores[:, span] = weighted - chances * weighted.sum(axis=1, keepdims=True)
    return scores


def _eigen(moment: Array) -> tuple[Array, Array]:
    ramp = np.sqrt(np.arange(2, len(moment) + 2) / len(moment))
    values, vectors = np.linalg.eigh(moment + np.diag(1e-4 * moment.diagonal().mean() * ramp))
    return values, vectors * np.where(ramp @ vectors < 0, -1.0, 1.0)
