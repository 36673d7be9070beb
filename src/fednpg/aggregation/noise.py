"""Differential privacy for a sum over episodes. OpenDP draws the noise, and does the accounting.

An episode's term is cut to a norm of 1 and rounded to integers. The sum then gets the discrete
Gaussian of Canonne, Kamath and Steinke (2020), from the system's entropy and never from a seed.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from fednpg.aggregation.base import Outgoing, Stage
from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import require

DELTA = 1e-5
SENSITIVITY = 2**16  # The integers of one episode have at most this norm.
_HONEST_DEVIATIONS = 10  # No honest mean lies further out than this much noise can take it.


class Clip(Stage):
    """The stage that turns a term with a row for each episode into the sum of the clipped rows."""

    def send(self, term: Outgoing) -> Outgoing:
        return replace(term, arrays=[clipped_sum(rows) for rows in term.arrays])


@dataclass(frozen=True)
class Noise(Stage):
    """The stage that adds an agent's part of the noise to its clipped sum."""

    learning: Learning

    def send(self, term: Outgoing) -> Outgoing:
        arrays = [noised(total, self.learning, term.summed) for total in term.arrays]
        return replace(term, arrays=arrays)


def layout(length: int) -> Layout[Array]:
    """Give the layout of a noised sum of `length` numbers.

    It is exact, since masks would fit a vector's grid to its size, and so give that away.
    """
    return Layout(np.asarray, (Slot(length, 64),))


def clipped_sum(rows: Array) -> Array:
    """Cut each episode's row to a norm of 1, scale it by `SENSITIVITY`, and sum it as integers."""
    rows = np.where(np.isfinite(rows), rows, 0.0).clip(-1, 1)
    norms = np.maximum(1.0, np.linalg.norm(rows, axis=1, keepdims=True))
    scaled = rows * (SENSITIVITY * (1 - 1e-9) / norms)
    # The cast rounds towards zero, so that rounding adds to no norm.
    return np.asarray(scaled.astype(np.int64).sum(axis=0))


def honest(learning: Learning, summed: int) -> int:
    """Say how many of the `summed` agents in one sum are relied on for its noise."""
    relied_on = learning.honest or summed - 1
    return max(1, min(summed, relied_on))


def noised(total: Array, learning: Learning, summed: int) -> Array:
    """Add one agent's part of the noise to its clipped sum, for a sum over `summed` agents."""
    assert learning.epsilon
    scale = SENSITIVITY * multiplier(learning.epsilon) / math.sqrt(honest(learning, summed))
    mechanism = _gaussian(scale)
    return np.array(mechanism(total.tolist()), float)


def deviation(learning: Learning, agents: int) -> float:
    """Give the noise's standard deviation in a total of so many agents, over the sensitivity."""
    assert learning.epsilon
    shares = honest(learning, agents if learning.secure else 1)
    return multiplier(learning.epsilon) * math.sqrt(agents / shares)


def mean_of(total: Array, learning: Learning, agents: int) -> tuple[Array, float]:
    """Give the mean of the episodes' rows in so many agents' total, and its noise's deviation."""
    episodes = agents * (learning.episodes or 0)
    mean = total / (SENSITIVITY * episodes)
    noise = deviation(learning, agents) / episodes
    bound = 1 + _HONEST_DEVIATIONS * noise
    return mean.clip(-bound, bound), noise


@cache
def multiplier(epsilon: float) -> float:
    """Find the least standard deviation that gives this ε, in units of the sensitivity."""
    dp = _opendp()

    def accounted(scale: float) -> Any:
        mechanism = _gaussian.__wrapped__(scale)  # The search's scales stay out of the cache.
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(mechanism), DELTA)

    lowest = SENSITIVITY * 0.7 / math.sqrt(epsilon)
    highest = SENSITIVITY * (10 / epsilon + 10)
    scale = dp.binary_search_param(
        accounted, float(SENSITIVITY), (epsilon, DELTA), (lowest, highest)
    )
    return float(scale) / SENSITIVITY


@cache
def _gaussian(scale: float) -> Any:
    """Make OpenDP's mechanism that adds a discrete Gaussian of this scale to integers."""
    dp = _opendp()
    integers = dp.vector_domain(dp.atom_domain(T="i64"))
    return dp.m.make_gaussian(integers, dp.l2_distance(T="f64"), scale)


def _opendp() -> Any:
    dp = require("opendp.prelude", "privacy")
    dp.enable_features("contrib")
    return dp
