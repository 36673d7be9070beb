import errno
import os
import random
import shutil
import stat
import time

import pytest
import safetensors.numpy
from checks import logged, outcome, wait_until
from toys import SMALL_FLAGS, Target

import fednpg
from fednpg.runs.checkpoint import Checkpoint
from fednpg.runs.folder import RunFolder

CHECKPOINT = "checkpoint.safetensors"


@pytest.mark.slow
def test_after_sigkill_at_any_moment_a_resume_equals_a_run_left_alone(spawn, train, tmp_path):
    """With a checkpoint every other iteration, many kills fall while one is being written."""
    path, moments = tmp_path / "killed", random.Random(0)
    flags = ["--iterations=300", "--checkpoint-every=2", "--participation=0.5", "--workers=1"]
    process = spawn("train", "toys:Target-v0", *SMALL_FLAGS, *flags, "--out", path)
    for mark in (1, 30, 60):
        wait_until(lambda mark=mark: len(logged(path)) >= mark)
        time.sleep(moments.uniform(0, 0.02))
        process.kill()
        assert process.wait() == -9
        process = spawn("resume", path)
    assert process.wait(120) == 0
    assert outcome(path) == outcome(train(iterations=300, participation=0.5).path)


@pytest.mark.parametrize("env", ["Hopper-v5", "Pendulum-v1"])
def test_an_episode_in_progress_is_replayed(train, env, caplog):
    whole, half = train(env, iterations=6), train(env, iterations=3)
    fednpg.resume(half.path, iterations=6, progress=False)
    assert outcome(half.path) == outcome(whole.path)
    assert not caplog.text


def test_an_environment_that_cannot_be_restored_starts_a_new_episode_and_says_so(train, caplog):
    run = fednpg.resume(train("toys:Unrepeatable-v0").path, iterations=6, progress=False)
    assert len(run.metrics) == 6
    assert "agents 0, 1: a new episode starts" in caplog.text


def test_a_run_from_a_factory_asks_for_it_again(train):
    path = train(Target).path
    with pytest.raises(fednpg.InputError, match="env=factory"):
        fednpg.resume(path, iterations=6)
    fednpg.resume(path, iterations=6, env=Target, progress=False)
    assert outcome(path) == outcome(train(iterations=6).path)


def test_a_full_disk_leaves_the_last_checkpoint_good(train, monkeypatch):
    path, fsync, seen = train().path, os.fsync, []
    before = (path / "checkpoint.safetensors").read_bytes()

    def fill_up(descriptor):
        if seen and any(path.glob(".checkpoint*")):
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(OSError, match=r"No space left.*checkpoint\.safetensors"):
            fednpg.resume(path, iterations=8, callback=seen.append, progress=False)
    assert (path / "checkpoint.safetensors").read_bytes() == before
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 9, "ret')
    fednpg.resume(path, progress=False)
    assert outcome(path) == outcome(train(iterations=8).path)


def test_a_run_whose_checkpoint_is_gone_is_refused_and_left_alone(train):
    path = train().path
    before = outcome(path)
    for name in ("checkpoint.safetensors", "curve.png"):
        (path / name).unlink()
        with pytest.raises(fednpg.InputError, match="--init-policy"):
            fednpg.resume(path, iterations=8)
    assert outcome(path) == before


def test_samples_are_kept_apart_and_a_folder_shared_without_them_resumes(train, caplog):
    path = train(env_args={"length": 1000}, checkpoint_every=1).path
    (agents,) = path.glob("private/*.safetensors")
    modes = [stat.S_IMODE(it.stat().st_mode) for it in (agents.parent, agents)]
    modes += [stat.S_IMODE((path / it).stat().st_mode) for it in ("config.toml", CHECKPOINT)]
    assert modes == [0o700, 0o600, 0o600, 0o600]
    kinds = [
        {name.split("/")[-1] for name in safetensors.numpy.load_file(file)}
        for file in (agents, path / CHECKPOINT)
    ]
    assert [bool(it & {"observations", "actions", "rewards"}) for it in kinds] == [True, False]

    shutil.rmtree(agents.parent)
    run = fednpg.resume(path, iterations=6, progress=False)
    assert [it.agents for it in run.metrics] == [(0, 1)] * 6
    assert "the agents start afresh" in caplog.text


@pytest.mark.slow
def test_a_replay_may_take_longer_than_the_timeout(train, spawn):
    """The episode so far takes 4 s to replay, and a batch a tenth of a second."""
    path = train(agents=1, steps=8, iterations=50, env_args={"length": -1}).path
    config = path / "config.toml"
    config.write_text(config.read_text().replace("length = -1", "length = -1\npause = 0.01"))
    program = (
        "import fednpg.engines.pool, fednpg\n"
        "start = fednpg.engines.pool.WorkerPool.start\n"
        "def promptly(*arguments):\n"
        "    start(*arguments[:2], {})\n"  # the worker's imports, which do get more time
        "    fednpg.engines.pool.START_SECONDS = 0\n"
        "    start(*arguments)\n"
        "fednpg.engines.pool.WorkerPool.start = promptly\n"
        f"fednpg.resume({str(path)!r}, timeout=2)"
    )
    process = spawn(program=("-c", program))
    assert (process.wait(120), process.log.read_text()) == (0, "")


def test_a_repeated_line_of_metrics_is_named_as_damage(train, command):
    metrics = train().path / "metrics.jsonl"
    lines = metrics.read_text().splitlines(keepends=True)
    for at in (1, 3):
        metrics.write_text("".join([*lines[: at + 1], *lines[at:]]))
        for arguments in (["resume", metrics.parent], ["report", metrics.parent, "--out=report"]):
            code, _, err = command(*arguments)
            assert (code, f"is damaged: line {at + 2}" in err) == (2, True)


def test_two_writers_cannot_share_a_run(train, tmp_path):
    def intrude(_):
        with pytest.raises(fednpg.InputError, match="another process is writing"):
            fednpg.resume(tmp_path / "run")

    assert len(train(out=tmp_path / "run", callback=intrude).metrics) == 4


def test_a_resume_refuses_to_shorten_a_run_or_change_what_it_learns(train):
    path = train().path
    before = outcome(path)
    with pytest.raises(fednpg.InputError, match="4 iterations already"):
        fednpg.resume(path, iterations=2)
    with pytest.raises(fednpg.InputError, match="cannot change rho"):
        fednpg.resume(path, rho=0.5)
    config = path / "config.toml"
    config.write_text(config.read_text().replace("rho = 0.05", "rho = 0.5"))
    with pytest.raises(fednpg.InputError, match="changes rho"):
        fednpg.resume(path)
    assert outcome(path) == before


def test_slow_iterations_are_checkpointed_by_the_clock(train, monkeypatch, tmp_path):
    monkeypatch.setattr("fednpg.runs.checkpoint.CHECKPOINT_SECONDS", 0.0)
    done, folder = [], RunFolder(tmp_path / "slow")
    train(out=folder.path, callback=lambda _: done.append(Checkpoint.read(folder).done))
    assert done == list(range(len(done))) != [0]
