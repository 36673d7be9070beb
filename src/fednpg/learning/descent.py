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

Adam: TypeAlias = optax.ScaleByAdamState  # Between calls, its two moments are flat vectors.

_LARGEST_LOG_RATIO = 20  # A probability ratio is capped here, so that it cannot overflow.


def initial_adam(size: int) -> Adam:
    """Give Adam's state before its first step, for `size` parameters."""
    return Adam(
        count=np.zeros((), np.int32),
        mu=np.zeros(size, np.float32),
        nu=np.zeros(size, np.float32),
    )


def minibatches(
    samples: int, length: int, smallest: int, epochs: int, random: np.random.Generator
) -> Array:
    """Draw the indices of the samples in each minibatch, as rows of one size.

    The result's shape does not depend on `samples`, so that JAX need not compile anew when that
    changes. An epoch repeats samples, or leaves some out, to come to its length.

    Args:
        samples: How many samples there are to draw from.
        length: How many an epoch has, less any that would make a last short row.
        smallest: The least size of a minibatch, unless `length` is less.
        epochs: How many epochs there are. Each has its own order.
        random: The generator of those orders.
    """
    per_epoch = max(1, length // smallest)
    size = length // per_epoch
    orders = [np.resize(random.permutation(samples), per_epoch * size) for _ in range(epochs)]
    return np.reshape(orders, (-1, size)).astype(np.int32)


def descend(
    model: Model[Weights],
    loss: Callable[[Weights, Any], jax.Array],
    parameters: Array,
    adam: Adam,
    rows: Any,
    rate: float,
) -> tuple[Array, Adam]:
    """Take one Adam step on `loss(weights, row)` for each of `rows`. Call it under `jax.jit`.

    It takes and gives flat parameters with Adam's state. `rate` is the learning rate.
    """

    def step(carry: Any, row: Any) -> tuple[Any, None]:
        weights, state = carry
        gradient = jax.grad(loss)(weights, row)
        changes, state = optax.scale_by_adam().update(gradient, state)
        weights = jax.tree.map(lambda weight, change: weight - rate * change, weights, changes)
        return (weights, state), None

    state = Adam(count=adam.count, mu=model.unflatten(adam.mu), nu=model.unflatten(adam.nu))
    weights = model.unflatten(parameters)
    (weights, state), _ = jax.lax.scan(step, (weights, state), rows)

    parameters = model.flatten(weights, jnp)
    adam = Adam(count=state.count, mu=model.flatten(state.mu, jnp), nu=model.flatten(state.nu, jnp))
    return parameters, adam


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
    """Run Adam on PPO's clipped objective, and give the new parameters with Adam's state.

        L = mean(min(r Â, clip(r, 1 − ε, 1 + ε) Â)),  where r = π_new(a | s) / π_old(a | s)

    π_old is the policy of `parameters`, and ε is `clip`. `samples` is a surrogate's `Samples`, and
    `rows` is what `minibatches` gives.
    """
    old = distribution(network, network.unflatten(parameters), samples.inputs, samples.legal)
    old_log_probabilities = samples.log_probability(old)

    def loss(current: Parameters, row: jax.Array) -> jax.Array:
        minibatch = jax.tree.map(lambda column: column[row], samples)
        new = distribution(network, current, minibatch.inputs, minibatch.legal)
        log_ratios = minibatch.log_probability(new) - old_log_probabilities[row]
        ratios = jnp.exp(jnp.minimum(log_ratios, _LARGEST_LOG_RATIO))
        clipped = jnp.clip(ratios, 1 - clip, 1 + clip)
        advantages = minibatch.advantages
        return -jnp.mean(jnp.minimum(ratios * advantages, clipped * advantages))

    return descend(network, loss, parameters, adam, rows, rate)
