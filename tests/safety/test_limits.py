"""Limits on costs, and overrides of actions."""

import gymnasium as gym
import numpy as np
import pytest
import tanks
from checks import weights
from federations import Federation
from tanks import Throttle, throttle

import fednpg
from fednpg.collectors.choice import single_collector
from fednpg.config import Settings, validated
from fednpg.learning.constraints import LARGEST_MULTIPLIER, Multiplier

QUICK = {"steps": 128, "gamma": 0.5, "delta": 0.02}
MODES = {"on-policy": {}, "replay": {"replay": True, "steps": 32, "critic_hidden": (32, 32)}}


@pytest.mark.parametrize(
    "given", ["wear=2", ["wear = 2.0"], {"wear": 2}, {"wear": [2, 2]}, [{"wear": 2}] * 2]
)
def test_a_limit_is_read_as_people_write_it(given):
    assert validated(Settings, {"agents": 2, "limit": given}).limits_of(1) == {"wear": 2}


@pytest.mark.parametrize(
    "given", ["wear", "=2", "wear=two", "wear=nan", "wear=1, 2", "wear=1,000,000", ["a=1", "a=2"]]
)
def test_a_limit_that_is_malformed_or_ambiguous_is_refused(given):
    with pytest.raises(fednpg.InputError, match="limit"):
        validated(Settings, {"agents": 3, "limit": given})


def test_a_decimal_comma_is_not_taken_for_two_agents_limits():
    with pytest.raises(fednpg.InputError, match="one number or one for each agent"):
        validated(Settings, {"agents": 2, "limit": "wear=0,5"})


def test_a_resume_may_change_a_limits_value_but_not_its_key(train):
    run = train(throttle, limit="wear=2", fallback=tanks.gentle, iterations=1)
    again = {"env": throttle, "iterations": 2, "progress": False}
    with pytest.raises(fednpg.InputError, match="not their keys"):
        fednpg.resume(run.path, limit="heat=2", **again)
    fednpg.resume(run.path, limit="wear=1", **again)
    assert fednpg.status(run.path).agents[0].costs["wear"].limit == 1


def test_a_key_that_info_never_has_is_refused(train):
    with pytest.raises(fednpg.InputError, match="no step has had info\\['ware'\\]"):
        train(throttle, limit="ware=2")


def test_an_episodes_cost_is_its_whole_sum_however_the_batches_cut_it():
    federation = Federation(Throttle)
    behaviour = federation.spec.behaviour(federation.server.shared)
    collector = single_collector(Throttle(), 0, 0, costs=["wear"])
    batches = [collector.collect(behaviour, 7, iteration) for iteration in range(10)]
    steps = np.concatenate([batch.costs for batch in batches])
    episodes = np.concatenate([batch.episode_costs for batch in batches])
    np.testing.assert_allclose(episodes[:, 0], steps.reshape(7, 10).sum(axis=1))


def test_a_multiplier_follows_the_excess_in_any_unit():
    def after(costs, limit):
        multiplier = Multiplier()
        for cost in costs:
            multiplier = multiplier.after(np.array([cost]), limit)
        return multiplier.value

    assert after([3] * 5, 2) == pytest.approx(after([3e6] * 5, 2e6))
    assert after([1] * 5, 2) == 0 < after([3] * 5, 2) < after([3] * 20, 2)
    rare_and_too_large = ([0] * 9 + [1]) * 10
    assert after([*rare_and_too_large, 0.05], 0.05) > 10
    assert after([3] * 500, 2) == LARGEST_MULTIPLIER
    assert after([3] * 500 + [0] * 500, 2) == 0


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_the_policy_earns_what_it_can_within_its_limit(train, mode):
    """An action of a earns 10a and wears 10a², so the best within a limit of 2 earns 4.5."""
    last = train(throttle, limit={"wear": 2}, iterations=70, **QUICK | mode).metrics[-10:]
    assert np.mean([it.costs["wear"] for it in last]) < 2
    assert np.mean([it.return_mean for it in last]) > 2.5


def test_one_agents_limit_holds_against_others_that_have_none(train):
    run = train(throttle, agents=4, limit="wear=2,inf,inf,inf", iterations=80, **QUICK)
    first, *others = fednpg.status(run.path).agents
    assert first.costs["wear"].mean < 2 < first.costs["wear"].worst
    assert not any(other.costs for other in others)


def test_a_limit_that_cannot_be_met_is_said_and_no_policy_is_the_best(train, caplog):
    run = train(throttle, limit={"wear": -1}, iterations=100, eval_every=50, steps=20)
    assert "its limit on 'wear' cannot be met" in caplog.text
    assert "the policy breaks its limit on 'wear'" in caplog.text
    assert "no evaluation kept every limit" in caplog.text
    assert not (run.path / "best.safetensors").exists()


