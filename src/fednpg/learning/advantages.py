"""Generalised advantage estimation (Schulman et al., 2016)."""

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Batch


def discount(time_limit: int | None) -> float:
    """A γ that looks a fifth of an episode ahead, as in TD-MPC2 (Hansen et al., 2024).

    Further ahead, the critic of a short episode learns mostly from its own guesses past the limit.
    """
    return min(max(1 - 5 / time_limit, 0.97), 0.995) if time_limit else 0.99


def advantages(batch: Batch, values: Array, cut_values: Array, gamma: float, lam: float) -> Array:
    """Â_t = δ_t + γλ Â_{t+1}, with δ_t = r_t + γ V(s_{t+1}) − V(s_t).

    The trace stops at every end. V(s_{t+1}) is 0 after a terminal step, and the value of the final
    observation after a time limit.
    """
    following = np.where(batch.ends, 0.0, np.roll(values, -1))
    following[batch.cuts] = cut_values
    errors = batch.rewards + gamma * following - values
    decays = np.where(batch.ends, 0.0, gamma * lam)
    trace, traces = 0.0, []
    for error, decay in zip(errors[::-1].tolist(), decays[::-1].tolist(), strict=True):
        trace = error + decay * trace
        traces.append(trace)
    return np.array(traces[::-1])


def is_flawless(batch: Batch) -> bool:
    """Whether every step earned the same positive reward, and no episode was lost.

    Such a batch's advantages are only the critic's errors. Standardised, they would push a policy
    that has solved its task a full step, again and again, until it falls over.
    """
    lost = batch.ends.sum() > len(batch.cuts)
    return bool(not lost and 0 < batch.rewards.min() == batch.rewards.max())


def standardised(values: Array) -> Array:
    """Zero mean and unit variance, with no epsilon that would tie learning to a reward's scale."""
    spread = values.std()
    if spread <= 1e-12 * np.abs(values).max():
        return np.zeros(len(values), np.float32)
    return np.asarray((values - values.mean()) / spread, np.float32)
