"""The policy's action distributions, in JAX. Every method works on a batch of states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fednpg.arrays import Array
from fednpg.policy.network import Parameters, PolicyNetwork


class Gaussian(NamedTuple):
    mean: jax.Array
    log_std: jax.Array

    def log_probability(self, choices: jax.Array) -> jax.Array:
        """Up to a constant, which cancels in every ratio."""
        scores = (choices - self.mean) * jnp.exp(-self.log_std)
        return -0.5 * jnp.sum(scores**2, axis=-1) - jnp.sum(self.log_std)

    def kl(self, new: "Gaussian") -> jax.Array:
        shift = (self.mean - new.mean) * jnp.exp(-new.log_std)
        shrink = self.log_std - new.log_std
        return 0.5 * jnp.sum(shift**2, axis=-1) + jnp.sum(0.5 * jnp.expm1(2 * shrink) - shrink)

    def whitened(self) -> jax.Array:
        """Outputs whose Jacobian J gives the layers' Fisher matrix as JᵀJ."""
        return self.mean * jax.lax.stop_gradient(jnp.exp(-self.log_std))


class Categorical(NamedTuple):
    """Independent groups, each with its own log probabilities."""

    groups: tuple[jax.Array, ...]

    def log_probability(self, choices: jax.Array) -> jax.Array:
        picked = [
            group * (choices[:, index, None] == jnp.arange(group.shape[-1]))
            for index, group in enumerate(self.groups)
        ]
        return jnp.sum(jnp.hstack(picked), axis=-1)

    def kl(self, new: "Categorical") -> jax.Array:
        old = jnp.hstack(self.groups)
        change = jnp.hstack(new.groups) - old
        # Σ p·expm1(change) is zero. Adding it cancels the first-order terms, and their rounding.
        return jnp.sum(jnp.exp(old) * (jnp.expm1(jnp.minimum(change, 80)) - change), axis=-1)

    def whitened(self) -> jax.Array:
        """2√p, whose Jacobian J gives the Fisher matrix as JᵀJ."""
        return 2 * jnp.exp(0.5 * jnp.hstack(self.groups))


def distribution(
    network: PolicyNetwork, parameters: Parameters, inputs: Array
) -> Gaussian | Categorical:
    outputs = jnp.asarray(network.apply(parameters, inputs, jnp))
    if network.groups:
        return Categorical(tuple(jax.nn.log_softmax(outputs[:, span]) for span in network.spans))
    return Gaussian(outputs, jnp.asarray(parameters.log_std))
