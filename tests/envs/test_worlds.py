"""A PettingZoo parallel environment, with one agent for each player."""

import json
import sys
from functools import partial

import numpy as np
import onnxruntime
import psutil
import pytest
import worlds
from checks import outcome
from deployments import free_port
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from in_process import InProcess
from toys import CALM, SMALL

import fednpg
from fednpg.collectors.world import Rollouts
from fednpg.config import Settings
from fednpg.envs.interface import spaces_of
from fednpg.envs.making import sources
from fednpg.envs.padding import Padding, widest
from fednpg.policy.spaces import Spaces

RETURNS = (5, 30, 700)  # of `worlds.parallel_env`


@pytest.fixture
def train(train, tmp_path):
    """With `agents` left to the world."""

    def run(env, **settings):
        small = {key: value for key, value in SMALL.items() if key != "agents"}
        out = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        return fednpg.train(env, out=out, progress=False, **small | settings)

    return run


@pytest.fixture
def batches(monkeypatch):
    """Each agent's, as they are taken."""
    taken, take = {}, Rollouts.take

    def watched(rollouts, agent):
        taken.setdefault(agent, []).append(take(rollouts, agent))
        return taken[agent][-1]

    monkeypatch.setattr(Rollouts, "take", watched)
    return taken


@pytest.mark.parametrize("settings", [{}, {"episodes": 3}], ids=["steps", "episodes"])
@pytest.mark.parametrize("late", [None, 2])
def test_each_player_has_its_own_return_in_the_order_of_possible_agents(train, settings, late):
    run = train(
        "worlds", env_args={"late": late}, info=["pay"], iterations=2, eval_every=2, **settings
    )
    assert (run.settings.agents, run.settings.env) == (3, "worlds:parallel_env")
    assert [metrics.agent_returns for metrics in run.metrics] == [RETURNS] * 2
    assert run.metrics[-1].eval_return == 245
    result = fednpg.evaluate(run.path, episodes=2)
    assert (result.agent_returns, result.returns) == (RETURNS, (245, 245))
    assert (result.lengths, result.info) == ((7 + (late or 0),) * 2, {"pay": 37})


@pytest.mark.parametrize("terminal", [True, False])
def test_a_player_that_leaves_takes_no_steps_and_a_truncation_bootstraps(train, batches, terminal):
    train("worlds", env_args={"terminal": terminal}, steps=8, iterations=1)
    (batch,) = batches[1]
    assert batch.observations.ravel().tolist() == [0, 1, 2, 0]
    assert batch.ends.tolist() == [False, False, True, True]
    assert batch.final_observations.ravel().tolist() == ([1] if terminal else [3, 1])


def test_a_batch_waits_for_an_absent_player_and_the_others_keep_any_part_of_it(train, batches):
    run = train("worlds", env_args={"pays": (1, 1), "lengths": (2, 40)}, steps=8, iterations=20)
    assert {metrics.agent_returns for metrics in run.metrics[1:]} == {(2, 40)}
    assert {len(batch.rewards) for batch in batches[1]} == {8}
    seen = np.concatenate([batch.observations for batch in batches[1]])
    assert np.histogram(seen, 4, (0, 40))[0].min() > 10
    for batch in batches[1]:
        assert (batch.ends[:-1] == (np.diff(batch.observations.ravel()) != 1)).all()


@pytest.mark.parametrize("mask", [None, "info", "observation"])
def test_players_with_other_spaces_and_masks_learn_and_take_only_legal_actions(train, mask):
    arguments = {"mask": mask, "options": (2, 3, 4) if mask != "info" else (3, 3, 3)}
    run = train("worlds:Quizzes", env_args=arguments, iterations=25, hidden=(32,), gamma=0)
    assert run.policy.spaces.masked
    assert fednpg.evaluate(run.path).agent_returns == (5, 5, 5)


