"""One agent's batch, as the calculus that algorithms need. The samples stay inside."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.arrays import Array, padded_length
from fednpg.learning.conjugate_gradients import Product
from fednpg.policy.distributions import distribution
from fednpg.policy.network import PolicyNetwork

_JACOBIAN_ROWS = 2048  # held at once while a dense matrix is built


class Samples(NamedTuple):
    """A batch in a shape that JAX has seen. Rows that only fill it have no weight."""

    inputs: Array
    choices: Array
    advantages: Array
    weights: Array


class Surrogate:
    """The surrogate L(θ') = mean(π_θ' / π_θ · Â) and the KL around θ. Both are sample means."""

    def __init__(
        self,
        network: PolicyNetwork,
        parameters: Array,
        inputs: Array,
        choices: Array,
        advantages: Array,
        std_rate: float = 1.0,
        count: float | None = None,
    ) -> None:
        """`count` is for a batch whose length varies: its sums are divided by that instead."""
        self.network, self.parameters = network, parameters
        self.inputs, self.choices, self.advantages = inputs, choices, advantages
        rows = [inputs, choices, advantages, np.full(len(inputs), 1 / (count or len(inputs)), "f")]
        if count:
            missing = padded_length(len(inputs)) - len(inputs)
            rows = [np.pad(it, [(0, missing), (0, 0)][: it.ndim]) for it in rows]
        self.samples = Samples(*rows)
        gradient, self.policy = _gradient(network, parameters, self.samples)
        self.gradient: Array = np.array(gradient)
        self.gradient[network.model.size :] *= std_rate

    def linearised(self) -> Product:
        """v ↦ Hv. It holds the layers' activations, so drop it after use."""
        tangent = _linearise(self.network, self.parameters, self.samples.inputs)
        weights = self.samples.weights
        return lambda v: np.asarray(_product(self.network, tangent, weights, v.astype(np.float32)))

    @cached_property
    def fisher(self) -> Product:
        """v ↦ Hv, kept for products that are asked for one at a time."""
        return self.linearised()

    def fisher_matrix(self) -> Array:
        network = self.network
        matrix = np.zeros((network.size, network.size), np.float32)
        chunk = max(1, _JACOBIAN_ROWS // network.width)
        inputs, weights = self.samples.inputs, self.samples.weights
        for start in range(0, len(self.inputs), chunk):
            rows = np.asarray(_jacobian(network, self.parameters, inputs[start : start + chunk]))
            rows = rows[: (len(self.inputs) - start) * network.width]
            matrix += rows.T @ rows
        matrix *= weights[0]
        spread = np.arange(network.model.size, network.size)
        matrix[spread, spread] = 2 * weights.sum()
        return matrix

    def measure(self, parameters: Array) -> tuple[float, float]:
        """The surrogate's gain, and the mean KL, of moving to `parameters`."""
        result = _measure(self.network, parameters, self.policy, self.samples)
        gain, kl = np.asarray(result).tolist()
        return gain, kl


@partial(jax.jit, static_argnums=0)
def _gradient(network: PolicyNetwork, parameters: Any, samples: Any) -> Any:
    def objective(current: Any) -> Any:
        policy = distribution(network, network.unflatten(current), samples.inputs)
        terms = policy.log_probability(samples.choices) * samples.advantages
        return jnp.sum(terms * samples.weights), policy

    return jax.grad(objective, has_aux=True)(parameters)


@partial(jax.jit, static_argnums=0)
def _linearise(network: PolicyNetwork, parameters: Any, inputs: Any) -> Any:
    parts = network.unflatten(parameters)
    return jax.linearize(lambda p: distribution(network, p, inputs).whitened(), parts)[1]


@partial(jax.jit, static_argnums=0)
def _product(network: PolicyNetwork, tangent: Any, weights: Any, vector: Any) -> Any:
    """JᵀJv / T for the layers. The Fisher information of a log standard deviation is 2."""
    parts = network.unflatten(vector)
    outputs = tangent(parts)
    (product,) = jax.linear_transpose(tangent, parts)(outputs * weights[:, None])
    return network.flatten(product._replace(log_std=2 * weights.sum() * parts.log_std), jnp)


@partial(jax.jit, static_argnums=0)
def _jacobian(network: PolicyNetwork, parameters: Any, inputs: Any) -> Any:
    def of_state(state: Any) -> Any:
        def whitened(flat: Any) -> Any:
            return distribution(network, network.unflatten(flat), state[None]).whitened()

        return jax.jacrev(whitened)(parameters)

    return jax.vmap(of_state)(inputs).reshape(-1, network.size)


@partial(jax.jit, static_argnums=0)
def _measure(network: PolicyNetwork, parameters: Any, old: Any, samples: Any) -> Any:
    inputs, choices, advantages, weights = samples
    new = distribution(network, network.unflatten(parameters), inputs)
    ratios = jnp.expm1(new.log_probability(choices) - old.log_probability(choices))
    return jnp.where(weights > 0, jnp.array([ratios * advantages, old.kl(new)]), 0) @ weights
