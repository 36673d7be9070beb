"""FedPPO: each agent runs PPO (Schulman et al., 2017) on its batch; the changes are averaged."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.aggregation.layout import Layout, Nothing
from fednpg.algorithms.base import Ask, Direct, Pooled, Proposal, Shared, Vector
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.learning.descent import Adam, descend, initial_adam, minibatches
from fednpg.learning.surrogate import Surrogate
from fednpg.policy.distributions import distribution
from fednpg.policy.network import Parameters, PolicyNetwork
from fednpg.streams import Stream


class FedPPO(Direct[Vector, Adam]):
    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        super().__init__(learning, network)
        self.agent_state = initial_adam(network.size)

    def uplink(self, iteration: int) -> Layout[Vector]:
        return self.downlink(iteration)

    def contribute(
        self, state: Adam, shared: Shared[Nothing], problem: Surrogate, agent: int
    ) -> tuple[Adam, Vector]:
        learning = self.learning
        random = Stream.LOCAL_UPDATE.generator(learning.seed, agent, shared.iteration)
        samples, length = problem.samples, len(problem.samples.inputs)
        rows = minibatches(
            len(problem.inputs), length, learning.ppo_batch, learning.ppo_epochs, random
        )
        parameters, adam = _improve(
            self.network,
            shared.parameters,
            state,
            samples,
            rows,
            learning.ppo_lr,
            learning.ppo_clip,
        )
        return jax.device_get(adam), Vector(np.asarray(parameters) - shared.parameters)

    def combine(
        self, state: Nothing, shared: Shared[Nothing], terms: Pooled[Vector], ask: Ask
    ) -> tuple[Nothing, Proposal[Vector]]:
        return state, Proposal(terms.mean, curvature=None)


@partial(jax.jit, static_argnums=0)
def _improve(
    network: PolicyNetwork,
    parameters: Any,
    adam: Adam,
    samples: Any,
    rows: Any,
    rate: float,
    clip: float,
) -> tuple[Array, Adam]:
    inputs, choices, advantages, _ = samples
    before = distribution(network, network.unflatten(parameters), inputs).log_probability(choices)

    def loss(current: Parameters, row: jax.Array) -> jax.Array:
        after = distribution(network, current, inputs[row]).log_probability(choices[row])
        ratios = jnp.exp(jnp.minimum(after - before[row], 20))
        clipped = jnp.clip(ratios, 1 - clip, 1 + clip)
        return -jnp.mean(jnp.minimum(ratios * advantages[row], clipped * advantages[row]))

    return descend(network, loss, parameters, adam, rows, rate)
