"""A federation under masks, and what its faults cost."""

import os
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from federations import Federation
from toys import CALM, Target, error_on_target

from fednpg.algorithms.catalogue import ALGORITHMS
from fednpg.federation import messages
from fednpg.federation.cohort import TooFewAgents


class Expelling(Federation):
    def __init__(self, minimum, **settings):
        super().__init__(secure=True, **settings)
        self.minimum, self.out = minimum, {}

    def available(self):
        return [agent for agent in super().available() if agent not in self.out]

    def expel(self, agent, reason):
        self.out[agent] = reason

    def attempts(self):
        return len({it.participants for it in self.requests() if hasattr(it, "participants")})

    def requests(self):
        return [messages.unpack(it) for requests, _ in self.traffic for it in requests.values()]


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_it_takes_the_plain_steps_and_shows_no_agents_return(algo):
    plain, masked = (Federation(algo=algo, agents=3, bits=32, secure=it) for it in (False, True))
    start = plain.parameters
    (seen,), (hidden,) = plain.iterate(1), masked.iterate(1)
    assert hidden.mean_return == pytest.approx(seen.mean_return)
    assert (len(seen.agent_returns), hidden.agent_returns) == (3, {})
    gap = np.linalg.norm(masked.parameters - plain.parameters)
    assert gap < 0.01 * np.linalg.norm(plain.parameters - start)


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
@pytest.mark.slow
def test_it_learns_at_three_bits_with_some_agents_drawn(algo):
    federation = Federation(algo=algo, agents=4, participation=0.75, bits=3, secure=True, **CALM)
    federation.iterate(50)
    assert error_on_target(federation.server.policy()) < 0.15


def test_a_reply_lost_at_any_exchange_costs_one_attempt_and_no_batch_is_summed_again():
    federation = Expelling(2, agents=3, bits=32)
    federation.iterate(1)
    for lost in range(5):
        exchanges, before, batches = count(), federation.attempts(), set()

        def tamper(replies, lost=lost, exchanges=exchanges, batches=batches):
            if work := federation.agents[0].work:
                batches.add(work.tally.tobytes())
            return {0: replies[0], 1: replies[1]} if next(exchanges) == lost else replies

        federation.tamper = tamper
        (result,) = federation.iterate(1)
        assert (federation.attempts() - before, len(batches), list(result.left_out)) == (2, 2, [2])
        federation.tamper = lambda replies: replies
        assert federation.iterate(1)[0].participants == [0, 1, 2]
    duals = np.array([agent.state.algorithm.dual for agent in federation.agents])
    assert np.abs(duals.sum(axis=0)).max() < 1e-5 * np.abs(duals).max()


def test_an_agent_that_is_always_late_sits_out_ever_longer_and_is_never_expelled():
    federation = Expelling(2, agents=3)
    federation.tamper = lambda replies: {
        agent: it
        for agent, it in replies.items()
        if agent != 1 or messages.kind(it) is not messages.Measure
    }
    assert [it.participants for it in federation.iterate(20)] == [[0, 2]] * 20
    assert (list(federation.out), federation.attempts()) == ([], 20 + 3)
    federation.tamper = lambda replies: replies
    assert federation.iterate(2)[-1].participants == [0, 1, 2]


def test_an_agent_whose_messages_are_always_bad_is_expelled_after_three_attempts():
    federation = Expelling(2, agents=3)
    federation.tamper = lambda replies: {
        agent: it[:-1] if agent == 1 and messages.kind(it) is messages.Measure else it
        for agent, it in replies.items()
    }
    assert [it.participants for it in federation.iterate(5)] == [[0, 2]] * 5
    assert (list(federation.out), federation.attempts()) == ([1], 5 + 3)


def garbling(agents, kind):
    def garbled(reply):
        message = messages.unpack(reply)
        return messages.pack(reply[:3], replace(message, payload=os.urandom(len(message.payload))))

    return lambda replies: {
        agent: garbled(it) if agent in agents and messages.kind(it) is kind else it
        for agent, it in replies.items()
    }


@pytest.mark.parametrize(
    ("guilty", "minimum", "kind"),
    [
        ({0}, 5, messages.Report),
        ({5}, 5, messages.Answer),
        ({3}, 2, messages.Measure),
        ({1, 2}, 3, messages.Report),
    ],
)
def test_agents_that_garble_sums_are_found_and_no_others(guilty, minimum, kind):
    federation = Expelling(minimum, agents=6, critic="own")
    federation.tamper = garbling(guilty, kind)
    results = federation.iterate(7)
    assert set(federation.out) == guilty
    assert set(results[-1].participants) == set(range(6)) - guilty
    assert federation.attempts() <= 7 + 6 + 2


def test_with_no_agent_to_spare_a_garbled_sum_changes_nothing():
    federation = Expelling(2)
    federation.tamper = garbling({1}, messages.Vectors)
    with pytest.raises(TooFewAgents, match="rubbish"):
        federation.iterate(1)
    assert federation.server.shared == federation.spec.states.initial


class Late(Target):
    """Its episodes take two batches of 64 steps, but its first takes `first` steps."""

    def __init__(self, first=128, cost=None):
        super().__init__(length=-1)
        self.left, self.cost = first, cost

    def step(self, action):
        observation, *_ = super().step(action)
        self.left = (self.left or 128) - 1
        info = {} if self.cost is None else {"cost": self.cost}
        return observation, 1.0, not self.left, False, info


def test_a_statistic_that_too_few_agents_have_is_held_over():
    envs = [Late, Late, lambda: Late(first=64, cost=3.0)]
    federation = Federation(envs, agents=3, secure=True, info="cost")
    federation.min_sites = 3
    outcomes = federation.iterate(6)
    assert [it.episodes for it in outcomes] == [0, 3] * 3
    assert outcomes[1].mean_return == pytest.approx((128 + 128 + 64) / 3)
    assert not any(it.info for it in outcomes)


@pytest.mark.parametrize("steps", [(64, 4000), (64, 64, 4000)])
def test_no_agent_is_more_than_half_of_a_sum(steps, monkeypatch):
    federation, means = Federation(agents=len(steps), steps=steps, secure=True), []
    combine = federation.spec.algorithm.combine

    def seen(state, shared, terms, ask):
        means.append(terms.mean.gradient)
        return combine(state, shared, terms, ask)

    monkeypatch.setattr(federation.spec.algorithm, "combine", seen)
    federation.iterate(1)
    *small, large = (agent.problem.gradient for agent in federation.agents)
    np.testing.assert_allclose(means[0], (np.mean(small, axis=0) + large) / 2, atol=1e-6)
