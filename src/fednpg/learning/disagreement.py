"""Noticing, without `--personal`, that an agent's gradients keep pulling away from the others'.

An agent's leftover gradient is the part of its gradient that the common step does not serve. Where
agents are alike that is noise, and it points another way in each batch. If it keeps pointing one
way, the agent says so, once. This changes no step.
"""

import math
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.learning.personal import leftover
from fednpg.learning.surrogate import Surrogate

# An agent looks only once in so many iterations, since it can cost a gradient and a Fisher product.
WATCH_EVERY = 2
PULL_NOTICE = (
    "its gradients keep pulling away from the other agents', so one policy may not suit them all; "
    "with --personal, each agent keeps a part of the policy to itself"
)

_DECAY = 0.98  # The sums keep this share of their past at each look.
_STANDARD_ERRORS = 3.0  # The cosines must lie so far above zero.

# The sum of the gradients must also be so many times as long as noise would make it. The bar rises
# after the early iterations: once learning slows, the common steps leave a lasting gradient even to
# agents that are alike. The steps of fednpg-lean do so from the start, as they keep to a subspace.
_EARLY_ITERATIONS = 60
_EARLY_LENGTH = 1.6
_LATER_LENGTH = 4.0


class Pull(NamedTuple):
    """The evidence that an agent's leftover gradients keep pointing one way.

    Attributes:
        total: A decaying sum of the leftover gradients, each scaled to unit length.
        noise: The expected square of that sum's length, if the gradients are mere noise.
        agreement: A decaying sum of each gradient's cosine with the sum before it.
        variance: The variance of `agreement`, if the gradients are mere noise.
    """

    total: Array = np.zeros(1)
    noise: float = 0.0
    agreement: float = 0.0
    variance: float = 0.0

    def extended(self, problem: Surrogate, step: Array, mean_gradient: Array | None) -> "Pull":
        """Add the leftover gradient of one more batch.

        That is the part of the agent's gradient that is orthogonal to the federation's
        `mean_gradient`. If the agent is not sent that, it is what the common `step` leaves. This is
        less sure, since a poor step leaves all agents the same gradient.
        """
        if not step.any():
            return self
        if mean_gradient is None:
            gradient = leftover(problem, step)
        else:
            mean = mean_gradient.astype(float)
            gradient = problem.gradient - mean * (mean @ problem.gradient) / (mean @ mean or 1)
        length = np.linalg.norm(gradient)
        if not 0 < length < math.inf:
            return self

        direction = gradient / length
        total_length = np.linalg.norm(self.total)
        cosine = float(direction @ self.total / total_length) if total_length else 0.0
        return Pull(
            total=_DECAY * self.total + direction,
            noise=_DECAY**2 * self.noise + 1,
            agreement=_DECAY * self.agreement + cosine,
            variance=_DECAY**2 * self.variance + cosine**2,
        )

    def lasting(self, iteration: int, algo: str) -> bool:
        """Say whether the evidence is more than noise, in this iteration of the algorithm `algo`.

        With few effective dimensions noise can make a long sum, so the cosines must agree too.
        """
        early = iteration <= _EARLY_ITERATIONS and algo != "fednpg-lean"
        least_length = _EARLY_LENGTH if early else _LATER_LENGTH
        is_long = self.total @ self.total > least_length**2 * self.noise
        agrees = self.agreement > _STANDARD_ERRORS * math.sqrt(self.variance)
        return bool(is_long and agrees)
