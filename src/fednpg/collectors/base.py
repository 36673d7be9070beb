"""What a collector is: it gives an agent its batch, under the policy that it is handed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.steps import Batch
from fednpg.policy.features import Normaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream


@dataclass(frozen=True)
class Behaviour:
    """The behaviour policy: the one that a batch is drawn under."""

    network: PolicyNetwork
    parameters: Array
    normaliser: Normaliser

    def inputs(self, rows: Array) -> Array:
        """Normalise rows of observations for the network."""
        return self.network.features.normalised(rows, self.normaliser)

    def log_probabilities(self, batch: Batch) -> Array:
        """Give the log probability of each step's action, up to a constant."""
        network = self.network
        outputs = network.outputs_in_blocks(self.parameters, self.inputs(batch.observations))
        return network.log_probabilities(self.parameters, outputs, batch.choices, batch.legal)


class Streams(NamedTuple):
    """One agent's randomness in one iteration."""

    episodes: np.random.Generator  # for the environment's seeds
    actions: np.random.Generator  # for the policy's noise

    @classmethod
    def of(cls, seed: int | None, agent: int, iteration: int) -> "Streams":
        """Derive the streams from the run's seed, or with None from the system's entropy."""
        return cls(
            episodes=Stream.EPISODES.generator(seed, agent, iteration),
            actions=Stream.ACTIONS.generator(seed, agent, iteration),
        )


class Collector(ABC):
    """The source of one agent's batches.

    A copy that `copy.copy` makes must keep the state that `save` gives, whatever the original does
    next. That is how an agent can save the state from before an iteration that failed.
    """

    divisible = False  # whether `collect` takes any number of steps at no extra cost

    @abstractmethod
    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        """Take `steps` steps. The iteration picks the random streams."""

    @abstractmethod
    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        """Yield whole episodes, for as long as more are asked for."""

    def follow(self, behaviour: Behaviour) -> None:
        """Take note of a newer policy, if this collector samples between iterations."""

    def warm_up(self, behaviour: Behaviour) -> None:
        """Compile what `collect` will run, and take no step."""

    def close(self) -> None:
        """Close the environments that this collector made itself."""

    def save(self) -> Saved:
        """Give what is needed to go on with the episodes in progress."""
        return {}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Return to a saved state. Yield None at each pause, and the reason if it fails."""
        return iter(())
