"""Array types, and rounding on which every CPU agrees."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Saved = dict[str, Any]  # as a file holds it: nested dicts whose leaves are arrays or numbers


def on_grid(values: Array, bits: int = 10) -> Array:
    """Round float64 results to a grid `bits` binary places below their typical size.

    CPUs differ in the last bits of a float64 result. On this grid they all but always agree.
    """
    typical_size = np.sqrt(np.mean(np.square(values)))
    _, exponent = np.frexp(typical_size)
    spacing = np.ldexp(1.0, exponent - bits)
    rounded = np.rint(values / spacing) * spacing
    return np.asarray(rounded + 0.0, np.float32)  # adding 0.0 turns -0.0 into 0.0


def symmetric(triangle: Array, lower: Array) -> Array:
    """Return the symmetric float64 matrix that has `triangle` where the mask `lower` is true."""
    matrix = np.empty(lower.shape)
    matrix[lower] = triangle
    matrix.T[lower] = triangle
    return matrix


def thinned(length: int, count: int, random: np.random.Generator) -> Array:
    """Draw `count` indices below `length`, one from each of `count` equal stretches."""
    positions = np.arange(count) + random.random(count)
    return np.asarray(positions * (length / count), int)
