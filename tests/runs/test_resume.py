import errno
import os
import random
import time

import pytest
from checks import logged, outcome, wait_until
from toys import SMALL_FLAGS, Target

import fednpg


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
    assert "agent 1 starts a new episode" in caplog.text


def test_a_run_from_a_factory_asks_for_it_again(train):
    path = train(Target).path
    with pytest.raises(fednpg.InputError, match="env=factory"):
        fednpg.resume(path, iterations=6)
    fednpg.resume(path, iterations=6, env=Target, progress=False)
    assert outcome(path) == outcome(train(iterations=6).path)


def test_a_full_disk_leaves_the_last_checkpoint_good(train, monkeypatch):
    path, fsync = train().path, os.fsync
    before = (path / "checkpoint.safetensors").read_bytes()

    def fill_up(descriptor):
        if any(path.glob(".checkpoint*")):
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(OSError, match=r"No space left.*checkpoint\.safetensors"):
            fednpg.resume(path, iterations=8, progress=False)
    assert (path / "checkpoint.safetensors").read_bytes() == before
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 9, "ret')
    fednpg.resume(path, progress=False)
    assert outcome(path) == outcome(train(iterations=8).path)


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
    config = path / "config.toml"
    config.write_text(config.read_text().replace("rho = 0.1", "rho = 0.5"))
    with pytest.raises(fednpg.InputError, match="changes rho"):
        fednpg.resume(path)
    assert outcome(path) == before
