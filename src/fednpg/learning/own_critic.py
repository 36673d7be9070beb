"""An agent's own value function. It never leaves the agent."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Batch
from fednpg.config import Learning
from fednpg.learning.advantages import advantages
from fednpg.learning.descent import Adam, descend, initial_adam, minibatches
from fednpg.models.mlp import MLP, Layer
from fednpg.streams import Stream

_TRACKING = 0.1  # the weight of each batch in the running mean and variance of the targets
_MEMORY_NUMBERS = 4_000_000  # steps × features; wide observations get a shorter memory


class OwnCritic:
    """V(s) = offset + scale · network(s), so the network learns alike at any scale of reward.

    When the offset and scale move, the last layer moves to keep V (van Hasselt et al., 2016).
    Without `standardise` they stay at 0 and 1.
    """

    def __init__(self, features: int, learning: Learning, agent: int, seed: int | None) -> None:
        self._learning, self._agent, self._seed = learning, agent, seed
        self._network = MLP((features, *learning.critic_hidden, 1), learning.activation, 0.0)
        self._parameters = self._network.flatten(
            self._network.init(Stream.CRITIC.generator(seed, agent))
        )
        self._adam = initial_adam(self._network.size)
        self._offset, self._scale = 0.0, 0.0 if learning.standardise else 1.0
        self._memory: list[Batch] = []

    def learn(self, batch: Batch, iteration: int) -> Array:
        """A normalised batch's advantages, judged before the critic has seen it.

        One agent's batch is a few correlated episodes, and a critic fitted to it alone forgets
        the rest. So it draws from recent batches too, whose targets it computes afresh.
        """
        learning, (steps, features) = self._learning, batch.observations.shape
        assert learning.gamma is not None  # a run settles both before it starts
        assert learning.gae_lambda is not None
        room = max(1, min(learning.critic_memory, _MEMORY_NUMBERS // features) // steps)
        batches = [*self._memory, batch]
        # The first batch was seen before there was a normaliser.
        self._memory = batches[len(batches) == room :] if iteration > 1 else []
        # Full length from the start, so that the fit is compiled once.
        inputs, targets = np.zeros((room, steps, features), np.float32), []
        for block, one in zip(inputs, batches, strict=False):
            values, cut_values = self.values(one.observations), self.values(one.cut_observations)
            estimates = advantages(one, values, cut_values, learning.gamma, learning.gae_lambda)
            block[:] = one.observations
            targets.append(values + estimates)
        self._fit(inputs, np.array(targets), iteration)
        return estimates

    def values(self, inputs: Array) -> Array:
        outputs = self._network.apply(self._network.unflatten(self._parameters), inputs)[:, 0]
        return np.asarray(self._offset + self._scale * outputs.astype(float))

    def save(self) -> Saved:
        return {
            "parameters": self._parameters,
            "adam": jax.device_get(self._adam._asdict()),
            "offset": self._offset,
            "scale": self._scale,
            "memory": {str(at): batch._asdict() for at, batch in enumerate(self._memory)},
        }

    def restore(self, saved: Saved) -> None:
        self._parameters, self._adam = np.array(saved["parameters"]), Adam(**saved["adam"])
        self._offset, self._scale = float(saved["offset"]), float(saved["scale"])
        memory = saved.get("memory", {})
        self._memory = [Batch(**memory[str(at)]) for at in range(len(memory))]

    def _fit(self, inputs: Array, targets: Array, iteration: int) -> None:
        """Both have a row per batch. An epoch has as many samples as one batch."""
        learning, (batches, steps) = self._learning, targets.shape
        if learning.standardise:
            self._rescale(targets)
        if self._scale == 0:
            return
        random = Stream.MINIBATCHES.generator(self._seed, self._agent, iteration)
        rows = minibatches(steps, learning.critic_batch, learning.critic_epochs, random)
        rows += steps * random.integers(batches, size=rows.shape, dtype=np.int32)
        scaled = np.zeros(inputs.shape[:2], np.float32)
        scaled[:batches] = (targets - self._offset) / self._scale
        samples = inputs.reshape(scaled.size, -1), scaled.ravel()
        parameters, self._adam = _regress(
            self._network, self._parameters, self._adam, *samples, rows, learning.critic_lr
        )
        self._parameters = np.array(parameters)

    def _rescale(self, targets: Array) -> None:
        weight = _TRACKING if self._scale else 1.0
        offset = float((1 - weight) * self._offset + weight * targets.mean())
        variance = (1 - weight) * self._scale**2 + weight * np.mean((targets - offset) ** 2)
        scale = max(float(np.sqrt(variance)), 1e-3 * abs(offset))
        if self._scale:
            self._parameters = self._parameters.copy()  # a copy of this critic may share them
            last = self._network.matrices(self._parameters)[-1]
            last *= self._scale / scale
            last[-1] += (self._offset - offset) / scale
        self._offset, self._scale = offset, scale


@partial(jax.jit, static_argnums=0)
def _regress(
    network: MLP, parameters: Any, adam: Adam, inputs: Any, targets: Any, rows: Any, rate: float
) -> tuple[Array, Adam]:
    def loss(current: list[Layer], row: jax.Array) -> jax.Array:
        return jnp.mean((network.apply(current, inputs[row], jnp)[:, 0] - targets[row]) ** 2)

    return descend(network, loss, parameters, adam, rows, rate)
