"""A command replaces only its own earlier output, and writes nothing through a link."""

import imageio.v3
import imageio_ffmpeg
import pytest
from toys import SMALL_FLAGS

import fednpg
from fednpg.studies.grid import folder_name, read_sweep

TRAIN = ["train", "CartPole-v1", *SMALL_FLAGS, "--iterations=2"]
RUN_FILES = ["config.toml", "run.json", "metrics.jsonl", "curve.png"] + [
    f"{name}.safetensors" for name in ("policy", "best", "checkpoint")
]

pytestmark = pytest.mark.usefixtures("train")


def precious(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("precious")
    return path


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("key.pem", ["export", "run", "--onnx=key.pem"]),
        ("clip.mp4", ["evaluate", "run", "--video=clip.mp4"]),
        *((f"out/{name}", ["report", "run", "--out=out"]) for name in ("index.html", "table.csv")),
        ("out/index.html", ["reproduce", "--out=out"]),
        *((f"out/{name}", [*TRAIN, "--out=out"]) for name in [*RUN_FILES, "start.safetensors"]),
        ("certs/server/crl.pem", ["certs", "--out=certs", "--revoke", "a"]),
        ("notes", ["join", "127.0.0.1:9", "CartPole-v1", "--certs=certs/a", "--log=notes"]),
    ],
)
def test_someone_elses_file_is_left_alone(command, tmp_path, file, arguments):
    command(*TRAIN, "--out=run")
    command("certs", "--out=certs", "--host=localhost", "a")
    path = precious(tmp_path / file)
    before = set(tmp_path.rglob("*"))
    code, _, err = command(*arguments)
    assert (code, file in err) == (2, True)
    assert (path.read_text(), set(tmp_path.rglob("*"))) == ("precious", before)


def test_a_policy_is_saved_over_a_policy_alone(train):
    run = train()
    run.policy.save(run.path / "policy.safetensors")
    with pytest.raises(fednpg.InputError, match="is not a policy"):
        run.policy.save(run.path / "checkpoint.safetensors")


@pytest.mark.slow
def test_a_command_replaces_its_own_earlier_output(command, tmp_path):
    command(*TRAIN, "--out=run")
    for steps in (2, 3):
        assert command("export", "run", "--onnx=policy.onnx")[0] == 0
        assert command("report", "run", "--out=report", f"--target={steps}")[0] == 0
        for name in ("clip.mp4", "clip.gif"):
            flags = ["--episodes=1", f"--max-steps={steps}", f"--video={name}"]
            assert command("evaluate", "run", *flags)[0] == 0
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "clip.mp4")[0] == 3
    assert len(imageio.v3.imread(tmp_path / "clip.gif", index=None)) == 3
    figure = precious(tmp_path / "report/bytes.png")
    assert command("report", "run", "--out=report")[0] == 2
    assert figure.read_text() == "precious"


def test_a_start_that_was_cut_short_does_not_block_its_folder(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fednpg.runs.folder.RunFolder.write_settings", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(out=tmp_path)
    assert len(train(out=tmp_path).metrics) == 4


def test_a_resume_writes_through_no_link(train, tmp_path):
    path = train(eval_every=5, eval_episodes=1).path
    outside = {}
    for name in [*RUN_FILES, ".lock", *(f".{name}.partial" for name in RUN_FILES)]:
        target = tmp_path / f"outside-{name}"
        (path / name).rename(target) if (path / name).exists() else precious(target)
        if name == ".lock":
            precious(target)
        (path / name).symlink_to(target)
        outside[target] = target.read_bytes()
    assert len(fednpg.resume(path, iterations=6, progress=False).metrics) == 6
    assert {target: target.read_bytes() for target in outside} == outside


@pytest.mark.parametrize("name", ["private", "tensorboard"])
def test_a_linked_subfolder_is_refused(train, tmp_path, name):
    path = train(tensorboard=True).path
    (path / name).symlink_to((path / name).rename(tmp_path / "outside"))
    before = {file: file.read_bytes() for file in (tmp_path / "outside").iterdir()}
    with pytest.raises(fednpg.InputError, match=f"{name} is a link"):
        fednpg.resume(path, iterations=6, progress=False)
    assert {file: file.read_bytes() for file in (tmp_path / "outside").iterdir()} == before


def test_a_sweep_writes_through_no_link(command, tmp_path):
    (tmp_path / "sweep.toml").write_text('env = "toys:Echo-v0"\n[grid]\nseed = [0]')
    (run,) = read_sweep(tmp_path / "sweep.toml")
    kept = precious(tmp_path / "outside/log.txt")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / folder_name(run)).symlink_to(kept.parent)
    code, _, err = command("sweep", "sweep.toml", "--out=out")
    assert (code, "is a link" in err) == (2, True)
    assert (list(kept.parent.iterdir()), kept.read_text()) == ([kept], "precious")
