"""What the normaliser is learned from: each agent's increments, and the server's totals.

An observation counts as the policy sees it: in the normaliser's units, and clipped. So no outlier
moves the normaliser far, and no scale is too small or too large. An agent in which a feature is
far larger than in most is left out of that feature's moments, or the others' values would vanish.
"""

from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.policy.features import CLIP, Normaliser

WILD = 1e5  # in units of a feature's scale; an agent that observes such a value is named
WILD_NOTICE = (
    "an observation lay far beyond a feature's usual spread, or beyond the other agents' values. "
    "It was clipped, but the environment may have a fault, or other units"
)
OUTLYING = 2.5  # decades between an agent's size of a feature and that of most agents
_LARGEST = 1e15  # its square, summed, fits a float32
_TAIL = 0.02  # the share of a batch that may be outliers, while a feature has no scale


def due(iteration: int) -> bool:
    """Whenever the data have grown by a tenth: at first each iteration, then ever more rarely."""
    mark = 1
    while mark < iteration:
        mark += 1 + mark // 10
    return mark == iteration


def _bits(iteration: int, normaliser: Normaliser) -> int:
    """Until the normaliser has found a feature, its values can be of any size and spread."""
    return 64 if iteration <= 2 or normaliser.unscaled.any() else 32


def magnitudes(observations: Array, normaliser: Normaliser) -> Array:
    """Whether each feature has a size, its order of magnitude, and the square of that."""
    sizes = np.median(np.abs(observations - normaliser.mean), axis=0) / normaliser.scale
    decades = np.rint(np.log10(np.where(sizes > 0, sizes, 1).clip(max=1e300)))
    return np.concatenate([sizes > 0, decades, decades**2])


def unfitted(own: Array, normaliser: Normaliser) -> Array:
    """From an agent's `magnitudes`, the features that have no scale, or lie well beyond it."""
    present, decades, _ = own.reshape(3, -1)
    return np.asarray((present > 0) & (normaliser.unscaled | (decades >= 1)))


def outlying(own: Array, total: Array, normaliser: Normaliser) -> Array:
    """The features in which an agent is far above most, from its `magnitudes` and their total.

    If the agents lie in two clusters, the mean and the variance give the distance between them.
    The upper one is the smaller if it lies more than a standard deviation above the mean.
    """
    (_, decades, _), (counts, first, second) = own.reshape(3, -1), total.reshape(3, -1)
    mean = first / np.maximum(counts, 1)
    gap, variance = decades - mean, np.maximum(second / np.maximum(counts, 1) - mean**2, 0)
    few = (gap > 0) & (gap**2 > 0.75 * variance)  # of two agents, the upper counts as the fewer
    far = gap**2 + variance > OUTLYING * gap
    return np.asarray(few & far & unfitted(own, normaliser))


class Increments(NamedTuple):
    """Sums over the observations since the normaliser last moved."""

    samples: float
    wild: float  # how many values
    first: Array
    second: Array
    omitted: Array  # how many of the samples are not in each feature's sums

    @classmethod
    def none(cls, features: int) -> "Increments":
        return cls(0.0, 0.0, *np.zeros((3, features)))

    @classmethod
    def layout(cls, iteration: int, normaliser: Normaliser) -> "Layout[Increments]":
        features = len(normaliser.mean)
        bits = _bits(iteration, normaliser)
        samples = Slot(None, 64, name="samples")
        first = Slot(features, bits, unlike=True, counted_by="samples")
        second = Slot(
            features, bits, unlike=True, counted_by="samples", squares=True, watched="moments"
        )
        omitted = Slot(features, 32, counted_by="samples")
        return Layout(cls, (samples, Slot(None, 32), first, second, omitted))

    def check(self, most: int) -> None:
        """As the total of agents that can have taken `most` steps."""
        if not 0 < self.samples <= most:
            raise InputError(f"a report claims {self.samples:,.0f} samples")
        negative = min(self.second.min(), self.omitted.min()) < 0
        if negative or self.omitted.max() > 1.001 * self.samples:
            raise InputError("the observations' moments are impossible")

    def without(self, features: Array) -> "Increments":
        first, second = np.where(features, 0, [self.first, self.second])
        wild, omitted = self.wild + features.sum(), self.samples * features
        return Increments(self.samples, wild, first, second, omitted)

    def extended(self, observations: Array, normaliser: Normaliser) -> "Increments":
        observations = np.asfortranarray(observations)  # NumPy is slow over a short last axis
        values = (observations - normaliser.mean) / normaliser.scale
        centre, unit = np.zeros(values.shape[1]), np.ones(values.shape[1])
        if (unscaled := normaliser.unscaled).any():
            centre[unscaled], unit[unscaled] = _own_range(values[:, unscaled])
        bounded = np.clip(
            values, *np.clip(centre + np.outer([-CLIP, CLIP], unit), -_LARGEST, _LARGEST)
        )
        return Increments(
            self.samples + len(values),
            self.wild + float(np.count_nonzero(np.abs(values - bounded) > WILD * unit)),
            self.first + bounded.sum(axis=0),
            self.second + np.einsum("ij,ij->j", bounded, bounded),
            self.omitted,
        )


