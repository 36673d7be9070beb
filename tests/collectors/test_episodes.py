import gymnasium as gym
import numpy as np
import pytest
from checks import outcome
from federations import Federation
from gymnasium.envs.registration import EnvSpec
from toys import Counter, Target, error_on_target

from fednpg.collectors.base import Behaviour
from fednpg.collectors.choice import single_collector
from fednpg.config import Learning
from fednpg.learning.advantages import advantages
from fednpg.learning.descent import minibatches
from fednpg.learning.own_critic import OwnCritic
from fednpg.models.mlp import MLP
from fednpg.policy.features import Features, Normaliser
from fednpg.policy.network import PolicyNetwork

NETWORK = PolicyNetwork(MLP((2, 8, 1), "tanh"), 1, (), False)
IDENTITY = Normaliser.initial(2, will_move=True)


def collect(sampler, steps, iteration=1):
    behaviour = Behaviour(NETWORK, np.zeros(NETWORK.size, np.float32), IDENTITY)
    batch = sampler.collect(behaviour, steps, iteration)
    return batch.normalised(behaviour.network.features, behaviour.normaliser)


@pytest.mark.parametrize("standardise", [True, False])
def test_under_a_time_limit_the_critic_learns_the_value_of_going_on(standardise):
    sampler = single_collector(Counter(length=8, truncates=True, blind=True), 0, 0)
    learning = Learning(gamma=0.9, gae_lambda=0.97, critic_hidden=(8,), standardise=standardise)
    critic = OwnCritic(Features.of(Target.observation_space, False), learning, 0, 0)
    for iteration in range(1, 100 if standardise else 500):
        batch = collect(sampler, 64, iteration)
        critic.learn(batch, iteration)
    np.testing.assert_allclose(critic.values(batch.observations), 10, rtol=0.02)


def test_a_critic_of_raw_values_reaches_large_ones():
    paying = gym.wrappers.TransformReward(
        Counter(length=8, truncates=True, blind=True), lambda _: 30
    )
    sampler = single_collector(paying, 0, 0)
    learning = Learning(
        gamma=0.9, gae_lambda=0.97, critic_hidden=(8,), standardise=False, critic_lr=0.1
    )
    critic = OwnCritic(Features.of(Target.observation_space, False), learning, 0, 0)
    for iteration in range(1, 100):
        batch = collect(sampler, 64, iteration)
        critic.learn(batch, iteration)
    np.testing.assert_allclose(critic.values(batch.observations), 300, rtol=0.02)


@pytest.mark.parametrize("truncates", [False, True])
def test_no_transition_spans_a_reset(truncates):
    batch = collect(single_collector(Counter(truncates=truncates), 0, 0), 7)
    assert batch.observations[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    # With V(s) = 10 s and γ = λ = 1, an advantage is the rest of the episode, less the value.
    values, cut_values = 10 * batch.observations[:, 0], 10 * batch.final_observations[:, 0]
    episode = np.array([3, 2 - 10, 1 - 20]) + (30 if truncates else 0)
    assert advantages(batch, values, cut_values, Learning(gamma=1, gae_lambda=1)).tolist() == [
        *episode,
        *episode,
        1 + 10,
    ]


def test_an_episode_longer_than_a_batch_reports_its_whole_return(train):
    run = train(lambda: Counter(length=150), iterations=5)
    assert [metrics.return_mean for metrics in run.metrics] == [None, None, 150, None, 150]


def test_an_environment_that_never_ends_trains(train):
    run = train(env_args={"length": -1}, iterations=50, gamma=0)
    assert not any(metrics.episodes for metrics in run.metrics)
    assert error_on_target(run.policy) < 0.06


def test_an_array_that_changes_in_place_gives_the_same_run(train):
    assert outcome(train(env_args={"in_place": True}).path) == outcome(train().path)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.slow
def test_it_learns_at_any_scale_of_reward_beside_a_constant_feature(train, scale):
    assert error_on_target(train(env_args={"scale": scale}, iterations=80).policy) < 0.06


@pytest.mark.parametrize(("standardise", "ratio"), [(True, 1), (False, 100)])
def test_only_raw_advantages_follow_the_scale_of_reward(standardise, ratio):
    def first_advantages(scale):
        federation = Federation(lambda: Target(scale=scale), standardise=standardise)
        federation.iterate(1)
        return federation.agents[0].problem.advantages

    np.testing.assert_allclose(first_advantages(100), ratio * first_advantages(1), atol=1e-3)


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean", "fednpg-cg", "fedppo"])
@pytest.mark.slow
def test_it_learns_from_raw_advantages(train, algo):
    assert error_on_target(train(algo=algo, standardise=False, iterations=80).policy) < 0.12


def test_65_samples_make_no_minibatch_of_one(train):
    assert minibatches(65, 65, 64, 2, np.random.default_rng(0)).shape == (2, 65)
    run = train(algo="fedppo", steps=65, critic_batch=64, ppo_batch=64)
    assert np.isfinite(run.policy.parameters).all()


def test_no_stream_is_shared_between_agents_or_seeds():
    states, noise = [], []
    for seed in (0, 1):
        federation = Federation(Target, agents=4, seed=seed, normalise=False)
        for _ in range(2):
            federation.iterate(1)
            for problem in (agent.problem for agent in federation.agents):
                states.append(problem.inputs[:, 0])
                means = problem.network.outputs(problem.parameters, problem.inputs)
                noise.append((problem.choices - means)[:, 0])
    assert len(np.unique(states)) == np.size(states)
    assert np.abs(np.corrcoef(noise) - np.eye(len(noise))).max() < 0.6


@pytest.mark.parametrize(
    "network",
    [
        PolicyNetwork(MLP((2, 16, 16, 1), "tanh"), 1, (), False),
        PolicyNetwork(MLP((2, 16, 1), "relu"), 1, (), True),
    ],
)
def test_the_compiled_actor_is_the_network(network):
    parameters = np.random.default_rng(0).normal(size=network.size).astype(np.float32)
    network.log_std(parameters)[:] = -40
    normaliser = Normaliser(np.array([0.1, 6]), np.array([0.05, 2]), np.array(10.0))
    batch = single_collector(Target(), 0, 0).collect(
        Behaviour(network, parameters, normaliser), 200, 1
    )
    expected = network.outputs(parameters, normaliser(batch.observations))
    np.testing.assert_allclose(batch.choices, expected, atol=3e-5)


@pytest.mark.parametrize(
    ("limit", "gamma"), [(None, 0.99), (10, 0.99), (250, 0.992), (10**6, 0.995)]
)
def test_an_unset_discount_follows_the_time_limit(train, limit, gamma):
    def make():
        return gym.make(EnvSpec("Limited-v0", Target, max_episode_steps=limit))

    unset, same, other = (train(make, gamma=given) for given in (None, gamma, gamma - 0.004))
    assert outcome(unset.path) == outcome(same.path) != outcome(other.path)


def test_a_federation_has_one_discount_and_trace_and_saves_them(train):
    def limited(steps):
        return lambda: gym.wrappers.TimeLimit(Target(), steps)

    by_id = train(env_args={"max_episode_steps": 50})
    assert outcome(train(limited(50)).path) == outcome(by_id.path)
    mixed = train([limited(50), limited(250)])
    assert (by_id.settings.gamma, mixed.settings.gamma) == (0.99, 0.992)
    assert outcome(mixed.path) == outcome(train([limited(50), limited(250)], gamma=0.992).path)
    assert "gamma = 0.992\ngae_lambda = 0.95\n" in (mixed.path / "config.toml").read_text()
