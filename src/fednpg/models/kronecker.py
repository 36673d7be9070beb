"""A basis in which an MLP's curvature is nearly diagonal.

Each layer's block is modelled as A ⊗ G (K-FAC: Martens and Grosse, 2015), where A is the second
moment of the layer's inputs and G that of a derivative at its outputs. The basis is the product of
their eigenvectors, and a coordinate's curvature is the product of two eigenvalues.

Sites must compute the same basis on different CPUs. So all is in float64, and `Spectrum.of` removes
the two jumps of an eigendecomposition: the sign of a vector, and the order of equal eigenvalues.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.config import MAX_KRONECKER_WIDTH
from fednpg.errors import InputError
from fednpg.models.mlp import MLP


def check_width(user: str, mlp: MLP) -> None:
    if max(mlp.widths) > MAX_KRONECKER_WIDTH:
        raise InputError(
            f"{user} takes layers up to {MAX_KRONECKER_WIDTH:,} wide, not {mlp.widths}"
        )


class Spectrum(NamedTuple):
    values: Array
    vectors: Array

    @classmethod
    def of(cls, moment: Array) -> "Spectrum":
        ramp = np.sqrt(np.arange(2, len(moment) + 2) / len(moment))
        values, vectors = np.linalg.eigh(moment + np.diag(1e-4 * moment.diagonal().mean() * ramp))
        return cls(values, vectors * np.where(ramp @ vectors < 0, -1.0, 1.0))


@dataclass(frozen=True)
class Basis:
    """Whatever follows the layers in a vector keeps its own coordinates."""

    mlp: MLP
    factors: Sequence[tuple[Spectrum, Spectrum]]  # of A and of G, per layer
    curvature: Array  # per coordinate

    @classmethod
    def of(cls, mlp: MLP, factors: Sequence[tuple[Spectrum, Spectrum]], rest: Array) -> "Basis":
        """`rest` is the curvature of what follows the layers."""
        blocks = [np.outer(inner.values, outer.values).ravel() for inner, outer in factors]
        return cls(mlp, factors, np.concatenate([*blocks, rest]))

    def steepest(self, count: int) -> Array:
        """The coordinates with the highest curvature."""
        threshold = np.partition(self.curvature, -count)[-count]
        above, level = (
            np.flatnonzero(test(self.curvature, threshold)) for test in (np.greater, np.equal)
        )
        return np.asarray(np.r_[above, level][:count])

    def coordinates(self, vector: Array) -> Array:
        result = vector.astype(float)
        for block, (inner, outer) in zip(self.mlp.matrices(result), self.factors, strict=True):
            block[:] = inner.vectors.T @ block @ outer.vectors
        return result

    def vector(self, coordinates: Array) -> Array:
        result = coordinates.astype(float)
        for block, (inner, outer) in zip(self.mlp.matrices(result), self.factors, strict=True):
            block[:] = inner.vectors @ block @ outer.vectors.T
        return result
