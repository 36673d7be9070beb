"""A server and its agents in this process, with each agent's last batch open to a test."""

from dataclasses import replace

import numpy as np
from toys import SMALL, Target

from fednpg.collectors.steps import Batch
from fednpg.learning.surrogate import Surrogate
from fednpg.presets import resolve
from fednpg.testing import federation


def surrogate(network, parameters, inputs, choices, advantages, legal=None, length=None, **more):
    ends = np.ones(len(inputs), bool)
    batch = Batch(observations=inputs, choices=choices, rewards=advantages, ends=ends)
    batch = batch if legal is None else replace(batch, legal=legal)
    random = np.random.default_rng(0)
    return Surrogate(network, parameters, batch, advantages, random, 1.0, length, **more)


def watch(agent):
    """It then keeps its last `batch` and `problem`, and its critic's targets as `fitted`."""
    made, estimated = agent.surrogate, agent.estimate

    def with_targets(shared, batch, targets):
        agent.fitted = targets
        return estimated(shared, batch, targets)

    def kept(shared, estimate, *rest):
        agent.batch = estimate.batch
        agent.problem = made(shared, estimate, *rest)
        return agent.problem

    agent.surrogate, agent.estimate = kept, with_targets


class Federation(federation.Federation):
    def __init__(self, env=Target, **settings):
        """`env` makes each agent's environment, or is a list with a factory for each."""
        super().__init__(env if isinstance(env, list) else [env], resolve(SMALL | settings))
        for agent in self.agents:
            watch(agent)

    @property
    def agents(self):
        return [client.agent for client in self.clients]

    @property
    def parameters(self):
        return self.server.shared.parameters

    def pooled_problem(self):
        """The last iteration's samples, as if one agent had drawn them all."""
        problems = [agent.problem for agent in self.agents]
        samples = [
            np.concatenate([getattr(problem, name) for problem in problems])
            for name in ("inputs", "choices", "advantages")
        ]
        return surrogate(self.spec.network, problems[0].parameters, *samples)
