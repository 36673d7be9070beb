"""The policy's action distribution. Every method works on a batch of states.

A distribution is a tree of arrays, so that it can pass through JAX's transformations. It computes
in the library that its arrays are of. A server and a `connect` program use NumPy, and must not
load JAX, so that is imported only where it is called.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from fednpg.policy.network import Parameters, PolicyNetwork

AnyArray: TypeAlias = Any  # NumPy's or JAX's

_ILLEGAL = -1e9  # a logit whose probability is exactly zero, and which keeps every product finite
_LARGEST_EXPONENT = 80  # whose exponential is finite in float32


class Gaussian(NamedTuple):
    """Independent normal draws, with a mean for each state and a deviation for all."""

    mean: AnyArray
    log_std: AnyArray

    @property
    def xp(self) -> ModuleType:
        """NumPy or JAX's, whichever the arrays are of."""
        return _library(self.mean)

    def log_probability(self, choices: AnyArray) -> AnyArray:
        """Return each row's log density, up to a constant that cancels in every ratio."""
        xp = self.xp
        scores = (choices - self.mean) * xp.exp(-self.log_std)
        return -0.5 * xp.sum(scores**2, axis=-1) - xp.sum(self.log_std)

    def kl(self, new: "Gaussian") -> AnyArray:
        """Return KL(self ‖ new) in each state."""
        xp = self.xp
        shift = (self.mean - new.mean) * xp.exp(-new.log_std)
        shrink = self.log_std - new.log_std
        return 0.5 * xp.sum(shift**2, axis=-1) + xp.sum(0.5 * xp.expm1(2 * shrink) - shrink)

    def whitened(self) -> AnyArray:
        """Return outputs whose Jacobian J gives the layers' Fisher matrix as JᵀJ, in JAX."""
        import jax

        return self.mean * jax.lax.stop_gradient(self.xp.exp(-self.log_std))


class Categorical(NamedTuple):
    """Independent groups of options, from each of which one is picked."""

    groups: tuple[AnyArray, ...]  # the log probabilities of each group's options

    @property
    def xp(self) -> ModuleType:
        """NumPy or JAX's, whichever the arrays are of."""
        return _library(self.groups[0])

    @classmethod
    def of(cls, outputs: AnyArray, spans: Sequence[slice], legal: AnyArray) -> "Categorical":
        """Build the groups from the logits at `spans`, which end a network's outputs.

        `legal` has a column for each option of each group, or is empty if all are legal.
        """
        xp = _library(outputs)
        if legal.size:
            allowed = xp.pad(legal, [(0, 0), (spans[0].start, 0)])
            outputs = xp.where(allowed, outputs, _ILLEGAL)
        groups = tuple(_log_softmax(outputs[:, span]) for span in spans)
        return cls(groups=groups)

    def log_probability(self, choices: AnyArray) -> AnyArray:
        """Return the log probability of each row's picks, which are indices within the groups."""
        xp = self.xp
        picked = [
            group * (choices[:, index, None] == xp.arange(group.shape[-1]))
            for index, group in enumerate(self.groups)
        ]
        return xp.sum(xp.hstack(picked), axis=-1)

    def kl(self, new: "Categorical") -> AnyArray:
        """Return KL(self ‖ new) in each state."""
        xp = self.xp
        old = xp.hstack(self.groups)
        change = xp.hstack(new.groups) - old
        # Σ p·expm1(change) is zero. Adding it cancels the first-order terms, and their rounding.
        terms = xp.exp(old) * (xp.expm1(xp.minimum(change, _LARGEST_EXPONENT)) - change)
        return xp.sum(terms, axis=-1)

    def whitened(self) -> AnyArray:
        """Return 2√p, whose Jacobian J gives the Fisher matrix as JᵀJ."""
        return 2 * self.xp.exp(0.5 * self.xp.hstack(self.groups))


class Mixed(NamedTuple):
    """Gaussian draws and categorical picks, which are independent of each other."""

    draws: Gaussian
    picks: Categorical

    def log_probability(self, choices: AnyArray) -> AnyArray:
        """Return the log probability of each row's draws and picks, up to a constant."""
        draws, picks = self.draws.xp.split(choices, [len(self.draws.log_std)], axis=1)
        return self.draws.log_probability(draws) + self.picks.log_probability(picks)

    def kl(self, new: "Mixed") -> AnyArray:
        """Return KL(self ‖ new) in each state."""
        return self.draws.kl(new.draws) + self.picks.kl(new.picks)

    def whitened(self) -> AnyArray:
        """Return the whitened outputs of the draws, and then those of the picks."""
        return self.draws.xp.hstack([self.draws.whitened(), self.picks.whitened()])


Distribution: TypeAlias = Gaussian | Categorical | Mixed


def from_outputs(
    outputs: AnyArray, log_std: AnyArray, spans: Sequence[slice], legal: AnyArray
) -> Distribution:
    """Return the distribution that a network's outputs stand for.

    The outputs are a mean for each entry of `log_std`, and then each group's logits at `spans`.
    `legal` has a column for each option of each group, or is empty if all are legal.
    """
    draws = Gaussian(mean=outputs[:, : len(log_std)], log_std=log_std)
    if not spans:
        return draws
    picks = Categorical.of(outputs, spans, legal)
    return Mixed(draws=draws, picks=picks) if len(log_std) else picks


def distribution(
    network: "PolicyNetwork", parameters: "Parameters", inputs: AnyArray, legal: AnyArray
) -> Distribution:
    """Apply the network in JAX, and return the distribution of its actions on these inputs."""
    import jax.numpy as jnp

    outputs = jnp.asarray(network.apply(parameters, inputs, jnp))
    return from_outputs(outputs, jnp.asarray(parameters.log_std), network.spans, legal)


def _library(array: AnyArray) -> ModuleType:
    return np if isinstance(array, np.ndarray) else import_module("jax.numpy")


def _log_softmax(logits: AnyArray) -> AnyArray:
    if isinstance(logits, np.ndarray):
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    import jax

    return jax.nn.log_softmax(logits)
