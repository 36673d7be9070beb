"""The action-value critic of `--replay`, and its fit by federated averaging.

    Q(s, a) = level + scale · network(s, a)

The level is each agent's own, and `replay_buffer.py` finds it. An iteration's fit has two steps:

1. The agents measure how far their rewards stray from their levels, which gives the scale.
2. Each takes some Adam steps from the common weights, on its own stored steps (`replay.py`). The
   weights then move by the mean of the changes, as in FedAvg (McMahan et al., 2017).
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import FEWEST_QUANTISED, Layout, Slot
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.learning.fitting import FederatedCritic, FitStep
from fednpg.models.mlp import MLP, Layer
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

# Values add up many steps' rewards, so their scale is so many times the spread of those.
SCALE_FACTOR = 5.0
# Actions within ±1 are multiplied by this, to vary about as much as the normalised features do.
ACTION_GAIN = 2.0
CHANGE_BITS = 4  # The changes travel with so many bits, or with the run's if that has fewer.


@dataclass(frozen=True)
class ActionValueNetwork(MLP):
    """An MLP with a layer norm before each ReLU.

    The norm bounds the values of actions that were never tried, which a policy would otherwise seek
    out (Ball et al., 2023).
    """

    @classmethod
    def beside(cls, policy: PolicyNetwork, learning: Learning) -> "ActionValueNetwork":
        """Build the network for a policy's inputs and actions. Its outputs start at zero."""
        if policy.features.pixels or learning.network == "cnn":
            raise InputError(
                "--replay takes no pictures, since its critic has no convolutions; leave it out, "
                "or treat pixels as numbers with --network mlp"
            )
        inputs = policy.history.width + policy.width
        return cls(widths=(inputs, *learning.critic_hidden, 1), activation="relu", last_gain=0.0)

    def activations(self, layers: list[Layer], inputs: Array, xp: ModuleType = np) -> list[Array]:
        *hidden, last = layers
        values = [inputs]
        for layer in hidden:
            linear = values[-1] @ layer.weights + layer.bias
            centred = linear - linear.mean(axis=1, keepdims=True)
            variance = (centred**2).mean(axis=1, keepdims=True)
            values.append(xp.maximum(centred * (variance + 1e-5) ** -0.5, 0))
        return [*values, values[-1] @ last.weights + last.bias]


class ActionValueState(NamedTuple):
    """What the critic keeps between iterations. Checkpoints store it by its fields' names.

    Attributes:
        parameters: The network's flat weights.
        scale: What its outputs are multiplied by. It is zero until some rewards have differed.
    """

    parameters: Array
    scale: float = 0.0


class ActionValueFit(NamedTuple):
    """What everyone knows between the two steps of a fit."""

    state: ActionValueState


class Spread(NamedTuple):
    """The term of step 1.

    Attributes:
        weight: 1 in a term, so that its total is that of the weights that the agents gave theirs.
        mean_square: The mean square of the TD errors that the agent's level leaves.
    """

    weight: float
    mean_square: float


def scale_for(mean_square: float) -> float:
    """Give the values' scale, from the mean square of the TD errors that a level leaves."""
    return SCALE_FACTOR * math.sqrt(max(mean_square, 0))


class SharedActionValues(FederatedCritic[ActionValueState]):
    """The action-value critic that all agents fit together.

    Attributes:
        network: The critic's network.
    """

    def __init__(self, policy: PolicyNetwork, learning: Learning) -> None:
        network = ActionValueNetwork.beside(policy, learning)
        self.network = network
        weights = network.init(Stream.CRITIC.generator(learning.seed))
        self.initial = ActionValueState(parameters=network.flatten(weights))

        number = Slot(None, 64)
        measure_scale = FitStep(
            term=lambda fit, agent: Spread(weight=1.0, mean_square=agent.mean_square()),
            uplink=Layout(Spread, (number, number)),
            message=lambda fit, mean: scale_for(mean.mean_square / mean.weight),
            downlink=Layout(float, (number,)),
            apply=lambda fit, scale: ActionValueFit(fit.state._replace(scale=abs(scale))),
        )

        # Each layer has a slot of its own, since the layers' changes differ in size.
        bits = min(CHANGE_BITS, learning.bits or 32)
        sizes = [matrix.size for matrix in network.matrices(self.initial.parameters)]
        slots = [Slot(size, bits if size >= FEWEST_QUANTISED else 32) for size in sizes]
        changes = Layout(lambda *layers: list(layers), tuple(slots))
        average = FitStep(
            term=lambda fit, agent: self._by_layer(agent.change(fit.state)),
            uplink=changes,
            message=lambda fit, mean: mean,
            downlink=changes,
            apply=_moved,
        )
        self._steps = [measure_scale, average]

    def steps(self, iteration: int) -> list[FitStep]:
        return self._steps

    def begin_fit(self, state: ActionValueState, iteration: int) -> ActionValueFit:
        return ActionValueFit(state)

    def _by_layer(self, change: Array) -> list[Array]:
        return [matrix.ravel() for matrix in self.network.matrices(change)]


def _moved(fit: ActionValueFit, changes: list[Array]) -> ActionValueFit:
    parameters = fit.state.parameters + np.concatenate(changes, dtype=np.float32)
    return ActionValueFit(fit.state._replace(parameters=parameters))
