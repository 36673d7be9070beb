"""One agent's batch, as the calculus that algorithms need. The samples stay inside."""

from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.arrays import Array, thinned
from fednpg.collectors.steps import Batch
from fednpg.errors import AgentError
from fednpg.learning.conjugate_gradients import Product, iterated
from fednpg.policy.distributions import distribution
from fednpg.policy.network import PolicyNetwork

_JACOBIAN_ROWS = 2048  # held at once while a dense matrix is built


class Samples(NamedTuple):
    """A batch in a shape that JAX has seen. Rows that only fill it have no weight."""

    inputs: Array
    legal: Array
    choices: Array
    advantages: Array
    weights: Array

    def log_probability(self, policy: Any) -> Any:
        return policy.log_probability(self.choices)


class Surrogate:
    """The surrogate L(θ') = mean(π_θ' / π_θ · Â) and the KL around θ. Both are sample means.

    Attributes:
        parameters: θ, under which the batch was drawn. An agent's code is added to it,
            and to every θ' that is given, so an algorithm need not know of one.
        gradient: Of L at θ.
        advantages: Â of each step, on the federation's scale.
        importance: The weight that is in each Â, which is below 1 for a step of an earlier policy.
        batch: The steps themselves, with normalised observations and every field of `Steps`.
        rewards: Of each step, as the environment gave them.
        ends: True where the next step does not follow on: an episode's end, or the batch's.
        terminated: True at those ends after which no reward could have come.
        random: A generator of this agent and iteration, so that a resume repeats its draws.
        share: The batch's weight in the means, over the agent's `steps`. It is 1 unless the
            batch is longer or shorter than that, or its weight is capped.
    """

    def __init__(
        self,
        network: PolicyNetwork,
        parameters: Array,
        batch: Batch,
        advantages: Array,
        random: np.random.Generator,
        std_rate: float = 1.0,
        length: int | None = None,
        thinning: int = 1,
        share: float = 1.0,
        code: Array | None = None,
    ) -> None:
        """`length` is what a batch whose length varies is padded to. `code` is the agent's own."""
        self.network, self.parameters, self._std_rate = network, parameters, std_rate
        self.batch = batch
        self._code, self.importance = code, batch.importance
        self._own = self._personal(parameters)
        self.inputs, self.choices, self.advantages = batch.observations, batch.choices, advantages
        self.rewards, self.ends, self.terminated = batch.rewards, batch.ends, batch.ends.copy()
        self.terminated[batch.truncations], self.random, steps = False, random, len(advantages)
        self._length, self.share = length or steps, share
        legal = batch.legal if batch.legal.size else np.empty((steps, 0), bool)
        weights = np.full(steps, 1 / steps, "f")
        rows = Samples(self.inputs, legal, self.choices, advantages, weights)
        self.samples = jax.tree.map(self._padded, rows)
        gradient, self.policy = self._slope(self._own, self.samples)
        if not np.isfinite(gradient).all():
            raise AgentError(
                f"the gradient of the network {network.architecture['network']} is not finite; "
                "look in it for a root, a logarithm or a division that can meet zero"
            )
        self.gradient = self._slowed(gradient)
        # The samples that curvature is measured on. A step is measured on others, since it leans
        # towards what those do not see. They have their policy, and what their gradient lacks.
        self._curved = self._measured = self.samples
        self._measured_policy, self._rest = self.policy, None
        if thinning > 1:
            count = -(-self._length // thinning)
            kept, others = (thinned(steps, count, random) for _ in range(2))
            even = np.full(count, weights.sum() / count, "f")
            self._curved, self._measured = (
                jax.tree.map(itemgetter(at), self.samples)._replace(weights=even)
                for at in (kept, others)
            )
            partial_gradient, self._measured_policy = self._slope(self._own, self._measured)
            self._rest = gradient - partial_gradient

    def gradient_at(self, parameters: Array, advantages: Array | None = None) -> Array:
        """mean(∇ log π_θ'(a | s) · Â) at any θ', and with other numbers in place of Â if given."""
        given = self.advantages if advantages is None else np.asarray(advantages, np.float32)
        if given.shape != self.advantages.shape:
            raise ValueError(f"advantages have shape {given.shape}, not {self.advantages.shape}")
        samples = self.samples._replace(advantages=self._padded(given))
        return self._slowed(self._slope(self._personal(parameters), samples)[0])

    def log_ratios(self, parameters: Array) -> Array:
        """log(π_θ' / π_θ) of each step's action."""
        ratios = _log_ratios(self.network, self._personal(parameters), self.policy, self.samples)
        return np.array(ratios)[: len(self.advantages)]

    @cached_property
    def fisher(self) -> Product:
        """v ↦ Hv. It holds the layers' activations."""
        tangent = _linearise(self.network, self._own, *self._curved[:2])
        weights = self._curved.weights
        return lambda v: np.asarray(_product(self.network, tangent, weights, self._flat(v)))

    def solve(self, target: Array, shift: float, steps: int, scales: Array | None = None) -> Array:
        """Approach (H + shift · I)⁻¹ target by conjugate gradients, in one compiled call.

        With `scales`, each coordinate's shift is divided by the square of its scale. A coordinate
        whose scale is zero is left out.
        """
        size = float(np.abs(target).max()) or 1.0  # so that float32 holds its squares
        unit = self._flat(target / size)
        solution = _solve(self.network, self._own, self._curved, unit, shift, steps, scales)
        return np.asarray(size * np.asarray(solution, float))

    def fisher_matrix(self) -> Array:
        network = self.network
        matrix = np.zeros((network.size, network.size), np.float32)
        chunk, weights = max(1, _JACOBIAN_ROWS // network.width), self._curved.weights
        count = np.count_nonzero(weights)
        for start in range(0, count, chunk):
            states = (it[start : start + chunk] for it in self._curved[:2])
            rows = np.asarray(_jacobian(network, self._own, *states))
            rows = rows[: (count - start) * network.width]
            matrix += rows.T @ rows
        matrix *= weights[0]
        spread = np.arange(network.model.size, network.size)
        matrix[spread, spread] = 2 * weights.sum()
        return matrix

    def measure(self, parameters: Array) -> tuple[float, float]:
        """The surrogate's gain, and the mean KL, of moving to `parameters`."""
        gains, kls = self.measure_each(self._flat(parameters)[None])
        return float(gains[0]), float(kls[0])

    def measure_each(self, rows: Array) -> tuple[Array, Array]:
        """The same for each row of parameters."""
        moved = rows if self._code is None else rows + self._code
        gains, kls = np.asarray(
            _measure(self.network, moved, self._measured_policy, self._measured)
        ).T
        # With this, the gain of thinned samples is the whole batch's to first order.
        return gains + (0 if self._rest is None else (moved - self._own) @ self._rest), kls

    def _slope(self, parameters: Array, samples: Samples) -> tuple[Array, Any]:
        gradient, policy = _gradient(self.network, parameters, samples)
        return np.asarray(gradient), policy

    def _slowed(self, gradient: Array) -> Array:
        gradient = gradient.copy()
        gradient[self.network.model.size :] *= self._std_rate
        return gradient

    def _personal(self, parameters: Array) -> Array:
        flat = self._flat(parameters)
        return flat if self._code is None else flat + self._code

    def _flat(self, vector: Array) -> Array:
        if np.shape(vector) != self.parameters.shape:
            raise ValueError(f"a vector has shape {np.shape(vector)}, not {self.parameters.shape}")
        return np.asarray(vector, np.float32)

    def _padded(self, rows: Array) -> Array:
        missing = self._length - len(rows)
        return np.pad(rows, [(0, missing), (0, 0)][: rows.ndim]) if missing else rows


@partial(jax.jit, static_argnums=0)
def _gradient(network: PolicyNetwork, parameters: Any, samples: Any) -> Any:
    def objective(current: Any) -> Any:
        policy = distribution(network, current, *samples[:2])
        terms = samples.log_probability(policy) * samples.advantages
        return jnp.sum(terms * samples.weights), policy

    gradient, policy = jax.grad(objective, has_aux=True)(network.unflatten(parameters))
    return network.flatten(gradient, jnp), policy


@partial(jax.jit, static_argnums=0)
def _linearise(network: PolicyNetwork, parameters: Any, inputs: Any, legal: Any) -> Any:
    parts = network.unflatten(parameters)
    return jax.linearize(lambda p: distribution(network, p, inputs, legal).whitened(), parts)[1]


@partial(jax.jit, static_argnums=0)
def _product(network: PolicyNetwork, tangent: Any, weights: Any, vector: Any) -> Any:
    """JᵀJv / T for the layers. The Fisher information of a log standard deviation is 2."""
    parts = network.unflatten(vector)
    outputs = tangent(parts)
    (product,) = jax.linear_transpose(tangent, parts)(outputs * weights[:, None])
    return network.flatten(product._replace(log_std=2 * weights.sum() * parts.log_std), jnp)


@partial(jax.jit, static_argnums=0)
def _solve(
    network: PolicyNetwork,
    parameters: Any,
    samples: Any,
    target: Any,
    shift: Any,
    steps: Any,
    scales: Any,
) -> Any:
    tangent = _linearise(network, parameters, samples.inputs, samples.legal)

    def scaled(vector: Any) -> Any:
        return vector if scales is None else vector * scales

    def product(vector: Any) -> Any:
        return scaled(_product(network, tangent, samples.weights, scaled(vector)))

    return scaled(iterated(product, scaled(target), shift, steps, jnp, jax.lax.while_loop))


@partial(jax.jit, static_argnums=0)
def _jacobian(network: PolicyNetwork, parameters: Any, inputs: Any, legal: Any) -> Any:
    def of_state(state: Any, mask: Any) -> Any:
        def whitened(flat: Any) -> Any:
            parts = network.unflatten(flat)
            return distribution(network, parts, state[None], mask[None]).whitened()

        return jax.jacrev(whitened)(parameters)

    return jax.vmap(of_state)(inputs, legal).reshape(-1, network.size)


@partial(jax.jit, static_argnums=0)
def _log_ratios(network: PolicyNetwork, parameters: Any, old: Any, samples: Any) -> Any:
    new = distribution(network, network.unflatten(parameters), *samples[:2])
    return samples.log_probability(new) - samples.log_probability(old)


@partial(jax.jit, static_argnums=0)
def _measure(network: PolicyNetwork, rows: Any, old: Any, samples: Any) -> Any:
    inputs, legal, _, advantages, weights = samples

    def effect(parameters: Any) -> Any:
        new = distribution(network, network.unflatten(parameters), inputs, legal)
        ratios = jnp.expm1(samples.log_probability(new) - samples.log_probability(old))
        return jnp.where(weights > 0, jnp.array([ratios * advantages, old.kl(new)]), 0) @ weights

    return jax.lax.map(effect, rows)
