"""V(s) = offset + scale · network(s), so that a critic learns alike at any scale of reward.

When the offset and scale move, the last layer moves to keep V (van Hasselt et al., 2016).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.models.base import Model
from fednpg.models.mlp import Layer

Layered = Model[list[Layer]]

_TRACKING = 0.1  # the weight of each batch in the running mean and variance of the targets
_OFFSET = 5.0  # in the rewards' standard deviations
_REACH = 100.0  # in scales
_REWARD_REACH = 10.0  # times a batch's third largest reward


class ValueScale(NamedTuple):
    offset: float = 0.0
    scale: float = 0.0  # zero until a target is not

    def begun(self, batch: Batch, gamma: float | None) -> "ValueScale":
        """For a first batch. Rewards that are mostly an offset have a value that is known at once.

        Learned from zero, the critic's error would drown their differences for a long time. Equal
        rewards have none, and there that error moves the policy about until it finds some.
        """
        if self.scale or gamma in (None, 1) or batch.terminations:
            return self
        level = float(batch.rewards.mean())
        offset = np.ptp(batch.rewards) > 0 and abs(level) > _OFFSET * batch.rewards.std()
        return ValueScale(level / (1 - (gamma or 0))) if offset else self

    def unscaled(self, outputs: Array) -> Array:
        return np.asarray(self.offset + self.scale * outputs.astype(float))

    def scaled(self, targets: Array) -> Array:
        return ((targets - self.offset) / (self.scale or 1)).astype("f")

    def bounded(self, targets: Array) -> Array:
        """So that one batch cannot raise the scale for hundreds of iterations."""
        reach = _REACH * self.scale or np.inf
        return np.asarray(targets.clip(self.offset - reach, self.offset + reach))

    def without_glitches(self, batch: Batch, offset: float = 0.0) -> Batch:
        """For a critic's targets. `offset` is what the agent adds to the values.

        A reward is clipped if it lies far beyond both the values and the batch's other rewards.
        Bounding the targets is not enough: at first there is no scale, and later a glitch reaches
        every earlier step of its episode. The policy still learns from the true rewards.
        """
        usual = np.sort(np.abs(batch.rewards))[-3:][0]
        reach = max(_REWARD_REACH * usual, _REACH * self.scale + abs(self.offset + offset))
        if not 0 < reach < np.abs(batch.rewards).max():
            return batch
        return replace(batch, rewards=batch.rewards.clip(-reach, reach))

    def tracking(self, shift: float, square: float, parts: int = 1) -> "ValueScale":
        """From the targets' mean distance to the offset, and its mean square.

        `parts` is how often it is called for each batch.
        """
        weight = _TRACKING / parts if self.scale else 1.0
        move = weight * shift
        around = max(square - 2 * move * shift + move**2, 0)
        variance = (1 - weight) * self.scale**2 + weight * around
        offset = float(self.offset + move)
        return ValueScale(offset, max(math.sqrt(variance), 1e-3 * abs(offset)))

    def carried_to(self, new: "ValueScale", model: Layered, parameters: Array) -> Array:
        """The parameters that give the same values under the new scale."""
        parameters = parameters.copy()
        if self.scale and new.scale:
            weights, bias = model.unflatten(parameters)[-1]
            weights *= float(self.scale / new.scale)
            bias *= float(self.scale / new.scale)
            bias += float((self.offset - new.offset) / new.scale)
        return parameters
