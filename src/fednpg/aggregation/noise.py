"""Differential privacy for a sum over episodes. OpenDP draws the noise, and does the accounting.

An episode's term is cut to a norm of 1 and rounded to integers. The sum then gets the discrete
Gaussian of Canonne, Kamath and Steinke (2020), from the system's entropy and never from a seed.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import require

DELTA = 1e-5
SENSITIVITY = 2**16  # the norm of one episode's integers, at most


def layout(length: int) -> Layout[Array]:
    """Exact, since masks would fit a vector's grid to its size, and so give that away."""
    return Layout(np.asarray, (Slot(length, 64),))


def rounded(term: Array) -> Array:
    """Towards zero, so that rounding adds nothing to the norm."""
    term = np.where(np.isfinite(term), term, 0.0).clip(-1, 1)
    norm = max(1.0, float(np.linalg.norm(term)))
    return np.asarray(term * (SENSITIVITY * (1 - 1e-9) / norm), np.int64)


def honest(learning: Learning, summed: int) -> int:
    """How many of so many agents in one sum are relied on for its noise."""
    return max(1, min(summed, learning.honest or summed - 1))


def released(terms: Iterable[Array], learning: Learning, summed: int) -> Array:
    """The sum of some episodes' terms, with this agent's part of the noise."""
    assert learning.epsilon
    total = sum(map(rounded, terms))
    scale = SENSITIVITY * multiplier(learning.epsilon) / math.sqrt(honest(learning, summed))
    return np.array(_gaussian(scale)(np.asarray(total).tolist()), float)


def deviation(learning: Learning, agents: int) -> float:
    """Of the noise in each entry of the total of so many agents, in units of the sensitivity."""
    assert learning.epsilon
    shares = honest(learning, agents if learning.secure else 1)
    return multiplier(learning.epsilon) * math.sqrt(agents / shares)


@cache
def multiplier(epsilon: float) -> float:
    """The least standard deviation for this ε, in units of the sensitivity."""
    dp = _opendp()

    def accounted(scale: float) -> Any:
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(_gaussian.__wrapped__(scale)), DELTA)

    bounds = SENSITIVITY * 0.7 / math.sqrt(epsilon), SENSITIVITY * (10 / epsilon + 10)
    scale = dp.binary_search_param(accounted, float(SENSITIVITY), (epsilon, DELTA), bounds)
    return float(scale) / SENSITIVITY


@cache
def _gaussian(scale: float) -> Any:
    dp = _opendp()
    integers = dp.vector_domain(dp.atom_domain(T="i64"))
    return dp.m.make_gaussian(integers, dp.l2_distance(T="f64"), scale)


def _opendp() -> Any:
    dp = require("opendp.prelude", "privacy")
    dp.enable_features("contrib")
    return dp
