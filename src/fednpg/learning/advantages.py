"""Generalised advantage estimation (GAE; Schulman et al., 2016), from any critic's values."""

from dataclasses import replace

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.models.kernels import compiled


def advantages(batch: Batch, values: Array, final_values: Array, learning: Learning) -> Array:
    """Estimate the advantage of each step of a batch.

        δ_t = r_t + γ V(s_{t+1}) − V(s_t)
        Â_t = w_t (δ_t + γλ Â_{t+1})

    At the end of a trajectory Â_{t+1} is 0. There V(s_{t+1}) is 0 if the episode terminated, and
    the value of the final observation if a time limit or the batch's end cut it short.

    The weight w_t is 1 for a step of the present policy π. For one that was taken under an earlier
    policy μ, it is the truncated importance weight min(1, π/μ), as in V-trace (Espeholt et al.,
    2018). For a step of a fallback's controller it is 0.

    Args:
        batch: The steps, as one trajectory after another.
        values: V(s_t) for each step.
        final_values: The value of each of the batch's `final_observations`.
        learning: The settings, which give γ and λ.
    """
    # A run chooses both before it starts.
    assert learning.gamma is not None
    assert learning.gae_lambda is not None

    end_values = np.zeros(len(values))
    end_values[batch.truncations] = final_values
    # Fresh arrays always have one type and layout, so Numba compiles the loop only once.
    return _backward_pass(
        rewards=batch.rewards.astype(float),
        values=values.astype(float),
        end_values=end_values,
        ends=batch.ends.copy(),
        importance=batch.importance.copy(),
        gamma=learning.gamma,
        gae_lambda=learning.gae_lambda,
    )


@compiled
def _backward_pass(
    rewards: Array,
    values: Array,
    end_values: Array,
    ends: Array,
    importance: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Run GAE's recursion from the last step to the first. `end_values` is V(s_{t+1}) at ends."""
    estimates = np.empty(len(rewards))
    next_advantage = 0.0
    next_value = 0.0
    for step in range(len(rewards) - 1, -1, -1):
        if ends[step]:
            next_advantage = 0.0
            next_value = end_values[step]
        td_error = rewards[step] + gamma * next_value - values[step]
        estimates[step] = importance[step] * (td_error + gamma * gae_lambda * next_advantage)
        next_advantage = estimates[step]
        next_value = values[step]
    return estimates


def trace_shares(batch: Batch, learning: Learning) -> Array | None:
    """Give the share of each step's trace that the importance weights leave.

    A step's trace is the sum of the weights that GAE gives to its own and to later TD errors. That
    is its advantage if every TD error is 1. The result is None if all the steps are on-policy.
    """
    if batch.is_on_policy:
        return None
    weighted = replace(batch, rewards=np.ones(len(batch)))
    unweighted = replace(weighted, ratios=np.zeros(0), by_controller=np.zeros(0, bool))
    values = np.zeros(len(batch))
    final_values = np.zeros(len(batch.truncations))
    weighted_traces = advantages(weighted, values, final_values, learning)
    whole_traces = advantages(unweighted, values, final_values, learning)
    return np.asarray(weighted_traces / whole_traces)
