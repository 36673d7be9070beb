"""How much each agent's term may count, so that no minority can move a mean far.

A term counts in full within a radius of the median, and beyond it ever less. The radius follows
from the terms themselves. Every array has a row for each agent.
"""

import numpy as np

from fednpg.arrays import Array

VECTOR_RADIUS = 2.0  # times the median distance; long vectors' distances hardly differ
NUMBER_RADIUS = 4.0  # times the median distance, which is 2.7 deviations of a Gaussian
ALIKE = 0.1  # of the median distance between two vectors; sampling noise keeps honest ones apart


def vector_weights(rows: Array) -> Array:
    """For entries that share a scale."""
    centre = np.median(rows, axis=0)
    distances = np.linalg.norm(rows - centre, axis=1)
    return _within(distances, max(VECTOR_RADIUS * np.median(distances), np.linalg.norm(centre)))


def number_weights(rows: Array, least: Array | float = 0.0) -> Array:
    """For entries that each have their own scale. `least` is a floor on each one's radius."""
    centre = np.median(rows, axis=0)
    gaps = np.abs(rows - centre)
    radii = np.maximum(np.maximum(NUMBER_RADIUS * np.median(gaps, axis=0), np.abs(centre)), least)
    absurd = gaps > 1e9 * radii  # which also holds for any gap where the rest agree exactly
    ratios = np.where(absurd, np.inf, np.where(absurd, 0, gaps) / np.where(radii > 0, radii, 1))
    return _within(np.sqrt(np.mean(ratios**2, axis=1)), 1.0)


def copies(rows: Array) -> Array:
    """How many agents sent each agent's vector, or next to that."""
    centred = rows - np.median(rows, axis=0)
    products = centred @ centred.T
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    typical = np.median(squares[np.triu_indices(len(rows), 1)])
    rounding = 1e-12 * products.diagonal()
    near = squares + rounding < ALIKE**2 * typical
    return np.asarray(np.maximum(near.sum(axis=1), 1))


def agreement(rows: Array, weights: Array) -> Array:
    """The cosine between each vector and the weighted sum of the others' directions."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    directions = rows / np.where(lengths > 0, lengths, 1)
    others = weights @ directions - weights[:, None] * directions
    sizes = np.linalg.norm(others, axis=1)
    return np.asarray(np.einsum("ij,ij->i", directions, others) / np.where(sizes > 0, sizes, 1))


def _within(distances: Array, radius: float | np.floating) -> Array:
    """Squared, so that a term far out counts for less than one at the radius."""
    beyond = distances > radius
    return np.asarray(np.where(beyond, radius / np.where(beyond, distances, 1), 1) ** 2)
