"""The settings that follow a task's actions."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple

from fednpg.federation.spec import Spec
from fednpg.policy.spaces import Spaces
from fednpg.presets import resolve, with_defaults


def box(size):
    return Box(-1, 1, (size,))


def chosen(actions, **given):
    spaces = Spaces(box(2), actions)
    settings = with_defaults(resolve(given), 0.99, spaces)
    spec = Spec(settings.learning, spaces)
    return settings, np.exp(spec.network.log_std(spec.states.initial.parameters))


@pytest.mark.parametrize("count", [3, 5, 7])
def test_more_actions_share_the_same_noise_and_each_gets_the_same_kl(count):
    settings, deviations = chosen(box(count))
    assert np.linalg.norm(deviations) == pytest.approx(1, abs=0.01)
    assert settings.delta / count == pytest.approx(0.0125)


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (box(1), (-0.5, 0.025)),
        (box(40), (-1, 0.1)),
        (Discrete(40), (-0.5, 0.05)),
        (Tuple([Discrete(40), box(1)]), (-0.5, 0.05)),
    ],
)
def test_they_stay_within_bounds_and_only_continuous_actions_count(actions, expected):
    settings, _ = chosen(actions)
    assert (settings.log_std, settings.delta) == expected


def test_what_is_given_stands_even_if_it_is_zero():
    settings, deviations = chosen(box(8), log_std=0, delta=0.01, gae_lambda=0)
    assert (set(deviations), settings.delta, settings.gae_lambda) == ({1}, 0.01, 0)


def test_the_papers_preset_has_own_critics_but_under_epsilon():
    assert resolve({"env": "Hopper-v4"}, preset="paper").critic == "own"
    assert resolve({"env": "Hopper-v4", "epsilon": 1}, preset="paper").critic is None
