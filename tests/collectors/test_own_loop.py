import numpy as np
import pytest
from federations import Federation

from fednpg import InputError
from fednpg.collectors.base import Behaviour
from fednpg.collectors.own_loop import Order, Recorder

SPEC = Federation().spec


def order(steps, mean):
    """Its policy acts near `mean`, whatever it sees."""
    parameters = 0 * SPEC.states.initial.parameters
    parameters[-2:] = mean, -10
    return Order(Behaviour(SPEC.network, parameters, SPEC.states.initial.normaliser), steps)


@pytest.fixture
def plant():
    """A recorder, its batches, and a function that takes steps of episodes of 5."""
    batches, seen = [], np.zeros(2)
    recorder = Recorder(SPEC.spaces, lambda make: batches.append(make()))

    def run(steps):
        actions = []
        for _ in range(steps):
            actions.append(round(float(recorder.act(seen)[0]), 2))
            seen[0] += 1  # in place
            recorder.observe(1, seen, seen[0] % 5 == 0, False, None)
        return actions

    return recorder, batches, run


def test_steps_under_an_old_policy_are_taken_but_not_learned_from(plant):
    recorder, batches, run = plant
    recorder.posted = order(4, 0.1)
    assert run(7) == [0.1] * 7
    recorder.posted = order(9, 0.2)
    assert run(1) == [0.2]
    recorder.posted = order(4, 0.3)  # as when a sum fails, and the agents sample anew
    run(9)
    assert [batch.observations[:, 0].tolist() for batch in batches] == [
        [0, 1, 2, 3],
        [8, 9, 10, 11],
    ]
    last = batches[-1]
    np.testing.assert_allclose(last.choices, 0.3, atol=1e-3)
    assert (last.ends.tolist(), last.returns.tolist()) == ([False, True, False, True], [5])
    assert (last.truncations.tolist(), last.final_observations[:, 0].tolist()) == ([3], [12])


def test_a_whole_episode_starts_at_a_reset(plant):
    recorder, batches, run = plant
    recorder.posted = order(0, 0.1)
    run(2)
    recorder.posted = order(None, 0.2)
    run(20)
    assert [batch.observations[:, 0].tolist() for batch in batches] == [[5, 6, 7, 8, 9]]


def test_a_misuse_is_named_and_spoils_nothing(plant):
    recorder, batches, run = plant
    recorder.posted = order(2, 0.1)
    with pytest.raises(InputError, match="call act"):
        recorder.observe(1, np.zeros(2), False, False, None)
    with pytest.raises(InputError, match="observation alone"):
        recorder.act((np.zeros(2), {}))
    recorder.act(np.zeros(2))
    with pytest.raises(InputError, match="call observe"):
        recorder.act(np.zeros(2))
    with pytest.raises(InputError, match="NaN"):
        recorder.observe(np.nan, np.zeros(2), False, False, None)
    recorder.observe(np.array([3.0]), np.zeros(2), False, False, None)
    run(1)
    assert batches[0].rewards.tolist() == [3, 1]


@pytest.mark.parametrize("reward", ["high", [1, 2], None, np.inf])
def test_a_bad_reward_names_the_programs_own_call(plant, reward):
    recorder, _, _ = plant
    recorder.posted = order(2, 0.1)
    recorder.act(np.zeros(2))
    with pytest.raises(InputError, match=r"^observe\(\) got the reward"):
        recorder.observe(reward, np.zeros(2), False, False, None)


def glitch(recorder, where):
    def step():
        recorder.act([np.nan if where == "act" else 2, 0])
        reward, after = (np.nan, [9, 0]) if where == "reward" else (1, [np.nan, 0])
        recorder.observe(reward, after, False, False, None)

    with pytest.raises(InputError, match="NaN"):
        step()


@pytest.mark.parametrize("where", ["act", "reward", "observation"])
def test_a_nan_truncates_the_episode_and_the_loop_goes_on(plant, where):
    recorder, batches, run = plant
    recorder.posted = order(10, 0.1)
    run(2)
    glitch(recorder, where)
    glitch(recorder, where)
    run(8)
    (batch,) = batches
    assert batch.observations[:, 0].tolist() == list(range(10))
    assert np.flatnonzero(batch.ends).tolist() == [1, 4, 9]
    assert (batch.truncations.tolist(), batch.final_observations.tolist()) == ([1], [[2, 0]])
    assert batch.returns.tolist() == [5]  # that of the broken episode is unknown


def test_a_broken_episode_is_not_taken_for_a_whole_one(plant):
    recorder, batches, run = plant
    recorder.posted = order(None, 0.1)
    run(2)
    glitch(recorder, "reward")
    run(8)
    assert [batch.observations[:, 0].tolist() for batch in batches] == [[5, 6, 7, 8, 9]]
