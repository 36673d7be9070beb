"""A split of the samples among agents changes nothing, and agents that differ still learn."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from federations import Federation
from toys import CALM, Aimed, Target, error_on_target

from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.choice import single_collector
from fednpg.collectors.steps import Batch

PARTS, STEPS = 8, 32


class Playback(Collector):
    """Some parts of a fixed set of batches, end to end."""

    def __init__(self, recorded, parts):
        self.recorded, self.parts = recorded, parts

    def collect(self, behaviour, steps, iteration):
        return Batch.joined([self.recorded[iteration][part] for part in self.parts])

    def episodes(self, behaviour, iteration):
        yield self.collect(behaviour, 0, iteration)


def grouped(recorded, sizes, episodes=None):
    """With `episodes`, the server does not know the batches' lengths."""
    steps = 100 if episodes else tuple(STEPS * size for size in sizes)
    federation = Federation(
        algo="fednpg-cg", agents=len(sizes), steps=steps, episodes=episodes, critic_hidden=(8, 8)
    )
    groups = np.split(np.arange(PARTS), np.cumsum(sizes)[:-1])
    for agent, parts in zip(federation.agents, groups, strict=True):
        agent.collector = Playback(recorded, parts)
    return federation


@pytest.mark.parametrize(
    ("sizes", "episodes"), [((1,) * PARTS, None), ((5, 2, 1), None), ((5, 2, 1), 1)]
)
def test_the_gradient_the_critics_step_and_the_normaliser_ignore_the_grouping(sizes, episodes):
    start = Federation().spec
    behaviour = Behaviour(
        start.network, start.states.initial.parameters, start.states.initial.normaliser
    )
    collectors = [single_collector(Target(offset=3), 0, part) for part in range(PARTS)]
    recorded = {k: [it.collect(behaviour, STEPS, k) for it in collectors] for k in (1, 2)}
    one, many = grouped(recorded, (PARTS,)), grouped(recorded, sizes, episodes)
    for _ in recorded:
        before, start = one.server.shared.critic.parameters, one.parameters
        one.iterate(1)
        many.iterate(1)
        gradients = [it.pooled_problem().gradient for it in (one, many)]
        ours, theirs = one.server.shared, many.server.shared
        steps = [it.critic.parameters - before for it in (ours, theirs)]
        moves = [it.parameters - start for it in (one, many)]
        for first, second in (gradients, steps, moves):
            # Directions are rounded to 10 bits, and least squares on them magnifies that.
            assert 0 < np.linalg.norm(first) > 50 * np.linalg.norm(first - second)
        np.testing.assert_allclose(ours.normaliser[:2], theirs.normaliser[:2], rtol=1e-3)


class Gamble(gym.Env):
    """Action 1 wins 1, but once in 100 times loses 1,000. Action 0 wins nothing."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1), {}

    def step(self, action):
        reward = action * (-1000.0 if self.np_random.random() < 0.01 else 1.0)
        return np.ones(1), reward, True, False, {}


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
@pytest.mark.parametrize("agents", [1, 100])
@pytest.mark.slow
def test_a_large_loss_that_each_agent_seldom_sees_is_avoided(algo, agents):
    # The entropy bonus is off, since at first it is as large as this small advantage.
    federation = Federation(Gamble, algo=algo, agents=agents, steps=2000 // agents, entropy=0)
    federation.iterate(3)
    policy = federation.server.policy()
    (logits,) = policy.network.outputs(policy.parameters, policy.normaliser(np.ones((1, 1))))
    share = 1 / (1 + np.exp(logits[0] - logits[1]))
    assert share < 0.3  # It starts at a half, and rises if each agent scales its own batch.


class Half(Target):
    """It shows one side of zero, so the policy needs every agent."""

    def __init__(self, side, scale=1.0):
        super().__init__(slope=0.5 * side, scale=scale)
        self.side = side

    def observe(self):
        self.x = self.side * self.np_random.uniform()
        return np.array([self.x, 7.0])


@pytest.mark.parametrize(
    ("critic", "other"),
    [("shared", {"scale": 1000}), ("own", {"scale": 1000}), ("shared", {"scale": 100})],
)
@pytest.mark.slow
def test_agents_with_rewards_in_different_units_all_count(critic, other):
    envs = [lambda: Half(1), lambda: Half(-1, **other)]
    federation = Federation(envs, critic=critic, steps=128, gamma=0.5, hidden=(16,))
    federation.iterate(60)
    x = np.linspace(-1, 1, 41)
    actions, _ = federation.server.policy().predict(np.column_stack([x, np.full_like(x, 7.0)]))
    assert np.sqrt(np.mean((actions[:, 0] - 0.5 * np.abs(x)) ** 2)) < 0.09  # 0.29 at first


def test_an_agent_whose_values_are_all_higher_does_not_drown_the_rest():
    def make(bonus):
        return gym.wrappers.TransformReward(
            gym.wrappers.TimeLimit(Target(length=-1), 10), lambda reward: reward + bonus
        )

    federation = Federation([lambda: make(0), lambda: make(100)], steps=128, gamma=0.5)
    federation.iterate(60)
    assert error_on_target(federation.server.policy()) < 0.06


def test_an_agent_says_that_it_takes_another_unit_and_takes_it_back_once_it_is_alike(caplog):
    odd = Target(scale=1000)
    federation = Federation([Target] * 7 + [lambda: odd], agents=8)
    federation.iterate(3)
    assert [agent.state.unit.size for agent in federation.agents] == pytest.approx(
        [1] * 7 + [1000], rel=0.6
    )
    assert {it.split(":")[0] for it in caplog.messages if "another unit" in it} == {"agent 7"}
    odd.scale = 1
    federation.iterate(2)
    assert {agent.state.unit.size for agent in federation.agents} == {1}
    assert caplog.messages[-1].startswith("agent 7: its rewards are now near the federation's")


def test_a_site_with_more_at_stake_counts_for_more():
    """The objective is the mean return, which an action of (3 · 0.5 − 0.5) / 4 makes highest."""

    def staked(aim, stake):
        return gym.wrappers.TransformReward(Aimed(aim), lambda reward: stake * reward)

    envs = [partial(staked, 0.5, 3), partial(staked, -0.5, 1)]
    federation = Federation(envs, steps=512, hidden=(), **CALM)
    federation.iterate(40)
    action, _ = federation.server.policy().predict(np.array([0.0, 7.0]))
    assert action[0] == pytest.approx(0.25, abs=0.06)


def test_agents_that_are_alike_keep_no_unit_or_offset_of_their_own():
    federation = Federation(agents=8)
    federation.iterate(30)
    assert {(it.state.unit.size, it.state.offset.value) for it in federation.agents} == {(1, 0)}
