"""One action of the policy: the only work of ours on the per-step path."""

from collections.abc import Callable

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Behaviour
from fednpg.models.mlp import MLP
from fednpg.models.mlp_kernel import act
from fednpg.policy.spaces import ActionMap


def actor(
    behaviour: Behaviour,
    mapping: ActionMap,
    observations: Array,
    noise: Array,
    choices: Array,
    actions: Array,
) -> Callable[[int], bool]:
    """It fills one row of `choices` and `actions`, and says if that observation was finite."""
    network, normaliser = behaviour.network, behaviour.normaliser
    if isinstance(network.model, MLP):
        arguments = (
            observations,
            np.array([normaliser.mean, normaliser.scale]),
            float(normaliser.clip),
            behaviour.parameters.copy(),  # a read-only array would make Numba compile again
            np.array(network.model.widths),
            network.model.activation == "relu",
            network.squash,
            np.array(network.groups, int),
            noise,
            np.array([mapping.centre, mapping.scale, mapping.low, mapping.high]),
            choices,
            actions,
        )
        return lambda step: act(step, *arguments)
    weights = network.unflatten(behaviour.parameters)

    def of_any_model(step: int) -> bool:
        outputs = network.apply(weights, normaliser(observations[step : step + 1]))
        choices[step] = network.mode(outputs + noise[step])[0]
        actions[step] = mapping(choices[step])
        return bool(np.isfinite(observations[step]).all())

    return of_any_model


def rehearse(behaviour: Behaviour, mapping: ActionMap) -> None:
    """Compile the kernel."""
    observations, actions = (
        np.zeros((1, len(behaviour.normaliser.mean))),
        mapping.centre[None].copy(),
    )
    noise = np.zeros((1, mapping.outputs), np.float32)
    actor(behaviour, mapping, observations, noise, actions.astype(np.float32), actions)(0)
