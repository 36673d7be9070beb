"""The seam of the critics: a critic takes an agent's steps, and gives their advantages.

There are two. An `OwnCritic` is fitted at its agent, to that agent's steps alone. The shared critic
is fitted through sums, and `SharedCriticView` is an agent's part in it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array, Saved
from fednpg.collectors.steps import Batch
from fednpg.learning.calibration import AdvantageSums

if TYPE_CHECKING:
    from fednpg.learning.critic_targets import Targets


class Adjustments(NamedTuple):
    """What sets one agent's values apart from the federation's."""

    unit: float  # which its rewards are divided by
    offset: float  # which it adds to a shared critic's values
    code: Array | None  # which it adds to a shared critic's weights, with `--personal`


@dataclass(frozen=True)
class Estimate:
    """A normalised batch with its advantages, in the federation's unit of reward."""

    batch: Batch
    advantages: Array
    slope: float = 0.0  # how far the mean advantage falls when the agent's offset rises by one

    @cached_property
    def sums(self) -> AdvantageSums:
        """The sums from which the federation finds the advantages' mean and scale."""
        squares = float(self.advantages @ self.advantages)
        return AdvantageSums(self.advantages.sum(), squares)


class Critic(ABC):
    """An agent's critic. An iteration calls `begin` with its normalised batch, and then `estimate`.

    A critic replaces its fields and never changes them in place, so a shallow copy keeps a state.
    """

    def begin(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments
    ) -> "Targets | None":
        """Give the samples from which the agent's terms of the federation's fit are made, if any.

        This comes before the agents compare their units of reward, so that the fit can start with
        the first exchange.
        """
        return None

    @abstractmethod
    def estimate(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments, targets: "Targets | None"
    ) -> Estimate:
        """Give the batch's advantages, and learn from it. `targets` is what `begin` gave."""

    def save(self) -> Saved:
        """Give the state that the agent alone holds."""
        return {}

    def restore(self, saved: Saved) -> None:
        """Take up a state that `save` gave."""
