"""The centre and the spread of quantities in unknown units, from means with known noise.

A run with differential privacy cannot sum raw values, since nothing bounds them. So each episode
gives readings that lie in [-1, 1], and the server sees their mean with Gaussian noise. A `Search`
finds each quantity's centre and spread from those, and a `Tracker` then follows them.

No estimate moves until enough means are pooled for the noise to be small. So more noise makes an
estimate slower, and never less stable.

Checkpoints store these records under the names of their fields.
"""

from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array

# Pooled readings are acted on once their noise is this low. A search ends for good, and so needs
# more precise ones.
SEARCH_NOISE = 0.1
TRACKING_NOISE = 0.15

MOST_MOVES = 40  # A search stops here, since a quantity that drifts would never let it end.
# A search reads the logarithm of a distance within a range, which changes by one factor each move.
FIRST_RANGE = 9.0
NARROWEST_RANGE = 3.0
WIDEST_RANGE = 81.0
RANGE_FACTOR = 3

SMALLEST_SPREAD = 1e-50
LARGEST_SPREAD = 1e90
CLIP = 2.0  # A tracked quantity is clipped so many spreads from its centre.
SPREAD_TO_FLOOR = 10  # A tracked spread stays above its largest value divided by this.
_SETTLED_SQUARE = -0.7  # A tracked spread stays put when the readings of squares have this mean.


class NoisyMean(NamedTuple):
    """The mean of several noisy readings of one thing, each weighted by its precision.

    Attributes:
        mean: The weighted mean.
        precision: The inverse of the variance of its noise, which is zero before any reading.
    """

    mean: Array
    precision: float = 0.0

    def extended(self, mean: Array, noise: float) -> "NoisyMean":
        """Add a reading whose noise has the standard deviation `noise`."""
        precision = self.precision + noise**-2
        weight = noise**-2 / precision
        return NoisyMean(mean=self.mean + (mean - self.mean) * weight, precision=precision)

    def emptied(self) -> "NoisyMean":
        """Give a mean of the same shape, with no readings."""
        return NoisyMean(np.zeros_like(self.mean))

    @property
    def noise(self) -> float:
        """The standard deviation of the mean's noise."""
        return float(self.precision**-0.5)


class Search(NamedTuple):
    """A search for the centres and the spreads of quantities whose units are unknown.

    It reads on which side of its centre a quantity lies, and the logarithm of how far away.
    Neither depends on the unit. While all values lie on one side, the centre jumps that far, and
    what is left of the distance is the reading's noise. So each move finds a few more digits.

    Attributes:
        centre: The estimate of each quantity's centre.
        spread: The estimate of its spread, which is zero for a constant.
        reach: The range, either side of the spread's logarithm, within which that of a distance
            can be read. It is zero once the quantity is found.
        pool: The readings since the last move, with a row of sides and a row of logarithms.
        moves: How often the estimates have moved.
    """

    centre: Array
    spread: Array
    reach: Array
    pool: NoisyMean
    moves: float = 0.0

    @classmethod
    def start(cls, wanted: Array) -> "Search":
        """Begin a search. `wanted` is 1 for each quantity to be found, and 0 for the others."""
        count = len(wanted)
        return cls(
            centre=np.zeros(count),
            spread=np.ones(count),
            reach=FIRST_RANGE * wanted,
            pool=NoisyMean(np.zeros((2, count))),
        )

    @property
    def sought(self) -> Array:
        """Which quantities have yet to be found."""
        return np.asarray(self.reach > 0)

    def readings(self, values: Array) -> Array:
        """Give one episode's readings, from its values with a row for each step.

        A quantity that has been found reads as zero, and so leaves its share to the rest.
        """
        sought = self.sought
        gaps = (values - self.centre)[:, sought]
        distance = np.sqrt(np.mean(gaps**2, axis=0)) + 1e-300
        side = gaps.mean(axis=0) / distance
        log_distance = np.log(distance / self.spread[sought]) / self.reach[sought]
        readings = np.zeros(self.pool.mean.shape)
        readings[:, sought] = [side, log_distance.clip(-1, 1)]
        return readings

    def after(self, mean: Array, noise: float, resolution: Array) -> "Search":
        """Take in a mean of readings with this much noise, and move once enough are pooled.

        A quantity that varies by less than `resolution` times its size counts as a constant.
        """
        pool = self.pool.extended(mean, noise)
        if pool.noise > SEARCH_NOISE:
            return self._replace(pool=pool)

        # A reading that the noise cannot tell from an end of the range is taken to be there.
        at_end = np.abs(pool.mean) > 0.99 - 2.5 * pool.noise
        side, log_distance = np.where(at_end, np.sign(pool.mean), pool.mean)
        out_of_range = np.abs(log_distance) == 1
        side = np.where(out_of_range, 0, side)  # A jump of unknown length would lose an exact zero.

        distance = self.spread * np.exp(log_distance * self.reach)
        centre = self.centre + side * distance
        relative_error = np.minimum(pool.noise * self.reach, 1)
        share_left = np.sqrt(1 - side**2 * (1 - relative_error**2))
        spread = np.minimum(distance * share_left, LARGEST_SPREAD)
        constant = spread < np.maximum(resolution * np.abs(centre), SMALLEST_SPREAD)
        spread = np.where(constant, 0.0, spread)

        # A search ends only at the narrowest range. A wider reading is too noisy, and gives one
        # agent's absurd values too much weight.
        centred = ~out_of_range & (np.abs(side) < 0.5)
        found = constant | (centred & (self.reach == NARROWEST_RANGE))
        goes_on = self.sought & ~found & (self.moves + 1 < MOST_MOVES)
        next_range = np.where(out_of_range, RANGE_FACTOR * self.reach, self.reach / RANGE_FACTOR)
        return Search(
            centre=np.where(self.sought, centre, self.centre),
            spread=np.where(self.sought, spread, self.spread),
            reach=np.where(goes_on, next_range.clip(NARROWEST_RANGE, WIDEST_RANGE), 0.0),
            pool=pool.emptied(),
            moves=self.moves + 1,
        )


class Tracker(NamedTuple):
    """Estimates that follow quantities once they are found, by their clipped first two moments.

    Attributes:
        centre: The estimate of each quantity's centre.
        spread: The estimate of its spread.
        floor: The least spread, so that the tracker can still follow after a time without change.
    """

    centre: Array
    spread: Array
    floor: Array

    def readings(self, values: Array) -> Array:
        """Give a row of the values' clipped gaps from their centres, and a row for the squares."""
        gaps = ((values - self.centre) / (CLIP * self.spread)).clip(-1, 1)
        return np.array([gaps, 2 * gaps**2 - 1])

    def after(self, readings: Array) -> "Tracker":
        """Move by a mean of readings. A spread settles where at most 15% of values are clipped."""
        gaps, squares = readings.clip(-1, 1)
        growth = np.exp((squares - _SETTLED_SQUARE) / 2)
        spread = (self.spread * growth).clip(self.floor, LARGEST_SPREAD)
        return Tracker(
            centre=self.centre + CLIP * self.spread * gaps,
            spread=spread,
            floor=np.maximum(self.floor, spread / SPREAD_TO_FLOOR),
        )