def test_each_player_acts_on_its_personal_policy_which_exports(train, tmp_path):
    arguments = {"options": (2, 3), "shifts": (0, 1)}
    run = train(
        "worlds:Quizzes", env_args=arguments, personal=True, iterations=30, **CALM | {"delta": 0.1}
    )
    assert min(run.metrics[-1].agent_returns) > 4  # one policy cannot earn both over 3.4
    assert fednpg.evaluate(run.path).agent_returns == (5, 5)
    assert fednpg.evaluate(run.path, agent=1).agent_returns == (5,)
    assert (
        min(fednpg.evaluate(run.policy, env=partial(worlds.Quizzes, **arguments)).agent_returns) < 5
    )
    for agent, answers in enumerate([[0, 1], [1, 2, 0]]):
        file = fednpg.export(run.path, tmp_path / f"{agent}.onnx", agent=agent)
        padded = np.eye(3)[: len(answers)]
        inputs = {"observation": padded, "action_masks": np.tile(padded.any(0), (len(padded), 1))}
        assert onnxruntime.InferenceSession(file).run(None, inputs)[0].tolist() == answers


def test_any_two_action_spaces_meet_in_one_and_each_gets_its_own_back():
    seen = Box(0, 1, (2,))
    arm = Spaces(seen, Dict(grip=Discrete(2, start=5), reach=Box(0, 10, (2,))))
    dials = Spaces(seen, MultiDiscrete([3, 2]))
    common = widest([arm, dials])
    action = np.array([0.5, -3.0]), np.array([1, 0])
    assert (common.observation, common.action_map.groups) == (seen, (3, 2))
    own = Padding(arm, common).action(action)
    assert (own["grip"], own["reach"].tolist()) == (6, [7.5, 0])
    assert Padding(arm, common).legal(None).tolist() == [1, 1, 0, 1, 0]
    assert Padding(dials, common).action(action).tolist() == [1, 0]
    assert Padding(dials, common).legal(([0, 1, 1], [0, 0])).tolist() == [0, 1, 1, 1, 0]


LONG = {"env_args": {"lengths": (150, 20, 90), "mask": "info"}, "personal": True, "history": 1}


def test_a_resume_is_exact_in_the_middle_of_an_episode_and_of_an_iteration(
    train, monkeypatch, tmp_path
):
    settings = LONG | {"participation": 0.7, "iterations": 6}
    take, asked = Rollouts.take, []

    def failing(rollouts, agent):
        asked.append(agent)
        if len(asked) == 8:  # the world has run for the fourth iteration
            raise RuntimeError("a fault")
        return take(rollouts, agent)

    monkeypatch.setattr(Rollouts, "take", failing)
    with pytest.raises(fednpg.AgentError):
        train("worlds:Quizzes", **settings)
    resumed = fednpg.resume(tmp_path / "run0", progress=False)
    assert outcome(resumed.path) == outcome(train("worlds:Quizzes", **settings).path)


def test_a_world_that_does_not_repeat_starts_a_new_episode_and_says_so(train, caplog):
    run = train(partial(worlds.parallel_env), iterations=1)
    other = partial(worlds.parallel_env, pays=(2, 2, 2))
    run = fednpg.resume(run.path, env=other, iterations=2, progress=False)
    assert "the resume is not exact" in caplog.text
    assert run.metrics[-1].agent_returns == (10, 6, 14)


def test_logs_in_the_common_spaces_are_cloned(train):
    shown = np.arange(200) % 3
    arguments = {"options": (3, 3), "shifts": (1, 1)}
    run = train("worlds:Quizzes", env_args=arguments, demos=(shown, (shown + 1) % 3), iterations=1)
    assert fednpg.evaluate(run.path).agent_returns == (5, 5)


def test_the_command_makes_one_world_to_train_and_closes_it_once(command, tmp_path):
    (tmp_path / "counted.py").write_text(
        "import worlds\n"
        "def note(text):\n"
        "    with open('log', 'a') as file: print(text, file=file)\n"
        "def parallel_env():\n"
        "    note('made')\n"
        "    world = worlds.parallel_env()\n"
        "    world.close = lambda: note('closed')\n"
        "    return world\n"
    )
    flags = "--steps=64", "--hidden=8", "--critic-hidden=8", "--iterations=1", "--workers=2"
    code, _, errors = command("train", "counted", *flags, "--out=run")
    assert (code, (tmp_path / "log").read_text().split()) == (0, ["made", "closed"])
    assert "workers has no effect" in errors
    code, printed, _ = command("evaluate", "run", "--json")
    assert json.loads(printed)["agent_returns"] == list(RETURNS)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("worlds", {"agents": 2}, "3 players"),
        ("worlds", {"envs": 2}, "--envs"),
        ("worlds", {"wrapper": "gymnasium.wrappers:ClipAction"}, "in a factory"),
        ("worlds", {"agents": 3, "agent_env_args": [{}, {}, {"late": 2}]}, "agent_env_args"),
        (["CartPole-v1", "worlds"], {}, "one ENV"),
        ("worlds", {"env_args": {"pays": (), "lengths": ()}}, "possible_agents is empty"),
        ("worlds:Quizzes", {"env_args": {"options": (2, 2)}, "robust": True}, "3 to 1,000"),
        ("checks", {}, "a module with no parallel_env"),
    ],
)
def test_what_a_world_cannot_do_is_refused_before_training(train, tmp_path, env, settings, words):
    with pytest.raises(fednpg.InputError, match=words):
        train(env, **settings)
    assert not list(tmp_path.rglob("*.*"))


