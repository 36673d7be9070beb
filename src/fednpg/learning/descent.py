"""Minibatch Adam as one compiled loop, for own critics and for PPO (Schulman et al., 2017)."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fednpg.arrays import Array
from fednpg.models.base import Model, Weights
from fednpg.policy.distributions import distribution
from fednpg.policy.network import Parameters, PolicyNetwork

Adam: TypeAlias = optax.ScaleByAdamState  # over flat vectors


def initial_adam(size: int) -> Adam:
    return Adam(np.zeros((), np.int32), np.zeros(size, np.float32), np.zeros(size, np.float32))


def minibatches(
    samples: int, length: int, smallest: int, epochs: int, random: np.random.Generator
) -> Array:
    """Rows of sample indices, all one size. An epoch has `length`, less a last short row."""
    count = max(1, length // smallest)
    size = length // count
    orders = [np.resize(random.permutation(samples), count * size) for _ in range(epochs)]
    return np.reshape(orders, (-1, size)).astype(np.int32)


def descend(
    model: Model[Weights],
    loss: Callable[[Weights, jax.Array], jax.Array],
    parameters: Array,
    adam: Adam,
    rows: jax.Array,
    rate: float,
) -> tuple[Array, Adam]:
    """Take one Adam step on `loss(parameters, row)` per row. Call it under `jax.jit`."""

    def step(carry: Any, row: jax.Array) -> tuple[Any, None]:
        current, state = carry
        change, state = optax.scale_by_adam().update(jax.grad(loss)(current, row), state)
        return (jax.tree.map(lambda old, by: old - rate * by, current, change), state), None

    state = Adam(adam.count, model.unflatten(adam.mu), model.unflatten(adam.nu))
    (weights, state), _ = jax.lax.scan(step, (model.unflatten(parameters), state), rows)
    flat, first, second = (model.flatten(it, jnp) for it in (weights, state.mu, state.nu))
    return flat, Adam(state.count, first, second)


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
    old = distribution(network, network.unflatten(parameters), *samples[:2])
    before = samples.log_probability(old)

    def loss(current: Parameters, row: jax.Array) -> jax.Array:
        some = jax.tree.map(lambda it: it[row], samples)
        new = distribution(network, current, *some[:2])
        ratios = jnp.exp(jnp.minimum(some.log_probability(new) - before[row], 20))
        clipped = jnp.clip(ratios, 1 - clip, 1 + clip)
        return -jnp.mean(jnp.minimum(ratios * some.advantages, clipped * some.advantages))

    return descend(network, loss, parameters, adam, rows, rate)
