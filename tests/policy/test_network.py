"""A model that is not an MLP needs only `init` and `apply`."""

from dataclasses import dataclass

import numpy as np
from toys import Target

from fednpg.collectors.base import Behaviour
from fednpg.collectors.gymnasium_env import GymnasiumCollector
from fednpg.learning.surrogate import Surrogate
from fednpg.models.base import Model
from fednpg.models.mlp import MLP
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser


@dataclass(frozen=True)
class Linear(Model):
    def init(self, random):
        return {"a slope": np.zeros((2, 1), "f"), "an offset": [np.zeros(1, "f")]}

    def apply(self, weights, inputs, xp=np):
        return inputs @ weights["a slope"] + weights["an offset"][0]


def test_it_acts_and_learns_like_the_mlp_that_computes_the_same():
    parameters, results = np.array([0.3, -0.1, 0.2, -1], "f"), []
    for model in (Linear(), MLP((2, 1), "tanh")):
        network = PolicyNetwork(model, 1)
        behaviour = Behaviour(network, parameters, Normaliser.initial(2, will_move=True))
        batch = GymnasiumCollector(Target(), 0, 0).collect(behaviour, 50, 1)
        problem = Surrogate(network, parameters, batch.observations, batch.choices, batch.rewards)
        results.append(np.r_[batch.rewards, problem.gradient, problem.fisher(parameters)])
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-5)
