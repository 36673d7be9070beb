"""A run that starts from logs explores, and learns, in the units of the logged actions."""

import logging

import numpy as np
import pytest
import tanks
from tanks import sluggish
from toys import Target, error_on_target

import fednpg
from fednpg.policy.action_normaliser import ActionNormaliser

LEVELS = np.random.default_rng(0).normal(0, 0.17, (2000, 1))


def noise_of(policy):
    return np.exp(policy.network.log_std(policy.parameters)) * policy.spaces.action_map.scale


def cloned(train, actions, most=1000.0, **settings):
    run = train(tanks.tank, env_args={"most": most}, demos=(LEVELS, actions), **settings)
    return fednpg.load(run.path, iteration=0)


def test_folding_gives_the_policy_that_the_learners_units_stand_for(train):
    policy = train(tanks.tank, iterations=1).policy
    network, actions = policy.network, ActionNormaliser(np.array([-0.9]), np.array([0.01]))
    inputs = LEVELS[:9].astype(np.float32)
    folded = actions.folded(network, policy.parameters)
    expected = -0.9 + 0.01 * network.outputs(policy.parameters, inputs)
    np.testing.assert_allclose(network.outputs(folded, inputs), expected, atol=1e-6)
    np.testing.assert_allclose(actions.unfolded(network, folded), policy.parameters, atol=1e-4)


@pytest.mark.parametrize("most", [2.0, 1000.0, np.inf])
def test_the_clone_and_its_noise_do_not_depend_on_the_bounds(train, caplog, most):
    caplog.set_level(logging.INFO, "fednpg")
    clone = cloned(train, sluggish(LEVELS), most, iterations=1)
    assert np.abs(clone.predict(LEVELS)[0] - sluggish(LEVELS)).mean() < 0.001
    assert noise_of(clone) == pytest.approx(0.2 * 0.2 * 0.17, rel=0.1)
    assert "the exploration noise starts at ± 0.006" in caplog.text


def test_a_constant_dose_sets_the_noise_by_its_own_size(train):
    clone = cloned(train, np.ones_like(LEVELS), iterations=1)
    assert clone.predict(LEVELS[0])[0] == pytest.approx(1, rel=0.01)
    assert noise_of(clone) == pytest.approx(0.1, rel=0.1)


def test_rare_large_doses_that_nothing_explains_do_not_become_the_noise(train):
    doses = np.where(np.arange(len(LEVELS))[:, None] % 100, 1.0, 3.0)
    assert noise_of(cloned(train, doses, iterations=1)) < 0.03  # Their deviation is 0.2.


def test_a_run_from_such_a_policy_goes_on_in_its_units(train):
    first = train(tanks.tank, demos=(LEVELS, sluggish(LEVELS)), iterations=1)
    second = train(tanks.tank, init_policy=first.path, iterations=3)
    assert second.policy.action_normaliser.scale == first.policy.action_normaliser.scale
    assert second.metrics[-1].return_mean > -1.5


@pytest.mark.slow
def test_the_bonus_does_not_widen_noise_that_is_wide_already(train):
    x, actions = np.random.default_rng(0).uniform(-1, 1, (2, 500, 1))
    logs = np.hstack([x, np.full_like(x, 7)]), actions
    replay = {"replay": True, "steps": 64, "replay_updates": 16, "critic_hidden": (32, 32)}
    run = train(Target, demos=logs, agents=2, iterations=40, **replay)
    assert error_on_target(run.policy) < 0.12


@pytest.mark.slow
def test_it_is_never_far_worse_than_the_controller_and_ends_near_the_optimum(train):
    run = train(tanks.tank, demos=sluggish, agents=4, steps=256, iterations=100, hidden=(32,))
    returns = [it.return_mean for it in run.metrics if it.return_mean is not None]
    assert np.convolve(returns, np.ones(10) / 10, "valid").min() > -0.8
    assert fednpg.evaluate(run.path, env=tanks.tank, episodes=50).return_mean > -0.25
