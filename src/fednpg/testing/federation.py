"""A server and its agents in one process, whose messages a test can see and change."""

from collections.abc import Callable, Mapping, Sequence

from fednpg.collectors.choice import chosen_collector
from fednpg.config import Settings
from fednpg.envs.interface import spaces_of
from fednpg.envs.making import Source
from fednpg.envs.naming import Env
from fednpg.federation.client import Client
from fednpg.federation.dry_run import Direct
from fednpg.federation.server import Outcome, Server
from fednpg.federation.spec import Spec
from fednpg.presets import with_defaults

Replies = dict[int, bytes]

_DISCOUNT = 0.99  # This is γ, unless the settings give one.


class Federation(Direct):
    """A whole run in this process, with no engine and no files.

    Attributes:
        settings: The run's settings, with all defaults chosen.
        server: The server.
        spec: The server's `Spec`.
        agent_specs: Each agent's own `Spec`, so that none borrows a result from another's cache.
        tamper: A function that may change each exchange's replies before the server gets them.
        traffic: The requests and the replies of each exchange so far, by agent.
    """

    def __init__(self, envs: Sequence[Callable[[], Env]], settings: Settings) -> None:
        """The agents take the factories in `envs` in turn."""
        seed = settings.seed
        agents = range(settings.agents)
        sources = [Source(envs[agent % len(envs)], {}) for agent in agents]
        made = [sources[agent].make(seed, agent) for agent in agents]
        spaces = spaces_of(made[0])
        self.settings = with_defaults(settings, _DISCOUNT, spaces)
        learning = self.settings.learning

        self.agent_specs = [Spec(learning, spaces) for _ in agents]
        clients = []
        for agent in agents:
            collector = chosen_collector(
                sources[agent], made[agent], learning, seed, agent, learning.measured
            )
            clients.append(Client(agent, self.agent_specs[agent], collector, seed))
        super().__init__(clients)

        self.spec = Spec(learning, spaces)
        self.server = Server(self.settings, self.spec, self)
        self.tamper: Callable[[Replies], Replies] = lambda replies: replies
        self.traffic: list[tuple[Replies, Replies]] = []

    def exchange(self, requests: Mapping[int, bytes]) -> Replies:
        replies = super().exchange(requests)
        self.traffic.append((dict(requests), dict(replies)))
        return self.tamper(replies)

    def iterate(self, count: int) -> list[Outcome]:
        """Run `count` iterations, and give the outcome of each."""
        return [self.server.iterate() for _ in range(count)]
