"""What a collector is: it gives an agent its batch, under the policy that it is handed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fednpg.arrays import Array, Saved
from fednpg.envs.interface import Measured
from fednpg.errors import AgentError, InputError
from fednpg.policy.features import Normaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream


class Ends(NamedTuple):
    """The steps from which the next row of a batch does not follow on. Its last is one of them."""

    steps: ArrayLike
    terminated: ArrayLike
    observations: ArrayLike  # that each led to


class Batch(NamedTuple):
    observations: Array
    choices: Array
    rewards: Array
    ends: Array  # True where the next row does not follow on: an episode's end, or the batch's
    truncations: Array  # the ends that are not terminal, so that their value goes on
    final_observations: Array  # the observation after each truncation
    returns: Array  # of the episodes that ended
    legal: Array = np.zeros((0, 0), bool)  # each step's action mask; no columns if there is none
    # For each entry of `info` that is logged: how many of those episodes had it, and its sum.
    measures: Array = np.zeros((1, 2))
    # min(1, π/μ) of each step, if some were taken under an earlier policy μ; else empty.
    ratios: Array = np.zeros(0)
    reused: int = 0  # how many of its steps an earlier iteration has learned from

    @classmethod
    def of(
        cls,
        observations: Array,
        choices: Array,
        rewards: Array,
        legal: Array,
        ends: Ends,
        returns: ArrayLike,
        measures: Array,
    ) -> "Batch":
        """The first four have a row for each step, and `returns` one for each ended episode."""
        steps, truncated = np.array(ends.steps, int), ~np.array(ends.terminated, bool)
        last = np.zeros(len(rewards), bool)
        last[steps] = True
        finals = np.asarray(ends.observations, observations.dtype).reshape(len(steps), -1)
        taken = observations, choices, np.asarray(rewards, float), last
        return cls(*taken, steps[truncated], finals[truncated], np.array(returns), legal, measures)

    @classmethod
    def joined(cls, parts: Sequence["Batch"]) -> "Batch":
        starts = np.cumsum([0, *(len(it.rewards) for it in parts)])
        pairs = zip(parts, starts, strict=False)
        moved = [it._replace(truncations=it.truncations + at) for it, at in pairs]
        *fields, measures, ratios, reused = zip(*moved, strict=True)
        tally = np.sum(measures, axis=0)
        return cls._make([*map(np.concatenate, fields), tally, np.concatenate(ratios), sum(reused)])

    def reusable(self, count: int) -> "Batch":
        """Its last `count` steps, for a later iteration. Their episodes are not logged again."""
        first = len(self.rewards) - count
        kept = self.truncations >= first
        return Batch(
            observations=self.observations[first:],
            choices=self.choices[first:],
            rewards=self.rewards[first:],
            ends=self.ends[first:],
            truncations=self.truncations[kept] - first,
            final_observations=self.final_observations[kept],
            returns=self.returns[:0],
            legal=self.legal[first:],
            measures=np.zeros_like(self.measures),
            reused=count,
        )

    @property
    def new_steps(self) -> int:
        return len(self.rewards) - self.reused

    @property
    def importance(self) -> Array:
        """Each step's truncated importance weight."""
        return self.ratios if len(self.ratios) else np.ones(len(self.rewards))

    @property
    def terminations(self) -> int:
        """How many of its steps ended an episode for good."""
        return int(self.ends.sum()) - len(self.truncations)

    @property
    def tally(self) -> Array:
        """Like `measures`, with a first row for the return."""
        return np.vstack([[len(self.returns), self.returns.sum()], self.measures])

    def normalised(self, behaviour: "Behaviour") -> "Batch":
        return self._replace(
            observations=behaviour.inputs(self.observations),
            final_observations=behaviour.inputs(self.final_observations),
        )


def tallied(episodes: Iterable[Mapping[str, float]], keys: Measured) -> Array:
    """A batch's `measures`."""
    tally = np.zeros((len(keys), 2))
    for found in episodes:
        for row, key in zip(tally, keys, strict=True):
            if key and key in found:
                row += 1, found[key]
    return tally


@dataclass(frozen=True)
class Behaviour:
    """The policy that a batch is drawn under."""

    network: PolicyNetwork
    parameters: Array
    normaliser: Normaliser

    def inputs(self, rows: Array) -> Array:
        return self.network.features.normalised(rows, self.normaliser)

    def log_probabilities(self, batch: Batch) -> Array:
        """Of each step's action, up to a constant."""
        network = self.network
        outputs = network.outputs_in_blocks(self.parameters, self.inputs(batch.observations))
        return network.log_probabilities(self.parameters, outputs, batch.choices, batch.legal)


class Streams(NamedTuple):
    """One agent's randomness in one iteration."""

    episodes: np.random.Generator
    actions: np.random.Generator

    @classmethod
    def of(cls, seed: int | None, agent: int, iteration: int) -> "Streams":
        purposes = Stream.EPISODES, Stream.ACTIONS
        return cls(*(it.generator(seed, agent, iteration) for it in purposes))


def not_finite(what: str, step: int | None = None) -> AgentError:
    where = "" if step is None else f" at step {step} of a batch"
    return AgentError(f"the environment gave {what} with NaN or infinity{where}")


def endless(limit: int) -> InputError:
    return InputError(
        f"an episode has not ended after {limit:,} steps; with --episodes, give the "
        "environment a time limit, as with --env-arg max_episode_steps=N"
    )


class Collector(ABC):
    """It replaces its fields and never changes them in place, so a shallow copy keeps a state."""

    divisible = False  # whether `collect` takes any number of steps at no extra cost

    @abstractmethod
    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch: ...

    @abstractmethod
    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        """Whole episodes, for as long as more are asked for."""

    def follow(self, behaviour: Behaviour) -> None:
        """A newer policy, for one that samples between iterations."""

    def warm_up(self, behaviour: Behaviour) -> None:
        """Compile what it will run, and take no step."""

    def close(self) -> None:
        """The environments that it made itself."""

    def save(self) -> Saved:
        """Where its episodes stand."""
        return {}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Get back there. It yields None as it goes, and the reason if it cannot."""
        return iter(())
