"""The interface of a critic, which takes an agent's steps and gives their advantages.

There are three critics. An `OwnCritic` is fitted at its agent, to that agent's batches alone. The
shared critic is fitted through sums over all agents, and `SharedCriticView` is one agent's part. A
`ReplayCritic` keeps its agent's steps, and learns action values from them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array, Saved
from fednpg.collectors.steps import Batch
from fednpg.learning.calibration import AdvantageSums, log_spread


class Adjustments(NamedTuple):
    """What sets one agent's values apart from the federation's.

    Attributes:
        unit: What the agent divides its rewards by.
        offset: What it adds to a shared critic's values.
        code: What it adds to a shared critic's weights under `--personal`, and otherwise None.
        policy_code: What it then adds to the policy's.
    """

    unit: float
    offset: float
    code: Array | None
    policy_code: Array | None = None

    def acting(self, parameters: Array) -> Array:
        """Give the parameters that the agent acts on, from the shared policy's."""
        return parameters if self.policy_code is None else parameters + self.policy_code


@dataclass(frozen=True)
class Estimate:
    """A batch with the advantages that a critic has estimated for it.

    Attributes:
        batch: The steps, with normalised observations. Under `--replay` they are not those that
            the agent has just taken, but stored states with fresh actions.
        advantages: Each step's, in the federation's unit of reward and not yet standardised.
        slope: How far the mean advantage falls when the agent's offset rises by one. It is zero
            for a critic that takes no offset.
        penalties: What the agent's costs take off each standardised advantage, if it has any.
    """

    batch: Batch
    advantages: Array
    slope: float = 0.0
    penalties: Array | None = None

    @cached_property
    def sums(self) -> AdvantageSums:
        """The sums from which the federation finds the advantages' mean and scale."""
        squares = float(self.advantages @ self.advantages)
        return AdvantageSums(total=self.advantages.sum(), squares=squares)


class Critic(ABC):
    """An agent's critic. An iteration calls `begin` with its normalised batch, and then `estimate`.

    A critic replaces its fields and never changes them in place, so a shallow copy keeps a state.
    """

    def remember(self, batch: Batch, iteration: int, stream: int) -> None:
        """Take note of new steps, in raw units. `stream` numbers the draws that belong to them."""

    def log_spread(self, batch: Batch) -> float | None:
        """Give the `log_spread` by which the agent compares its unit of reward with the others'."""
        return log_spread(batch.rewards, batch.terminations)

    def begin(self, shared: SharedState, batch: Batch, adjustments: Adjustments) -> Any:
        """Give the targets from which the agent's terms of the federation's fit are made, if any.

        This comes before the agents compare their units of reward, so that the fit can start with
        the first exchange.
        """
        return None

    @abstractmethod
    def estimate(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments, targets: Any
    ) -> Estimate:
        """Give the batch's advantages, and learn from it. `targets` is what `begin` gave."""

    def advantages_of(
        self, samples: Batch, shared: SharedState, batch: Batch, adjustments: Adjustments
    ) -> Array:
        """Learn from a batch, and give the advantages of the samples that another critic chose.

        This is how an agent's own critic of a cost goes along with the critic of its rewards.
        """
        targets = self.begin(shared, batch, adjustments)
        return self.estimate(shared, batch, adjustments, targets).advantages

    def warm_up(self, shared: SharedState, targets: Any) -> None:
        """Compile what the agent's terms of the federation's fit will run."""

    def save(self, since: int = 0) -> Saved:
        """Give the state that the agent alone holds.

        It leaves out any chunk of steps that was complete before the iteration `since`.
        """
        return {}

    def restore(self, saved: Saved) -> None:
        """Take up a state that `save` gave."""
