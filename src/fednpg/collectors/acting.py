"""The policy's actions for a run of steps: the only work of ours on the per-step path."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Behaviour
from fednpg.models.kernels import act
from fednpg.models.mlp import MLP
from fednpg.policy.spaces import ActionMap

# Acts on the rows from a start to a stop, and says whether their observations were all finite.
Actor = Callable[[int, int], bool]


class Workspace(NamedTuple):
    """The arrays that an actor works on, each with a row for each step of each environment."""

    observations: Array  # which it reads
    noise: Array  # which it adds to the network's outputs
    choices: Array  # which it writes
    actions: Array  # which it writes: the choices in the environment's units


def actor(policies: Sequence[Behaviour], mapping: ActionMap, workspace: Workspace) -> Actor:
    """Give the actor of one policy for all environments, or of one policy for each."""
    actors = [_actor(policy, mapping, workspace) for policy in policies]
    if len(actors) == 1:
        return actors[0]

    def each_by_its_own(start: int, stop: int) -> bool:
        finite = [own(row, row + 1) for row, own in enumerate(actors, start)]
        return all(finite)

    return each_by_its_own


def drawn_noise(policies: Sequence[Behaviour], rows: int, random: np.random.Generator) -> Array:
    """Draw the noise for a workspace. Each policy has its own standard deviations."""
    count = rows // len(policies)
    noises = [policy.network.noise(policy.parameters, count, random) for policy in policies]
    return np.stack(noises, axis=1).reshape(rows, -1)


def kernel_arguments(
    behaviour: Behaviour, mapping: ActionMap, workspace: Workspace
) -> tuple[object, ...]:
    """Give the arguments of the compiled `act` after its first two, for a policy with an MLP."""
    network = behaviour.network
    normaliser = behaviour.normaliser
    assert isinstance(network.model, MLP)
    return (
        workspace.observations,
        np.array([normaliser.mean, normaliser.scale]),
        float(normaliser.clip),
        behaviour.parameters.copy(),  # a read-only array would make Numba compile again
        np.array(network.model.widths),
        network.model.activation == "relu",
        network.squash,
        np.array(network.groups, int),
        workspace.noise,
        np.array([mapping.centre, mapping.scale, mapping.low, mapping.high]),
        workspace.choices,
        workspace.actions,
    )


def _actor(behaviour: Behaviour, mapping: ActionMap, workspace: Workspace) -> Actor:
    network = behaviour.network
    if isinstance(network.model, MLP):
        arguments = kernel_arguments(behaviour, mapping, workspace)
        return lambda start, stop: act(start, stop, *arguments)  # type: ignore[arg-type]
    weights = network.unflatten(behaviour.parameters)

    def with_any_model(start: int, stop: int) -> bool:
        rows = slice(start, stop)
        observations = workspace.observations[rows]
        outputs = network.apply(weights, behaviour.inputs(observations))
        workspace.choices[rows] = network.mode(outputs + workspace.noise[rows])
        workspace.actions[rows] = mapping(workspace.choices[rows])
        return bool(np.isfinite(network.features.numbers(observations)).all())

    return with_any_model
