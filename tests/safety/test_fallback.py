"""A fallback: the policy earns its share of the episodes, and a bad one costs a site little."""

from dataclasses import replace

import numpy as np
import pytest
import tanks
from checks import weights
from tanks import Tank, sluggish

import fednpg
from fednpg.collectors.base import Behaviour
from fednpg.collectors.fallback import Fallback, Safeguards
from fednpg.collectors.ledger import FIRST_TURNS, LARGEST_SHARE
from fednpg.collectors.own_loop import Order, Recorder
from fednpg.envs.interface import spaces_of
from fednpg.federation.spec import Spec
from fednpg.policy.controllers import Controller
from fednpg.presets import resolve, with_defaults


def guarded(env, controller, limits=None, **options):
    spaces = spaces_of(env)
    return Fallback("rule", Controller(controller, spaces), spaces, limits or {}, None, **options)


def lived(env, fallback, policy_of, episodes):
    """For each episode its return, its wear, and whether the policy acted in it."""
    rows = []
    for episode in range(episodes):
        observation, _ = env.reset(seed=episode)
        policy, total, wear, starting, over = policy_of(episode), 0, 0, True, False
        while not over:
            proposed = policy(observation)
            own = fallback.act(observation, None, starting, proposed)
            observation, reward, *ends, info = env.step(proposed if own is None else own)
            over, starting = any(ends), False
            fallback.observe(reward, info, over)
            total, wear = total + reward, wear + info.get("wear", 0)
        rows.append((total, wear, fallback.account.policy_has_acted))
    return np.array(rows).T


def under_the_controller(episodes):
    env = Tank()
    return lived(env, guarded(env, sluggish, shadow=True), lambda _: best, episodes)[0].mean()


def best(observation):
    return 1 - observation


BAD = {
    "idle": lambda observation: np.ones(1),
    "reversed": lambda observation: 1 + observation,
    "a little off": lambda observation: 1.04 - 0.2 * observation,
    "far off": lambda observation: np.array([1.5]),
    "not a number": lambda observation: np.array([np.nan]),
}


@pytest.mark.parametrize("policy", BAD.values(), ids=BAD)
def test_a_site_loses_at_most_a_tenth_to_its_controller_under_a_bad_policy(policy):
    env = Tank()
    returns, _, by_policy = lived(env, guarded(env, sluggish), lambda _: policy, 300)
    assert by_policy.any() == np.isfinite(policy(np.zeros(1))).all()
    assert returns.mean() > 1.1 * under_the_controller(300)


def test_a_good_policy_gets_a_growing_share_and_the_controller_keeps_a_little():
    env = Tank()
    *_, by_policy = lived(env, guarded(env, sluggish), lambda _: best, 200)
    assert not by_policy[:FIRST_TURNS].any()
    assert 0 < by_policy[FIRST_TURNS : FIRST_TURNS + 5].mean() < 1
    assert by_policy[40:].mean() == pytest.approx(LARGEST_SHARE, abs=0.01)


def test_a_policy_that_turns_bad_loses_its_episodes_at_once_and_can_earn_them_again():
    env = Tank()
    returns, _, by_policy = lived(
        env, guarded(env, sluggish), lambda it: BAD["far off"] if 100 <= it < 200 else best, 1200
    )
    assert by_policy[100:200].sum() <= 4
    assert returns[100:200].min() > -20  # Left alone, that policy's episode would cost 700.
    assert by_policy[-100:].mean() > 0.9


def test_a_policy_that_earns_more_by_breaking_a_limit_is_held_back():
    env = tanks.Throttle()
    fallback = guarded(env, tanks.gentle, {"wear": 1.0})
    _, wear, by_policy = lived(env, fallback, lambda _: lambda seen: np.ones(1), 200)
    assert 0 < by_policy.mean() < 0.3
    assert wear.mean() <= 1


def test_in_shadow_the_controller_always_acts():
    env = Tank()
    assert not lived(env, guarded(env, sluggish, shadow=True), lambda _: best, 30)[2].any()


def test_a_task_with_no_episodes_is_judged_in_stretches(monkeypatch):
    monkeypatch.setattr("fednpg.collectors.fallback.LONGEST_TURN", 20)
    env = Tank(steps=4000)
    fallback = guarded(env, sluggish)
    lived(env, fallback, lambda _: best, 1)
    assert fallback.account.ledger.fallbacks.mean() < 0.15


