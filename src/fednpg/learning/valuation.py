"""A batch, judged by a critic, in the federation's units of reward."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Batch
from fednpg.config import Learning
from fednpg.learning.advantages import advantages
from fednpg.learning.calibration import Calibration, Sizes
from fednpg.learning.own_critic import OwnCritic
from fednpg.learning.shared_critic import Fit, Lesson


@dataclass(frozen=True)
class Valuation:
    batch: Batch  # normalised
    advantages: Array
    lesson: Lesson | None = None  # for the shared critic
    lever: float = 0.0  # how far the mean advantage falls when the agent's offset rises by one

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.batch, self.advantages)


def by_own_critic(
    critic: OwnCritic, batch: Batch, calibration: Calibration, iteration: int
) -> Valuation:
    estimates = critic.learn(batch, iteration) / calibration.unit
    return Valuation(batch._replace(rewards=batch.rewards / calibration.unit), estimates)


def by_shared_critic(
    fit: Fit, batch: Batch, calibration: Calibration, learning: Learning
) -> Valuation:
    batch = batch._replace(rewards=batch.rewards / calibration.unit)
    state, mlp = fit.state, fit.mlp
    values, cut_values = (
        state.scale.values(mlp, state.parameters, inputs)
        for inputs in (batch.observations, batch.cut_observations)
    )
    offset = calibration.offset
    estimates = advantages(batch, values + offset, cut_values + offset, learning)
    unpaid = batch._replace(rewards=np.zeros(len(values)))
    raised = advantages(unpaid, np.ones(len(values)), np.ones(len(cut_values)), learning)
    lesson = Lesson(mlp, batch.observations, values + estimates)
    return Valuation(batch, estimates, lesson, -float(raised.mean()))
