"""Minibatch Adam as one compiled loop, for the critics and for FedPPO."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fednpg.arrays import Array
from fednpg.policy.network import Network, Parts


class Adam(NamedTuple):
    updates: Any
    first: Any
    second: Any

    @classmethod
    def initial(cls, size: int) -> "Adam":
        return cls(np.zeros((), np.int32), np.zeros(size, np.float32), np.zeros(size, np.float32))


def minibatches(samples: int, smallest: int, epochs: int, random: np.random.Generator) -> Array:
    """Rows of sample indices, all one size. An epoch leaves out the few that do not fill a row."""
    count = max(1, samples // smallest)
    size = samples // count
    orders = [random.permutation(samples)[: count * size] for _ in range(epochs)]
    return np.reshape(orders, (-1, size)).astype(np.int32)


def descend(
    network: Network,
    loss: Callable[[Parts, jax.Array], jax.Array],
    parameters: jax.Array,
    adam: Adam,
    rows: jax.Array,
    rate: float,
) -> tuple[jax.Array, Adam]:
    """Take one Adam step on `loss(parameters, row)` per row. Call it under `jax.jit`."""

    def step(carry: Any, row: jax.Array) -> tuple[Any, None]:
        current, state = carry
        change, state = optax.scale_by_adam().update(jax.grad(loss)(current, row), state)
        return (jax.tree.map(lambda old, by: old - rate * by, current, change), state), None

    state = optax.ScaleByAdamState(adam.updates, *map(network.parts, (adam.first, adam.second)))
    (parts, state), _ = jax.lax.scan(step, (network.parts(parameters), state), rows)
    return parts.joined(jnp), Adam(state.count, state.mu.joined(jnp), state.nu.joined(jnp))
