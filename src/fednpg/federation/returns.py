"""An agent's part in the run's return, and in the entries of `info` that are logged with it.

Each of those is a mean over agents, of each agent's latest mean over episodes. A mean over all
episodes would count an agent for more the sooner its episodes end.

A *tally* has a row for the return and then one for each entry of `info`. A row is a count and a
sum: of episodes at an agent, and of agents in a report.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.config import MAX_EPISODE_STEPS


class EpisodeLog(NamedTuple):
    """What an agent remembers of the episodes that it has ended."""

    unreported: Array  # the tally of those since it last reported each row
    latest: Array  # for each row, 1 and the mean that it last reported, or zeros
    steps: float = 0.0  # that it has taken

    @classmethod
    def empty(cls, rows: int) -> "EpisodeLog":
        return cls(np.zeros((rows, 2)), np.zeros((rows, 2)))

    @property
    def has_news(self) -> Array:
        """For each row, whether an episode has added to it since it was last reported."""
        return np.asarray(self.unreported[:, 0] > 0)

    @property
    def awaited(self) -> bool:
        """Whether its first episode has yet to end, in a task that does not seem endless."""
        has_return = self.has_news[0] or self.latest[0, 0]
        return not has_return and self.steps < MAX_EPISODE_STEPS

    def extended(self, batch: Batch) -> "EpisodeLog":
        return EpisodeLog(self.unreported + batch.tally, self.latest, self.steps + batch.new_steps)

    def reported(self, released: Array) -> "EpisodeLog":
        """The log once the `released` rows are reported. Their new episodes become the latest."""
        renewed = (released & self.has_news)[:, None]
        counts = np.maximum(self.unreported[:, :1], 1)
        latest = np.where(renewed, self.unreported / counts, self.latest)
        return EpisodeLog(self.unreported * ~renewed, latest, self.steps)


def means(tally: Array, keys: Sequence[str] = ()) -> tuple[float | None, dict[str, float]]:
    """The mean return, and the mean of each entry of `info` that the tally has."""
    first, *rest = (total / count if count else None for count, total in tally.tolist())
    return first, {key: mean for key, mean in zip(keys, rest, strict=False) if mean is not None}
