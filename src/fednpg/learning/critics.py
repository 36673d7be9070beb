"""The interface of a critic, which takes an agent's steps and gives their advantages.

There are two critics. An `OwnCritic` is fitted at its agent, to that agent's steps alone. The
shared critic is fitted through sums over all agents, and `SharedCriticView` is one agent's part.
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
    """What sets one agent's values apart from the federation's.

    Attributes:
        unit: What the agent divides its rewards by.
        offset: What it adds to a shared critic's values.
        code: What it adds to a shared critic's weights under `--personal`, and otherwise None.
    """

    unit: float
    offset: float
    code: Array | None


@dataclass(frozen=True)
class Estimate:
    """A batch with the advantages that a critic has estimated for it.

    Attributes:
        batch: The steps, with normalised observations.
        advantages: Each step's, in the federation's unit of reward and not yet standardised.
        slope: How far the mean advantage falls when the agent's offset rises by one. It is zero
            for a critic that takes no offset.
    """

    batch: Batch
    advantages: Array
    slope: float = 0.0

    @cached_property
    def sums(self) -> AdvantageSums:
        """The sums from which the federation finds the advantages' mean and scale."""
        squares = float(self.advantages @ self.advantages)
        return AdvantageSums(total=self.advantages.sum(), squares=squares)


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
