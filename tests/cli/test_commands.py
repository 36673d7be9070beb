import json
import re
import subprocess
import sys

import gymnasium as gym
import imageio_ffmpeg
import pytest
from checks import outcome
from toys import SMALL_FLAGS, Target

from fednpg.presets import resolve

TRAIN = ["train", "toys:Target-v0", *SMALL_FLAGS, "--iterations=3"]

pytestmark = pytest.mark.usefixtures("train")


def test_results_go_to_stdout_and_plain_progress_to_stderr(command):
    code, out, err = command(*TRAIN)
    assert code == 0
    assert "runs/toys-Target-v0-fednpg-admm-1" in out
    assert re.search(r"^3/3 return \S+ +KL \S+ +[\d,]+ steps/s +[\d.]+ kB +\S+ left$", err, re.M)
    assert "\x1b" not in err


def test_the_summary_says_why_steps_were_skipped(command):
    _, out, _ = command(*TRAIN, "--env-arg=scale=0")
    assert "skipped because the gradient or its curvature is zero (3)" in out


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
        (["CartPole-v1", "--bits=12"], "bits must be 1 to 8, 16 or 32"),
        (["CartPole-v1", "--agents=10001"], "agents.*10000"),
        (["CartPole-v1", "--steps=1000001"], "steps.*1000000"),
        (["CartPole-v1", "--steps=64,64,64"], "3 entries for 8 agents"),
        (["CartPole-v1", "--hidden=64,x"], "hidden"),
        (["CartPole-v1", "--hidden=1,024"], "hidden.*one number or a list"),
        (["CartPole-v1", "--agents=2", "--steps=2,500"], "steps.*one number or a list"),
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
    code, _, err = command("train", "toys:Faulty-v0", *SMALL_FLAGS, "--env-arg=fault=raise")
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
        (b"cg_steps = true", "cg_steps does not take true or false"),
        (b"gamma = false", "gamma does not take true or false"),
        (b"seed = ", "not valid TOML"),
        (b"#" * 2**21, "larger than the limit"),
    ],
    ids=range(6),
)
def test_a_bad_config_is_explained(command, tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    assert message in command(*TRAIN, "--config=bad.toml")[2]


def test_flags_override_the_config_which_overrides_the_preset(tmp_path):
    (tmp_path / "config.toml").write_text("rho = 0.5\ndelta = 0.5")
    settings = resolve({"env": "Hopper-v4", "delta": 0.7}, tmp_path / "config.toml", "paper")
    assert (settings.hidden, settings.rho, settings.delta) == ((128, 128), 0.5, 0.7)


@pytest.mark.parametrize("env", ["Hopper-v4", ["Hopper-v4"] * 2, lambda: gym.make("Hopper-v5")])
def test_a_preset_finds_the_task_however_it_is_named(train, env, caplog):
    settings = train(env, preset="paper", iterations=1).settings
    assert (settings.normalise, settings.critic_lr, caplog.text) == (False, 3e-4, "")


def test_a_preset_says_when_it_cannot_tell_the_task(train, caplog):
    assert train(Target, preset="paper", iterations=1).settings.activation == "relu"
    assert "only the general settings of the paper preset apply" in caplog.text


def test_a_setting_with_no_effect_is_named_but_not_from_a_runs_own_config(command):
    err = command(*TRAIN, "--momentum=0.9", "--rho=0.2", "--eval-episodes=3", "--out=run")[2]
    assert re.findall(r".*no effect.*", err) == [
        "eval_episodes has no effect without eval_every",
        "momentum has no effect with fednpg-admm",
    ]
    assert "no effect" not in command("train", "--config=run/config.toml")[2]
    assert "no effect" not in command("resume", "run")[2]


LOUD = """
import ctypes, gymnasium, toys
say = lambda: ctypes.CDLL(None).puts(b"built on Monday")
say()
gymnasium.register("Loud-v0", lambda: say() and toys.Counter(), disable_env_checker=True)
"""


def test_what_a_simulator_prints_from_c_stays_out_of_the_results(train, tmp_path):
    (tmp_path / "loud.py").write_text(LOUD)
    arguments = ["evaluate", train().path, "--env=loud:Loud-v0", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "fednpg", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert json.loads(done.stdout)["return_mean"] == 3
    assert "built on Monday" in done.stderr


@pytest.mark.slow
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
