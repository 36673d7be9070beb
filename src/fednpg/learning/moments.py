"""Learning the normaliser: the mean and the standard deviation of each feature of the observations.

Each agent keeps `Increments`, which are sums over its observations since the normaliser last moved.
When a move is `due`, the server adds their total to its `Moments`, and sends the result by
`encode`.

An observation counts as the policy sees it: in the normaliser's units, and clipped. So no outlier
moves the normaliser far, and no scale is too small or too large. An agent in which a feature is
far larger than in most is left out of that feature's moments, or the others' values would vanish.

Checkpoints store `Increments` and `Moments` under the names of their fields.
"""

from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.policy.features import CLIP, Normaliser

# A value is an outlier if it lies so many of its feature's scales beyond the clip.
OUTLIER_SCALES = 1e5
OUTLIER_NOTICE = (
    "an observation lay far beyond a feature's usual spread, or beyond the other agents' values. "
    "It was clipped, but the environment may have a fault, or other units"
)
# An agent is left out of a feature's moments if its values are so many decades above most agents'.
OUTLYING_DECADES = 2.5

_LARGEST_VALUE = 1e15  # A sum of the squares of such values still fits a float32.
_OUTLIER_SHARE = 0.02  # While a feature has no scale, this share of a batch may be outliers.


def due(iteration: int) -> bool:
    """Say whether the normaliser moves in this iteration.

    It moves whenever the data have grown by a tenth: at first always, and then ever more rarely.
    """
    next_move = 1
    while next_move < iteration:
        next_move += 1 + next_move // 10
    return next_move == iteration


def _bits(iteration: int, normaliser: Normaliser) -> int:
    """Give the precision at which the sums travel.

    Until the normaliser has found a feature, its values can be of any size and spread.
    """
    return 64 if iteration <= 2 or normaliser.unscaled.any() else 32


# Finding the agents in which a feature is far larger than in the rest.


def magnitudes(observations: Array, normaliser: Normaliser) -> Array:
    """Give the order of magnitude of each feature at one agent, in a form that can be summed.

    A feature's size is its median distance from the normaliser's mean, in the normaliser's scales.
    The result is three rows, one after another: whether the size is above zero, its logarithm in
    whole decades, and the square of that.
    """
    sizes = np.median(np.abs(observations - normaliser.mean), axis=0) / normaliser.scale
    has_size = sizes > 0
    decades = np.rint(np.log10(np.where(has_size, sizes, 1).clip(max=1e300)))
    return np.concatenate([has_size, decades, decades**2])


def unfitted(own: Array, normaliser: Normaliser) -> Array:
    """Mark the features that have no scale, or lie well beyond it, from an agent's `magnitudes`."""
    has_size, decades, _ = own.reshape(3, -1)
    return np.asarray((has_size > 0) & (normaliser.unscaled | (decades >= 1)))


def outlying(own: Array, total: Array, normaliser: Normaliser) -> Array:
    """Mark the features in which an agent is far above most, from its `magnitudes` and all agents'.

    Suppose that the agents lie in two clusters, and that this one is in the upper, a gap g above
    the mean. With the variance v, the clusters are then g + v / g apart. The upper one is the
    smaller if g² > v.
    """
    _, decades, _ = own.reshape(3, -1)
    counts, sums, squares = total.reshape(3, -1)
    counts = np.maximum(counts, 1)
    mean = sums / counts
    variance = np.maximum(squares / counts - mean**2, 0)
    gap = decades - mean
    # The factor is below 1 so that, of two agents, the upper counts as the minority.
    in_minority = (gap > 0) & (gap**2 > 0.75 * variance)
    far = gap**2 + variance > OUTLYING_DECADES * gap
    return np.asarray(in_minority & far & unfitted(own, normaliser))


# The agents' sums, and the server's moments.


class Increments(NamedTuple):
    """Sums over the observations since the normaliser last moved, at one agent or at all.

    Attributes:
        samples: How many observations there were.
        wild: How many values were outliers, and how many features were left out as outlying. An
            agent that has any is named with `OUTLIER_NOTICE`.
        first: The sum of each feature's values, normalised and clipped.
        second: The sum of their squares.
        omitted: For each feature, how many of the observations are not in its sums.
    """

    samples: float
    wild: float
    first: Array
    second: Array
    omitted: Array

    @classmethod
    def none(cls, features: int) -> "Increments":
        """Give the sums over no observations of so many features."""
        return cls(
            samples=0.0,
            wild=0.0,
            first=np.zeros(features),
            second=np.zeros(features),
            omitted=np.zeros(features),
        )

    @classmethod
    def layout(cls, iteration: int, normaliser: Normaliser) -> "Layout[Increments]":
        """Give the layout in which the sums travel in this iteration."""
        features = len(normaliser.mean)
        bits = _bits(iteration, normaliser)
        samples = Slot(None, 64, name="samples")
        outliers = Slot(None, 32)
        first = Slot(features, bits, unlike=True, counted_by="samples")
        second = Slot(
            features, bits, unlike=True, counted_by="samples", squares=True, watched="moments"
        )
        omitted = Slot(features, 32, counted_by="samples")
        return Layout(cls, (samples, outliers, first, second, omitted))

    def check(self, most: int) -> None:
        """Raise `InputError` if agents that took at most `most` steps cannot have this total."""
        if not 0 < self.samples <= most:
            raise InputError(f"a report claims {self.samples:,.0f} samples")
        negative = min(self.second.min(), self.omitted.min()) < 0
        if negative or self.omitted.max() > 1.001 * self.samples:
            raise InputError("the observations' moments are impossible")

    def without(self, features: Array) -> "Increments":
        """Leave all the observations out of the sums of the features that the mask marks."""
        return Increments(
            samples=self.samples,
            wild=self.wild + features.sum(),
            first=np.where(features, 0, self.first),
            second=np.where(features, 0, self.second),
            omitted=self.samples * features,
        )

    def extended(self, observations: Array, normaliser: Normaliser) -> "Increments":
        """Add a batch's observations, as they were before they were normalised."""
        observations = np.asfortranarray(observations)  # NumPy is slow over a short last axis.
        values = (observations - normaliser.mean) / normaliser.scale

        # A feature is clipped as the policy clips it, or by the batch's range if it has no scale.
        centre = np.zeros(values.shape[1])
        spread = np.ones(values.shape[1])
        unscaled = normaliser.unscaled
        if unscaled.any():
            centre[unscaled], spread[unscaled] = _centre_and_spread(values[:, unscaled])
        low = np.clip(centre - CLIP * spread, -_LARGEST_VALUE, _LARGEST_VALUE)
        high = np.clip(centre + CLIP * spread, -_LARGEST_VALUE, _LARGEST_VALUE)
        clipped = np.clip(values, low, high)

        outliers = np.count_nonzero(np.abs(values - clipped) > OUTLIER_SCALES * spread)
        return Increments(
            samples=self.samples + len(values),
            wild=self.wild + float(outliers),
            first=self.first + clipped.sum(axis=0),
            second=self.second + np.einsum("ij,ij->j", clipped, clipped),
            omitted=self.omitted,
        )