def test_a_world_in_another_python_gives_the_same_run(train):
    there = {"env_python": sys.executable}
    here, far = (train("worlds:Quizzes", **LONG | where) for where in ({}, there))
    assert outcome(far.path) == outcome(here.path)
    assert fednpg.evaluate(far.path, episodes=1, **there) == fednpg.evaluate(here.path, episodes=1)


def test_a_site_and_ray_refuse_a_world(tmp_path):
    fednpg.certs("north", out=tmp_path, host="127.0.0.1")
    with pytest.raises(fednpg.InputError, match="a site is one agent"):
        fednpg.join(f"127.0.0.1:{free_port()}", "worlds", certs=tmp_path / "north", patience=1)
    settings = Settings(engine="ray", env="worlds:Quizzes")
    with pytest.raises(fednpg.InputError, match="--engine local"):
        InProcess(settings, sources(settings)).open(None)


def test_compare_refuses_a_world(train, tmp_path):
    with pytest.raises(fednpg.InputError, match="alone"):
        fednpg.compare("worlds", out=tmp_path / "study")


def test_a_stored_run_cannot_import_a_module_by_its_bare_name(train):
    config = train("worlds", iterations=1).path / "config.toml"
    config.write_text(config.read_text().replace("worlds:parallel_env", "worlds"))
    with pytest.raises(fednpg.InputError, match="unknown environment"):
        fednpg.evaluate(config.parent)


def spoilt(part, value):
    """From the second step on, the second player gets this value in that part of the answer."""
    world = worlds.parallel_env()
    step = world.step

    def changed(actions):
        answer = step(actions)
        if world.clock > 1:
            answer[part]["player_2"] = value
        return answer

    world.step = changed
    return world


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (partial(spoilt, 0, np.array([np.nan])), "'player_2' an observation with NaN"),
        (partial(spoilt, 0, np.zeros(3)), "'player_2' a ndarray that is not in Box"),
        (partial(spoilt, 1, np.inf), "'player_2' a reward with NaN"),
        (partial(spoilt, 4, {"action_mask": [1, 0]}), "'player_2' has an action_mask now"),
        (partial(worlds.parallel_env, late=99), "'player_1' has had no part"),
    ],
)
def test_a_fault_in_a_world_names_the_player(train, monkeypatch, env, words):
    monkeypatch.setattr("fednpg.collectors.world.MAX_EPISODE_STEPS", 100)
    with pytest.raises(fednpg.FedNPGError, match=words):
        train(env)


# PettingZoo's own.


def tictactoe():
    from pettingzoo import make
    from pettingzoo.utils import turn_based_aec_to_parallel

    return turn_based_aec_to_parallel(make("aec", "classic/tictactoe-v3"))