def test_the_best_policy_is_the_best_of_those_that_keep_their_limits(train):
    run = train(throttle, limit={"wear": 0.05}, iterations=8, eval_every=1, log_std=-3, delta=1)
    kept = [it for it in run.metrics if it.eval_costs["wear"] <= 0.05]
    assert max(it.eval_return for it in run.metrics) > max(it.eval_return for it in kept)
    best = max(kept, key=lambda it: it.eval_return)
    assert fednpg.load(run.path / "best.safetensors").iterations == best.iteration


def test_a_target_return_is_not_reached_by_breaking_a_limit(train):
    run = train(throttle, limit={"wear": -1}, target_return=-100, iterations=4)
    assert run.stopped_by == "iterations"


def test_compare_names_no_choice_the_best_that_breaks_a_limit(tmp_path):
    from fednpg.runs.evaluation import Evaluation
    from fednpg.studies.comparing import _row

    def scored(value, wear):
        returns = (value, value + 0.01)
        return [Evaluation(returns, (1, 1), 0, (value,), 1, {}, {"wear": wear})] * 2

    results = {"alone": scored(1, 0), "tuned": scored(2, 1), "federated": scored(3, 5)}
    assert _row(results, ["wear"], {})["best"] == "federated"
    row = _row(results, ["wear"], {"wear": 2})
    assert (row["best"], row["over_a_limit"]) == ("tuned", "federated")


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_resume_is_exact_with_a_limit_and_overrides(train, mode):
    settings = mode | {"limit": "wear=0.1", "env_args": {"cap": 0.2}, "steps": 25, "history": 1}
    whole = train(throttle, iterations=6, **settings)
    half = train(throttle, iterations=3, **settings)
    resumed = fednpg.resume(half.path, env=throttle, iterations=6, progress=False)
    assert weights(resumed.policy) == weights(whole.policy)
    assert resumed.metrics[-1].costs == whole.metrics[-1].costs


# Overrides.


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_policy_learns_not_to_need_its_interlock(train, mode):
    metrics = train(throttle, env_args={"cap": 0.2}, iterations=50, **QUICK | mode).metrics
    assert metrics[0].overridden > 0.25
    assert np.mean([it.overridden for it in metrics[-10:]]) < 0.1
    assert np.mean([it.return_mean for it in metrics[-10:]]) > metrics[0].return_mean


def vector(num_envs, **arguments):
    return gym.vector.SyncVectorEnv([lambda: Throttle(**arguments)] * num_envs)


@pytest.mark.parametrize("env", [throttle, vector])
def test_overrides_and_costs_arrive_from_several_environments_too(train, env):
    run = train(env, envs=4, env_args={"cap": -1.0, "wear": 1}, limit="wear=1", log_std=-3)
    assert (run.metrics[0].overridden, run.metrics[0].costs) == (1, {"wear": 0})


def test_an_applied_action_that_is_the_asked_one_is_no_override(train):
    assert train(throttle, env_args={"cap": 1.0}).metrics[-1].overridden is None


def test_the_history_has_the_applied_action_in_training_and_in_use():
    federation = Federation(lambda: Throttle(cap=-0.5), history=1, log_std=-3, normalise=False)
    federation.iterate(1)
    batch = federation.agents[0].batch
    assert set(batch.observations[1:10, -1]) == {-0.5}
    policy = federation.server.policy()
    _, state = policy.predict(np.zeros(1), None, True)
    assert policy.overridden(state, np.array([-0.5]))[0, -1] == -0.5


def test_an_applied_action_that_is_no_action_is_refused(train):
    def odd():
        env = Throttle(cap=0.0)
        step = env.step
        env.step = lambda action: (*step(action)[:4], {"applied_action": "off"})
        return env

    with pytest.raises(fednpg.InputError, match="the applied action is 'off'"):
        train(odd)


def test_evaluate_puts_a_baseline_and_the_costs_beside_the_policy(train, command):
    run = train("tanks:throttle", limit="wear=1")
    flags = "--env=tanks:throttle", "--baseline=tanks:gentle", "--baseline=nothing"
    code, out, _ = command("evaluate", run.path, *flags)
    header, returns, wear = (line.split() for line in out.splitlines()[-3:])
    assert (code, header) == (0, ["policy", "tanks:gentle", "nothing"])
    assert (returns[2:], wear[2:]) == (["2", "0"], ["0.4", "0"])
    result = fednpg.evaluate(run.path, env=throttle, baseline=tanks.gentle)
    assert result.baselines["gentle"].costs["wear"] == pytest.approx(0.4)
    with pytest.raises(fednpg.InputError, match="the controller gave"):
        fednpg.evaluate(run.path, env=throttle, baseline=lambda _: np.zeros(2))
