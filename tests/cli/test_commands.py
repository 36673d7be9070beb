import json
import re
import sys

import imageio_ffmpeg
import pytest
from checks import outcome
from toys import SMALL_FLAGS

from fednpg.presets import resolve

TRAIN = ["train", "toys:Target-v0", *SMALL_FLAGS, "--iterations=3"]

pytestmark = pytest.mark.usefixtures("train")


def test_results_go_to_stdout_and_plain_progress_to_stderr(command):
    code, out, err = command(*TRAIN)
    assert code == 0
    assert "runs/toys-Target-v0-fednpg-admm-1" in out
    assert re.search(r"^3/3 return \S+ +KL \S+ +[\d,]+ steps/s +[\d.]+ kB +\S+ left$", err, re.M)
    assert "\x1b" not in err


def test_a_terminal_gets_a_progress_bar(command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    assert re.search("━.*3/3 return", command(*TRAIN)[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hoper-v5"], "the nearest is 'Hopper-v5'"),
        (["nowhere:Thing-v0"], "cannot import 'nowhere'"),
        ([], "no environment"),
        (["CartPole-v1", "--algo=fednpg-adm"], "the nearest is 'fednpg-admm'"),
        (["CartPole-v1", "--gama=1"], "--gamma"),
        (["CartPole-v1", "--preset=papr"], "the nearest is 'paper'"),
        (["CartPole-v1", "--preset=paper"], "covers Swimmer"),
        (["CartPole-v1", "--participation=1.5"], "participation.*less than or equal to 1"),
        (["CartPole-v1", "--gamma=nan"], "gamma"),
        (["CartPole-v1", "--bits=16"], "bits must be 1 to 8, or 32"),
        (["CartPole-v1", "--agents=10001"], "agents.*10000"),
        (["CartPole-v1", "--steps=1000001"], "steps.*1000000"),
        (["CartPole-v1", "--steps=64,64,64"], "3 entries for 8 agents"),
        (["CartPole-v1", "--hidden=64,x"], "hidden"),
        (["CartPole-v1", "--hidden=4096,4096,4096"], "limit is 20,000,000"),
        (["CartPole-v1", "--algo=fednpg", "--hidden=128,128"], "fednpg-cg"),
        (["CartPole-v1", "--env-arg=mass"], "KEY=VALUE"),
        (["CartPole-v1", "--env-arg=mass=2"], "agent 0.*mass"),
        (["CartPole-v1", "--config=missing.toml"], "no file missing.toml"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, tmp_path, arguments, message):
    code, out, err = command("train", *arguments)
    assert code > 0
    assert (out, err.count("\n")) == ("", 1)
    assert re.search(message, err)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_holds_a_run_is_left_alone(command, tmp_path):
    command(*TRAIN, "--out=run")
    before = outcome(tmp_path / "run")
    code, _, err = command(*TRAIN, "--out=run", "--seed=1")
    assert (code, "already holds a run" in err) == (2, True)
    assert outcome(tmp_path / "run") == before


def test_a_failing_environment_gives_a_non_zero_exit_and_its_cause(command):
    code, _, err = command("train", "toys:Faulty-v0", "--env-arg", "fault=raise")
    assert (code, "agent 0: RuntimeError: the motor burnt out" in err) == (1, True)


CONFIG = "seed = 3\n\n[env_args]\nslope = -0.2\n"


def test_a_config_from_windows_gives_the_same_run_as_flags(command, tmp_path):
    (tmp_path / "windows.toml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    command(*TRAIN, "--config=windows.toml", "--out=file")
    command(*TRAIN, "--seed=3", "--env-arg=slope=-0.2", "--out=flags")
    assert outcome(tmp_path / "file") == outcome(tmp_path / "flags")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"particpation = 1", "'particpation'; the nearest is 'participation'"),
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (b"seed = ", "not valid TOML"),
        (b"#" * 2**21, "larger than the limit"),
    ],
    ids=range(4),
)
def test_a_bad_config_is_explained(command, tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    assert message in command(*TRAIN, "--config=bad.toml")[2]


def test_flags_override_the_config_which_overrides_the_preset(tmp_path):
    (tmp_path / "config.toml").write_text("rho = 0.5\ndelta = 0.5")
    settings = resolve({"env": "Hopper-v4", "delta": 0.7}, tmp_path / "config.toml", "paper")
    assert (settings.hidden, settings.rho, settings.delta) == ((128, 128), 0.5, 0.7)


def test_evaluate_reports_returns_and_lengths(command):
    command("train", "toys:Counter-v0", *SMALL_FLAGS, "--iterations=1", "--out=run")
    summary = json.loads(command("evaluate", "run", "--json", "--episodes=4")[1])
    assert (summary["return_mean"], summary["return_std"], summary["lengths"]) == (3, 0, [3] * 4)
    assert re.search(r"length +3 +0 +3 +3", command("evaluate", "run")[1])


def test_sampled_actions_repeat_but_differ_from_deterministic_ones(command):
    command(*TRAIN, "--out=run")
    first, second, best = (
        json.loads(command("evaluate", "run", "--json", flag)[1])["return_mean"]
        for flag in ("--sampled", "--sampled", "--deterministic")
    )
    assert first == second < best


def test_evaluation_stops_an_endless_episode_at_a_cap_and_says_so(command):
    command(*TRAIN, "--out=run", "--env-arg=length=-1")
    code, out, err = command("evaluate", "run", "--json", "--episodes=1")
    assert (code, json.loads(out)["length_mean"]) == (0, 10_000)
    assert "stopped at the cap of 10000 steps" in err


@pytest.mark.parametrize("env", ["CartPole-v1", "Hopper-v5"])
def test_a_video_is_recorded_with_no_display(train, spawn, tmp_path, monkeypatch, env):
    monkeypatch.delenv("DISPLAY", raising=False)
    path = train(env, iterations=1).path
    process = spawn("evaluate", path, "--episodes=1", "--max-steps=4", "--video=clip.mp4")
    if process.wait(120) and "install libosmesa6" in process.log.read_text():
        pytest.skip("this machine has no OpenGL, and the command said what to install")
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "clip.mp4")[0] == 4


def test_without_opengl_a_video_fails_and_says_what_to_set(train, command, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    code, _, err = command("evaluate", train("Hopper-v5", iterations=1).path, "--video=clip.mp4")
    assert (code > 0, "MUJOCO_GL=osmesa" in err) == (True, True)


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("onnx", "onnx", ["export", "run", "--onnx=policy.onnx"]),
        ("tensorboardX", "tensorboard", [*TRAIN, "--tensorboard"]),
        ("fednpg.engines.ray_cluster", "ray", [*TRAIN, "--engine=ray"]),
        ("cryptography", "sites", ["certs", "--out=certs", "--host=localhost", "a"]),
    ],
)
def test_a_missing_extra_names_the_install_command(command, monkeypatch, module, extra, arguments):
    command(*TRAIN, "--out=run")
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in command(*arguments)[2]
