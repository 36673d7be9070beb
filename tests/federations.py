"""A server and its agents with nothing between them but bytes, which a test can see and change."""

import numpy as np
from toys import SMALL, Target

from fednpg.collectors.base import Batch
from fednpg.learning.surrogate import Surrogate
from fednpg.presets import resolve
from fednpg.studies.miniature import Miniature


def surrogate(network, parameters, inputs, choices, advantages, legal=None, count=None):
    none, ends = np.arange(0), np.ones(len(inputs), bool)
    batch = Batch(inputs, choices, advantages, ends, none, inputs[:0], none)
    batch = batch if legal is None else batch._replace(legal=legal)
    return Surrogate(network, parameters, batch, advantages, np.random.default_rng(0), count=count)


class Federation(Miniature):
    def __init__(self, env=Target, **settings):
        """`env` makes each agent's environment, or is a list with a factory for each."""
        super().__init__(env if isinstance(env, list) else [env], resolve(SMALL | settings))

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
        return surrogate(self.rules.network, problems[0].parameters, *samples)
