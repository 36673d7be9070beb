"""Putting every agent's advantages on one scale.

They are centred and scaled by the whole federation's. An agent that used its own batch would count
a large loss that it seldom sees as little as a common small one.

Two things stay an agent's own, and move only where it is plainly unlike the rest: the unit of its
rewards, and an offset to the shared critic's values. Agents that are alike have neither, and so
learn as one.
"""

import math
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.collectors.steps import Batch

UNIT_RATIO = 5.0  # between an agent's spread of rewards and the federation's, for another unit
UNIT_COMPARISONS = 4  # that set a unit; a later gap comes from learning, and can only take it back
OFFSET_GAP = 0.5  # from the federation's mean advantage, in its standard deviations
OFFSET_EPISODES = 8  # over two batches or more, for which that gap must last

_STEPS_PER_EPISODE = 1000  # so that an endless task gives evidence too


class AdvantageSums(NamedTuple):
    """An agent's term."""

    total: float
    squares: float

    @classmethod
    def layout(cls) -> "Layout[AdvantageSums]":
        return Layout(cls, (Slot(None, 64), Slot(None, 64, squares=True)))


class Normalisation(NamedTuple):
    """Of the advantages. The server makes it from the total of those terms."""

    centre: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, sums: AdvantageSums, samples: float) -> "Normalisation":
        """With no epsilon, which would tie learning to a reward's scale. It fits a float32."""
        centre = sums.total / samples
        scale = math.sqrt(max(sums.squares / samples - centre**2, 0))
        numbers = np.clip([centre, scale if scale > 1e-6 * abs(centre) else 0.0], -1e38, 1e38)
        return cls(*numbers.tolist())

    def applied(self, advantages: Array, shares: Array | None = None) -> Array:
        """The standardised advantages. `shares` is as `trace_shares` gives it.

        With truncated importance weights, a constant in the advantages no longer cancels: it pulls
        the policy towards the one that took the steps. So such a batch is centred on its own mean,
        and each step loses as much of that as its trace holds.
        """
        if not self.scale:
            return np.zeros(len(advantages), np.float32)
        if shares is None:
            centred = advantages - self.centre
        else:
            centred = advantages - shares * advantages.sum() / (shares.sum() or 1)
        return np.asarray(centred / self.scale, np.float32)


def log_spread(batch: Batch) -> float | None:
    """The median logarithm of the gaps between the rewards' upper half and their lower, if any.

    Their order does not count, or slow dynamics would pass for a small unit. After a termination
    comes a reward of zero, so a constant one has a spread too.
    """
    rewards = np.sort(np.concatenate([batch.rewards, np.zeros(batch.terminations)]))
    half = len(rewards) // 2
    gaps = rewards[len(rewards) - half :] - rewards[:half]
    return float(np.median(np.log(gaps[gaps > 0]))) if gaps.any() else None


class Unit(NamedTuple):
    """What an agent divides its rewards by.

    Rewards count as they are paid, so that a site with more at stake counts for more. Only one
    whose rewards have been `UNIT_RATIO` times the federation's, or that much smaller, in every
    comparison so far, is taken to be paid in another unit.
    """

    log_size: float = 0.0
    comparisons: float = 0.0

    @property
    def size(self) -> float:
        return math.exp(self.log_size)

    def compared(self, gap: float) -> "Unit":
        """`gap` is the agent's log spread as it is paid, less the federation's mean log spread."""
        comparisons = self.comparisons + 1
        same_side = not self.comparisons or gap * self.log_size > 0
        if not (same_side and abs(gap) > math.log(UNIT_RATIO)):
            return Unit(0.0, comparisons)
        if comparisons > UNIT_COMPARISONS:
            return Unit(self.log_size, comparisons)
        return Unit(gap, comparisons)


class Offset(NamedTuple):
    """What an agent adds to the shared critic's values, as a site with a higher revenue must."""

    value: float = 0.0
    # Of the latest batches in a row whose mean advantage lay far off, on one side.
    corrections: float = 0.0  # the sum of the changes to `value` that would have closed each gap
    batches: float = 0.0
    episodes: float = 0.0

    def after(self, batch: Batch, mean: float, pooled: Normalisation, slope: float) -> "Offset":
        """With the evidence of one more batch, whose mean advantage is `mean`.

        `slope` is how far that mean falls when the offset rises by one.
        """
        gap = mean - pooled.centre
        if not (slope > 0 and abs(gap) > OFFSET_GAP * pooled.scale > 0):
            return Offset(self.value)
        past = self if self.corrections * gap > 0 else Offset(self.value)
        corrections = past.corrections + gap / slope
        batches = past.batches + 1
        episodes = past.episodes + len(batch.returns) + len(batch.rewards) / _STEPS_PER_EPISODE
        if batches >= 2 and episodes >= OFFSET_EPISODES:
            return Offset(self.value + corrections / batches)
        return Offset(self.value, corrections, batches, episodes)


class RewardsSeen(NamedTuple):
    """What an agent remembers of its rewards."""

    best: float = 0.0  # the highest, or zero if that is more
    varied: float = 0.0  # 1 once they have differed within a batch
    log_spread: float = 0.0  # in the last batch in which they did

    def after(self, batch: Batch, spread: float | None) -> "RewardsSeen":
        """With one more batch, whose `log_spread` is given."""
        best = max(self.best, float(batch.rewards.max()))
        if spread is None:
            return self._replace(best=best)
        return RewardsSeen(best, 1.0, spread)

    def could_gain(self, batch: Batch) -> bool:
        """Whether some step paid less than the best, or ended an episode and so forwent it."""
        return bool(batch.rewards.min() < self.best or batch.terminations)
