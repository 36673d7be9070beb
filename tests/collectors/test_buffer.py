"""Steps that are kept from one iteration to another, and their importance weights."""

from dataclasses import replace

import numpy as np
import pytest
from federations import Federation
from gymnasium.wrappers import TimeLimit
from toys import Counter, Target

from fednpg.collectors.buffer import Buffer, Level, Sampler, Segment, stitched
from fednpg.collectors.choice import single_collector
from fednpg.collectors.steps import Batch
from fednpg.config import Learning
from fednpg.learning.advantages import advantages, trace_shares
from fednpg.learning.calibration import Normalisation
from fednpg.models.mlp import MLP
from fednpg.policy.distributions import distribution
from fednpg.policy.network import PolicyNetwork


class Idle(Sampler):
    feed = collect = episodes = lambda *_: None


def behaviour_in(env):
    spec = Federation(env).spec
    return spec.behaviour(spec.states.initial)


@pytest.mark.parametrize("truncates", [False, True])
def test_pieces_are_stitched_into_the_batch_that_one_call_would_give(truncates):
    def make():
        return Counter(length=7, truncates=truncates)

    behaviour, segments = behaviour_in(make), single_collector(make(), 0, 0)
    whole = single_collector(make(), 0, 0).collect(behaviour, 30, 1)
    joined = stitched([segments.collect(behaviour, steps, 1) for steps in (1, 1, 5, 3, 11, 9)])
    for name in vars(whole).keys() - {"choices"}:
        np.testing.assert_array_equal(getattr(joined, name), getattr(whole, name))


def test_a_buffer_gives_all_new_steps_fills_a_batch_with_earlier_ones_and_drops_the_oldest():
    behaviour, levels = behaviour_in(Target), []
    collector, buffer = single_collector(Target(), 0, 0), Buffer(Idle(), 8, 12)
    buffer.report_to(levels.append)
    batches = [collector.collect(behaviour, 3, iteration) for iteration in range(7)]
    for batch in batches[:5]:
        buffer.add(Segment.of(batch, behaviour))
    taken = buffer.collect(behaviour, 8, 1)
    assert levels == [Level.EMPTY, Level.FRESH, Level.STALE]
    assert taken.rewards.tolist() == Batch.joined(batches[1:5]).rewards.tolist()
    np.testing.assert_allclose(taken.ratios, 1, atol=1e-5)
    for batch in batches[5:]:
        buffer.add(Segment.of(batch, behaviour))
    expected = stitched(batches).reusable(8)
    for iteration, new_steps, episodes in ((2, 6, 1), (3, 0, 0)):
        taken = buffer.collect(behaviour, 8, iteration)
        assert (taken.new_steps, len(taken.returns)) == (new_steps, episodes)
        for name in ("observations", "rewards", "ends", "truncations", "final_observations"):
            np.testing.assert_array_equal(getattr(taken, name), getattr(expected, name))


def test_a_critics_constant_error_gives_no_gradient_on_an_earlier_policys_steps():
    random, learning = np.random.default_rng(0), Learning(gamma=0.99, gae_lambda=0.95)
    env = TimeLimit(Target(length=-1, scale=0), 10**5)  # no action has any effect
    batch = single_collector(env, 0, 0).collect(behaviour_in(Target), 20_000, 1)
    draws = random.normal(size=20_000)  # of N(0, 1), where the policy is now N(0.5, 1)
    batch = replace(batch, ratios=np.minimum(np.exp(0.5 * draws - 0.125), 1))
    errors = advantages(batch, np.full(20_000, 0.3), np.full(1, 0.3), learning)
    on_policy = Normalisation(-0.3 * 0.01 / (1 - 0.99 * 0.95), scale=0.01)
    centred = on_policy.applied(errors, trace_shares(batch, learning))
    assert abs(np.mean(on_policy.applied(errors) * (draws - 0.5))) > 1
    assert abs(np.mean(centred * (draws - 0.5))) < 1e-3


def test_steps_under_an_earlier_policy_get_truncated_importance_weights():
    then = behaviour_in(Target)
    then = replace(then, parameters=0 * then.parameters)  # N(0, 1)
    now = replace(then, parameters=then.parameters.copy())
    now.parameters[-2] = 0.5  # N(0.5, 1)
    batch, buffer = (
        single_collector(Target(), 0, 0).collect(then, 100, 1),
        Buffer(Idle(), 1, 999),
    )
    buffer.add(Segment.of(batch, then))
    exact = np.exp(0.5 * batch.choices[:, 0] - 0.125)
    np.testing.assert_allclose(buffer.collect(now, 1, 2).ratios, np.minimum(exact, 1), rtol=1e-5)


def test_log_probabilities_are_the_distributions_with_mixed_actions_and_masks():
    network, random = (
        PolicyNetwork(MLP((3, 8, 7), "tanh", 1.0), 7, (2, 3)),
        np.random.default_rng(0),
    )
    parameters = random.normal(size=network.size).astype("f")
    inputs, legal = random.normal(size=(20, 3)).astype("f"), np.tile([1, 1, 0, 1, 1], (20, 1)) > 0
    outputs, noise = network.outputs(parameters, inputs), network.noise(parameters, 20, random)
    network.forbid(noise, legal)
    choices = network.mode(outputs + noise).astype("f")
    expected = distribution(network, network.unflatten(parameters), inputs, legal)
    found = network.log_probabilities(parameters, outputs, choices, legal)
    np.testing.assert_allclose(found, expected.log_probability(choices), atol=1e-4)


def test_weighted_advantages_are_v_traces_sums():
    env, random = TimeLimit(Target(length=-1), 99), np.random.default_rng(0)
    batch = single_collector(env, 0, 0).collect(behaviour_in(Target), 6, 1)
    ratios, values = random.uniform(size=6), random.normal(size=7)
    errors = batch.rewards + 0.9 * values[1:] - values[:6]
    expected = [
        sum(0.72 ** (k - t) * ratios[t : k + 1].prod() * errors[k] for k in range(t, 6))
        for t in range(6)
    ]
    learning = Learning(gamma=0.9, gae_lambda=0.8)
    found = advantages(replace(batch, ratios=ratios), values[:6], values[6:], learning)
    np.testing.assert_allclose(found, expected)
