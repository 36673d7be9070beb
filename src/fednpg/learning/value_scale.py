"""The scale of a critic's values, which lets it learn alike at any scale of reward.

    V(s) = offset + scale · network(s)

The offset and the scale follow the mean and the standard deviation of the critic's targets. When
they move, the network's last layer moves too, so that V stays the same (van Hasselt et al., 2016).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.models.base import Model
from fednpg.models.mlp import Layer

Layered = Model[list[Layer]]  # A network whose weights are a list of layers.

_BATCH_WEIGHT = 0.1  # Each batch has this weight in the running mean and variance of the targets.
_LEAST_SCALE = 1e-3  # The scale is at least this share of the offset's size.
# Rewards are mostly a constant if their mean lies so many standard deviations from zero.
_CONSTANT_DEVIATIONS = 5.0
_TARGET_LIMIT = 100.0  # A target is clipped so many scales from the offset.
_REWARD_LIMIT = 10.0  # A glitch is over so many times the third largest reward of its batch.


class ValueScale(NamedTuple):
    """The map from a critic's outputs to its values. Checkpoints store it by its fields' names.

    Attributes:
        offset: The running mean of the targets.
        scale: Their running standard deviation. It is zero for as long as every target has been.
    """

    offset: float = 0.0
    scale: float = 0.0

    def begun(self, batch: Batch, gamma: float | None) -> "ValueScale":
        """Start the offset at r / (1 − γ), if a first batch's rewards are mostly a constant r.

        If the critic had to learn that value from zero, its error would drown the differences
        between the rewards for a long time. Rewards that are all equal have no differences, and
        there that error is useful: it moves the policy about until it finds some.
        """
        if self.scale or gamma is None or gamma == 1 or batch.terminations:
            return self
        level = float(batch.rewards.mean())
        differ = np.ptp(batch.rewards) > 0
        if differ and abs(level) > _CONSTANT_DEVIATIONS * batch.rewards.std():
            return ValueScale(offset=level / (1 - gamma))
        return self

    def unscaled(self, outputs: Array) -> Array:
        """Turn the network's outputs into values, in float64."""
        return np.asarray(self.offset + self.scale * outputs.astype(float))

    def scaled(self, targets: Array) -> Array:
        """Turn targets for the values into targets for the network's outputs, in float32."""
        return ((targets - self.offset) / (self.scale or 1)).astype(np.float32)

    def bounded(self, targets: Array) -> Array:
        """Clip far targets, so that one batch cannot raise the scale for hundreds of iterations."""
        limit = _TARGET_LIMIT * self.scale if self.scale else np.inf
        return np.asarray(targets.clip(self.offset - limit, self.offset + limit))

    def without_glitches(self, batch: Batch, offset: float = 0.0) -> Batch:
        """Clip a batch's glitches for a critic's targets, or give the very batch if it has none.

        A glitch is a reward that lies far beyond both the values and the batch's other rewards.
        Bounding the targets is not enough: at first there is no scale, and later a glitch reaches
        every earlier step of its episode. The policy still learns from the true rewards.

        `offset` is what the agent itself adds to the values.
        """
        sizes = np.abs(batch.rewards)
        third_largest = np.sort(sizes)[-3:][0]  # A batch with fewer steps gives its smallest.
        largest_value = _TARGET_LIMIT * self.scale + abs(self.offset + offset)
        limit = max(_REWARD_LIMIT * third_largest, largest_value)
        if not 0 < limit < sizes.max():
            return batch
        return replace(batch, rewards=batch.rewards.clip(-limit, limit))

    def tracking(self, shift: float, square: float, parts: int = 1) -> "ValueScale":
        """Move towards the mean and the standard deviation of a batch's targets.

        Args:
            shift: The mean of the targets less the offset.
            square: The mean square of the same.
            parts: How often this is called for each batch.
        """
        weight = _BATCH_WEIGHT / parts if self.scale else 1.0
        move = weight * shift
        offset = float(self.offset + move)
        square_about_offset = max(square - 2 * move * shift + move**2, 0)
        variance = (1 - weight) * self.scale**2 + weight * square_about_offset
        scale = max(math.sqrt(variance), _LEAST_SCALE * abs(offset))
        return ValueScale(offset=offset, scale=scale)

    def carried_to(self, new: "ValueScale", model: Layered, parameters: Array) -> Array:
        """Give the parameters with which `model` has the same values under the `new` scale."""
        parameters = parameters.copy()
        if self.scale and new.scale:
            weights, bias = model.unflatten(parameters)[-1]  # They are views of `parameters`.
            ratio = float(self.scale / new.scale)
            weights *= ratio
            bias *= ratio
            bias += float((self.offset - new.offset) / new.scale)
        return parameters
