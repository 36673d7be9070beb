"""Environments, names and values, as people really write them."""

import json
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from checks import logged, outcome
from federations import Federation
from toys import CALM, SMALL_FLAGS, Counter, Halved, Target, error_on_target

import fednpg
from fednpg import InputError
from fednpg.algorithms.catalogue import ALGORITHMS
from fednpg.config import Settings
from fednpg.envs.interface import check_answers
from fednpg.presets import resolve
from fednpg.runs.folder import RunFolder

QUICK = [*SMALL_FLAGS, "--iterations=1", "--out=run"]


def test_a_factory_may_use_an_id_that_only_this_process_registered(train_on_workers, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Plugin-v0", gym.envs.registration.EnvSpec("Plugin-v0", Counter)
    )
    assert (
        train_on_workers(lambda: Halved(gym.make("Plugin-v0")), workers=1).metrics[0].return_mean
        == 1.5
    )


def test_an_id_needs_no_version_and_an_unknown_one_gets_a_hint(train, monkeypatch):
    monkeypatch.setattr("toys.CartPole", Counter, raising=False)
    assert train("toys:CartPole").metrics[0].return_mean == 3
    assert train("toys:Target").settings.env == "toys:Target-v0"
    with pytest.raises(InputError, match="as in package:MiniGrid-Empty-5x5-v0"):
        train("MiniGrid-Empty-5x5-v0")


class Picky(Target):
    """It takes one signed 32-bit seed."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            assert self._np_random is None
            assert seed < 2**31
        return super().reset(seed=seed)


def test_a_simulator_that_takes_one_small_seed_trains_and_its_agents_differ(train, caplog):
    run = train(Picky, eval_every=2)
    assert len(set(run.metrics[0].agent_returns)) == 2
    assert caplog.messages == [
        "agents 0, 1: the environment takes a seed only once, so a resume is not exact"
    ]


class Loose(Target):
    observation_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def observe(self):
        return float(super().observe()[0])

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward]), *rest


def test_a_bare_observation_and_a_reward_in_an_array_work_everywhere(train):
    run = train(Loose, eval_every=2)
    assert run.metrics[-1].eval_return < 0
    assert run.policy.predict(0.5)[0].tolist() == run.policy.predict([0.5])[0].tolist()
    with pytest.raises(InputError, match=r"predict\(\) got a pair \(observation, info\)"):
        run.policy.predict(Loose().reset())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("step", lambda answer: answer[:4], r"step\(\) gave 4 values, and must give five"),
        (
            "step",
            lambda answer: (answer[0], [1, 2], *answer[2:]),
            r"the reward \[1, 2\], which is not one",
        ),
        ("reset", lambda answer: answer[0], r"reset\(\) gave one ndarray, and must give two"),
        ("reset", lambda it: (np.zeros(3), {}), r"reset\(\) gave a ndarray that is not in Box"),
    ],
)
def test_a_malformed_answer_is_named(train, wrapped, method, change, message):
    def changed(self, *arguments, **options):
        return change(getattr(Target, method)(self, *arguments, **options))

    old = type("Old", (Target,), {method: changed})
    with pytest.raises(InputError, match=message):
        train((lambda: gym.wrappers.TimeLimit(old(), 9)) if wrapped else old)


@pytest.mark.filterwarnings("error:.*Env.reset")
def test_gymnasiums_checker_sees_the_signature_of_reset():
    env = gym.wrappers.PassiveEnvChecker(Target())
    check_answers(env)
    env.reset(seed=0)


def test_paths_and_numbers_are_taken_as_people_write_them(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.toml").write_text('init_policy = "~/first"\nbyte_budget = 1e6')
    first = train(out="~/first")
    assert first.path == tmp_path / "first"
    assert train(init_policy=first.path, byte_budget="1e6").settings.byte_budget == 10**6
    assert train(config="~/a.toml").settings.byte_budget == 10**6
    assert fednpg.export("~/first", "~/a.onnx") == tmp_path / "a.onnx"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agents": 200, "hidden": (4096, 4096)}, "agents × d"),
        ({"steps": 400_000, "critic_hidden": (4096,)}, "numbers in a batch"),
    ],
)
def test_a_run_that_is_too_large_is_refused_before_any_weight_is_made(
    train, monkeypatch, settings, message
):
    monkeypatch.setattr("fednpg.models.mlp.MLP.init", None)
    with pytest.raises(InputError, match=message):
        train(**settings)


def test_two_runs_at_once_get_a_folder_each_and_one_that_fails_leaves_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        RunFolder.for_new_run(None, Settings()) as one,
        RunFolder.for_new_run(None, Settings()) as other,
    ):
        assert one.path != other.path
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("train")
def test_a_run_whose_algorithm_is_missing_is_evaluated_and_a_bad_file_is_named(command, tmp_path):
    command("train", "toys:Target-v0", *QUICK)
    config = tmp_path / "run/config.toml"
    config.write_text(config.read_text().replace("fednpg-admm", "theirs:Method"))
    assert command("evaluate", "run")[0] == 0
    assert fednpg.curves("run")[0]["algo"] == "theirs:Method"
    config.write_text(config.read_text().replace("agents = 2", "agents = -2"))
    assert "run/config.toml: agents = -2" in command("report", "run", "--out=report")[2]
    (tmp_path / "run/run.json").write_text("{")
    assert "run/run.json is truncated" in command("resume", "run")[2]


def test_loading_needs_no_posix_and_training_no_writable_cache(train):
    program = f"""
