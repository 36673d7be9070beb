"""The shared observation normaliser."""

from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array

CLIP = 10.0  # in units of a feature's scale
_UNCLIPPED = float(np.finfo(np.float32).max)


class Normaliser(NamedTuple):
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

    @property
    def unscaled(self) -> Array:
        """Which features still have the identity's scale, because they have yet to vary."""
        return np.asarray(self.scale == 1)

    def moved_to(self, mean: Array, spread: Array) -> "Normaliser":
        """A feature with no spread keeps its scale."""
        return Normaliser(mean, np.where(spread > 0, spread, self.scale), np.array(CLIP))
