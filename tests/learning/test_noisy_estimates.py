"""Centres and spreads, as a private run finds them from noisy means."""

import numpy as np
import pytest

from fednpg.learning.noisy_estimates import SEARCH_NOISE, TRACKING_NOISE, NoisyMean, Search, Tracker

CENTRES = np.array([0, 300, 101_325, 0, -1e9, 7, 0])
SPREADS = np.array([1, 1, 100, 1e-5, 1e3, 0, 0])


def test_a_noisy_mean_weights_readings_by_their_precision():
    pool = NoisyMean(np.zeros(1)).extended(np.array([1.0]), 1.0).extended(np.array([6.0]), 0.5)
    assert (pool.mean[0], pool.noise) == pytest.approx((5.0, 5**-0.5))


@pytest.mark.parametrize("noise", [0.01, SEARCH_NOISE, 0.3])
@pytest.mark.parametrize("seed", range(5))
def test_a_search_finds_any_units_at_any_noise(noise, seed):
    random = np.random.default_rng(seed)
    search = Search.start(np.ones(len(CENTRES)))
    while search.sought.any():
        readings = search.readings(random.normal(CENTRES, SPREADS, (200, len(CENTRES))))
        search = search.after(random.normal(readings, noise), noise, np.full(len(CENTRES), 1e-9))
    assert np.all(np.abs(search.centre - CENTRES) <= 2 * SPREADS + 1e-7 * np.abs(CENTRES))
    assert np.all((search.spread >= SPREADS / 4) & (search.spread <= 4 * SPREADS))


def test_a_tracker_follows_a_rise_and_does_not_take_noise_for_spread():
    random = np.random.default_rng(0)
    tracker = Tracker(centre=np.array([20.0]), spread=np.array([10.0]), floor=np.array([1.0]))
    centres = []
    for true in np.r_[np.linspace(20, 500, 30), np.full(2000, 500.0)]:
        readings = tracker.readings(np.array([true]))
        tracker = tracker.after(random.normal(readings, TRACKING_NOISE))
        centres.append(tracker.centre[0])
    assert np.abs(np.array(centres[50:]) - 500).max() < 25
