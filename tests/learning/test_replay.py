"""`--replay` through the public calls. The table of promises pairs it with the other modes."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from checks import outcome
from federations import Federation
from gymnasium.spaces import Discrete
from toys import Aimed, Counter, Match, Target, error_on_target

import fednpg
from fednpg.learning.replay import _act_and_value
from fednpg.presets import resolve

REPLAY = {"replay": True, "steps": 32, "replay_updates": 32, "critic_hidden": (32, 32)}


class Forbidding(gym.Env):
    """It forbids the action that it shows. The larger of the other two pays more."""

    observation_space = action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert action != self.shown
        self.time += 1
        return self.observe(), float(action), False, self.time == 6, {}

    def observe(self):
        self.shown = int(self.np_random.integers(3))
        return self.shown

    def action_masks(self):
        return np.arange(3) != self.shown


def noisy_logs(rewards, steps=2000):
    """The logs of a controller that ignores the observation."""
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, steps)
    actions = random.normal(0, 0.4, steps).clip(-1, 1)
    logs = {"observations": np.column_stack([x, np.full(steps, 7.0)]), "actions": actions}
    if rewards:
        logs |= {"rewards": -((actions - 0.5 * x) ** 2), "terminations": np.ones(steps, bool)}
    return logs


def test_the_critic_finds_the_true_values_of_a_chain():
    """An episode of five steps pays 1 at each, so the value at step t is Σ γᵏ for k < 5 − t."""
    federation = Federation(partial(Counter, length=5), gamma=0.8, **REPLAY)
    federation.iterate(25)
    shared = federation.server.shared
    critic = federation.agents[0].critic
    states = shared.normaliser(np.column_stack([np.arange(5.0), np.ones(5)]))
    weights, noise = shared.critic.parameters, np.zeros((5, 1), np.float32)
    _, outputs = _act_and_value(
        federation.spec.network,
        critic._network,
        shared.parameters,
        weights,
        states,
        noise,
        critic._bounds(shared),
    )
    values = critic._buffer.level.value + shared.critic.scale * np.asarray(outputs)
    assert values == pytest.approx((1 - 0.8 ** (5 - np.arange(5))) / 0.2, abs=0.1)


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg", "fednpg-cg", "fednpg-lean", "fedppo"])
def test_every_algorithm_learns_from_it(train, algo):
    assert error_on_target(train(algo=algo, iterations=30, **REPLAY).policy) < 0.1


def test_discrete_actions_are_learned(train):
    policy = train(Match, iterations=20, **REPLAY).policy
    assert [policy.predict(shown)[0] for shown in (-1, 0, 1)] == [-1, 0, 1]


def test_masked_actions_are_learned_and_never_illegal(train):
    policy = train(Forbidding, iterations=25, **REPLAY).policy
    chosen = [policy.predict(it, action_masks=np.arange(3) != it)[0] for it in range(3)]
    assert chosen == [2, 2, 1]


def test_sites_that_want_different_things_get_them_with_personal(train):
    aims = (-0.4, 0.4)
    run = train([partial(Aimed, aim) for aim in aims], personal=True, iterations=80, **REPLAY)
    actions = [fednpg.load(run.path, agent=it).predict([0.0, 7.0])[0][0] for it in (0, 1)]
    assert actions == pytest.approx(aims, abs=0.25)  # One policy would have 0 for both.


def test_a_resume_on_workers_is_exact_after_the_buffer_has_forgotten_steps(train_on_workers):
    settings = REPLAY | {"steps": 512, "replay_size": 2048, "replay_updates": 4}
    stopped = train_on_workers(iterations=7, workers=2, **settings)
    fednpg.resume(stopped.path, iterations=10, progress=False)
    whole = train_on_workers(iterations=10, workers=1, **settings)
    assert outcome(stopped.path) == outcome(whole.path)


def test_logs_with_rewards_teach_before_live_steps_could(train, tmp_path, caplog):
    errors = {}
    for rewards in (True, False):
        np.savez(tmp_path / "logs.npz", **noisy_logs(rewards))
        settings = REPLAY | {"steps": 4, "iterations": 11}
        errors[rewards] = error_on_target(train(demos=tmp_path / "logs.npz", **settings).policy)
        assert ("no rewards" in caplog.text) != rewards
    assert errors[True] < errors[False] / 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rewards: -rewards, "minus sign"),
        (lambda rewards: 100 * rewards, "check their unit"),
    ],
)
def test_logged_rewards_that_differ_from_the_live_ones_are_refused(train, tmp_path, spoil, message):
    logs = noisy_logs(rewards=True)
    np.savez(tmp_path / "logs.npz", **logs | {"rewards": spoil(logs["rewards"])})
    with pytest.raises(fednpg.FedNPGError, match=message):
        train(demos=tmp_path / "logs.npz", iterations=17, **REPLAY)


def test_a_mark_for_a_gap_in_logged_rewards_is_refused_but_not_at_a_termination(train, tmp_path):
    logs = noisy_logs(rewards=True)
    logs["rewards"][70] = -9999
    np.savez(tmp_path / "logs.npz", **logs)
    train(demos=tmp_path / "logs.npz", iterations=1, **REPLAY)
    logs["terminations"][70] = False
    np.savez(tmp_path / "logs.npz", **logs)
    with pytest.raises(fednpg.InputError, match="row 70 of rewards"):
        train(demos=tmp_path / "logs.npz", iterations=1, **REPLAY)


def test_its_defaults_follow_the_flag_and_yield_to_the_users():
    plain, replaying = resolve({}), resolve({"replay": True})
    assert replaying.steps[0] < plain.steps[0] / 8
    assert resolve({"replay": True, "steps": 100}).steps == (100,)


@pytest.mark.parametrize("name", ["replay_size", "replay_updates"])
def test_its_settings_are_named_as_unused_without_it(train, name, caplog):
    train(Target, iterations=1, **{name: 4000})
    assert name in caplog.text.replace("-", "_")
