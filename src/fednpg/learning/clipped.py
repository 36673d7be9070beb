"""PPO's local epochs (Schulman et al., 2017), as one compiled loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fednpg.arrays import Array
from fednpg.learning.descent import Adam, descend
from fednpg.policy.distributions import distribution
from fednpg.policy.network import Parameters, PolicyNetwork


@partial(jax.jit, static_argnums=0)
def improve(
    network: PolicyNetwork,
    parameters: Any,
    adam: Adam,
    samples: Any,
    rows: Any,
    rate: float,
    clip: float,
) -> tuple[Array, Adam]:
    inputs, legal, choices, advantages, _ = samples
    old = distribution(network, network.unflatten(parameters), inputs, legal)
    before = old.log_probability(choices)

    def loss(current: Parameters, row: jax.Array) -> jax.Array:
        new = distribution(network, current, inputs[row], legal[row])
        ratios = jnp.exp(jnp.minimum(new.log_probability(choices[row]) - before[row], 20))
        clipped = jnp.clip(ratios, 1 - clip, 1 + clip)
        return -jnp.mean(jnp.minimum(ratios * advantages[row], clipped * advantages[row]))

    return descend(network, loss, parameters, adam, rows, rate)
