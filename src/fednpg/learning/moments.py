"""What the normaliser is learned from: each agent's increments, and the server's totals.

An observation counts as the policy sees it: in the normaliser's units, and clipped. So no outlier
moves the normaliser far, and no scale is too small or too large.
"""

from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.policy.normaliser import CLIP, Normaliser

WILD = 1e5  # in units of a feature's scale; an agent that observes such a value is named
_LARGEST = 1e15  # its square, summed, fits a float32
_TAIL = 0.02  # the share of a batch that may be outliers, while a feature has no scale


class Increments(NamedTuple):
    """Sums over the observations since the normaliser last moved."""

    samples: float
    wild: float  # how many values
    first: Array
    second: Array
    active: Array  # how often each feature was not zero

    @classmethod
    def none(cls, features: int) -> "Increments":
        return cls(0.0, 0.0, *np.zeros((3, features)))

    def extended(self, observations: Array, normaliser: Normaliser) -> "Increments":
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
            self.active + np.count_nonzero(observations, axis=0),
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
    active: Array  # the share in which each feature was not zero

    @classmethod
    def behind(cls, normaliser: Normaliser, samples: float) -> "Moments":
        variance = np.where(normaliser.unscaled, 0, normaliser.scale**2)
        return cls(samples, normaliser.mean, variance, np.ones(len(variance)))

    def extended(self, total: Increments, normaliser: Normaliser, bits: int) -> "Moments":
        """`bits` is the precision in which the increments travelled."""
        shift = total.first / total.samples
        within = total.second / total.samples - shift**2
        rounding = (1e-6 if bits == 32 else 1e-13) * shift**2
        variance = np.where(within > rounding, within, 0) * normaliser.scale**2
        gap = normaliser.mean + normaliser.scale * shift - self.mean
        samples = self.samples + total.samples
        new, old = total.samples / samples, self.samples / samples
        return Moments(
            samples,
            self.mean + new * gap,
            old * self.variance + new * variance + old * new * gap**2,
            old * self.active + new * total.active / total.samples,
        )

    @property
    def spread(self) -> Array:
        """The standard deviation, or zero where it is only rounding.

        A feature that is mostly zero gets about the size that it has when it is not. Its standard
        deviation would blow those values up.
        """
        varies = (self.variance > (1e-12 * self.mean) ** 2) & (self.active > 0)
        return np.sqrt(np.divide(self.variance, self.active, np.zeros(len(varies)), where=varies))