def by_hand(world, policy, seed):
    """Each player's return, in the loop of PettingZoo's documentation."""
    (observations, _), totals = world.reset(seed=seed), dict.fromkeys(world.possible_agents, 0)
    while world.agents:
        actions = {name: policy.predict(observations[name])[0] for name in world.agents}
        observations, rewards, *_ = world.step(actions)
        totals = {name: total + rewards.get(name, 0) for name, total in totals.items()}
    return tuple(totals.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("classic/rps-v2", {}),
        ("sisl/pursuit-v6", {"max_cycles": 20, "n_evaders": 10}),
        ("butterfly/knights_archers_zombies-v11", {"max_cycles": 150, "spawn_delay": 2}),
    ],
)
def test_pettingzoos_worlds_train_resume_and_score_as_in_its_own_loop(train, name, arguments):
    import pettingzoo

    settings = {"env_args": {"env_type": "parallel", "id": name} | arguments, "steps": 50}
    whole = train("pettingzoo:make", iterations=4, **settings)
    half = train("pettingzoo:make", iterations=3, **settings)
    fednpg.resume(half.path, env="pettingzoo:make", iterations=4, progress=False)
    assert outcome(half.path) == outcome(whole.path)
    result = fednpg.evaluate(whole.path, env="pettingzoo:make", episodes=1, seed=3)
    world = pettingzoo.make(**settings["env_args"])
    assert result.agent_returns == pytest.approx(by_hand(world, whole.policy, 3))


@pytest.mark.slow
def test_a_game_in_turns_is_played_legally_and_its_aec_form_is_refused(train):
    run = train(tictactoe, steps=256)
    # An illegal move would cost its player 1, and earn the other nothing.
    assert [sum(metrics.agent_returns) for metrics in run.metrics] == pytest.approx(
        [0] * 4, abs=1e-6
    )
    assert any(metrics.agent_returns[0] for metrics in run.metrics)
    children = set(psutil.Process().children())
    for python in (None, sys.executable):
        with pytest.raises(fednpg.InputError, match="AECEnv"):
            train("pettingzoo.classic.tictactoe_v3:env", env_python=python)
    assert set(psutil.Process().children()) <= children


@pytest.mark.slow
def test_the_toy_world_passes_pettingzoos_own_test():
    from pettingzoo.test import parallel_api_test

    world = worlds.Quizzes(lengths=(3, 5, 7), mask="observation")
    world.unwrapped = world
    parallel_api_test(world)


class Shifts(worlds.Together):
    """The second player is away for the middle four of twelve steps, which pay 1 each."""

    def __init__(self):
        super().__init__([worlds.Paid(length=12), worlds.Paid(length=-1)])

    def step(self, actions):
        observations, *rest = super().step(actions)
        first, second = self.possible_agents
        self.agents = [first] * (self.clock < 12) + [second] * (self.clock // 4 in (0, 2))
        return observations | {second: np.zeros(1)}, *rest


def test_a_player_that_comes_back_acts_again_and_has_one_return(train):
    run = train(Shifts, history=1)
    assert {metrics.agent_returns for metrics in run.metrics} == {(12, 8)}
    assert fednpg.evaluate(run.path, env=Shifts).agent_returns == (12, 8)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_world_may_end_for_all_with_one_key(train, terminal):
    class Closing(worlds.Together):
        def __init__(self):
            super().__init__([worlds.Paid(length=-1), worlds.Paid(length=-1)])

        def step(self, actions):
            answer = super().step(actions)
            answer[2 if terminal else 3]["__all__"] = self.clock == 6
            return answer

    run = train(Closing)
    assert {metrics.agent_returns for metrics in run.metrics} == {(6, 6)}
    assert fednpg.evaluate(run.path, env=Closing).agent_returns == (6, 6)


def test_each_part_of_an_observation_is_padded_by_itself():
    players = [spaces_of(worlds.Quiz(options, mask="observation")) for options in (2, 4)]
    common = widest(players)
    rows = [
        common.flatten(Padding(own, common).observation({"observation": 1, "action_mask": mask}))
        for own, mask in zip(players, ([1, 1], [1, 1, 0, 0]), strict=True)
    ]
    assert rows[0].tolist() == rows[1].tolist() == [[1, 1, 0, 0, 0, 1, 0, 0]]


def test_a_run_whose_observations_were_padded_as_a_whole_goes_on_so(train, monkeypatch):
    world = partial(worlds.Quizzes, mask="observation")
    with monkeypatch.context() as patch:
        patch.setattr("fednpg.envs.world.widest", partial(widest, by_part=False))
        run, whole = train(world, iterations=2), train(world)
        expected = fednpg.evaluate(whole.path, env=world)
    fednpg.resume(run.path, env=world, iterations=4, progress=False)
    assert outcome(run.path) == outcome(whole.path)
    assert fednpg.evaluate(run.path, env=world) == expected
