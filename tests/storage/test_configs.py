"""A run's config states its format version, and opens wherever settings are read."""

import hashlib
import json
import shutil
import tomllib
from pathlib import Path

import pytest

import fednpg
from fednpg.config import CnnGeometry, Settings
from fednpg.presets import Request, resolve
from fednpg.storage.tensors import FORMAT_VERSION
from fednpg.studies.grid import read_sweep, stored_name

STORED = Path(__file__).parents[1] / "fixtures"


def test_a_runs_config_is_known_by_its_version_and_not_by_its_keys(tmp_path):
    config = tmp_path / "copy.toml"
    text = Settings(env="CartPole-v1").to_toml()
    assert tomllib.loads(text)["format_version"] == FORMAT_VERSION
    config.write_text(text.replace("ray_gpus = 0.0", ""))
    assert not Request.of({}, config, None).typed
    assert "format_version" not in resolve({}, config).options
    config.write_text("seed = 1")
    assert Request.of({}, config, None).typed == {"seed"}


@pytest.mark.parametrize("name", ["version-1/half", "version-2/plain", "version-3/plain"])
def test_an_earlier_runs_config_is_known_with_no_version(name):
    assert not Request.of({}, STORED / name / "config.toml", None).typed


def test_a_runs_config_with_a_grid_is_a_sweep(tmp_path):
    text = Settings(env="CartPole-v1", gamma=0.9).to_toml()
    (tmp_path / "sweep.toml").write_text(text + "\n[grid]\nseed = [1, 2]\n")
    runs = read_sweep(tmp_path / "sweep.toml")
    assert [(run.seed, run.gamma) for run in runs] == [(1, 0.9), (2, 0.9)]


def test_a_config_of_a_newer_format_is_refused(train):
    config = train(iterations=1).path / "config.toml"
    stated = f"format_version = {FORMAT_VERSION}"
    config.write_text(config.read_text().replace(stated, "format_version = 99"))
    for opening in (
        lambda: resolve({}, config),
        lambda: read_sweep(config),
        lambda: fednpg.resume(config.parent),
    ):
        with pytest.raises(fednpg.InputError, match=r"format version 99.*upgrade fednpg"):
            opening()


@pytest.mark.parametrize("name", ["cnn", "cnn-own"])
def test_a_cnn_of_format_2_keeps_its_geometry_through_resumes_and_new_runs(train, tmp_path, name):
    path = shutil.copytree(STORED / "version-2" / name, tmp_path / "stored")
    network = fednpg.load(path).network
    assert (network.model.padded, network.model.coarse) == (False, 48)
    started = train("storage.tasks:Board", init_policy=path, iterations=1, steps=8)
    for folder in (path, path, started.path):  # the first resume writes the run in today's format
        assert fednpg.resume(folder, progress=False).policy.network == network
        assert fednpg.load(folder).network == network


def test_a_new_cnn_has_no_geometry_in_its_config_or_its_flags(tmp_path, command):
    text = Settings(network="cnn").to_toml()
    assert "cnn_" not in text
    for copy in (text, text.replace(f"format_version = {FORMAT_VERSION}", "")):
        (tmp_path / "copy.toml").write_text(copy)
        assert resolve({}, tmp_path / "copy.toml").cnn_geometry == CnnGeometry()
    assert "--cnn" not in command("train", "--help")[1]
    for flag in ("--no-cnn-padding", "--cnn-coarse=48"):
        assert "has gone" in command("train", "CartPole-v1", flag)[2]


def test_a_sweep_of_format_3_finds_its_run_with_another_geometry(tmp_path):
    identity = {"env": "Pendulum-v1", "cnn_coarse": 48}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    name = f"Pendulum-v1-fednpg-admm-n8-seed0-{digest}"
    config = shutil.copytree(STORED / "version-3/plain", tmp_path / name) / "config.toml"
    config.write_text(config.read_text().replace("cnn_coarse = 32", "cnn_coarse = 48"))
    (run,) = read_sweep(identity | {"grid": {"seed": [0]}})
    assert stored_name(run, tmp_path) == name
