"""The units in which the learner sees continuous actions.

A policy's draws span −1 to 1 between an action's bounds. But a pump's range may be a thousand times
its usual dose, and a network learns poorly where all that matters is the fourth digit of its
output. So a run that starts from logs learns in the logs' own units:

    draw = mean + scale · (the learner's draw)

That map is linear, so it folds into a network's last layer. Whatever acts or is saved is then an
ordinary policy, and only θ and the learner's batches are in the new units.
"""

from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.models.mlp import MLP
from fednpg.policy.cnn import CNN
from fednpg.policy.network import PolicyNetwork


class ActionNormaliser(NamedTuple):
    """A mean and a scale for each Gaussian draw. Files store it by its fields' names."""

    mean: Array
    scale: Array

    @classmethod
    def identity(cls, draws: int) -> "ActionNormaliser":
        """Make the normaliser that changes nothing."""
        return cls(mean=np.zeros(draws), scale=np.ones(draws))

    @staticmethod
    def suits(network: PolicyNetwork) -> bool:
        """Say whether a network ends in a linear layer of ours, into which one can be folded."""
        return isinstance(network.model, MLP | CNN) and not network.squash

    @property
    def is_identity(self) -> bool:
        """Whether it changes nothing."""
        return not self.mean.any() and bool((self.scale == 1).all())

    def __call__(self, choices: Array) -> Array:
        """Put rows of choices in the learner's units. Discrete picks stay as they are."""
        if self.is_identity or not choices.size:
            return choices
        draws = len(self.mean)
        converted = choices.copy()
        converted[:, :draws] = (choices[:, :draws] - self.mean) / self.scale
        return converted

    def folded(self, network: PolicyNetwork, parameters: Array) -> Array:
        """Give the parameters of the ordinary policy that the learner's θ stands for."""
        if self.is_identity:
            return parameters
        parameters = parameters.copy()
        draws = network.draws
        last_layer = network.model.unflatten(parameters)[-1]  # It is a view of `parameters`.
        last_layer.weights[:, :draws] *= self.scale
        last_layer.bias[:draws] = self.mean + self.scale * last_layer.bias[:draws]
        network.log_std(parameters)[:] += np.log(self.scale)
        return parameters

    def unfolded(self, network: PolicyNetwork, parameters: Array) -> Array:
        """Give the learner's θ for an ordinary policy's parameters. It undoes `folded`."""
        inverse = ActionNormaliser(mean=-self.mean / self.scale, scale=1 / self.scale)
        return inverse.folded(network, parameters)
