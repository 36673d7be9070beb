"""One agent's batch, as the calculus that algorithms need.

With the policy π_θ that drew the batch, and any other parameters θ':

    L(θ')  = mean(π_θ'(a | s) / π_θ(a | s) · Â)    the surrogate objective
    KL(θ') = mean(KL(π_θ(· | s) ‖ π_θ'(· | s)))
    g      = ∇L(θ) = mean(∇ log π_θ(a | s) · Â)    the policy gradient
    H      = ∇²KL(θ)                               the Fisher matrix

H is computed as JᵀJ / T over T states, where J is the Jacobian of the action distribution's
`whitened` outputs. The log standard deviations are apart from that: each has a Fisher information
of 2.
"""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.arrays import Array, thinned
from fednpg.collectors.steps import Batch
from fednpg.errors import AgentError
from fednpg.learning.conjugate_gradients import Product, solve_with
from fednpg.policy.distributions import Distribution, distribution
from fednpg.policy.network import PolicyNetwork

_JACOBIAN_ROWS = 2048  # So many rows of J are held at once while a dense H is built.


class Samples(NamedTuple):
    """A batch's steps, padded to a length for which JAX has already compiled.

    Attributes:
        inputs: The normalised observations.
        legal: The action masks, with no columns if there are none.
        choices: The policy's draws and picks.
        advantages: Â of each step.
        weights: Each row's weight in a mean, which is zero for a row of padding.
    """

    inputs: Array
    legal: Array
    choices: Array
    advantages: Array
    weights: Array

    def log_probability(self, policy: Distribution) -> Any:
        """Give log π(a | s) of each row, from a policy's distribution at these inputs."""
        return policy.log_probability(self.choices)


