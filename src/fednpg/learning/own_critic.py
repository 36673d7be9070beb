"""An agent's own value function, which never leaves the agent."""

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

# The memory holds at most so many steps times features, so wide observations get a shorter one.
_MEMORY_NUMBERS = 4_000_000
# A fit has so many epochs, unless `critic_epochs` is set.
_MLP_EPOCHS = 10
_CNN_EPOCHS = 4


class OwnCritic(Critic):
    """A value function that one agent fits to the λ-returns of its own steps, with Adam.

    One agent's batch is a few correlated episodes, and a critic that is fitted to it alone forgets
    the rest. So the critic keeps a memory of recent batches, and draws from those too.

    Args:
        features: How the agent's observations are turned into a network's inputs.
        learning: The run's settings.
        agent: The agent's index.
        seed: The seed of the first weights and of the minibatches, or None for secret ones.
    """

    def __init__(
        self, features: Features, learning: Learning, agent: int, seed: int | None
    ) -> None:
        self._learning = learning
        self._agent = agent
        self._seed = seed
        self._network = _value_network(features, learning)
        usual_epochs = _CNN_EPOCHS if isinstance(self._network, CNN) else _MLP_EPOCHS
        self._epochs = learning.critic_epochs or usual_epochs

        weights = self._network.init(Stream.CRITIC.generator(seed, agent))
        self._parameters = self._network.flatten(weights)
        self._adam = initial_adam(self._network.size)
        self._scale = ValueScale(offset=0.0, scale=0.0 if learning.standardise else 1.0)
        self._memory: list[Batch] = []

    def estimate(
        self, shared: SharedState, batch: Batch, adjustments: Adjustments, targets: object
    ) -> Estimate:
        """Give the batch's advantages in the federation's unit of reward, and learn from it."""
        # The critic is fitted to the rewards as they are paid, so a new unit does not upset it.
        as_paid = self.learn(batch, shared.iteration)
        return Estimate(batch=batch, advantages=as_paid / adjustments.unit)

    def learn(self, batch: Batch, iteration: int) -> Array:
        """Estimate a normalised batch's advantages, and only then fit the critic to it."""
        learning = self._learning
        steps, features = batch.observations.shape
        capacity = min(learning.critic_memory, _MEMORY_NUMBERS // features)
        self._scale = self._scale.begun(batch, learning.gamma)
        # Without `standardise` the scale stays at 1, and says nothing of the values' size.
        limits = self._scale if learning.standardise else ValueScale(offset=0.0, scale=np.inf)

        # 1. Put the batch after the remembered ones. The critic needs no masks, and no glitches.
        clipped = limits.without_glitches(batch)
        newest = replace(clipped, legal=batch.legal[:0], applied=batch.applied[:0])
        batches = [*_latest(self._memory, capacity - steps), newest]
        # The first batch is not remembered, since it was seen before there was a normaliser.
        self._memory = _latest(batches, capacity - steps) if iteration > 1 else []

        # 2. Compute each batch's λ-returns V + Â afresh, with the critic as it is now.
        returns = []
        for member in batches:
            values = self.values(member.observations)
            final_values = self.values(member.final_observations)
            estimates = advantages(member, values, final_values, learning)
            returns.append(limits.bounded(values + estimates))

        # 3. The loop ended on the new batch. The policy learns from that batch's true rewards.
        if clipped is not batch:
            estimates = advantages(batch, values, final_values, learning)

        # 4. Fit. The inputs have their full length from the start, so that JAX compiles once.
        targets = np.concatenate(returns)
        epoch_length = learning.padded_length(self._agent, steps)
        inputs = np.zeros((max(capacity, epoch_length), features), batch.observations.dtype)
        np.concatenate([member.observations for member in batches], out=inputs[: len(targets)])
        self._fit(inputs, targets, epoch_length, iteration)
        return estimates

    def values(self, inputs: Array) -> Array:
        """Give the value of each normalised observation, in the unit in which the agent is paid."""
        outputs = self._network.apply(self._network.unflatten(self._parameters), inputs)
        return self._scale.unscaled(outputs[:, 0])

    def save(self, since: int = 0) -> Saved:
        """Give the weights, Adam's state, the values' scale and the remembered batches."""
        return {
            "parameters": self._parameters,
            "adam": jax.device_get(self._adam._asdict()),
            "offset": self._scale.offset,
            "scale": self._scale.scale,
            "memory": {str(index): dict(vars(batch)) for index, batch in enumerate(self._memory)},
        }

    def restore(self, saved: Saved) -> None:
        """Take up a state that `save` gave."""
        self._parameters = np.array(saved["parameters"])
        self._adam = Adam(**saved["adam"])
        self._scale = ValueScale(offset=float(saved["offset"]), scale=float(saved["scale"]))
        memory = saved.get("memory", {})
        self._memory = [Batch(**memory[str(index)]) for index in range(len(memory))]

    def _fit(self, inputs: Array, targets: Array, epoch_length: int, iteration: int) -> None:
        """Fit the first rows of `inputs` to the targets. An epoch is as long as one batch."""
        learning = self._learning
        if learning.standardise:
            self._rescale(targets)
        if self._scale.scale == 0:
            return
        random = Stream.MINIBATCHES.generator(self._seed, self._agent, iteration)
        rows = minibatches(len(targets), epoch_length, learning.critic_batch, self._epochs, random)
        scaled = np.zeros(len(inputs), np.float32)
        scaled[: len(targets)] = self._scale.scaled(targets)
        parameters, self._adam = _regress(
            self._network, self._parameters, self._adam, inputs, scaled, rows, learning.critic_lr
        )
        self._parameters = np.array(parameters)

    def _rescale(self, targets: Array) -> None:
        """Move the values' scale towards that of the targets, and keep the values as they are."""
        distances = targets - self._scale.offset
        new = self._scale.tracking(distances.mean(), float(np.mean(distances**2)))
        self._parameters = self._scale.carried_to(new, self._network, self._parameters)
        self._scale = new


def _value_network(features: Features, learning: Learning) -> Layered:
    """Build a network with one output, which starts at zero."""
    if features.pixels or learning.network == "cnn":
        return CNN(
            features=features,
            hidden=learning.critic_hidden,
            outputs=1,
            activation=learning.activation,
            last_gain=0.0,
            padded=learning.cnn_geometry.padded,
            coarse=learning.cnn_geometry.coarse,
        )
    widths = (features.width, *learning.critic_hidden, 1)
    return MLP(widths=widths, activation=learning.activation, last_gain=0.0)


def _latest(batches: list[Batch], steps: int) -> list[Batch]:
    """Give as many of the latest batches as have at most `steps` steps together."""
    totals = np.cumsum([len(batch) for batch in reversed(batches)])
    count = np.count_nonzero(totals <= steps)
    return batches[len(batches) - count :]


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
    """Take an Adam step on the mean squared error of each minibatch in `rows`."""

    def loss(current: list[Layer], row: jax.Array) -> jax.Array:
        outputs = network.apply(current, inputs[row], jnp)[:, 0]
        return jnp.mean((outputs - targets[row]) ** 2)

    return descend(network, loss, parameters, adam, rows, rate)
