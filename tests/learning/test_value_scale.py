"""The value at which a critic starts."""

import numpy as np
import pytest

from fednpg.collectors.steps import Batch
from fednpg.learning.value_scale import ValueScale


@pytest.mark.parametrize(
    ("rewards", "value"), [([-1.01, -0.99], -10), ([-1.0, -1.0], 0), ([-2.0, 0.0], 0)]
)
def test_a_critic_starts_at_the_value_of_an_offset_unless_the_rewards_are_all_equal(rewards, value):
    """With equal rewards and their true value, every advantage is zero, and nothing is tried."""
    states = np.zeros((2, 1), np.float32)
    batch = Batch(
        observations=states,
        choices=states,
        rewards=np.array(rewards),
        ends=np.array([False, True]),
        truncations=np.array([1]),
    )
    assert ValueScale().begun(batch, 0.9).offset == pytest.approx(value)
