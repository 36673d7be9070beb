"""Comparing an agent's logs with its first live steps, to catch logs in another unit."""

import logging

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.logs import OTHER_UNIT
from fednpg.errors import InputError

REPLAY_LIVE_STEPS = 512  # One batch of replay is too short to show what is usual on a plant.
_FAR = 30.0  # the standard deviations from which a feature's logged and live values lie far apart

log = logging.getLogger(__name__)


class LogComparison:
    """It gathers live steps until it has enough, and then compares them with the logs once.

    Args:
        features: A sample of the logs' features, with a row for each step.
        rewards: The logs' rewards, if they are learned from.
        live_steps: How many live steps are enough.
    """

    def __init__(self, features: Array, rewards: Array | None, live_steps: int) -> None:
        self._features = features
        self._rewards = rewards
        self._live_steps = live_steps
        self._live_features: list[Array] = []
        self._live_rewards: list[Array] = []

    def add(self, features: Array, rewards: Array) -> bool:
        """Add live steps, and say whether the comparison is over. It may raise `InputError`."""
        self._live_features.append(features[:, : self._features.shape[1]])
        self._live_rewards.append(rewards)
        live_rewards = np.concatenate(self._live_rewards)
        if self._rewards is not None:
            _check_sign(self._rewards, live_rewards)
        if len(live_rewards) < self._live_steps:
            return False
        check_units(self._features, np.concatenate(self._live_features))
        if self._rewards is not None:
            _check_size(self._rewards, live_rewards)
        return True


def _check_sign(logged: Array, live: Array) -> None:
    """Refuse logged rewards that all have one sign, where the live ones all have the other."""
    if _only_sign(logged) * _only_sign(live) == -1:
        raise InputError(f"{_rewards_differ(logged, live)}; a logged cost needs a minus sign")


def _only_sign(rewards: Array) -> int:
    """Give 1 or −1 if all rewards but zeros have that sign, and otherwise 0."""
    return int(rewards.max() > 0) - int(rewards.min() < 0)


def _check_size(logged: Array, live: Array) -> None:
    """Refuse logged rewards that are far larger than the live ones, and warn of far smaller ones.

    A controller with no noise may truly cost far less than a clone that explores.
    """
    if _is_far_larger(logged[:, None], live[:, None]):
        raise InputError(f"{_rewards_differ(logged, live)}; check their unit, or leave them out")
    if _is_far_larger(live[:, None], logged[:, None]):
        log.warning("%s; check their unit", _rewards_differ(logged, live))


def _rewards_differ(logged: Array, live: Array) -> str:
    return (
        f"rewards run from {logged.min():.3g} to {logged.max():.3g} in the demos, but from "
        f"{live.min():.3g} to {live.max():.3g} in the environment"
    )


def check_units(logged: Array, live: Array) -> None:
    """Compare logs with the first live steps. Both have a row of features for each step.

    It raises `InputError` if a feature plainly has another unit, and warns if one may have. A
    feature that is constant in either is let pass.
    """
    varies = (np.ptp(logged, axis=0) > 0) & (np.ptp(live, axis=0) > 0)
    scaled = _is_far_larger(logged, live) | _is_far_larger(live, logged)
    refused = varies & (scaled | _is_shifted(logged, live))
    if refused.any():
        raise InputError(
            f"{_difference(logged, live, refused)}. If they are right, start from the run's "
            "start.safetensors with --init-policy"
        )
    doubtful = varies & _may_be_shifted(logged, live)
    if doubtful.any():
        log.warning(
            "%s, and that they were taken under the same wrappers. If they are right, the clone is "
            "acting in states that they lack",
            _difference(logged, live, doubtful),
        )


def _is_far_larger(one: Array, other: Array) -> Array:
    """Tell for each feature whether both its usual and its largest size are far larger in `one`."""
    large = np.quantile(np.abs(one), [0.9, 1], axis=0)
    small = np.quantile(np.abs(other), [0.9, 1], axis=0)
    return np.asarray(((large > OTHER_UNIT * small) & (small > 0)).all(axis=0))


def _is_shifted(logged: Array, live: Array) -> Array:
    """Tell for each feature whether its two ranges lie far apart, as kelvins and °C do."""
    deviation = np.maximum(logged.std(axis=0), live.std(axis=0))
    return np.asarray(_gap_of_ranges(logged, live) > _FAR * deviation)


def _may_be_shifted(logged: Array, live: Array) -> Array:
    """Tell for each feature whether it lies far from the logs by their own deviation alone.

    A clone of logs in the wrong unit drives the plant astray, which makes the live deviation too
    large for `_is_shifted`. But an oven that is warming up looks just the same beside the true logs
    of its steady state, so this is no ground for a refusal.
    """
    logged_mean = logged.mean(axis=0)
    live_mean = live.mean(axis=0)
    distance = np.abs(logged_mean - live_mean)
    size = np.maximum(np.abs(logged_mean), np.abs(live_mean))
    is_far_for_the_logs = distance > _FAR * logged.std(axis=0)
    is_far_for_the_plant = (distance > _FAR * live.std(axis=0)) | (distance > size / 2)
    never_meet = _gap_of_ranges(logged, live) > 0
    return np.asarray(is_far_for_the_logs & is_far_for_the_plant & never_meet)


def _gap_of_ranges(one: Array, other: Array) -> Array:
    """Return the distance between each feature's two ranges, which is negative if they overlap."""
    above = one.min(axis=0) - other.max(axis=0)
    below = other.min(axis=0) - one.max(axis=0)
    return np.asarray(np.maximum(above, below))


def _difference(logged: Array, live: Array, marked: Array) -> str:
    """Say how the first of the marked features differs, and what to check."""
    feature = marked.argmax()
    logged_range, live_range = (
        f"{rows[:, feature].min():.3g} to {rows[:, feature].max():.3g}" for rows in (logged, live)
    )
    return (
        f"feature {feature} runs from {logged_range} in the demos, but from {live_range} in the "
        "environment; check the logs' units and the order of their columns"
    )
