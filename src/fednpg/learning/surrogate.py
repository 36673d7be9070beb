"""One agent's batch, as the calculus that algorithms need. The samples stay inside."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.arrays import Array
from fednpg.learning.conjugate_gradients import Product
from fednpg.policy.distributions import distribution
from fednpg.policy.network import PolicyNetwork

_JACOBIAN_ROWS = 2048  # held at once while a dense matrix is built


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
    ) -> None:
        self.network, self.parameters = network, parameters
        self.inputs, self.choices, self.advantages = inputs, choices, advantages
        gradient, self.policy = _gradient(network, parameters, inputs, choices, advantages)
        self.gradient: Array = np.array(gradient)
        self.gradient[network.model.size :] *= std_rate

    def linearised(self) -> Product:
        """v ↦ Hv. It holds the layers' activations, so drop it after use."""
        tangent = _linearise(self.network, self.parameters, self.inputs)
        return lambda v: np.asarray(_product(self.network, tangent, v.astype(np.float32)))

    @cached_property
    def fisher(self) -> Product:
        """v ↦ Hv, kept for products that are asked for one at a time."""
        return self.linearised()

    def fisher_matrix(self) -> Array:
        network = self.network
        matrix = np.zeros((network.size, network.size), np.float32)
        chunk = max(1, _JACOBIAN_ROWS // network.width)
        for start in range(0, len(self.inputs), chunk):
            rows = np.asarray(
                _jacobian(network, self.parameters, self.inputs[start : start + chunk])
            )
            matrix += rows.T @ rows
        matrix /= len(self.inputs)
        spread = np.arange(network.model.size, network.size)
        matrix[spread, spread] = 2.0
        return matrix

    def measure(self, parameters: Array) -> tuple[float, float]:
        """The surrogate's gain, and the mean KL, of moving to `parameters`."""
        result = _measure(
            self.network, parameters, self.policy, self.inputs, self.choices, self.advantages
        )
        gain, kl = np.asarray(result).tolist()
        return gain, kl


@partial(jax.jit, static_argnums=0)
def _gradient(
    network: PolicyNetwork, parameters: Any, inputs: Any, choices: Any, advantages: Any
) -> Any:
    def objective(current: Any) -> Any:
        policy = distribution(network, network.unflatten(current), inputs)
        return jnp.mean(policy.log_probability(choices) * advantages), policy

    return jax.grad(objective, has_aux=True)(parameters)


@partial(jax.jit, static_argnums=0)
def _linearise(network: PolicyNetwork, parameters: Any, inputs: Any) -> Any:
    parts = network.unflatten(parameters)
    return jax.linearize(lambda p: distribution(network, p, inputs).whitened(), parts)[1]


@partial(jax.jit, static_argnums=0)
def _product(network: PolicyNetwork, tangent: Any, vector: Any) -> Any:
    """JᵀJv / T for the layers. The Fisher information of a log standard deviation is 2."""
    parts = network.unflatten(vector)
    outputs = tangent(parts)
    (product,) = jax.linear_transpose(tangent, parts)(outputs / len(outputs))
    return network.flatten(product._replace(log_std=2 * parts.log_std), jnp)


@partial(jax.jit, static_argnums=0)
def _jacobian(network: PolicyNetwork, parameters: Any, inputs: Any) -> Any:
    def of_state(state: Any) -> Any:
        def whitened(flat: Any) -> Any:
            return distribution(network, network.unflatten(flat), state[None]).whitened()

        return jax.jacrev(whitened)(parameters)

    return jax.vmap(of_state)(inputs).reshape(-1, network.size)


@partial(jax.jit, static_argnums=0)
def _measure(
    network: PolicyNetwork, parameters: Any, old: Any, inputs: Any, choices: Any, advantages: Any
) -> Any:
    new = distribution(network, network.unflatten(parameters), inputs)
    ratios = jnp.expm1(new.log_probability(choices) - old.log_probability(choices))
    return jnp.array([jnp.mean(ratios * advantages), jnp.mean(old.kl(new))])
