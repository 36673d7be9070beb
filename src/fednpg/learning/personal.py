"""A personal part of the policy: a residual on its weights, which never leaves the agent.

The agent acts on θ + r. θ takes the common step, from each agent's gradient at its own θ + r. Then
r takes a natural-gradient step on what the common one leaves of that gradient. That is mostly
noise where agents are alike, so the step is shrunk by how far it agrees with the recent ones.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from fednpg.arrays import Array
from fednpg.learning.surrogate import Surrogate

DAMPING, CG_STEPS = 0.03, 6
_RESCALINGS, _SLACK = 3, 1.25
TREND_FADE, EVIDENCE_FADE, NOVELTY_FADE = 0.5, 0.8, 0.95  # at each batch
LATE = 20  # iterations missed. Fewer are usual for an agent that is slow, or is not always drawn.

WATCH_EVERY = 2  # iterations, since it can cost two gradients
_PULL_FADE, _PULL_SIGMAS = 0.98, 3.0
# The sum must also be so many times as long as noise would make it. The bar rises, since once
# learning slows, the common steps leave a lasting gradient even to agents that are alike.
# Those of fednpg-lean do so from the start, as they keep to a subspace.
_EARLY, _EARLY_LENGTH, _LATER_LENGTH = 60, 1.6, 4.0
PULL_NOTICE = (
    "its gradients keep pulling away from the other agents', so one policy may not suit them all; "
    "with --personal, each agent keeps a part of the policy to itself"
)


def leftover(problem: Surrogate, step: Array) -> Array:
    """g − αHy: the gradient that is left once the agent has gone as far along y as suits it.

    Algorithms scale y differently, so α is the agent's own. Hy is a difference of two scores,
    which needs no further compilation.
    """
    weights, short = problem.importance, 0.1 * step
    before, after = (problem.mean_score(problem.parameters + it) for it in (0, short))
    product: Array = before.astype(float) - after
    # The advantages are centred on the federation's. What is left of their mean would only add
    # noise, and with steps of an earlier policy a bias, which would pass for evidence.
    gradient: Array = (
        problem.gradient - before.astype(float) * problem.advantages.sum() / weights.sum()
    )
    # The scores have `std_rate` in them, as y has already. The information of a log deviation is 2.
    problem.network.log_std(product)[:] = 2 * problem.network.log_std(short)
    gain, curvature = float(gradient @ short), float(product @ short)
    return gradient - gain / curvature * product if gain > 0 and curvature > 0 else gradient


def _within(problem: Surrogate, step: Array, direction: Array, share: float) -> Array:
    """A unit direction, scaled to that share of the common step's KL, as the batch measures it.

    With a ReLU, as in a CNN, a step's KL can be tens of times what the Fisher matrix predicts.
    """
    size, kl = math.sqrt(share), share and problem.measure(problem.parameters + step)[1]
    for _ in range(_RESCALINGS if kl > 0 else 0):
        own = problem.measure(problem.parameters + size * math.sqrt(2 * kl) * direction)[1]
        if not own > _SLACK * share * kl:
            break
        size *= math.sqrt(share * kl / own)
    return size * direction


class PersonalPart(NamedTuple):
    """Lengths and products are those of the Fisher matrix."""

    residual: Array
    trend: Array  # a fading mean of the recent directions, each of unit length
    agreement: float = 0.0  # a fading sum of each direction's product with the trend before it
    most: float = 0.0  # what that would be if all directions were the same
    batches: float = 0.0
    novelty: float = 0.0  # how far θ was fitted without this agent, which then needs no evidence

    def directed(self, problem: Surrogate, step: Array, missed: int) -> tuple[Self, Array]:
        """With this batch's evidence, and the personal step beside a common one of unit length.

        `missed` is the iterations before this one, which count only at its first batch.
        """
        left = leftover(problem, step)
        direction = problem.solve(left, DAMPING, CG_STEPS)
        if not 0 < (square := float(left @ direction)) < math.inf:
            return self, np.zeros(len(step))
        left, direction = left / math.sqrt(square), direction / math.sqrt(square)
        agreement = EVIDENCE_FADE * self.agreement + float(left @ self.trend)
        most = EVIDENCE_FADE * self.most + 1 - TREND_FADE**self.batches
        trend = (TREND_FADE * self.trend + (1 - TREND_FADE) * direction).astype(np.float32)
        # Of the direction's square, the share that lasts from batch to batch, and so is not noise.
        share = min(max(agreement / most, 0.0), 1.0) if most else 0.0
        late = not self.batches and missed >= LATE
        novelty = 1 - NOVELTY_FADE**missed if late else NOVELTY_FADE * self.novelty
        part = type(self)(self.residual, trend, agreement, most, self.batches + 1, novelty)
        return part, _within(problem, step, direction, max(share, novelty))

    def stepped(self, direction: Array, kl: float) -> "PersonalPart":
        """Beside a common step with this KL."""
        return self._replace(residual=(self.residual + math.sqrt(2 * kl) * direction).astype("f"))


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
