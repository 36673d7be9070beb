"""Putting every agent's advantages on one scale.

They are centred and scaled by the whole federation's. An agent that used its own batch would count
a large loss that it seldom sees as little as a common small one.

Two things stay an agent's own, and move only on lasting evidence that it is unlike the rest: the
unit of its rewards, and an offset to the shared critic's values. Agents that are alike keep both
at zero, and so learn as one.
"""

import math
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.collectors.base import Batch

UNIT_GAP = math.log(2)  # from the federation's typical spread of rewards
GROSS_GAP = math.log(20)  # one that needs no more evidence, in an agent's first such batch
OFFSET_GAP = 0.5  # from the federation's mean advantage, in its standard deviations
EVIDENCE = 8  # episodes, over two batches or more, for which a gap must last
NEAR = 0.02  # of the best reward

_STEPS_PER_EPISODE = 1000  # so that an endless task gives evidence too


class AdvantageSums(NamedTuple):
    """An agent's term."""

    total: float
    squares: float
    shortfall: float  # of the rewards, from the best that there could be

    @classmethod
    def layout(cls) -> "Layout[AdvantageSums]":
        return Layout(
            cls, (Slot(None, 64), Slot(None, 64, squares=True), Slot(None, 64, plain=True))
        )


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

    def applied(self, advantages: Array, importance: Array) -> Array:
        """`importance` is the weight that each advantage already has."""
        scaled = (
            (advantages - importance * self.centre) / self.scale if self.scale else 0 * advantages
        )
        return scaled.astype(np.float32)


def typical_spread(batch: Batch) -> float | None:
    """The median logarithm of the gaps between the rewards' upper half and their lower, if any.

    Their order does not count, or slow dynamics would pass for a small unit. After a termination
    comes a reward of zero, so a constant one has a spread too.
    """
    zeros = np.zeros(_terminations(batch))
    rewards = np.sort(np.concatenate([batch.rewards, zeros]))
    half = len(rewards) // 2
    gaps = rewards[len(rewards) - half :] - rewards[:half]
    return float(np.median(np.log(gaps[gaps > 0]))) if gaps.any() else None


class Streak(NamedTuple):
    """The gaps of some batches in a row."""

    total: float = 0.0
    batches: float = 0.0
    episodes: float = 0.0

    def extended(self, gap: float, wide: bool, episodes: float) -> "Streak":
        """For as long as they are wide, and on one side."""
        if not wide:
            return Streak()
        return (self if self.total * gap > 0 else Streak()).plus(gap, episodes)

    def plus(self, gap: float, episodes: float) -> "Streak":
        return Streak(self.total + gap, self.batches + 1, self.episodes + episodes)

    @property
    def lasted(self) -> bool:
        return self.batches >= 2 and self.episodes >= EVIDENCE

    @property
    def mean(self) -> float:
        return float(self.total / self.batches)


class Calibration(NamedTuple):
    log_unit: float = 0.0
    offset: float = 0.0
    of_unit: Streak = Streak()  # once it has lasted, the unit is final
    of_offset: Streak = Streak()
    rewarded: float = 0.0  # in how many batches its reward has changed
    log_spread: float = 0.0  # typically, in the last of them
    best: float = 0.0  # the highest reward that it has seen, or zero
    mortal: float = 0.0  # 1 once it has seen a termination

    @property
    def unit(self) -> float:
        return math.exp(self.log_unit)

    @property
    def converted_spread(self) -> float:
        """Its term in the comparison of units."""
        return self.log_spread - self.log_unit if self.rewarded else 0.0

    def having_seen(self, batch: Batch, log_spread: float | None) -> "Calibration":
        best, mortal = max(self.best, float(batch.rewards.max())), _terminations(batch) > 0
        seen = self._replace(best=best, mortal=max(self.mortal, float(mortal)))
        if log_spread is None:
            return seen
        return seen._replace(rewarded=self.rewarded + 1, log_spread=log_spread)

    def shortfall(self, batch: Batch, gamma: float) -> float:
        """From the best reward at every step. A termination forgoes all the later ones too.

        Where that is at stake, a reward's level is no mere offset, and near the best is enough.
        """
        enough = self.best * (1 - NEAR * self.mortal)
        forgone = _terminations(batch) * self.best / max(1 - gamma, 1 / _STEPS_PER_EPISODE)
        return (max(float(np.sum(enough - batch.rewards)), 0.0) + forgone) / self.unit

    def compared(self, batch: Batch, mean: float, agents: float, new: float) -> "Calibration":
        """With the `mean` of so many agents' terms, of which `new` are in their first such batch.

        A unit shows from the start. A later gap comes from learning, and must keep its weight. A
        gross one is converted before the shared critic sees a value, which would set its scale.
        """
        first = self.rewarded == 1
        if new and not first:  # the newcomers' units may be anything
            return self
        gap = self.converted_spread - mean
        if new == 1:  # the others will not move towards it
            gap *= agents / (agents - 1)
        streak = self.of_unit.plus(gap, _episodes(batch))
        if streak.lasted and abs(self.log_unit + streak.mean) < abs(streak.mean):
            return Calibration(0.0, 0.0, Streak(), Streak(), *self[4:])  # it converted by chance
        if (first and abs(gap) > GROSS_GAP) or (streak.lasted and abs(streak.mean) > UNIT_GAP):
            return Calibration(self.log_unit + streak.mean, 0.0, Streak(), Streak(), *self[4:])
        return self._replace(of_unit=streak)

    def offset_by(
        self, batch: Batch, own: AdvantageSums, pooled: Normalisation, lever: float
    ) -> "Calibration":
        """`lever` is how far the mean advantage falls when the offset rises by one."""
        gap = own.total / len(batch.rewards) - pooled.centre
        wide = lever > 0 and abs(gap) > OFFSET_GAP * pooled.scale > 0
        streak = self.of_offset.extended(gap / (lever or 1), wide, _episodes(batch))
        if streak.lasted:
            return self._replace(offset=self.offset + streak.mean, of_offset=Streak())
        return self._replace(of_offset=streak)


def _terminations(batch: Batch) -> int:
    return int(batch.ends.sum()) - len(batch.truncations)


def _episodes(batch: Batch) -> float:
    return len(batch.returns) + len(batch.rewards) / _STEPS_PER_EPISODE
