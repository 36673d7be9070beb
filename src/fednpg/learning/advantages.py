"""Generalised advantage estimation (Schulman et al., 2016)."""

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Batch
from fednpg.config import Learning


def discount(time_limit: int | None) -> float:
    """A γ that looks a fifth of an episode ahead, as in TD-MPC2 (Hansen et al., 2024).

    Further ahead, the critic of a short episode learns mostly from its own guesses past the limit.
    """
    return min(max(1 - 5 / time_limit, 0.97), 0.995) if time_limit else 0.99


def advantages(batch: Batch, values: Array, cut_values: Array, learning: Learning) -> Array:
    """Â_t = δ_t + γλ Â_{t+1}, with δ_t = r_t + γ V(s_{t+1}) − V(s_t).

    The trace stops at every end. V(s_{t+1}) is 0 after a terminal step, and the value of the final
    observation after a time limit.
    """
    gamma, lam = learning.gamma, learning.gae_lambda
    assert gamma is not None  # a run settles both before it starts
    assert lam is not None
    following = np.where(batch.ends, 0.0, np.roll(values, -1))
    following[batch.cuts] = cut_values
    errors = batch.rewards + gamma * following - values
    decays = np.where(batch.ends, 0.0, gamma * lam)
    trace, traces = 0.0, []
    for error, decay in zip(errors[::-1].tolist(), decays[::-1].tolist(), strict=True):
        trace = error + decay * trace
        traces.append(trace)
    return np.array(traces[::-1])
