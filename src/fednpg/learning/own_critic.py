"""An agent's own value function. It never leaves the agent."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array, Saved
from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.learning.advantages import advantages
from fednpg.learning.critics import Adjustments, Critic, Estimate
from fednpg.learning.descent import Adam, descend, initial_adam, minibatches
from fednpg.learning.value_scale import Layered, ValueScale
from fednpg.models.mlp import MLP, Layer
from fednpg.policy.cnn import CNN
from fednpg.policy.features import Features
from fednpg.streams import Stream

_MEMORY_NUMBERS = 4_000_000  # steps × features; wide observations get a shorter memory


class OwnCritic(Critic):
    """A value function that one agent fits to its own steps, with Adam."""

    def __init__(
        self, features: Features, learning: Learning, agent: int, seed: int | None
    ) -> None:
        self._learning, self._agent, self._seed = learning, agent, seed
        hidden, activation = learning.critic_hidden, learning.activation
        self._network: Layered
        if features.pixels or learning.network == "cnn":
            form = learning.cnn_geometry.padded, learning.cnn_geometry.coarse
            self._network = CNN(features, hidden, 1, activation, 0.0, *form)
        else:
            self._network = MLP((features.width, *hidden, 1), activation, 0.0)
        self._epochs = learning.critic_epochs or (4 if isinstance(self._network, CNN) else 10)
        self._parameters = self._network.flatten(
            self._network.init(Stream.CRITIC.generator(seed, agent))
        )
        self._adam = initial_adam(self._network.size)
        self._scale = ValueScale(0.0, 0.0 if learning.standardise else 1.0)
        self._memory: list[Batch] = []

    def estimate(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments, targets: object
    ) -> Estimate:
        # The critic is fitted to the rewards as they are paid, so a new unit does not upset it.
        return Estimate(batch, self.learn(batch, shared.iteration) / adjustments.unit)

    def learn(self, batch: Batch, iteration: int) -> Array:
        """A normalised batch's advantages, judged before the critic has seen it.

        One agent's batch is a few correlated episodes, and a critic fitted to it alone forgets
        the rest. So it draws from recent batches too, whose targets it computes afresh.
        """
        learning, (steps, features) = self._learning, batch.observations.shape
        room = min(learning.critic_memory, _MEMORY_NUMBERS // features)
        self._scale = self._scale.begun(batch, learning.gamma)
        # Without `standardise` the scale stays at 1, and says nothing of the values' size.
        usual = self._scale if learning.standardise else ValueScale(0.0, np.inf)
        clipped = usual.without_glitches(batch)
        batches = [*_latest(self._memory, room - steps), replace(clipped, legal=batch.legal[:0])]
        # The first batch was seen before there was a normaliser.
        self._memory = _latest(batches, room - steps) if iteration > 1 else []
        targets = []
        for one in batches:
            values, final_values = map(self.values, (one.observations, one.final_observations))
            estimates = advantages(one, values, final_values, learning)
            targets.append(usual.bounded(values + estimates))
        if clipped is not batch:
            estimates = advantages(batch, values, final_values, learning)
        length = learning.padded_length(self._agent, steps)
        # Full length from the start, so that the fit is compiled once.
        inputs = np.zeros((max(room, length), features), batch.observations.dtype)
        np.concatenate([it.observations for it in batches], out=inputs[: sum(map(len, targets))])
        self._fit(inputs, np.concatenate(targets), length, iteration)
        return estimates

    def values(self, inputs: Array) -> Array:
        outputs = self._network.apply(self._network.unflatten(self._parameters), inputs)
        return self._scale.unscaled(outputs[:, 0])

    def save(self) -> Saved:
        return {
            "parameters": self._parameters,
            "adam": jax.device_get(self._adam._asdict()),
            **self._scale._asdict(),
            "memory": {str(at): dict(vars(batch)) for at, batch in enumerate(self._memory)},
        }

    def restore(self, saved: Saved) -> None:
        self._parameters, self._adam = np.array(saved["parameters"]), Adam(**saved["adam"])
        self._scale = ValueScale(float(saved["offset"]), float(saved["scale"]))
        memory = saved.get("memory", {})
        self._memory = [Batch(**memory[str(at)]) for at in range(len(memory))]

    def _fit(self, inputs: Array, targets: Array, length: int, iteration: int) -> None:
        """An epoch has `length` samples, as one batch has."""
        learning = self._learning
        if learning.standardise:
            self._rescale(targets)
        if self._scale.scale == 0:
            return
        random = Stream.MINIBATCHES.generator(self._seed, self._agent, iteration)
        rows = minibatches(len(targets), length, learning.critic_batch, self._epochs, random)
        scaled = np.zeros(len(inputs), np.float32)
        scaled[: len(targets)] = self._scale.scaled(targets)
        parameters, self._adam = _regress(
            self._network, self._parameters, self._adam, inputs, scaled, rows, learning.critic_lr
        )
        self._parameters = np.array(parameters)

    def _rescale(self, targets: Array) -> None:
        distances = targets - self._scale.offset
        new = self._scale.tracking(distances.mean(), float(np.mean(distances**2)))
        self._parameters = self._scale.carried_to(new, self._network, self._parameters)
        self._scale = new


def _latest(batches: list[Batch], room: int) -> list[Batch]:
    """As many as fit in so many steps."""
    totals = np.cumsum([len(it.rewards) for it in reversed(batches)])
    return batches[len(batches) - np.count_nonzero(totals <= room) :]


@partial(jax.jit, static_argnums=0)
def _regress(
    network: Layered,
    parameters: Array,
    adam: Adam,
    inputs: Array,
    targets: Array,
    rows: jax.Array,
    rate: float,
) -> tuple[Array, Adam]:
    def loss(current: list[Layer], row: jax.Array) -> jax.Array:
        return jnp.mean((network.apply(current, inputs[row], jnp)[:, 0] - targets[row]) ** 2)

    return descend(network, loss, parameters, adam, rows, rate)
