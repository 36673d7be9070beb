"""The agents of one process, whichever engine started it."""

from typing import Any

import cloudpickle

from fednpg.arrays import Tree
from fednpg.config import Learning
from fednpg.engines.pool import Failure
from fednpg.errors import InputError, describe
from fednpg.experience.environments import Env
from fednpg.federation.agent import Agent
from fednpg.federation.protocol import Protocol
from fednpg.policy.spaces import Spaces


class Host:
    def __init__(self) -> None:
        self._envs: dict[int, Env] = {}
        self._agents: dict[int, Agent] = {}
        self._protocol: Protocol | None = None

    def call(self, method: str, agent: int, argument: Any) -> Any:
        """The result of one of the methods below, or its `Failure`."""
        try:
            return getattr(self, method)(agent, argument)
        except Exception as error:
            return Failure(describe(error), isinstance(error, InputError))

    def open(self, agent: int, source: bytes) -> dict[str, Any]:
        """`source` comes from the owner's own process, never from a file or another site."""
        env = self._envs[agent] = cloudpickle.loads(source).make()
        return Spaces(env.observation_space, env.action_space).describe()

    def start(self, agent: int, argument: tuple[Learning, Tree]) -> None:
        learning, saved = argument
        env = self._envs[agent]
        self._protocol = self._protocol or Protocol(
            learning, Spaces(env.observation_space, env.action_space)
        )
        self._agents[agent] = Agent(agent, env, self._protocol)
        if saved:
            self._agents[agent].restore(saved)

    def handle(self, agent: int, request: bytes) -> bytes:
        return self._agents[agent].handle(request)

    def save(self, agent: int, _: None) -> Tree:
        return self._agents[agent].save()

    def close(self, agent: int, _: None) -> None:
        self._envs.pop(agent).close()
