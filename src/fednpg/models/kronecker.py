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

_TIE_BREAK = 1e-4  # as a share of the mean eigenvalue


def check_width(user: str, mlp: MLP) -> None:
    """Raise `InputError` if a layer is too wide for a basis. `user` names who needs one."""
    if max(mlp.widths) > MAX_KRONECKER_WIDTH:
        raise InputError(
            f"{user} takes layers up to {MAX_KRONECKER_WIDTH:,} wide, not {mlp.widths}"
        )


class Spectrum(NamedTuple):
    """The eigenvalues of a second moment, and its eigenvectors as columns."""

    values: Array
    vectors: Array

    @classmethod
    def of(cls, moment: Array) -> "Spectrum":
        """Decompose a symmetric matrix, so that a tiny change in it changes the result little."""
        # A ramp on the diagonal parts equal eigenvalues, and each vector is turned to face it.
        ramp = np.sqrt(np.arange(2, len(moment) + 2) / len(moment))
        tie_break = np.diag(_TIE_BREAK * moment.diagonal().mean() * ramp)
        values, vectors = np.linalg.eigh(moment + tie_break)
        signs = np.where(ramp @ vectors < 0, -1.0, 1.0)
        return cls(values=values, vectors=vectors * signs)


@dataclass(frozen=True)
class Basis:
    """The Kronecker basis of an MLP's weights.

    Whatever follows the layers in a vector, such as log σ, keeps its own coordinates.
    """

    mlp: MLP
    factors: Sequence[tuple[Spectrum, Spectrum]]  # of A and of G, per layer
    curvature: Array  # per coordinate

    @classmethod
    def of(cls, mlp: MLP, factors: Sequence[tuple[Spectrum, Spectrum]], rest: Array) -> "Basis":
        """Build the basis from each layer's factors. `rest` is the curvature of what follows."""
        blocks = [np.outer(inner.values, outer.values).ravel() for inner, outer in factors]
        return cls(mlp=mlp, factors=factors, curvature=np.concatenate([*blocks, rest]))

    def steepest(self, count: int) -> Array:
        """Return the `count` coordinates with the highest curvature. Ties go to the first."""
        threshold = np.partition(self.curvature, -count)[-count]
        above = np.flatnonzero(self.curvature > threshold)
        tied = np.flatnonzero(self.curvature == threshold)
        return np.concatenate([above, tied])[:count]

    def coordinates(self, vector: Array) -> Array:
        """Return the coordinates of a vector of parameters in this basis."""
        result = vector.astype(float)
        for block, (inner, outer) in zip(self.mlp.matrices(result), self.factors, strict=True):
            block[:] = inner.vectors.T @ block @ outer.vectors
        return result

    def vector(self, coordinates: Array) -> Array:
        """Return the vector of parameters that has these coordinates."""
        result = coordinates.astype(float)
        for block, (inner, outer) in zip(self.mlp.matrices(result), self.factors, strict=True):
            block[:] = inner.vectors @ block @ outer.vectors.T
        return result
