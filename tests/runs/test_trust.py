"""A run folder from someone else brings no code, and opens no connection."""

import json
import shutil
import socket
import sys

import pytest

import fednpg
from fednpg.runs.folder import Port, RunFolder
from fednpg.runs.trust import Trust, seals_of_places

PAYLOAD = "open({!r}, 'w').close()\n"


@pytest.fixture
def got(train, command, tmp_path, monkeypatch):
    """Gives a function that makes a run name a module, and puts that module at a path."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    modules = set(sys.modules)
    train("CartPole-v1", out="box/got")

    def plant(module, file):
        config = tmp_path / "box/got/config.toml"
        config.write_text(config.read_text().replace('"CartPole', f'"{module}:CartPole'))
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(PAYLOAD.format(str(tmp_path / "ran")))
        return config.parent

    yield plant
    for name in set(sys.modules) - modules:
        if name.partition(".")[0] in ("box", "got", "helper"):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("place", "module", "file"),
    [
        ("box", "got.helper", "box/got/helper.py"),
        ("box", "got", "box/got/__init__.py"),
        ("box/got", "helper", "box/got/helper.py"),
        ("box/got", "helper.deep", "box/got/helper/__init__.py"),
        (".", "box.got.helper", "box/got/helper.py"),
        (".", "box.helper", "box/helper.py"),
        (".", "this", "unused.py"),
    ],
)
def test_a_stored_run_brings_no_code(got, command, tmp_path, monkeypatch, place, module, file):
    path = got(module, file)
    monkeypatch.chdir(tmp_path / place)
    for arguments in (
        ["evaluate", path],
        ["evaluate", path / "policy.safetensors"],
        ["resume", path],
        ["train", "--config", path / "config.toml"],
    ):
        code, _, err = command(*arguments)
        assert (code, "A stored run brings no code" in err) == (2, True)
    assert command("resume", path, "--env=CartPole-v1", "--iterations=5")[0] == 0
    assert not (tmp_path / "ran").exists()


def test_it_may_name_the_users_module_in_the_working_folder(got, command, tmp_path):
    assert command("resume", got("helper", "helper.py"), "--iterations=5")[0] == 0
    assert (tmp_path / "ran").exists()


def test_the_users_own_run_may_lie_within_their_package(got, command, train, tmp_path):
    got("box.helper", "box/helper.py")
    train("box.helper:CartPole-v1", out="box/mine")
    assert command("resume", "box/mine", "--iterations=5")[0] == 0


def test_a_stored_ray_address_is_not_dialled(train, caplog):
    path = train().path
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        stored = f'engine = "ray"\nray_address = "127.0.0.1:{listener.getsockname()[1]}"'
        config = path / "config.toml"
        config.write_text(config.read_text().replace('engine = "local"', stored))
        again = fednpg.train(config=config, out=path.with_name("again"), progress=False)
        resumed = fednpg.resume(path, iterations=5, progress=False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (again.settings.engine, resumed.settings.engine) == ("local", "local")
    assert "nothing shows that you chose it" in caplog.text


def test_a_stored_address_is_listened_on_only_by_the_user_who_chose_it(
    train, tmp_path, monkeypatch
):
    run, port = train(), Port("192.0.2.1:7070", str(tmp_path / "certs"))
    record = json.loads((run.path / "run.json").read_text())
    record |= {"serve": vars(port), "seals": seals_of_places(run.settings, port)}
    (run.path / "run.json").write_text(json.dumps(record))
    trust = Trust(RunFolder(shutil.copytree(run.path, tmp_path / "moved")))
    trust.check_port(port)
    for other in (
        Port("192.0.2.2:7070", port.certs),
        Port("localhost:1", str(tmp_path / "moved/c")),
    ):
        with pytest.raises(fednpg.InputError, match="--listen and --certs"):
            trust.check_port(other)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    with pytest.raises(fednpg.InputError, match="--listen and --certs"):
        fednpg.resume(run.path)
