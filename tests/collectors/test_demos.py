"""Logs and controllers, in the forms that people have them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toys import Target, error_on_target

import fednpg
from fednpg import InputError
from fednpg.collectors import demos
from fednpg.collectors.log_comparison import check_units
from fednpg.collectors.logs import checked_logs
from fednpg.envs.episodes import Baseline, Trial, play
from fednpg.envs.interface import spaces_of
from fednpg.importing import Named
from fednpg.policy.controllers import Controller
from fednpg.policy.spaces import Spaces
from fednpg.runs.evaluation import baselines_of

SPACES = spaces_of(Target())


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(demos, "CONTROLLER_STEPS", 100)


def logged(controller, env=Target):
    return demos.demonstrated(demos.Demonstrator("own", controller, SPACES), env(), 0, 0)


def rows(count, unit=1.0):
    x = np.random.default_rng(count).uniform(-1, 1, count)
    return np.column_stack([unit * x, np.full(count, 7.0)]), 0.5 * x


def test_a_controller_may_change_its_observation():
    def rule(observation):
        observation *= 0.5
        return observation[:1]

    logs = logged(rule, partial(Target, in_place=True))
    np.testing.assert_allclose(logs.choices[:, 0], 0.5 * logs.observations[0][:, 0], rtol=1e-6)


class Counting:
    """It has a state, as a PI controller has."""

    count = 0

    def reset(self):
        Counting.count = 0

    def act(self, observation, gain=0.1):
        Counting.count += 1
        return [gain * Counting.count]


class Called(Counting):
    __call__ = Counting.act


class Predicting(Counting):
    def predict(self, observation, deterministic=False):
        assert deterministic
        return self.act(observation), None


def recurrent(observation, state=None):
    count = (state or 0) + 1
    return np.array([0.1 * count]), count


FORMS = [
    Called,
    Called(),
    Predicting(),
    Counting().act,
    partial(Counting().act, gain=0.1),
    recurrent,
]


@pytest.mark.parametrize("controller", FORMS, ids=range(len(FORMS)))
def test_a_controller_with_a_state_begins_each_episode_anew(controller):
    np.testing.assert_allclose(logged(controller).choices[:10, 0], [0.1, 0.2, 0.3, 0.4, 0.5] * 2)
    baseline = baselines_of(controller).popitem()[1]
    first, second = filter(None, play(Trial(baseline, [1, 1]), Target()))
    assert first.total == second.total


def test_a_pair_of_numbers_is_an_action_where_the_space_has_two():
    controller = Controller(lambda _: (0.1, 0.2), Spaces(Discrete(2), Box(-1, 1, (2,))))
    assert controller.act(0, None, starting=True) == (0.1, 0.2)


@pytest.mark.parametrize("lengths", [(3, 5), (4, 4)])
@pytest.mark.parametrize("last_observation", [0, 1])
def test_logs_may_come_as_lists_of_episodes(lengths, last_observation):
    seen = [rows(length + last_observation)[0] for length in lengths]
    logs = checked_logs(
        "own",
        (seen, [0.5 * episode[:n, 0] for episode, n in zip(seen, lengths, strict=True)]),
        SPACES,
    )
    assert np.flatnonzero(logs.starts).tolist() == [0, lengths[0]]
    np.testing.assert_allclose(logs.choices[:, 0], 0.5 * logs.observations[0][:, 0], rtol=1e-6)


def test_episodes_may_be_nested_and_one_that_does_not_fit_is_named():
    spaces = Spaces(Dict(level=Box(0, 1, ())), Discrete(2))
    seen = [{"level": [0.1, 0.2]}, {"level": [0.3]}]
    assert checked_logs("own", (seen, [[0, 1], [1]]), spaces).choices.ravel().tolist() == [0, 1, 1]
    with pytest.raises(InputError, match=r"in episode 1, .* numbers of rows"):
        checked_logs("own", (seen, [[0, 1], [1, 1]]), spaces)


@pytest.mark.parametrize(("count", "pair"), [(50, tuple), (50, list), (2, tuple)])
def test_a_list_of_pairs_is_refused_with_the_forms_that_are_taken(train, count, pair):
    pairs = [pair(step) for step in zip(*rows(count), strict=True)]
    with pytest.raises(InputError, match=r"one tuple \(observations, .* tuple\(zip\(\*pairs\)\)"):
        train(agents=2, demos=pairs)


@pytest.mark.parametrize("pairs", [list(zip(*rows(7), strict=True)), [rows(3), rows(4)]])
def test_pairs_of_steps_or_of_episodes_are_taken_as_that_error_advises(pairs):
    advised = tuple(zip(*pairs, strict=True))
    assert len(demos.of_site(advised, SPACES, has_policy=False).choices) == 7


def test_a_file_may_have_any_name_other_arrays_and_observations_beyond_their_box(tmp_path):
    observations, actions = rows(50, unit=30)
    path = tmp_path / "x 10:30.NPZ"
    with path.open("wb") as file:
        np.savez(file, observations=observations, actions=actions, episode_stats=[3.5, 4])
    spaces = Spaces(Box(-1, 1, (2,)), SPACES.action)
    np.testing.assert_array_equal(demos.opened(str(path), spaces).observations[0], observations)


@pytest.mark.parametrize("unit", [100, 0.01])
def test_logs_in_another_unit_are_refused_at_the_first_live_batch(train, monkeypatch, unit):
    monkeypatch.setattr("fednpg.federation.cloning.STEPS", 1)
    with pytest.raises(InputError, match=r"feature 0 runs from .* check the logs' units"):
        train(demos=rows(200, unit))


def test_a_shifted_unit_is_refused_but_no_constant_rare_or_somewhat_wider_feature():
    logs, live = np.random.default_rng(0).normal(size=(2, 500, 4))
    logs[:, 0], live[:, 0] = 20, 2200
    logs[::100, 1] *= 1000
    live[:, 2] *= 5
    check_units(logs, live)
    logs[:, 3] += 273
    with pytest.raises(InputError, match="feature 3"):
        check_units(logs, live)


def held(set_point, deviation):
    """Logs of one feature, which a controller holds at its set point."""
    return np.random.default_rng(0).normal(set_point, deviation, (2000, 1))


@pytest.mark.parametrize(
    ("logs", "start", "end", "warns"),
    [
        pytest.param(held(70, 0.7), 21, 5, True, id="°F against °C, and the clone cools"),
        pytest.param(held(70, 0.7), 21, 45, True, id="°F against °C, and the clone heats"),
        pytest.param(held(21, 0.4), -2, 2, True, id="logs from before a wrapper"),
        pytest.param(held(200, 0.5), 20, 90, True, id="true logs of an oven that is still cold"),
        pytest.param(held(21, 0.05), 12, 18, False, id="true logs of a room that is cool"),
        pytest.param(held(5, 0.02), -5, 5, False, id="true logs of a level that is reached"),
    ],
)
def test_a_moving_plant_far_from_its_logs_is_named_but_not_refused(caplog, logs, start, end, warns):
    check_units(logs, np.linspace(start, end, 256)[:, None])
    assert len(caplog.messages) == warns
    assert ("check the logs' units" in caplog.text) == warns


@pytest.mark.parametrize("history", [0, 2])
def test_a_lone_agent_gets_the_share_that_it_has_in_the_federation(tmp_path, history):
    path = tmp_path / "logs.npz"
    np.savez(path, observations=rows(31)[0], actions=rows(31)[1])
    together = demos.dealt([str(path)], 3, SPACES, history)[1]
    alone = demos.dealt([demos.Share(str(path), 1, 3).name], 1, SPACES, history)[0]
    np.testing.assert_array_equal(alone.choices, together.choices)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Pydantic")
def test_compare_deals_the_logs_out_alike_in_each_column(tmp_path):
    path = tmp_path / "logs.npz"
    np.savez(path, observations=rows(200)[0], actions=rows(200)[1])
    small = {"agents": 2, "steps": 64, "iterations": 2, "hidden": (8,), "seeds": 1}
    fednpg.compare("toys:Target-v0", out=tmp_path / "out", demos=path, **small)
    alone = [
        config
        for config in (tmp_path / "out/agent-0").glob("*/config.toml")
        if "init_policy" not in config.read_text()
    ]
    assert "<share 0 of 2 of" in alone[0].read_text()
    assert error_on_target(fednpg.load(alone[0].with_name("start.safetensors"))) < 0.05
    assert not any("Pydantic" in log.read_text() for log in tmp_path.rglob("log.txt"))


def swing_up(observation):
    """It pumps energy into a pendulum, and holds it once it is up."""
    cosine, sine, speed = observation
    if cosine > 0.85:
        return np.clip([-10 * sine - 2 * speed], -2, 2)
    energy = speed**2 / 2 + 15 * (cosine - 1)
    return np.clip([-0.5 * energy * (speed + 1e-3)], -2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("history", [1, 2])
def test_a_clone_with_a_history_does_not_copy_its_last_action(train, monkeypatch, history):
    monkeypatch.setattr(demos, "CONTROLLER_STEPS", 4096)
    settings = {"agents": 4, "steps": 512, "hidden": (64, 64), "iterations": 1}
    run = train("Pendulum-v1", demos=swing_up, history=history, **settings)
    controller = Baseline(Named.of(swing_up, "swing_up"))
    played = filter(None, play(Trial(controller, range(10_000, 10_020)), gym.make("Pendulum-v1")))
    earned = np.mean([episode.total for episode in played])
    cloned = fednpg.evaluate(run.path / "start.safetensors", episodes=20).return_mean
    assert cloned > earned - 30 > -250
