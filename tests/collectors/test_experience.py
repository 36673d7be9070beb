"""Logs with rewards give the batch that an acting loop would have recorded."""

import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from fednpg import InputError
from fednpg.collectors import demos
from fednpg.collectors.fallback import NO_SAFEGUARDS
from fednpg.collectors.logs import checked_logs
from fednpg.config import Learning
from fednpg.envs.interface import spaces_of
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import Spaces
from fednpg.sites.connecting import Connected

SPACES = Spaces(Box(-99, 99, (1,)), Box(-1, 1, (1,)))
STEPS = {"observations": np.arange(6.0), "actions": np.arange(6) / 8, "rewards": np.arange(6) + 10}


def at(*rows):
    return np.isin(np.arange(6), rows)


def experience(logs, spaces=SPACES, history=0):
    if isinstance(logs, dict):
        logs = checked_logs("own", logs, spaces)
    network = PolicyNetwork.build(spaces, Learning(history=history))
    return logs.experience(spaces, network)


def told(batch):
    """Return the observations, those at ends, and the final observation after each truncation."""
    seen = batch.observations[:, 0]
    finals = dict(zip(seen[batch.truncations], batch.final_observations[:, 0], strict=True))
    return seen.tolist(), seen[batch.ends].tolist(), finals


def test_logs_without_rewards_are_no_experience():
    assert experience({"observations": np.zeros(3), "actions": np.zeros(3), "dones": "?"}) is None


@pytest.mark.parametrize(
    "ends",
    [
        {"terminations": at(1), "truncations": at(3)},
        {"terminals": at(1).astype(float), "timeouts": at(3)[:, None]},
        {"dones": at(1, 3), "timeouts": at(3)},
        {"terminated": at(1), "episode_starts": at(0, 2, 4)},
    ],
)
def test_a_truncated_trajectorys_last_row_is_only_its_final_observation(tmp_path, ends):
    np.savez(tmp_path / "logs.npz", **STEPS, **ends)
    batch = experience(demos.opened(str(tmp_path / "logs.npz"), SPACES))
    assert told(batch) == ([0, 1, 2, 4], [1, 2, 4], {2: 3, 4: 5})
    assert batch.rewards.tolist() == [10, 11, 12, 14]
    assert (8 * batch.choices[:, 0]).tolist() == [0, 1, 2, 4]


def test_an_end_of_no_stated_kind_is_a_truncation_and_is_named(caplog):
    assert experience(STEPS | {"dones": at(2)}).terminations == 0
    assert "counts as a truncation" in caplog.text


def test_next_observations_keep_every_step_and_show_where_rows_do_not_follow_on():
    batch = experience(STEPS | {"next_observations": [1, 2, 30, 4, 5, 60]})
    assert told(batch) == ([0, 1, 2, 3, 4, 5], [2, 5], {2: 30, 5: 60})


def test_episodes_may_have_their_final_observations_and_one_flag_each():
    episodes = {
        "observations": [[0.0, 1, 2], [3.0, 4], [5.0, 6, 7]],
        "actions": [[0, 0], [0, 0], [0, 0]],
        "rewards": [[1, 1], [1, 1], [1, 1]],
        "terminated": [False, True, False],
    }
    assert told(experience(episodes)) == ([0, 1, 3, 4, 5, 6], [1, 4, 6], {1: 2, 6: 7})


def test_a_history_begins_anew_after_an_end_and_goes_on_into_the_final_observation():
    batch = experience(STEPS | {"truncations": at(2), "next_obs": np.arange(6) + 1}, history=1)
    assert batch.observations[2:5].tolist() == [[2, 1, 1 / 8], [3, 0, 0], [4, 1, 3 / 8]]
    assert batch.final_observations.tolist() == [[3, 1, 2 / 8], [6, 1, 5 / 8]]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"rewards": [0, 1, np.nan, 3, 4, 5]}, "row 2 of rewards holds NaN"),
        ({"rewards": [1.0, 2.0]}, "one number for each of 6 steps"),
        ({"rewards": np.array([{}] * 6)}, "rewards holds object"),
        ({"terminals": np.arange(6)}, "row 2 of terminations is 2"),
        ({"reward": np.zeros(6)}, "either may be the rewards"),
        ({"next_observations": np.zeros(5)}, "next_observations has the shape"),
    ],
)
def test_unusable_rewards_stop_replay_but_not_cloning(tmp_path, arrays, cause):
    np.savez(tmp_path / "logs.npz", **STEPS | arrays)
    logs = demos.dealt([str(tmp_path / "logs.npz")], 2, SPACES, consecutive=True)[1]
    assert len(logs.choices) == 3
    with pytest.raises(InputError, match=cause):
        experience(logs)


