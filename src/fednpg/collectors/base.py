"""What a collector is: it gives an agent its batch, under the policy that it is handed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fednpg.arrays import Array, Saved
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser


class Batch(NamedTuple):
    observations: Array
    choices: Array
    rewards: Array
    ends: Array  # True where the next row does not follow on: an episode's end, or the batch's
    cuts: Array  # the ends that are not terminal, so that their value goes on
    cut_observations: Array  # the observation after each cut
    returns: Array  # of the episodes that ended

    def normalised(self, normaliser: Normaliser) -> "Batch":
        return self._replace(
            observations=normaliser(self.observations),
            cut_observations=normaliser(self.cut_observations),
        )


@dataclass(frozen=True)
class Behaviour:
    """The policy that a batch is drawn under."""

    network: PolicyNetwork
    parameters: Array
    normaliser: Normaliser


class Collector(ABC):
    """It replaces its fields and never changes them in place, so a shallow copy keeps a state."""

    @abstractmethod
    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch: ...

    def save(self) -> Saved:
        """Where its episodes stand."""
        return {}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Get back there. It yields None as it goes, and the reason if it cannot."""
        return iter(())
