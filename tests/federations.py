"""A server and its agents with nothing between them but bytes, which a test can see and change."""

import numpy as np
from toys import SMALL, Target

from fednpg.collectors.gymnasium_env import GymnasiumCollector
from fednpg.federation.agent import Agent
from fednpg.federation.rules import Rules
from fednpg.federation.server import Server
from fednpg.federation.transport import Transport
from fednpg.policy.spaces import Spaces
from fednpg.presets import resolve


class Federation(Transport):
    def __init__(self, env=Target, **settings):
        """`env` makes each agent's environment, or is a list with a factory for each."""
        envs = env if isinstance(env, list) else [env]
        spaces = Spaces(envs[0]().observation_space, envs[0]().action_space)
        self.settings = resolve(SMALL | settings).settled(0.99, spaces)
        self.rules = Rules(self.settings.learning, spaces)
        # A protocol each, so that no agent borrows a result from another's cache.
        self.agents = [
            Agent(
                index,
                GymnasiumCollector(
                    envs[index % len(envs)](), self.settings.seed, index, self.settings.measured
                ),
                Rules(self.settings.learning, spaces),
                self.settings.seed,
            )
            for index in range(self.settings.agents)
        ]
        self.server = Server(self.settings, self.rules, self)
        self.tamper = lambda replies: replies
        self.traffic, self.refused = [], []

    def available(self):
        return list(range(len(self.agents)))

    def exchange(self, requests):
        replies = {agent: self.agents[agent].handle(it) for agent, it in requests.items()}
        self.traffic.append((dict(requests), dict(replies)))
        return self.tamper(replies)

    def refuse(self, agent, reason):
        self.refused.append((agent, reason))

    expel = refuse

    def iterate(self, count):
        return [self.server.iterate() for _ in range(count)]

    @property
    def parameters(self):
        return self.server.shared.parameters

    def pooled_problem(self):
        """The last iteration's samples, as if one agent had drawn them all."""
        problems = [agent.work.problem for agent in self.agents]
        samples = [
            np.concatenate([getattr(problem, name) for problem in problems])
            for name in ("inputs", "choices", "advantages")
        ]
        return type(problems[0])(self.rules.network, problems[0].parameters, *samples)
