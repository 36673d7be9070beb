"""Keeping a policy exploring, by two terms that are added to the standardised advantages.

They are in units of the advantages' spread, suit any scale of reward, and work with every
algorithm. Each is centred on its batch, which takes nothing from its expected gradient.
"""

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.policy.network import PolicyNetwork

ENTROPY_HALFLIFE = 10  # iterations; a lasting bonus keeps a policy from becoming precise
NARROW = 0.02  # of an action's range
NARROW_NOTICE = (
    "agent %d: action %d keeps to a narrow band at one of its bounds. If the useful actions lie "
    "there, they may never be found; narrow the bounds of the environment's action space"
)


def bonuses(
    network: PolicyNetwork,
    parameters: Array,
    batch: Batch,
    bounds: Array,
    learning: Learning,
    iteration: int,
) -> Array:
    """What is added to the advantage of each step of a normalised batch.

    `parameters` is the policy that the agent acts on, and `bounds` has the lowest and the highest
    of each Gaussian draw that the environment takes unclipped.
    """
    total = np.zeros(len(batch.rewards))
    if learning.action_penalty and network.draws:
        total -= learning.action_penalty * _overshoot(network, parameters, batch, bounds)
    if learning.entropy and network.groups:
        weight = learning.entropy * 0.5 ** ((iteration - 1) / ENTROPY_HALFLIFE)
        total += weight * _surprise(network, parameters, batch)
    weights = batch.importance
    centre = total @ weights / (weights.sum() or 1)
    return np.asarray((total - centre) * weights, np.float32)


def _overshoot(network: PolicyNetwork, parameters: Array, batch: Batch, bounds: Array) -> Array:
    """How far each step's draws lie beyond their bounds, in standard deviations.

    All such draws act alike, so no reward can lead back a mean that has left its bounds. MPO has
    such an action penalty too (Hoffman et al., 2020).
    """
    draws = batch.choices[:, : network.draws]
    beyond = np.abs(draws - draws.clip(*bounds))
    return np.asarray(beyond @ np.exp(-network.log_std(parameters)))


def _surprise(network: PolicyNetwork, parameters: Array, batch: Batch) -> Array:
    """−log π of each step's discrete actions, whose mean is their entropy.

    A natural gradient can all but rule an option out in one step, before the critic has seen what
    it leads to. An entropy bonus keeps the option in play (Williams and Peng, 1991).
    """
    outputs = network.outputs_in_blocks(parameters, batch.observations)
    return -network.log_probabilities_of_picks(outputs, batch.choices, batch.legal)


def cramped_actions(batch: Batch, bounds: Array) -> Array:
    """The continuous actions that vary, but only within a narrow band at one of their bounds."""
    low, high = bounds
    taken = batch.choices[:, : len(low)].clip(low, high)
    least, most = taken.min(axis=0), taken.max(axis=0)
    at_a_bound = (least == low) | (most == high)
    # Where there are two bounds, they lie at ±1.
    return np.flatnonzero(at_a_bound & (least < most) & (most - least < 2 * NARROW))