class Surrogate:
    """The surrogate L(θ') = mean(π_θ' / π_θ · Â) and the KL around θ, on one agent's batch.

    Args:
        network: The policy's network.
        parameters: θ, under which the batch was drawn.
        batch: The steps, with normalised observations and every field of `Steps`.
        advantages: Â of each step, on the federation's scale.
        random: A generator of this agent and iteration, so that a resume repeats its draws.
        std_rate: What the gradient of each log σ is multiplied by.
        length: The length to which the batch is padded, if its own varies.
        thinning: The Fisher matrix and the KL are each measured on one in so many steps.
        share: The batch's weight in the federation's means, over the agent's `steps`. It is 1
            unless the batch is longer or shorter than that, or its weight is capped.
        code: The agent's private weights under `--personal`. They are added to θ, and to every θ'
            that is given, so an algorithm need not know of them.

    Attributes:
        network, parameters, batch, advantages, random, share: As they were given.
        gradient: The gradient of L at θ.
        inputs: The normalised observation of each step.
        choices: The policy's draws and picks in each step.
        rewards: The reward of each step, as the environment gave it.
        ends: True where the next step does not follow on: an episode's end, or the batch's.
        terminated: True at those ends after which no reward could have come.
        importance: The weight that is in each Â, which is below 1 for a step of an earlier policy.
        samples: The steps as JAX takes them.
        policy: The distribution π_θ at each of those.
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
        self.network = network
        self.parameters = parameters
        self.batch = batch
        self.advantages = advantages
        self.random = random
        self.share = share
        self._std_rate = std_rate
        self._code = code
        self._own_parameters = self._with_code(parameters)

        self.inputs = batch.observations
        self.choices = batch.choices
        self.rewards = batch.rewards
        self.importance = batch.importance
        self.ends = batch.ends
        self.terminated = batch.ends.copy()
        self.terminated[batch.truncations] = False

        steps = len(advantages)
        self._length = length or steps
        unpadded = Samples(
            inputs=self.inputs,
            legal=batch.legal if batch.legal.size else np.empty((steps, 0), bool),
            choices=self.choices,
            advantages=advantages,
            weights=np.full(steps, 1 / steps, np.float32),
        )
        self.samples: Samples = jax.tree.map(self._padded, unpadded)

        gradient, self.policy = self._gradient_and_policy(self._own_parameters, self.samples)
        if not np.isfinite(gradient).all():
            raise AgentError(
                f"the gradient of the network {network.architecture['network']} is not finite; "
                "look in it for a root, a logarithm or a division that can meet zero"
            )
        self.gradient = self._with_std_rate(gradient)

        # Under thinning, the Fisher matrix has one draw of the samples. A step is measured on
        # another draw, since it leans towards the directions that the first does not see.
        self._fisher_samples = self.samples
        self._measured_samples = self.samples
        self._measured_policy = self.policy
        self._missed_gradient: Array | None = None  # g, less the measured samples' gradient.
        if thinning > 1:
            count = math.ceil(self._length / thinning)
            self._fisher_samples = _drawn(unpadded, count, random)
            self._measured_samples = _drawn(unpadded, count, random)
            measured_gradient, self._measured_policy = self._gradient_and_policy(
                self._own_parameters, self._measured_samples
            )
            self._missed_gradient = gradient - measured_gradient

    def gradient_at(self, parameters: Array, advantages: Array | None = None) -> Array:
        """Compute mean(∇ log π_θ'(a | s) · Â) at any θ', with other `advantages` if given.

        No importance weight corrects for θ' being other than θ. `log_ratios` gives those.
        """
        given = self.advantages if advantages is None else np.asarray(advantages, np.float32)
        if given.shape != self.advantages.shape:
            raise ValueError(f"advantages have shape {given.shape}, not {self.advantages.shape}")
        samples = self.samples._replace(advantages=self._padded(given))
        gradient, _ = self._gradient_and_policy(self._with_code(parameters), samples)
        return self._with_std_rate(gradient)

    def log_ratios(self, parameters: Array) -> Array:
        """Compute log(π_θ' / π_θ) of each step's action, where θ' is `parameters`."""
        padded = _log_ratios(self.network, self._with_code(parameters), self.policy, self.samples)
        return np.array(padded)[: len(self.advantages)]

    @cached_property
    def fisher(self) -> Product:
        """The function that takes v and gives Hv. It holds the layers' activations."""
        samples = self._fisher_samples
        tangent = _linearise(self.network, self._own_parameters, samples.inputs, samples.legal)

        def product(vector: Array) -> Array:
            vector = self._checked(vector)
            return np.asarray(_fisher_product(self.network, tangent, samples.weights, vector))

        return product

    def solve(self, target: Array, shift: float, steps: int, scales: Array | None = None) -> Array:
        """Approach (H + shift · I)⁻¹ target by `steps` of conjugate gradients, compiled as one.

        With `scales`, each coordinate's shift is divided by the square of its scale. A coordinate
        whose scale is zero is left out.
        """
        # The target is scaled to a largest entry of 1, so that float32 can hold its squares.
        largest = float(np.abs(target).max()) or 1.0
        scaled = self._checked(target / largest)
        solution = _solve(
            self.network, self._own_parameters, self._fisher_samples, scaled, shift, steps, scales
        )
        return np.asarray(largest * np.asarray(solution, float))

    def fisher_matrix(self) -> Array:
        """Build H as a dense matrix."""
        network = self.network
        samples = self._fisher_samples
        states = np.count_nonzero(samples.weights)
        states_per_block = max(1, _JACOBIAN_ROWS // network.width)

        matrix = np.zeros((network.size, network.size), np.float32)
        for start in range(0, states, states_per_block):
            block = slice(start, start + states_per_block)
            jacobian = _jacobian(
                network, self._own_parameters, samples.inputs[block], samples.legal[block]
            )
            # Each state has a row for each output. The rows of padding are dropped.
            rows = np.asarray(jacobian)[: (states - start) * network.width]
            matrix += rows.T @ rows
        matrix *= samples.weights[0]  # All the real states have this weight.

        log_stds = np.arange(network.model.size, network.size)
        matrix[log_stds, log_stds] = 2 * samples.weights.sum()
        return matrix

    def measure(self, parameters: Array) -> tuple[float, float]:
        """Measure the gain L(θ') − L(θ) and the mean KL, where θ' is `parameters`."""
        gains, kls = self.measure_each(self._checked(parameters)[None])
        return float(gains[0]), float(kls[0])

    def measure_each(self, rows: Array) -> tuple[Array, Array]:
        """Measure the gain and the mean KL of moving to each row of parameters."""
        moved = rows if self._code is None else rows + self._code
        effects = _measure(self.network, moved, self._measured_policy, self._measured_samples)
        gains, kls = np.asarray(effects).T
        missed_gains: Array | float = 0.0
        if self._missed_gradient is not None:
            # With this, the gain of thinned samples is the whole batch's to first order.
            missed_gains = (moved - self._own_parameters) @ self._missed_gradient
        return gains + missed_gains, kls

    def _gradient_and_policy(self, parameters: Array, samples: Samples) -> tuple[Array, Any]:
        gradient, policy = _gradient(self.network, parameters, samples)
        return np.asarray(gradient), policy

    def _with_std_rate(self, gradient: Array) -> Array:
        gradient = gradient.copy()
        gradient[self.network.model.size :] *= self._std_rate
        return gradient

    def _with_code(self, parameters: Array) -> Array:
        parameters = self._checked(parameters)
        return parameters if self._code is None else parameters + self._code

    def _checked(self, vector: Array) -> Array:
        """Give a vector in float32, or raise `ValueError` if it does not have θ's shape."""
        if np.shape(vector) != self.parameters.shape:
            raise ValueError(f"a vector has shape {np.shape(vector)}, not {self.parameters.shape}")
        return np.asarray(vector, np.float32)

    def _padded(self, rows: Array) -> Array:
        """Add rows of zeros, up to the padded length."""
        missing = self._length - len(rows)
        if not missing:
            return rows
        widths = [(0, missing)] + [(0, 0)] * (rows.ndim - 1)
        return np.pad(rows, widths)


def _drawn(samples: Samples, count: int, random: np.random.Generator) -> Samples:
    """Draw `count` of some samples that have no padding, and share their whole weight out."""
    indices = thinned(len(samples.weights), count, random)
    drawn: Samples = jax.tree.map(lambda column: column[indices], samples)
    return drawn._replace(weights=np.full(count, samples.weights.sum() / count, np.float32))


# The compiled functions. They take and give flat vectors, and JAX compiles them for each network.


@partial(jax.jit, static_argnums=0)
def _gradient(network: PolicyNetwork, parameters: Any, samples: Samples) -> Any:
    """Give mean(∇ log π(a | s) · Â), and the distribution π at the samples."""

    def objective(current: Any) -> Any:
        policy = distribution(network, current, samples.inputs, samples.legal)
        terms = samples.log_probability(policy) * samples.advantages
        return jnp.sum(terms * samples.weights), policy

    gradient, policy = jax.grad(objective, has_aux=True)(network.unflatten(parameters))
    return network.flatten(gradient, jnp), policy


@partial(jax.jit, static_argnums=0)
def _linearise(network: PolicyNetwork, parameters: Any, inputs: Any, legal: Any) -> Any:
    """Give the tangent map, which takes v as a tree of weights and gives Jv."""

    def whitened(current: Any) -> Any:
        return distribution(network, current, inputs, legal).whitened()

    _, tangent = jax.linearize(whitened, network.unflatten(parameters))
    return tangent


@partial(jax.jit, static_argnums=0)
def _fisher_product(network: PolicyNetwork, tangent: Any, weights: Any, vector: Any) -> Any:
    """Give Hv, which is JᵀJv / T for the layers, and 2v for the log standard deviations."""
    parts = network.unflatten(vector)
    outputs = tangent(parts)
    (product,) = jax.linear_transpose(tangent, parts)(outputs * weights[:, None])
    product = product._replace(log_std=2 * weights.sum() * parts.log_std)
    return network.flatten(product, jnp)


@partial(jax.jit, static_argnums=0)
def _solve(
    network: PolicyNetwork,
    parameters: Any,
    samples: Samples,
    target: Any,
    shift: Any,
    steps: Any,
    scales: Any,
) -> Any:
    """Approach S (SHS + shift · I)⁻¹ S target, where S has `scales` on its diagonal or is I."""
    tangent = _linearise(network, parameters, samples.inputs, samples.legal)

    def scaled(vector: Any) -> Any:
        return vector if scales is None else vector * scales

    def product(vector: Any) -> Any:
        return scaled(_fisher_product(network, tangent, samples.weights, scaled(vector)))

    return scaled(solve_with(product, scaled(target), shift, steps, jnp, jax.lax.while_loop))


@partial(jax.jit, static_argnums=0)
def _jacobian(network: PolicyNetwork, parameters: Any, inputs: Any, legal: Any) -> Any:
    """Give J, with a row for each output of each state."""

    def of_state(state: Any, mask: Any) -> Any:
        def whitened(flat: Any) -> Any:
            parts = network.unflatten(flat)
            return distribution(network, parts, state[None], mask[None]).whitened()

        return jax.jacrev(whitened)(parameters)

    return jax.vmap(of_state)(inputs, legal).reshape(-1, network.size)


@partial(jax.jit, static_argnums=0)
def _log_ratios(
    network: PolicyNetwork, parameters: Any, old: Distribution, samples: Samples
) -> Any:
    """Give the logarithm of each action's probability under `parameters`, over that under `old`."""
    new = distribution(network, network.unflatten(parameters), samples.inputs, samples.legal)
    return samples.log_probability(new) - samples.log_probability(old)


@partial(jax.jit, static_argnums=0)
def _measure(network: PolicyNetwork, rows: Any, old: Any, samples: Samples) -> Any:
    """Give a gain and a mean KL for each row of parameters, against the distribution `old`."""

    def effect(parameters: Any) -> Any:
        new = distribution(network, network.unflatten(parameters), samples.inputs, samples.legal)
        log_ratios = samples.log_probability(new) - samples.log_probability(old)
        gains = jnp.expm1(log_ratios) * samples.advantages
        # A row of padding may overflow, and a weight of zero would not cancel that.
        per_sample = jnp.where(samples.weights > 0, jnp.array([gains, old.kl(new)]), 0)
        return per_sample @ samples.weights

    return jax.lax.map(effect, rows)
