"""The interface of a critic that the federation fits together, through sums alone.

An iteration's fit is a few steps. In each, the agents send a term, the server makes a message of
the terms' mean, and everyone applies that message, in arithmetic that is the same on every CPU.
`federation/channel.py` carries the terms and the messages, beside the policy's own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from fednpg.aggregation.layout import Layout
from fednpg.policy.features import Normaliser

State = TypeVar("State")


class FitStep(NamedTuple):
    """One step of a fit, which takes one exchange.

    A *fit* is what everyone knows between two steps. Its `state` is the critic's state so far.

    Attributes:
        term: What an agent computes from the fit and its own targets, as a mean over its samples.
        uplink: The layout of a term.
        message: What the server makes of the fit and the mean of the terms.
        downlink: The layout of that message.
        apply: How everyone gets the next fit from the fit and the message.
    """

    term: Callable[[Any, Any], object]
    uplink: Layout[object]
    message: Callable[[Any, Any], object]
    downlink: Layout[object]
    apply: Callable[[Any, Any], Any]


class FederatedCritic(ABC, Generic[State]):
    """The parts of a shared critic that never change.

    Attributes:
        initial: The state that everyone starts from, which comes from the run's seed.
    """

    initial: State

    @abstractmethod
    def steps(self, iteration: int) -> list[FitStep]:
        """Give the steps of this iteration's fit, in order. Every iteration has as many.

        The first step's term is sent before the agents have compared their units of reward.
        """

    @abstractmethod
    def begin_fit(self, state: State, iteration: int) -> Any:
        """Give an iteration's fit before its first step."""

    def renormalised(self, state: State, old: Normaliser, new: Normaliser) -> State:
        """Give the state after the observations' normaliser has moved."""
        return state
