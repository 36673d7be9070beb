"""What every algorithm must do."""

import gymnasium as gym
import numpy as np
import pytest
from checks import outcome
from federations import Federation
from toys import Counter, error_on_target

import fednpg
from fednpg.config import ALGORITHMS

pytestmark = pytest.mark.parametrize("algo", ALGORITHMS)


@pytest.mark.parametrize("participation", [1, 0.5])
def test_it_finds_a_known_continuous_optimum(train, algo, participation):
    run = train(algo=algo, agents=4, iterations=80, participation=participation, gamma=0)
    assert error_on_target(run.policy) < 0.06
    assert {len(metrics.agents) for metrics in run.metrics} == {4 * participation}


def test_it_finds_a_known_discrete_optimum(train, algo):
    policy = train("toys:Match-v0", algo=algo, iterations=30).policy
    assert policy.predict(np.array([-1, 0, 1]))[0].tolist() == [-1, 0, 1]


@pytest.mark.slow
def test_it_learns_through_the_codec_with_fewer_bytes(train, algo):
    coarse = train(algo=algo, agents=4, iterations=80, bits=4, gamma=0)
    exact = train(algo=algo, agents=4, bits=32)
    assert error_on_target(coarse.policy) < 0.1
    assert coarse.metrics[3].bytes_total < exact.metrics[3].bytes_total / 2


@pytest.mark.parametrize("participation", [1, 0.5])
@pytest.mark.parametrize("critic", ["shared", "own"])
def test_a_resumed_run_equals_one_left_alone(train, algo, participation, critic):
    settings = {"algo": algo, "agents": 4, "participation": participation, "critic": critic}
    settings |= {"critic_memory": 192}
    whole, half = train(iterations=10, **settings), train(iterations=5, **settings)
    fednpg.resume(half.path, iterations=10, progress=False)
    assert outcome(half.path) == outcome(whole.path)


def test_the_order_of_replies_changes_nothing(algo):
    forward, backward = (Federation(algo=algo, agents=3) for _ in range(2))
    backward.tamper = lambda replies: dict(reversed(replies.items()))
    forward.iterate(4)
    backward.iterate(4)
    assert forward.parameters.tobytes() == backward.parameters.tobytes()


@pytest.mark.parametrize("bits", [3, 32])
def test_every_agent_that_returns_holds_the_servers_state(algo, bits):
    federation = Federation(algo=algo, agents=4, participation=0.25, bits=bits)
    for _ in range(25):
        expected = federation.server.shared
        (result,) = federation.iterate(1)
        (agent,) = result.participants
        assert federation.agents[agent].replica.shared.snapshot() == expected.snapshot()
        assert not result.repaired


def test_zero_rewards_give_a_zero_step(algo):
    federation = Federation(lambda: Counter(reward=0.0), algo=algo)
    before = federation.parameters
    federation.iterate(3)
    assert federation.parameters.tobytes() == before.tobytes()


def test_constant_rewards_keep_everything_finite(train, algo):
    run = train("toys:Counter-v0", algo=algo, iterations=10)
    assert np.isfinite(run.policy.parameters).all()
    assert all(np.isfinite([it.kl, it.gain, it.step_size]).all() for it in run.metrics)


def test_every_gaussian_parameter_can_move(algo):
    federation = Federation(lambda: gym.make("Pendulum-v1"), algo=algo)
    before = federation.parameters
    federation.iterate(2)
    assert (federation.parameters != before).all()


def test_the_counted_bytes_are_the_bytes_sent(algo):
    federation = Federation(algo=algo, agents=4, participation=0.5)
    results = federation.iterate(5)
    down, up = (
        sum(len(message) for pair in federation.traffic for message in pair[side].values())
        for side in (0, 1)
    )
    assert sum(it.traffic.down for it in results) == down
    assert sum(it.traffic.up for it in results) == up


def test_no_message_holds_a_trajectory(algo):
    """A message's size is the same for a batch four times as long."""
    sizes = []
    for steps in (64, 256):
        federation = Federation(algo=algo, steps=steps)
        federation.iterate(2)
        sizes.append(max(len(it) for _, replies in federation.traffic for it in replies.values()))
    assert sizes[0] == sizes[1]
