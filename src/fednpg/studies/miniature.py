"""A server and its agents in one process, with nothing between them but bytes."""

from collections.abc import Callable, Mapping, Sequence

from fednpg.collectors.answers import spaces_of
from fednpg.collectors.gymnasium_env import GymnasiumCollector
from fednpg.collectors.naming import Env
from fednpg.config import Settings
from fednpg.federation.agent import Agent
from fednpg.federation.rules import Rules
from fednpg.federation.server import Outcome, Server
from fednpg.federation.transport import Transport
from fednpg.presets.settling import settled

Replies = dict[int, bytes]


class Miniature(Transport):
    def __init__(self, envs: Sequence[Callable[[], Env]], settings: Settings) -> None:
        """The agents take the factories in turn."""
        spaces = spaces_of(envs[0]())
        self.settings = settings = settled(settings, 0.99, spaces)
        self.rules, seed = Rules(settings.learning, spaces), settings.seed
        # Each has rules of its own, so that none borrows a result from another's cache.
        self.agents = [
            Agent(
                index,
                GymnasiumCollector(envs[index % len(envs)](), seed, index, settings.measured),
                Rules(settings.learning, spaces),
                seed,
            )
            for index in range(settings.agents)
        ]
        self.server = Server(settings, self.rules, self)
        self.tamper: Callable[[Replies], Replies] = lambda replies: replies
        self.traffic: list[tuple[Replies, Replies]] = []  # each exchange's requests and replies
        self.refused: list[tuple[int, str]] = []

    def available(self) -> list[int]:
        return list(range(len(self.agents)))

    def exchange(self, requests: Mapping[int, bytes]) -> Replies:
        replies = {agent: self.agents[agent].handle(it) for agent, it in requests.items()}
        self.traffic.append((dict(requests), dict(replies)))
        return self.tamper(replies)

    def refuse(self, agent: int, reason: str) -> None:
        self.refused.append((agent, reason))

    def expel(self, agent: int, reason: str) -> None:
        self.refuse(agent, reason)

    def iterate(self, count: int) -> list[Outcome]:
        return [self.server.iterate() for _ in range(count)]
