"""Keeping a policy exploring, by an action penalty and an entropy bonus.

Both are added to the standardised advantages. So they are in units of the advantages' spread, suit
any scale of reward, and work with every algorithm.
"""

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.policy.network import PolicyNetwork

# Each halves in so many iterations, since a lasting one keeps a policy from its best actions.
ENTROPY_HALFLIFE = 10
GAUSSIAN_HALFLIFE = 30  # This is of the action penalty, and of the continuous actions' bonus.
REPLAY_SLOWNESS = 10  # An iteration under replay has far fewer new steps, so they last longer.
REPLAY_PRICE = 0.15  # Under replay, this is the price on the square of each bounded draw.

NARROW = 0.02  # A band is narrow if it covers less than this share of an action's range.
WIDE_NOISE = 0.05  # From this share of an action's range, its noise gets no bonus.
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
    multiplier: float = 0.0,
) -> Array:
    """Give what is added to each step's advantage: the entropy bonus, less the action penalty.

    The result is centred on the batch, which takes nothing from its expected gradient. Like an
    advantage, it is multiplied by the step's importance weight.

    Args:
        network: The policy's network.
        parameters: The parameters that the agent acts on.
        batch: The steps, with normalised observations.
        bounds: A row of the lowest and a row of the highest Gaussian draws that are not clipped.
        learning: The settings, with the weights `action_penalty`, `entropy` and `noise_bonus`.
        iteration: The iteration, counted from 1, with which both decay.
        multiplier: The sum of the agent's multipliers on its costs. The action penalty lasts in
            proportion to it, since no cost can lead back a mean that has left its bounds.
    """
    age = (iteration - 1) / (REPLAY_SLOWNESS if learning.replay else 1)
    total = np.zeros(len(batch))
    if learning.action_penalty and network.draws:
        weight = learning.action_penalty * (0.5 ** (age / GAUSSIAN_HALFLIFE) + multiplier)
        total -= weight * _overshoot(network, parameters, batch, bounds)
    if learning.noise_bonus and network.draws:
        weight = learning.noise_bonus * 0.5 ** (age / GAUSSIAN_HALFLIFE)
        total += weight * _surprise_of_draws(network, parameters, batch, bounds)
    if learning.replay and network.draws:
        total -= REPLAY_PRICE * _square_length(network, batch)
    if learning.entropy and network.groups:
        weight = learning.entropy * 0.5 ** (age / ENTROPY_HALFLIFE)
        total += weight * _surprise(network, parameters, batch)

    importance = batch.importance
    centre = total @ importance / (importance.sum() or 1)
    return np.asarray((total - centre) * importance, np.float32)


def _overshoot(network: PolicyNetwork, parameters: Array, batch: Batch, bounds: Array) -> Array:
    """Give Σ_j |a_j − clip(a_j)| / σ_j for each step: how far its draws lie beyond their bounds.

    All such draws act alike, so no reward can lead back a mean that has left its bounds. MPO has
    such an action penalty too (Hoffman et al., 2020).
    """
    low, high = bounds
    draws = batch.choices[:, : network.draws]
    beyond = np.abs(draws - draws.clip(low, high))
    return np.asarray(beyond @ np.exp(-network.log_std(parameters)))


def _square_length(network: PolicyNetwork, batch: Batch) -> Array:
    """Give Σ_j a_j² for each step, over the draws that have two bounds.

    An action-value critic is steepest where it knows least, and would drive the means to their
    bounds. SAC's entropy of a squashed Gaussian holds such a price (Haarnoja et al., 2018).
    """
    bounds = [network.history.low, network.history.high]
    has_two_bounds = np.isclose(np.abs(bounds), 1).all(axis=0)
    return np.asarray(batch.choices[:, : network.draws] ** 2 @ has_two_bounds)


def _surprise(network: PolicyNetwork, parameters: Array, batch: Batch) -> Array:
    """Give −log π of each step's discrete actions. The mean of that is their entropy.

    A natural gradient can all but rule an option out in one step, before the critic has seen what
    it leads to. An entropy bonus keeps the option in play (Williams and Peng, 1991).
    """
    outputs = network.outputs_in_blocks(parameters, batch.observations)
    return -network.log_probabilities_of_picks(outputs, batch.choices, batch.legal)


def _surprise_of_draws(
    network: PolicyNetwork, parameters: Array, batch: Batch, bounds: Array
) -> Array:
    """Give −log π of each step's Gaussian draws, up to a constant.

    A clone starts with little noise, and learns slowly from so little. This entropy bonus widens
    the noise until that costs a small share of the advantages' spread. It leaves out a draw whose
    noise is wide already: beyond the bounds more noise costs nothing, so it would grow for ever.
    """
    means = network.outputs_in_blocks(parameters, batch.observations)[:, : network.draws]
    noise = np.exp(network.log_std(parameters))
    scores = (batch.choices[:, : network.draws] - means) / noise
    low, high = bounds
    is_narrow = noise < WIDE_NOISE * (high - low)
    return np.asarray(scores**2 @ is_narrow / 2)


def actions_in_narrow_band(batch: Batch, bounds: Array) -> Array:
    """Give the indices of the continuous actions that vary only in a narrow band at a bound."""
    low, high = bounds
    taken = batch.choices[:, : len(low)].clip(low, high)
    least = taken.min(axis=0)
    most = taken.max(axis=0)
    at_a_bound = (least == low) | (most == high)
    varies = least < most
    # An action with two bounds has them at ±1, so its range is 2.
    narrow = most - least < 2 * NARROW
    return np.flatnonzero(at_a_bound & varies & narrow)
