"""An agent's part in the run's return, and in the entries of `info` that are logged with it.

Each of those is a mean over agents, of each agent's latest mean over episodes. A mean over all
episodes would count an agent for more the sooner its episodes end.

A *tally* is an array with a row for the return, and then one for each entry of `info`. A row is a
count and a sum. At an agent they are over episodes, and in a report they are over agents.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.config import MAX_EPISODE_STEPS

RETURN = 0  # This row of a tally is the return's.
COUNT = 0  # This column of a tally has the counts.
REMEMBERED_ITERATIONS = 20  # An agent that is not drawn still counts in the return for this long.


class EpisodeLog(NamedTuple):
    """What an agent remembers of the episodes that it has ended. The names are keys in checkpoints.

    Attributes:
        unreported: The tally of the episodes since it last reported each row.
        latest: A tally whose rows have 1 and the mean that it last reported, or else zeros.
        steps: How many steps it has taken.
    """

    unreported: Array
    latest: Array
    steps: float = 0.0

    @classmethod
    def empty(cls, rows: int) -> "EpisodeLog":
        """Make the log of an agent that has taken no step, for tallies of this many rows."""
        return cls(unreported=np.zeros((rows, 2)), latest=np.zeros((rows, 2)))

    @property
    def has_new_episodes(self) -> Array:
        """For each row, whether an episode has added to it since it was last reported."""
        return np.asarray(self.unreported[:, COUNT] > 0)

    @property
    def awaits_first_return(self) -> bool:
        """Whether its first episode has yet to end, in a task that does not seem endless."""
        has_return = self.has_new_episodes[RETURN] or self.latest[RETURN, COUNT]
        return not has_return and self.steps < MAX_EPISODE_STEPS

    def extended(self, batch: Batch) -> "EpisodeLog":
        """Give the log with a batch's episodes and steps added."""
        return self._replace(
            unreported=self.unreported + batch.tally, steps=self.steps + batch.new_steps
        )

    def reported(self, released: Array) -> "EpisodeLog":
        """Give the log once the `released` rows are reported. Their new episodes set `latest`."""
        renewed = (released & self.has_new_episodes)[:, None]
        counts = np.maximum(self.unreported[:, COUNT, None], 1)
        return self._replace(
            unreported=self.unreported * ~renewed,
            latest=np.where(renewed, self.unreported / counts, self.latest),
        )


class LatestReports(NamedTuple):
    """Each agent's last tally, which a server keeps if it draws only some agents in an iteration.

    A mean over the drawn agents alone would swing with the draw. The names are keys in checkpoints.

    Attributes:
        tallies: The tally that each agent last reported.
        iterations: The iteration in which it did, or 0 if it has yet to report a return.
    """

    tallies: Array
    iterations: Array

    @classmethod
    def none(cls, agents: int, rows: int) -> "LatestReports":
        """Make the record of agents that have reported nothing, for tallies of this many rows."""
        return cls(tallies=np.zeros((agents, rows, 2)), iterations=np.zeros(agents, int))

    def extended(self, reported: Mapping[int, Array], iteration: int) -> "LatestReports":
        """Give the record with the tallies that some agents reported in this iteration."""
        tallies = self.tallies.copy()
        iterations = self.iterations.copy()
        for agent, tally in reported.items():
            if tally[RETURN, COUNT]:
                tallies[agent] = tally
                iterations[agent] = iteration
        return LatestReports(tallies=tallies, iterations=iterations)

    def total(self, agents: Sequence[int], iteration: int) -> Array:
        """Add up these agents' recent tallies. The total is zero while it waits for a first one."""
        heard_in = self.iterations[agents]
        if iteration < REMEMBERED_ITERATIONS and not heard_in.all():
            return np.zeros(self.tallies.shape[1:])
        recent = heard_in > iteration - REMEMBERED_ITERATIONS
        return np.asarray(self.tallies[agents][recent].sum(axis=0))


def means(tally: Array, keys: Sequence[str] = ()) -> tuple[float | None, dict[str, float]]:
    """Give a tally's mean return or None, and the mean of each entry of `info` that it counts.

    `keys` names the rows after the first.
    """
    mean_return, *others = (total / count if count else None for count, total in tally.tolist())
    info = {key: mean for key, mean in zip(keys, others, strict=False) if mean is not None}
    return mean_return, info
