"""An engine: a transport, with a life cycle."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Self

from fednpg.arrays import Tree
from fednpg.errors import InputError
from fednpg.federation.exchange import Transport
from fednpg.federation.protocol import Protocol
from fednpg.policy.spaces import Spaces


class Engine(Transport):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(finished=kind is None)

    @abstractmethod
    def open(self, expected: Spaces | None) -> Spaces:
        """Make or meet the environments, and return the spaces that they share.

        `expected` is those of a saved policy, for an engine that can turn an agent away.
        """

    @abstractmethod
    def start(self, protocol: Protocol, saved: Tree) -> None:
        """Create the agents. `saved` is what `save` returned, or empty for a new run."""

    @abstractmethod
    def save(self) -> Tree:
        """What the engine adds to a checkpoint."""

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Release everything. `finished` is false after an error or an interrupt."""


def common_spaces(spaces: Mapping[int, Spaces]) -> Spaces:
    (first, expected), *others = sorted(spaces.items())
    for agent, found in others:
        if found != expected:
            raise InputError(f"agent {first} has {expected}, but agent {agent} has {found}")
    return expected
