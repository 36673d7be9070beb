"""The shared observation normaliser, and the moments from which it is pooled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fednpg.arrays import Array

CLIP = 10.0  # in standard deviations
_UNCLIPPED = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Moments:
    """The count, mean and standard deviation of some observations."""

    count: float
    mean: Array
    std: Array

    @classmethod
    def empty(cls, features: int) -> "Moments":
        return cls(0.0, np.zeros(features), np.zeros(features))

    @classmethod
    def of(cls, observations: Array) -> "Moments":
        return cls(len(observations), observations.mean(axis=0), observations.std(axis=0))

    @classmethod
    def pooled(cls, parts: Sequence["Moments"]) -> "Moments":
        """The moments of all the parts' observations together. One part must have some."""
        count = sum(float(part.count) for part in parts)
        mean = np.sum([part.count / count * part.mean for part in parts], axis=0)
        squares = [part.count / count * (part.std**2 + (part.mean - mean) ** 2) for part in parts]
        return cls(count, mean, np.sqrt(np.sum(squares, axis=0)))


@dataclass(frozen=True)
class Normaliser:
    mean: Array
    scale: Array
    clip: Array  # one number

    @classmethod
    def initial(cls, features: int, will_move: bool) -> "Normaliser":
        """The identity. One that will never learn the features' scales must not clip them."""
        clip = np.array(CLIP if will_move else _UNCLIPPED)
        return cls(np.zeros(features), np.ones(features), clip)

    def __call__(self, observations: Array) -> Array:
        scaled = (observations - self.mean) / self.scale
        return np.asarray(np.clip(scaled, -self.clip, self.clip), np.float32)

    def moved_to(self, mean: Array, std: Array) -> "Normaliser":
        """A feature that varies by no more than rounding keeps its scale."""
        scale = np.where(std > 1e-8 + 1e-12 * np.abs(mean), std, self.scale)
        return Normaliser(mean, scale, np.array(CLIP))