import signal, sys
sys.modules["fcntl"] = None
del signal.SIGUSR1, signal.SIGHUP
import fednpg
fednpg.load({str(train().path)!r}).predict([0, 7])
del sys.modules["fcntl"]
import numba.core.caching
numba.core.caching.CacheImpl._locator_classes = []
import fednpg.models.kernels
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ctrl_c_during_the_imports_gives_one_line(tmp_path):
    (tmp_path / "typer.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGINT)")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "fednpg"], env=variables, capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (130, 1)


@pytest.mark.slow
def test_compiling_does_not_count_towards_the_timeout(train_on_workers, monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    assert len(train_on_workers(timeout=0.7, critic="own", workers=1).metrics) == 4


@pytest.mark.usefixtures("train")
def test_a_factory_and_wrappers_are_named_on_the_command_line(command, tmp_path):
    flags = ["--wrapper=toys:Halved"] * 2 + ["--env-arg=length=8"]
    assert command("train", "toys:make_counter", *flags, *QUICK)[0] == 0
    assert logged(tmp_path / "run")[0].return_mean == 2
    assert "make_counter" not in (tmp_path / "run/config.toml").read_text()
    assert "give it again" in command("resume", "run")[2]
    assert command("resume", "run", "--env=toys:make_counter", "--iterations=2")[0] == 0
    assert (
        json.loads(command("evaluate", "run", "--env=toys:make_counter", "--json")[1])[
            "return_mean"
        ]
        == 2
    )
    assert fednpg.curves("run")[0]["task"] == "make_counter"


@pytest.mark.usefixtures("train")
def test_a_file_can_make_us_call_no_library_function(command, tmp_path):
    hostile = 'env = "os:system"\nenv_args = {command = "touch ran"}\n'
    (tmp_path / "hostile.toml").write_text(hostile)
    (tmp_path / "own.toml").write_text('env = "toys:make_counter"')
    assert "only a function of your own" in command("train", "--config=hostile.toml")[2]
    (tmp_path / "hostile.toml").write_text(hostile + "grid = {seed = [0]}")
    assert "only a function of your own" in command("sweep", "hostile.toml", "--out=sweep")[2]
    assert command("train", "--config=own.toml", *QUICK)[0] == 0
    for stored, why in {
        'env = "toys:make_counter"': "may name no function",
        'env = "toys:Target-v0"\nwrapper = ["toys:os.system"]': "no subclass of gymnasium.Wrapper",
    }.items():
        (tmp_path / "run/config.toml").write_text(stored)
        assert why in command("evaluate", "run")[2]
    assert not (tmp_path / "ran").exists()


def test_a_wrapper_is_a_class_from_python_and_one_that_needs_arguments_is_refused(train):
    assert train("toys:Counter-v0", wrapper=Halved).settings.wrapper == ("toys:Halved",)
    with pytest.raises(InputError, match="needs arguments"):
        train(wrapper="gymnasium.wrappers:TimeLimit")
    with pytest.raises(InputError, match="use a factory"):
        resolve({"wrapper": lambda env: env})


def test_a_tasks_measures_reach_the_metrics_evaluation_and_tensorboard(train, caplog):
    arguments = [{"length": 4, "offset": 10}, {"length": 8, "offset": 40}]
    settings = {"info": ["distance", "absent"], "eval_every": 2, "tensorboard": True}
    run = train("toys:Scored-v0", agent_env_args=arguments, **settings)
    assert run.metrics[-1].info == pytest.approx({"is_success": 0.5, "distance": 25}, abs=0.3)
    assert run.metrics[-1].info["is_success"] == 0.5  # of one agent, though it ends fewer episodes
    assert run.metrics[-1].eval_info == fednpg.evaluate(run.path).info
    assert run.metrics[-1].eval_info["is_success"] == 0.5
    assert b"info/distance" in next((run.path / "tensorboard").iterdir()).read_bytes()
    assert caplog.messages == ["no episode ended with 'absent' in its info"]
    with pytest.raises(InputError, match="is a str, not one number"):
        train("toys:Scored-v0", info="name")


def test_a_stock_mujoco_task_gives_its_info_when_asked(train):
    assert "x_position" in train("Hopper-v5", info="x_position", iterations=1).metrics[0].info


class Uneven(Target):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.integers(2, 8))
        return result


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.slow
def test_whole_episodes_learn(algo):
    critic = "own" if algo in ("fedppo", "fednpg-cg") else "shared"
    federation = Federation(Uneven, algo=algo, episodes=14, critic=critic, ppo_lr=0.003, **CALM)
    results = federation.iterate(30)
    assert {result.episodes for result in results} == {28}
    assert results[-1].samples == sum(len(agent.problem.inputs) for agent in federation.agents)
    assert error_on_target(federation.server.policy()) < 0.08


def test_whole_episodes_resume_exactly_and_endless_ones_are_refused(train, monkeypatch):
    settings = {"episodes": 3, "critic": "own", "secure": True}
    path = train(iterations=3, **settings).path
    fednpg.resume(path, iterations=5, progress=False)
    assert outcome(path) == outcome(train(iterations=5, **settings).path)
    with pytest.raises(InputError, match="has not ended after 10,000 steps"):
        train(episodes=1, env_args={"length": -1})
