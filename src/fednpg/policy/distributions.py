"""The policy's action distribution, in JAX. Every method works on a batch of states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fednpg.arrays import Array
from fednpg.policy.network import Parameters, PolicyNetwork

_ILLEGAL = -1e9  # a logit whose probability is exactly zero, and which keeps every product finite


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


class Mixed(NamedTuple):
    """The two, independent of each other."""

    draws: Gaussian
    picks: Categorical

    def log_probability(self, choices: jax.Array) -> jax.Array:
        draws, picks = jnp.split(choices, [len(self.draws.log_std)], axis=1)
        return self.draws.log_probability(draws) + self.picks.log_probability(picks)

    def kl(self, new: "Mixed") -> jax.Array:
        return self.draws.kl(new.draws) + self.picks.kl(new.picks)

    def whitened(self) -> jax.Array:
        return jnp.hstack([self.draws.whitened(), self.picks.whitened()])


def distribution(
    network: PolicyNetwork, parameters: Parameters, inputs: Array, legal: Array
) -> Gaussian | Categorical | Mixed:
    """`legal` has a column for each option of each group, or none if all are legal."""
    outputs = jnp.asarray(network.apply(parameters, inputs, jnp))
    draws = Gaussian(outputs[:, : network.draws], jnp.asarray(parameters.log_std))
    if not network.groups:
        return draws
    if legal.shape[1]:
        allowed = jnp.pad(legal, [(0, 0), (network.draws, 0)])
        outputs = jnp.where(allowed, outputs, _ILLEGAL)
    picks = Categorical(tuple(jax.nn.log_softmax(outputs[:, span]) for span in network.spans))
    return Mixed(draws, picks) if network.draws else picks
