"""The gradient of clipped actions, on a bandit whose expected reward is an integral."""

import numpy as np
import pytest
from federations import Federation, surrogate
from gymnasium.spaces import Box, Dict, Discrete
from scipy.integrate import quad
from scipy.stats import norm

from fednpg.models.mlp import MLP
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import Spaces
from fednpg.presets import resolve, unused

NETWORK = PolicyNetwork(MLP((1, 1), "tanh"), 1)  # θ is an idle weight, the mean and log σ
UNIT = np.array([[-1.0], [1.0]])


def reward(action):
    return -((action - 0.3) ** 2)


def expected_reward(parameters, bounds):
    _, mean, log_std = parameters

    def density(z):
        return reward(np.clip(mean + np.exp(log_std) * z, *bounds[:, 0])) * norm.pdf(z)

    kinks = np.clip((bounds[:, 0] - mean) / np.exp(log_std), -9, 9)
    return quad(density, -9, 9, points=kinks)[0]


def problem(parameters, bounds, samples, seed=0, clipped=True):
    random, inputs = np.random.default_rng(seed), np.zeros((samples, 1), "f")
    choices = NETWORK.outputs(parameters, inputs) + NETWORK.noise(parameters, samples, random)
    rewards = reward(choices[:, 0].clip(*bounds[:, 0])).astype("f")
    return surrogate(
        NETWORK, parameters, inputs, choices, rewards, bounds=bounds if clipped else None
    )


@pytest.mark.parametrize(("mean", "bounds"), [(0.8, UNIT), (-1.3, UNIT), (0.1, np.c_[[0, 1e38]])])
def test_the_gradient_and_a_steps_gain_are_those_of_the_expected_reward(mean, bounds):
    parameters, step = np.float32([0, mean, -0.5]), np.float32([0, 0.15, -0.1])
    found, now = problem(parameters, bounds, 400_000), expected_reward(parameters, bounds)
    slopes = [(expected_reward(parameters + it, bounds) - now) / 1e-4 for it in 1e-4 * np.eye(3)]
    np.testing.assert_allclose(found.gradient, slopes, atol=0.01)
    gain = expected_reward(parameters + step, bounds) - now
    assert found.measure(parameters + step)[0] == pytest.approx(gain, abs=0.002)


def test_a_saturated_action_adds_little_noise():
    parameters = np.float32([0, 3, -0.5])
    clipped, plain = (
        np.median([abs(problem(parameters, UNIT, 64, seed, it).gradient[1]) for seed in range(20)])
        for it in (True, False)
    )
    assert clipped < 0.1 * plain


def test_a_bound_that_a_step_leaves_far_behind_gives_finite_numbers():
    found, far = problem(np.float32([0, 2, -0.5]), UNIT, 64), np.float32([0, -50, -3])
    assert np.isfinite([*found.gradient_at(far), *found.log_ratios(far)]).all()


def test_the_bounds_are_those_at_which_the_action_stops_changing():
    box = Box(np.float32([2, 0, -np.inf]), np.float32([6, np.inf, np.inf]))
    actions = Spaces(Box(0, 1, (1,)), Dict(a=Discrete(3), b=box)).action_map
    assert actions.draw_bounds.tolist() == [[-1, 0, -1e38], [1, 1e38, 1e38]]


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean", "fedppo"])
def test_the_setting_matters_only_where_actions_are_clipped(algo):
    def change(log_std):
        both = [Federation(algo=algo, log_std=log_std, clipped_gradient=it) for it in (True, False)]
        start = both[0].parameters
        clipped, plain = (it.iterate(1) and it.parameters - start for it in both)
        return np.linalg.norm(clipped - plain) / np.linalg.norm(plain)

    assert change(-3) < 0.002 < 0.02 < change(0.5)


@pytest.mark.parametrize(
    ("space", "why"),
    [
        (Box(0, np.inf, (1,)), None),
        (Box(-np.inf, np.inf, (1,)), "with unbounded actions"),
        (Discrete(2), "with discrete actions"),
    ],
)
def test_it_is_said_to_have_no_effect_where_nothing_is_clipped(space, why):
    actions = Spaces(Box(0, 1, (1,)), space).action_map
    assert unused(resolve({}), actions=actions).get("clipped_gradient") == why