def test_a_controllers_steps_are_recorded_as_experience_and_count_for_no_gradient():
    env = Tank(most=2)
    spaces, made = spaces_of(env), []
    spec = Spec(with_defaults(resolve({}), 0.99, spaces).learning, spaces)
    start = spec.states.initial
    recorder = Recorder(spaces, made.append, Safeguards({}, guarded(env, sluggish)))
    recorder.posted = Order(Behaviour(spec.network, start.parameters, start.normaliser), steps=40)
    observation, _ = env.reset(seed=0)
    while not made:
        observation, reward, *ends, info = env.step(recorder.act(observation))
        recorder.observe(reward, observation, *ends, info)
        if any(ends):
            observation, _ = env.reset()
    batch = made[0]()
    assert (batch.policy_steps, batch.importance.any(), len(batch.returns)) == (0, False, 0)
    np.testing.assert_allclose(spaces.action_map(batch.taken), sluggish(batch.observations), 1e-6)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr("fednpg.collectors.demos.CONTROLLER_STEPS", 256)
    monkeypatch.setattr("fednpg.federation.cloning.STEPS", 8)


def test_the_controller_of_the_demos_is_the_fallback_unless_that_is_turned_off(train, brief):
    last = train(tanks.tank, demos=sluggish, iterations=3).metrics[-1]
    assert last.controller_return == pytest.approx(-0.6, abs=0.25)
    assert 0 < last.fallback_share < 1
    off = train(tanks.tank, demos=sluggish, fallback="none", iterations=1).metrics[-1]
    assert (off.controller_return, off.fallback_share) == (None, None)


def test_no_step_is_taken_while_the_controllers_take_every_step(train):
    first = train(tanks.tank, fallback=sluggish, iterations=1).metrics[0]
    assert (first.skipped, first.return_mean) == ("the controllers took every step", None)


@pytest.mark.parametrize("replay", [False, True])
def test_a_resume_within_an_episode_is_exact_with_a_controller_that_has_a_state(train, replay):
    settings = {"fallback": tanks.Integrating, "env_args": {"most": 2.0}, "steps": 50}
    settings |= {"log_std": -4, "replay": replay, "critic_hidden": (8, 8)}
    whole = train(tanks.tank, iterations=7, **settings)
    half = train(tanks.tank, iterations=3, **settings)
    resumed = fednpg.resume(half.path, env=tanks.tank, iterations=7, progress=False)
    assert weights(resumed.policy) == weights(whole.policy) != weights(half.policy)
    timeless = [[replace(it, seconds=0) for it in run.metrics] for run in (resumed, whole)]
    assert timeless[0] == timeless[1]


def test_a_resume_never_drops_the_fallback_and_calls_none_that_this_user_did_not_choose(
    train, tmp_path, monkeypatch
):
    def resumed(run, **settings):
        return fednpg.resume(run.path, env=tanks.tank, iterations=2, progress=False, **settings)

    nameless = train(tanks.tank, fallback=lambda it: sluggish(it), iterations=1)
    with pytest.raises(fednpg.InputError, match="give it again with --fallback"):
        resumed(nameless)
    assert resumed(nameless, fallback=sluggish).metrics[-1].controller_return

    named = train(tanks.tank, fallback="tanks:sluggish", iterations=1)
    with pytest.raises(fednpg.InputError, match="name it with --fallback"):
        train(tanks.tank, config=named.path / "config.toml")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(fednpg.InputError, match="give it again with --fallback"):
        resumed(named)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fallback": "sluggish"}, "module:function or none"),
        ({"fallback": "tanks:missing"}, "names no controller"),
        ({"fallback": lambda it: np.zeros(2)}, "the controller gave"),
        ({"fallback": sluggish, "envs": 2}, "one plant"),
    ],
)
def test_a_fallback_that_cannot_work_is_refused(train, settings, words):
    with pytest.raises(fednpg.InputError, match=words):
        train(tanks.tank, **settings)


def test_a_controller_may_call_its_observation_state(train):
    run = train(tanks.tank, fallback=lambda state: sluggish(state), iterations=1)
    assert run.metrics[-1].controller_return < 0