def test_consecutive_shares_are_trajectories(tmp_path):
    np.savez(tmp_path / "logs.npz", **STEPS, terminations=at(5))
    shares = demos.dealt([str(tmp_path / "logs.npz")], 2, SPACES, consecutive=True)
    assert told(experience(shares[0])) == ([0, 1], [1], {1: 2})
    assert told(experience(shares[1])) == ([3, 4, 5], [5], {})


def test_a_controller_logs_its_rewards_ends_and_final_observations(monkeypatch):
    monkeypatch.setattr(demos, "CONTROLLER_STEPS", 10)
    env = gym.make("CartPole-v1", max_episode_steps=4)
    spaces = spaces_of(env)
    logs = demos.demonstrated(demos.Demonstrator("own", lambda _: 1, spaces), env, 0, 0)
    batch = experience(logs, spaces)
    assert batch.rewards.tolist() == [1] * 10
    assert batch.truncations.tolist() == [3, 7, 9]
    assert batch.legal.shape == (10, 0)
    position, speed = batch.observations[batch.truncations, :2].T
    np.testing.assert_allclose(batch.final_observations[:, 0], position + 0.02 * speed, atol=1e-6)


def test_a_controllers_step_that_was_not_observed_ends_its_trajectory():
    controller = demos.Demonstrator("own", lambda _: [0.0], SPACES)
    for step in range(5):
        controller.act(np.array([step], float), None, starting=step == 0)
        if step != 2:
            controller.observe(1.0, [step + 1], terminated=step == 4, truncated=False)
    assert told(experience(controller.logs())) == ([0, 1, 3, 4], [1, 4], {1: 2})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_but_is_neither_downloaded_nor_run(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    spaces = Spaces(Dict(level=Box(-9, 9, (1,), float)), Discrete(2))
    episodes = [
        EpisodeBuffer(
            observations={"level": first + np.arange(3.0)[:, None]},
            actions=np.array([0, 1]),
            rewards=[1.0, 2.0],
            terminations=[False, first == 0],
            truncations=[False, first != 0],
            infos={},
        )
        for first in (0, 5)
    ]
    minari.create_dataset_from_buffers(
        "tank/rule-v0", episodes, observation_space=spaces.observation, action_space=spaces.action
    )
    batch = experience(demos.opened("minari:tank/rule-v0", spaces), spaces)
    assert told(batch) == ([0, 1, 5, 6], [1, 6], {6: 7})

    with pytest.raises(InputError, match="downloads nothing"):
        demos.opened("minari:tank/absent-v0", spaces)
    file = tmp_path / "tank/rule-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="do not state their spaces"):
        demos.opened("minari:tank/rule-v0", spaces)


def test_a_connected_program_logs_the_rewards_that_its_controller_gets(monkeypatch):
    monkeypatch.setattr(demos, "CONTROLLER_STEPS", 5)
    controller = demos.Demonstrator("own", lambda _: [0.0], SPACES)
    site = Connected(SimpleNamespace(spaces=SPACES), None, controller, NO_SAFEGUARDS)
    for step in range(7):
        site.act(np.array([step], float))
        site.observe(step, [step + 0.5], terminated=False, truncated=step == 1)
    batch = experience(controller.logs())
    assert told(batch) == ([0, 1, 2, 3], [1, 3], {1: 1.5, 3: 4})
    assert batch.rewards.tolist() == [0, 1, 2, 3]