def _centre_and_spread(values: Array) -> tuple[Array, Array]:
    """Give each column's median, and the distance from it within which all but a few values lie.

    Only outliers lie beyond ten times that distance. Where it is zero, it is given as infinite.
    """
    centre = np.median(values, axis=0)
    ignored = max(2, int(_OUTLIER_SHARE * len(values)))
    rank = max(0, len(values) - 1 - ignored)
    spread = np.partition(np.abs(values - centre), rank, axis=0)[rank]
    return centre, np.where(spread > 0, spread, np.inf)


class Moments(NamedTuple):
    """The number of all observations so far, with each feature's mean and variance over them."""

    samples: float
    mean: Array
    variance: Array

    @classmethod
    def behind(cls, normaliser: Normaliser, samples: float) -> "Moments":
        """Give the moments of `samples` observations that would have led to this normaliser."""
        variance = np.where(normaliser.unscaled, 0, normaliser.scale**2)
        return cls(samples=samples, mean=normaliser.mean, variance=variance)

    def extended(self, total: Increments, iteration: int, normaliser: Normaliser) -> "Moments":
        """Add the agents' total, which they summed under `normaliser` and sent in `iteration`.

        If the old and the new observations have the shares p and q, the variance of both together
        is p · v_old + q · v_new + p · q · (m_new − m_old)².
        """
        new_mean, new_variance = _mean_and_variance(total, iteration, normaliser)
        gap = new_mean - self.mean
        samples = self.samples + total.samples
        old_share = self.samples / samples
        new_share = total.samples / samples

        # A feature that starts to vary late would get too small a scale from its constant past.
        starts_to_vary = (self.spread == 0) & (new_variance > 0)
        old_variance = np.where(starts_to_vary, new_variance + gap**2, self.variance)

        within = old_share * old_variance + new_share * new_variance
        between = old_share * new_share * gap**2
        return Moments(samples=samples, mean=self.mean + new_share * gap, variance=within + between)

    @property
    def spread(self) -> Array:
        """The standard deviation, or zero where it is only rounding."""
        is_real = self.variance > (1e-12 * self.mean) ** 2
        return np.sqrt(np.where(is_real, self.variance, 0))


def _mean_and_variance(
    total: Increments, iteration: int, normaliser: Normaliser
) -> tuple[Array, Array]:
    """Give the moments of the observations in a total, in the environment's own units."""
    counted = np.maximum(total.samples - total.omitted, 1e-6 * total.samples)
    mean = total.first / counted
    variance = total.second / counted - mean**2
    # That difference is only as precise as the sums were when they travelled.
    rounding = 1e-6 if _bits(iteration, normaliser) == 32 else 1e-13
    variance = np.where(variance > rounding * mean**2, variance, 0)
    return normaliser.mean + normaliser.scale * mean, variance * normaliser.scale**2


# The message that moves the normaliser.


def encode(mean: Array, std: Array, current: Normaliser) -> bytes:
    """Encode the next normaliser's mean and standard deviation, in the units of the current one.

    They travel as float16 if that is good to 1% of each deviation, and otherwise as float64.
    """
    shift = mean - current.mean
    only_rounding = (std == 0) & (np.abs(shift) <= 1e-12 * np.abs(mean))
    relative_shift = np.where(only_rounding, 0, shift / current.scale)
    relative_std = std / current.scale
    exact = np.array([relative_shift, relative_std])
    with np.errstate(over="ignore"):
        short = exact.astype("<f2")
    if (np.abs(short - exact) <= 0.01 * relative_std).all():
        return short.tobytes()
    return exact.astype("<f8").tobytes()


def decode(payload: bytes, current: Normaliser) -> tuple[Array, Array]:
    """Give the mean and the standard deviation that `encode` was given, or raise `InputError`."""
    features = len(current.mean)
    dtype_by_length = {4 * features: "<f2", 16 * features: "<f8"}
    if len(payload) not in dtype_by_length:
        raise InputError(f"{len(payload):,} bytes are not the moments of {features:,} features")
    relative = np.frombuffer(payload, dtype_by_length[len(payload)]).reshape(2, -1)
    with np.errstate(over="ignore"):
        shift, std = relative * current.scale
    possible = (np.abs(shift) < 1e100) & (std >= 0) & (std < 1e100)
    if not possible.all():
        raise InputError("the observations' moments are negative, too large or not finite")
    return current.mean + shift, std