def _own_range(values: Array) -> tuple[Array, Array]:
    """The batch's own centre and reach. Only outliers lie beyond ten times that reach."""
    centre = np.median(values, axis=0)
    rank = max(0, len(values) - 1 - max(2, int(_TAIL * len(values))))
    reach = np.partition(np.abs(values - centre), rank, axis=0)[rank]
    return centre, np.where(reach > 0, reach, np.inf)


class Moments(NamedTuple):
    """Of all observations so far."""

    samples: float
    mean: Array
    variance: Array

    @classmethod
    def behind(cls, normaliser: Normaliser, samples: float) -> "Moments":
        variance = np.where(normaliser.unscaled, 0, normaliser.scale**2)
        return cls(samples, normaliser.mean, variance)

    def extended(self, total: Increments, iteration: int, normaliser: Normaliser) -> "Moments":
        counted = np.maximum(total.samples - total.omitted, 1e-6 * total.samples)
        shift = total.first / counted
        within = total.second / counted - shift**2
        rounding = (1e-6 if _bits(iteration, normaliser) == 32 else 1e-13) * shift**2
        variance = np.where(within > rounding, within, 0) * normaliser.scale**2
        gap = normaliser.mean + normaliser.scale * shift - self.mean
        samples = self.samples + total.samples
        new, old = total.samples / samples, self.samples / samples
        # A feature that starts to vary late would get too small a scale from its constant past.
        late = (self.spread == 0) & (variance > 0)
        before = np.where(late, variance + gap**2, self.variance)
        return Moments(
            samples,
            self.mean + new * gap,
            old * before + new * variance + old * new * gap**2,
        )

    @property
    def spread(self) -> Array:
        """The standard deviation, or zero where it is only rounding."""
        return np.sqrt(np.where(self.variance > (1e-12 * self.mean) ** 2, self.variance, 0))


def encode(mean: Array, std: Array, current: Normaliser) -> bytes:
    """A move, in the current normaliser's units: float16 if that is good to 1%, else float64."""
    relative = np.array([mean - current.mean, std]) / current.scale
    relative[0, (std == 0) & (np.abs(mean - current.mean) <= 1e-12 * np.abs(mean))] = 0  # rounding
    with np.errstate(over="ignore"):
        short = relative.astype("<f2")
    close = (np.abs(short - relative) <= 0.01 * relative[1]).all()
    return bytes(short if close else relative.astype("<f8"))


def decode(payload: bytes, current: Normaliser) -> tuple[Array, Array]:
    """The mean and the standard deviation."""
    dtype = {4 * len(current.mean): "<f2", 16 * len(current.mean): "<f8"}.get(len(payload))
    if dtype is None:
        raise InputError(
            f"{len(payload):,} bytes are not the moments of {len(current.mean):,} features"
        )
    with np.errstate(over="ignore"):
        shift, std = np.frombuffer(payload, dtype).reshape(2, -1) * current.scale
    if not (np.abs(shift) < 1e100).all() or not ((std >= 0) & (std < 1e100)).all():
        raise InputError("the observations' moments are negative, too large or not finite")
    return current.mean + shift, std
