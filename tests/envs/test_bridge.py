"""`--env-python`. The quick tests use our own interpreter as the other one."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
from checks import wait_until, weights
from deployments import free_port
from toys import SMALL

import fednpg
from fednpg import AgentError, InputError
from fednpg.config import Settings
from fednpg.envs.making import sources, time_limit
from fednpg.envs.simulator import packed

THERE = {"env_python": sys.executable}


def made(name, python=sys.executable, **arguments):
    (source,) = sources(Settings(agents=1, env_python=python, env_args=arguments), name)
    return closing(source.make(0))


def have_ended(pids):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    found = list(map(int, pids.read_text().split()))
    return found and wait_until(lambda: all(map(ended, found)), 20)


def test_arrays_cross_as_bytes_and_keep_their_types():
    sent = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(0.1), np.zeros((0, 2), bool)]
    assert b"core" not in packed(sent)  # which is where NumPy 1 and 2 differ
    for before, after in zip(sent, pickle.loads(packed(sent)), strict=True):
        assert (type(after), after.dtype, after.tolist()) == (
            type(before),
            before.dtype,
            before.tolist(),
        )


def test_a_run_there_is_the_run_here_bit_for_bit_and_so_is_its_resume(train):
    here = train("CartPole", agents=2, iterations=3)
    there = train("CartPole", agents=2, iterations=2, **THERE)
    assert there.settings.gamma == here.settings.gamma  # which follows the time limit
    resumed = fednpg.resume(there.path, iterations=3, progress=False, **THERE)
    assert weights(resumed.policy) == weights(here.policy)


def test_old_gyms_seed_and_time_limit_are_translated_and_prints_are_harmless(capfd):
    with made("far_side:Old", fault="chatter") as env:
        starts = [env.reset(seed=seed)[0].tolist() for seed in (1, 2, 1)]
        *_, (_, reward, terminated, truncated, info) = [env.step(np.zeros(1)) for _ in range(4)]
    assert starts[0] == starts[2] != starts[1]
    assert (reward, terminated, truncated, info["cost"], info["me"]) == (1, False, True, 2, "<Old>")
    assert capfd.readouterr().out == ""


def test_masks_wrappers_info_and_copies_work(train, tmp_path):
    arguments = {"env_args": {"pids": str(tmp_path / "pids")}, "info": "cost", "envs": 2}
    run = train("far_side:Masked", agents=2, wrapper="promises.tasks:Doubled", **arguments | THERE)
    assert {(metrics.return_mean, metrics.info["cost"]) for metrics in run.metrics} == {(8, 2)}
    assert fednpg.evaluate(run.path, **THERE).return_mean == 8
    assert have_ended(tmp_path / "pids")


def test_a_controller_lives_beside_its_simulator_and_is_reset(train, tmp_path, monkeypatch):
    monkeypatch.setenv("CONTROLLER_PIDS", str(tmp_path / "pids"))
    name = "far_side:Counting"
    run = train("far_side:PaysTheAction", agents=1, fallback=name, **THERE)
    result = fednpg.evaluate(run.path, baseline=name, **THERE)
    earned = 0.1 + 0.2 + 0.3 + 0.4
    assert result.baselines[name].return_mean == pytest.approx(earned)
    assert fednpg.status(run.path).agents[0].controller_return == pytest.approx(earned)
    assert str(os.getpid()) not in (tmp_path / "pids").read_text().split()


def test_a_wrapper_gets_the_info_of_every_step():
    settings = Settings(agents=1, wrapper="promises.tasks:Doubled", **THERE)
    with closing(sources(settings, "far_side:Old")[0].make(0)) as env:
        env.reset(seed=0)
        assert env.step(np.zeros(1))[4]["cost"] == 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("refuse", "raised PermissionError: <password> is wrong"),
        ("crash", r"was killed \(Segmentation fault\)"),
        ("hang", "gave no answer within the timeout"),
    ],
)
def test_a_fault_is_named_with_its_traceback_and_leaves_no_process(train, tmp_path, fault, words):
    arguments = {"fault": fault, "password": "hunter2", "pids": str(tmp_path / "pids")}
    with pytest.raises(AgentError, match=rf'(?s)agent 0: .*{words}.*side.py", .* in ') as error:
        train("far_side:Old", agents=1, env_args=arguments, timeout=2, **THERE)
    assert "hunter2" not in str(error.value)
    assert "in step" in str(error.value)
    assert have_ended(tmp_path / "pids")


def test_what_cannot_run_there_is_refused(train, command, tmp_path):
    (tmp_path / "needy.py").write_text("import not_installed")
    code, _, said = command("train", "needy:Env", "--env-python", sys.executable)
    assert code == 2
    assert 'needy.py", line 1' in said
    assert "No module named 'not_installed'" in said.splitlines()[-1]
    for env, python, words in (
        ("far_side:Old", "nowhere/python", "no program"),
        ("far_side:Old", shutil.which("false"), "must be Python 3.8"),
        ("far_side:New", sys.executable, "no class, function or registered id"),
        (lambda: None, sys.executable, "as text"),
    ):
        with pytest.raises(InputError, match=words):
            train(env, env_python=python)


def test_a_stored_run_chooses_neither_the_interpreter_nor_a_function(train, tmp_path):
    run = train("far_side:Old", agents=1, iterations=1, **THERE)
    config = run.path / "config.toml"
    for call in (
        lambda: fednpg.resume(run.path),
        lambda: fednpg.evaluate(run.path),
        lambda: train(None, config=config),
        lambda: train(None, config=shutil.copy(config, tmp_path)),
    ):
        with pytest.raises(InputError, match="--env-python"):
            call()
    config.write_text(config.read_text().replace("far_side:Old", "far_side:make"))
    with pytest.raises(InputError, match="is a function"):
        fednpg.resume(run.path, **THERE)
    (tmp_path / "a.toml").write_text('env = "numpy:zeros"')
    with pytest.raises(InputError, match="only a function of your own"):
        train(None, config=tmp_path / "a.toml", **THERE)


@pytest.mark.slow
def test_a_hang_late_in_a_slow_batch_has_its_traceback_too(train_on_workers, capfd):
    with pytest.raises(AgentError, match="timeout"):
        train_on_workers("far_side:Old", agents=1, env_args={"fault": "dawdle"}, timeout=8, **THERE)
    assert 'far_side.py", line' in capfd.readouterr().err


@pytest.mark.slow
def test_no_simulator_outlives_a_command_that_is_killed(spawn, tmp_path):
    flags = "--env-arg=fault=hang", "--env-arg=pids=pids", "--agents=1"
    training = spawn("train", "far_side:Old", "--env-python", sys.executable, *flags)
    wait_until(lambda: list(tmp_path.glob("runs/*/config.toml")))
    training.kill()
    assert have_ended(tmp_path / "pids")


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    wanted = "numpy==1.26.4", "gym==0.17.3", "gymnasium==0.26.3"
    install = folder / "bin/pip", "install", "-q", "--no-deps"
    subprocess.run([*install, *wanted, "cloudpickle", "gymnasium-notices"], check=True)
    return folder


@pytest.mark.slow
def test_real_old_libraries_train_resume_join_and_compare(old_python, command, spawn, tmp_path):
    for name in ("gym:MountainCar-v0", "gymnasium:MountainCar-v0"):
        with made(name, old_python) as env:
            starts = [env.reset(seed=seed)[0].tolist() for seed in (1, 2, 1)]
            ends = [env.step(np.int64(0))[2:4] for _ in range(time_limit(env))]
        assert starts[0] == starts[2] != starts[1]
        assert ends == [(False, False)] * 199 + [(False, True)]

    name, there = "gym:CartPole-v1", {"env_python": old_python, "progress": False}
    whole = fednpg.train(name, agents=2, iterations=12, out=tmp_path / "whole", **there)
    half = fednpg.train(name, agents=2, iterations=6, out=tmp_path / "half", **there)
    assert weights(fednpg.resume(half.path, iterations=12, **there).policy) == weights(whole.policy)
    assert fednpg.evaluate(whole.path, env_python=old_python).return_mean > 100

    flags = "--agents=2", "--steps=64", "--iterations=2", "--seeds=1", "--baseline=nothing"
    assert (
        command("compare", "far_side:make", "--env-python", old_python, "--out=c", *flags)[0] == 0
    )

    address = f"127.0.0.1:{free_port()}"
    server, *certs = fednpg.certs(["a", "b"], out=tmp_path / "certs", host="127.0.0.1")
    sites = [
        spawn("join", address, name, "--certs", folder, "--env-python", old_python, "--min-sites=2")
        for folder in certs
    ]
    run = fednpg.serve(address, server, out=tmp_path / "served", **SMALL)
    assert [site.wait() for site in sites] == [0, 0]
    assert [metrics.return_mean for metrics in run.metrics if metrics.episodes][-1] > 8


def test_a_world_of_old_pettingzoo_trains_and_is_filmed(train, tmp_path):
    run = train("far_side:OldWorld", iterations=1, **THERE)
    assert run.metrics[0].agent_returns == (4, 4)
    fednpg.evaluate(run.path, episodes=1, video=tmp_path / "world.gif", **THERE)
    assert (tmp_path / "world.gif").read_bytes().startswith(b"GIF")


def script(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
    return path


def test_a_conda_environment_is_activated_and_a_script_may_stand_for_python(tmp_path):
    python = script(tmp_path / "bin/python", f'exec {sys.executable} "$@"')
    with made("far_side:Ancient", str(python)) as env:
        assert env.reset()[0].tolist() == [0, 0]
    script(tmp_path / "etc/conda/activate.d/plant.sh", "export BY_SCRIPT=1")
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/state").write_text('{"env_vars": {"BY_STATE": "2"}}')
    with made("far_side:Ancient", str(tmp_path)) as env:
        assert env.reset()[0].tolist() == [1, 2]


def test_a_crash_is_named_though_a_helper_lives_on():
    with made("far_side:Helped", fault="crash") as env:
        env.reset()
        with pytest.raises(AgentError, match="Segmentation fault"):
            env.step(np.zeros(1))
