"""The action-value critic of `--replay`, and its fit by federated averaging.

    Q(s, a) = level + scale · network(s, a)

The level is each agent's own, and `replay_buffer.py` finds it. The scale follows how far all
agents' rewards stray from their levels.

The fit has one step. Each agent takes some Adam steps from the common weights, on its own stored
steps (`replay.py`). The weights move by the mean of the changes, as in FedAvg (McMahan et al.,
2017).
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Layout, Slot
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
    """What everyone knows before the fit's step, and after it."""

    state: ActionValueState


class LocalFit(NamedTuple):
    """What an agent has made of the critic in an iteration, or the mean of that over the agents.

    Attributes:
        weight: 1 in a term, so that its total is that of the weights that the agents gave theirs.
        mean_square: The mean square of the TD errors that the agent's level leaves.
        changes: For each layer, the change that the agent's Adam steps made to the shared weights.
    """

    weight: float
    mean_square: float
    changes: list[Array]

    @classmethod
    def of(cls, network: ActionValueNetwork, mean_square: float, change: Array) -> "LocalFit":
        """Make an agent's term from the change of the flat weights."""
        changes = [matrix.ravel() for matrix in network.matrices(change)]
        return cls(weight=1.0, mean_square=mean_square, changes=changes)


def scale_for(mean_square: float) -> float:
    """Give the values' scale, from the mean square of the TD errors that a level leaves."""
    return SCALE_FACTOR * math.sqrt(max(mean_square, 0))


class SharedActionValues(FederatedCritic[ActionValueState]):
    """The action-value critic that all agents fit together."""

    def __init__(self, policy: PolicyNetwork, learning: Learning) -> None:
        network = ActionValueNetwork.beside(policy, learning)
        weights = network.flatten(network.init(Stream.CRITIC.generator(learning.seed)))
        self.initial = ActionValueState(parameters=weights)

        # Adam changes a layer's weights by about as much each, so 8 bits hold them unrotated.
        slots = [Slot(None, 32), Slot(None, 64)]
        slots += [Slot(matrix.size, 8, even=True) for matrix in network.matrices(weights)]

        def build(weight: float, mean_square: float, *changes: Array) -> LocalFit:
            return LocalFit(weight=weight, mean_square=mean_square, changes=list(changes))

        layout = Layout(build, tuple(slots))
        self._average = FitStep(
            term=lambda fit, local_fit: local_fit,
            uplink=layout,
            # In a secure sum, the first term's weight is not the batch's steps.
            message=lambda fit, mean: trees.scaled(mean, 1 / mean.weight),
            downlink=layout,
            apply=_moved,
        )

    def steps(self, iteration: int) -> list[FitStep]:
        return [self._average]

    def begin_fit(self, state: ActionValueState, iteration: int) -> ActionValueFit:
        return ActionValueFit(state)


def _moved(fit: ActionValueFit, mean: LocalFit) -> ActionValueFit:
    parameters = fit.state.parameters + np.concatenate(mean.changes, dtype=np.float32)
    return ActionValueFit(ActionValueState(parameters, scale=scale_for(mean.mean_square)))
