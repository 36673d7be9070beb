"""Engines whose agents all belong to one owner, and live in workers that each run a `Host`."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle

from fednpg.arrays import Tree
from fednpg.config import Settings
from fednpg.engines.base import Engine, common_spaces
from fednpg.errors import AgentError, FedNPGError, InputError
from fednpg.experience.environments import Source
from fednpg.federation.protocol import Protocol
from fednpg.policy.spaces import Spaces

START_SECONDS = 60.0  # a worker's imports and compilation, which `timeout` does not count
CLOSE_SECONDS = 5.0


@dataclass(frozen=True)
class Failure:
    cause: str
    bad_input: bool

    def error(self, agent: int) -> FedNPGError:
        return (InputError if self.bad_input else AgentError)(f"agent {agent}: {self.cause}")


class Pool(Engine):
    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        self.settings = settings
        self.agents = list(range(settings.agents))
        try:
            self.sources = {
                agent: cloudpickle.dumps(source) for agent, source in enumerate(sources)
            }
        except Exception as error:
            raise InputError(
                f"the environment's factory cannot be sent to a worker: {error}"
            ) from error

    @abstractmethod
    def call(self, method: str, arguments: Mapping[int, Any], seconds: float) -> dict[int, Any]:
        """Run a method of `Host` for some agents, giving each `seconds`. Raise any `Failure`."""

    @abstractmethod
    def stop_workers(self) -> None: ...

    def open(self, expected: Spaces | None) -> Spaces:
        described = self.call("open", self.sources, self.settings.timeout + START_SECONDS)
        return common_spaces(
            {agent: Spaces.from_description(one) for agent, one in described.items()}
        )

    def start(self, protocol: Protocol, saved: Tree) -> None:
        arguments = {agent: (protocol.learning, saved.get(str(agent), {})) for agent in self.agents}
        self.call("start", arguments, self.settings.timeout + START_SECONDS)

    def available(self) -> list[int]:
        return self.agents

    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        return self.call("handle", requests, self.settings.timeout)

    def save(self) -> Tree:
        trees = self.call("save", dict.fromkeys(self.agents), self.settings.timeout)
        return {str(agent): tree for agent, tree in trees.items()}

    def close(self, finished: bool) -> None:
        try:
            if finished:
                with suppress(FedNPGError):  # the run is saved, whatever an environment does now
                    self.call("close", dict.fromkeys(self.agents), CLOSE_SECONDS)
        finally:
            self.stop_workers()
