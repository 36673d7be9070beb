"""Generalised advantage estimation (GAE; Schulman et al., 2016), from any critic's values."""

from dataclasses import replace

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.models.kernels import compiled


def advantages(batch: Batch, values: Array, final_values: Array, learning: Learning) -> Array:
    """Â_t = δ_t + γλ Â_{t+1}, with δ_t = r_t + γ V(s_{t+1}) − V(s_t).

    The trace stops at every end. V(s_{t+1}) is 0 after a terminal step, and the value of the final
    observation after a time limit. A step that was taken under an earlier policy has its Â_t
    multiplied by its truncated importance weight, as in V-trace (Espeholt et al., 2018).
    """
    gamma, lam = learning.gamma, learning.gae_lambda
    assert gamma is not None  # a run chooses both before it starts
    assert lam is not None
    following = np.zeros(len(values))
    following[batch.truncations] = final_values
    rewards, ends = batch.rewards.astype(float), batch.ends.copy()
    return _traces(
        rewards, values.astype(float), following, ends, batch.importance.copy(), gamma, lam
    )


def trace_shares(batch: Batch, learning: Learning) -> Array | None:
    """How much of each step's trace the importance weights leave. None if the batch has none."""
    if not len(batch.ratios):
        return None
    paid = replace(batch, rewards=np.ones(len(batch.rewards)))
    values, final_values = np.zeros(len(batch.rewards)), np.zeros(len(batch.truncations))
    weighted = advantages(paid, values, final_values, learning)
    whole = advantages(replace(paid, ratios=np.zeros(0)), values, final_values, learning)
    return np.asarray(weighted / whole)


@compiled
def _traces(
    rewards: Array,
    values: Array,
    following: Array,
    ends: Array,
    ratios: Array,
    gamma: float,
    lam: float,
) -> Array:
    """`following` is the value after each end."""
    traces, trace, after = np.empty(len(rewards)), 0.0, 0.0
    for step in range(len(rewards) - 1, -1, -1):
        if ends[step]:
            trace, after = 0.0, following[step]
        trace = ratios[step] * (rewards[step] + gamma * after - values[step] + gamma * lam * trace)
        traces[step], after = trace, values[step]
    return traces
