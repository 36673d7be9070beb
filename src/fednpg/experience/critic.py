"""An agent's own value function. It never leaves the agent."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.arrays import Array, Tree
from fednpg.config import Learning
from fednpg.experience.descent import Adam, descend, minibatches
from fednpg.policy.network import Network
from fednpg.streams import Stream

_TRACKING = 0.1  # the weight of each batch in the running mean and variance of the targets


class Critic:
    """V(s) = offset + scale · network(s), so the network learns alike at any scale of reward.

    When the offset and scale move, the last layer moves to keep V (van Hasselt et al., 2016).
    """

    def __init__(self, features: int, learning: Learning, agent: int) -> None:
        self._learning, self._agent = learning, agent
        self._network = Network((features, *learning.critic_hidden, 1), learning.activation)
        self._parameters = self._network.initial(Stream.CRITIC.generator(learning.seed, agent), 0.0)
        self._adam = Adam.initial(self._network.size)
        self._offset, self._scale = 0.0, 0.0

    def values(self, inputs: Array) -> Array:
        outputs = self._network.outputs(self._parameters, inputs)[:, 0]
        return np.asarray(self._offset + self._scale * outputs.astype(float))

    def fit(self, inputs: Array, targets: Array, iteration: int) -> None:
        self._rescale(targets)
        if self._scale == 0:
            return
        learning = self._learning
        random = Stream.MINIBATCHES.generator(learning.seed, self._agent, iteration)
        rows = minibatches(len(inputs), learning.critic_batch, learning.critic_epochs, random)
        scaled = ((targets - self._offset) / self._scale).astype(np.float32)
        parameters, self._adam = _fit(
            self._network, self._parameters, self._adam, inputs, scaled, rows, learning.critic_lr
        )
        self._parameters = np.array(parameters)

    def save(self) -> Tree:
        return {
            "parameters": self._parameters,
            "adam": jax.device_get(self._adam._asdict()),
            "offset": self._offset,
            "scale": self._scale,
        }

    def restore(self, saved: Tree) -> None:
        self._parameters, self._adam = np.array(saved["parameters"]), Adam(**saved["adam"])
        self._offset, self._scale = float(saved["offset"]), float(saved["scale"])

    def _rescale(self, targets: Array) -> None:
        weight = _TRACKING if self._scale else 1.0
        offset = float((1 - weight) * self._offset + weight * targets.mean())
        variance = (1 - weight) * self._scale**2 + weight * np.mean((targets - offset) ** 2)
        scale = max(float(np.sqrt(variance)), 1e-3 * abs(offset))
        if self._scale:
            last = self._network.layers(self._parameters)[-1]
            last *= self._scale / scale
            last[-1] += (self._offset - offset) / scale
        self._offset, self._scale = offset, scale


@partial(jax.jit, static_argnums=0)
def _fit(
    network: Network, parameters: Any, adam: Adam, inputs: Any, targets: Any, rows: Any, rate: float
) -> tuple[jax.Array, Adam]:
    def loss(current: jax.Array, row: jax.Array) -> jax.Array:
        return jnp.mean((network.outputs(current, inputs[row], jnp)[:, 0] - targets[row]) ** 2)

    return descend(loss, parameters, adam, rows, rate)
