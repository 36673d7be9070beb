"""Putting every agent's advantages on one scale.

The advantages are centred and scaled by the mean and the standard deviation of the whole
federation's. An agent that used those of its own batch would count a large loss that it seldom sees
as little as a common small one.

Two things stay an agent's own: the unit of its rewards, and an offset to the shared critic's
values. They move only where the agent is plainly unlike the rest. Agents that are alike have
neither, and so learn as one.

Checkpoints store `Unit`, `Offset` and `RewardsSeen` under the names of their fields.
"""

import math
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.collectors.steps import Batch

# An agent takes a unit of its own if its rewards' spread and the federation's differ by this ratio.
UNIT_RATIO = 5.0
# So many comparisons set a unit. A later gap comes from learning, and can only take the unit back.
UNIT_COMPARISONS = 4

# An offset moves if an agent's mean advantage is so many standard deviations from the federation's.
OFFSET_GAP = 0.5
# That gap must last for so many episodes, and for so many batches.
OFFSET_EPISODES = 8
_OFFSET_BATCHES = 2
# So many steps count as a further episode, so that an endless task gives evidence too.
_STEPS_PER_EPISODE = 1000

_LARGEST_FLOAT32 = 1e38


class AdvantageSums(NamedTuple):
    """The sum of some advantages and the sum of their squares, which each agent sends."""

    total: float
    squares: float

    @classmethod
    def layout(cls) -> "Layout[AdvantageSums]":
        """Give the layout in which the sums travel."""
        return Layout(cls, (Slot(None, 64), Slot(None, 64, squares=True)))


class Normalisation(NamedTuple):
    """The mean and the standard deviation of all agents' advantages.

    A scale of zero says that the advantages are all equal, so that there is nothing to learn.
    """

    centre: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, sums: AdvantageSums, samples: float) -> "Normalisation":
        """Compute it from the total of the agents' sums, which are over `samples` steps.

        No epsilon is added to the scale, since that would tie learning to the rewards' size.
        """
        centre = sums.total / samples
        deviation = math.sqrt(max(sums.squares / samples - centre**2, 0))
        # A deviation that is tiny beside the mean is only rounding.
        scale = deviation if deviation > 1e-6 * abs(centre) else 0.0
        # Both numbers must fit a float32.
        centre, scale = np.clip([centre, scale], -_LARGEST_FLOAT32, _LARGEST_FLOAT32).tolist()
        return cls(centre=centre, scale=scale)

    def applied(self, advantages: Array, shares: Array | None = None) -> Array:
        """Standardise a batch's advantages, as (Â − centre) / scale.

        With truncated importance weights, a constant in the advantages no longer cancels: it pulls
        the policy towards the one that took the steps. So such a batch is centred on its own mean,
        and each step loses that mean in proportion to its entry of `shares`, from `trace_shares`.
        """
        if not self.scale:
            return np.zeros(len(advantages), np.float32)
        if shares is None:
            centred = advantages - self.centre
        else:
            centred = advantages - shares * advantages.sum() / (shares.sum() or 1)
        return np.asarray(centred / self.scale, np.float32)


def log_spread(rewards: Array, terminations: int) -> float | None:
    """Give the logarithm of the typical spread of some steps' rewards, or None if they have none.

    The rewards are sorted, and each of the upper half is paired with one of the lower. The result
    is the median logarithm of the gaps that are not zero. Their order in time does not count, or
    slow dynamics would pass for a small unit. Each termination adds a reward of zero, which is what
    follows it, so a constant reward has a spread too if episodes terminate.
    """
    rewards = np.sort(np.concatenate([rewards, np.zeros(terminations)]))
    half = len(rewards) // 2
    gaps = rewards[len(rewards) - half :] - rewards[:half]
    if not gaps.any():
        return None
    return float(np.median(np.log(gaps[gaps > 0])))


class Unit(NamedTuple):
    """An agent's unit of reward, which it divides its rewards by.

    Rewards count as they are paid, so that a site with more at stake counts for more. A site is
    taken to be paid in another unit only if its rewards have been `UNIT_RATIO` times the
    federation's, or that much smaller, in every comparison so far.

    Attributes:
        log_size: The unit's logarithm, which is zero if the rewards count as they are paid.
        comparisons: How often the agent has compared its rewards with the federation's.
    """

    log_size: float = 0.0
    comparisons: float = 0.0

    @property
    def size(self) -> float:
        """The number that the rewards are divided by."""
        return math.exp(self.log_size)

    def compared(self, gap: float) -> "Unit":
        """Give the unit after one more comparison.

        `gap` is the `log_spread` of the agent's rewards as they are paid, less the federation's
        mean of those.
        """
        comparisons = self.comparisons + 1
        far = abs(gap) > math.log(UNIT_RATIO)
        same_side = not self.comparisons or gap * self.log_size > 0
        if not (far and same_side):
            return Unit(log_size=0.0, comparisons=comparisons)
        if comparisons > UNIT_COMPARISONS:
            return self._replace(comparisons=comparisons)
        return Unit(log_size=gap, comparisons=comparisons)


class Offset(NamedTuple):
    """What an agent adds to the shared critic's values, as a site with a higher revenue must.

    The evidence for a change is a streak: the latest batches in a row whose mean advantage lay far
    from the federation's, all on one side.

    Attributes:
        value: The offset itself.
        corrections: The sum, over the streak, of the changes that would have closed each gap.
        batches: How many batches the streak has.
        episodes: How many episodes those hold.
    """

    value: float = 0.0
    corrections: float = 0.0
    batches: float = 0.0
    episodes: float = 0.0

    def after(self, batch: Batch, mean: float, pooled: Normalisation, slope: float) -> "Offset":
        """Add the evidence of one more batch, and move the offset once there is enough.

        Args:
            batch: The agent's batch.
            mean: The mean of its advantages.
            pooled: The mean and the standard deviation of the federation's advantages.
            slope: How far `mean` falls when the offset rises by one.
        """
        no_streak = Offset(value=self.value)
        gap = mean - pooled.centre
        far = abs(gap) > OFFSET_GAP * pooled.scale > 0
        if not (far and slope > 0):
            return no_streak

        streak = self if self.corrections * gap > 0 else no_streak
        corrections = streak.corrections + gap / slope
        batches = streak.batches + 1
        episodes = streak.episodes + len(batch.returns) + len(batch) / _STEPS_PER_EPISODE
        if batches >= _OFFSET_BATCHES and episodes >= OFFSET_EPISODES:
            return Offset(value=self.value + corrections / batches)
        return self._replace(corrections=corrections, batches=batches, episodes=episodes)


class RewardsSeen(NamedTuple):
    """What an agent remembers of its rewards.

    Attributes:
        varied: 1 once the rewards have differed within a batch, and 0 until then.
        log_spread: The `log_spread` of the last batch in which they differed.
    """

    varied: float = 0.0
    log_spread: float = 0.0

    def after(self, spread: float | None) -> "RewardsSeen":
        """Take in one more batch, whose `log_spread` is `spread`."""
        return self if spread is None else RewardsSeen(varied=1.0, log_spread=spread)
