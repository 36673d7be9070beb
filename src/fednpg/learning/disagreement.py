"""Seeing, without `--personal`, that an agent's gradients keep pulling away from the others'.

It changes no step. The agent only says so, once.
"""

import math
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.learning.personal import leftover
from fednpg.learning.surrogate import Surrogate

WATCH_EVERY = 2  # iterations, since it can cost a gradient and a Fisher product
_PULL_FADE, _PULL_SIGMAS = 0.98, 3.0
# The sum must also be so many times as long as noise would make it. The bar rises, since once
# learning slows, the common steps leave a lasting gradient even to agents that are alike.
# Those of fednpg-lean do so from the start, as they keep to a subspace.
_EARLY, _EARLY_LENGTH, _LATER_LENGTH = 60, 1.6, 4.0
PULL_NOTICE = (
    "its gradients keep pulling away from the other agents', so one policy may not suit them all; "
    "with --personal, each agent keeps a part of the policy to itself"
)


class Pull(NamedTuple):
    """Without a personal part: a fading sum of the leftover gradients, each of unit length."""

    total: Array = np.zeros(1)
    noise: float = 0.0  # the sum's expected square, if they are mere noise
    agreement: float = 0.0  # a fading sum of each one's cosine with the sum before it
    variance: float = 0.0  # of that, if they are mere noise

    def extended(self, problem: Surrogate, step: Array, mean_gradient: Array | None) -> "Pull":
        """The mean gradient is surer, since a poor step leaves all agents the same gradient."""
        if not step.any():
            return self
        if mean_gradient is None:
            left = leftover(problem, step)
        else:
            mean = mean_gradient.astype(float)
            left = problem.gradient - mean * (mean @ problem.gradient) / (mean @ mean or 1)
        if not 0 < (length := np.linalg.norm(left)) < math.inf:
            return self
        left, before = left / length, np.linalg.norm(self.total)
        cosine = float(left @ self.total / before) if before else 0.0
        return Pull(
            _PULL_FADE * self.total + left,
            _PULL_FADE**2 * self.noise + 1,
            _PULL_FADE * self.agreement + cosine,
            _PULL_FADE**2 * self.variance + cosine**2,
        )

    def lasting(self, iteration: int, algo: str) -> bool:
        """With few effective dimensions noise can make a long sum, so the cosines must agree."""
        length = _EARLY_LENGTH if iteration <= _EARLY and algo != "fednpg-lean" else _LATER_LENGTH
        long = self.total @ self.total > length**2 * self.noise
        return bool(long and self.agreement > _PULL_SIGMAS * math.sqrt(self.variance))
