"""A run's config states its format version, and opens wherever settings are read."""

import tomllib
from pathlib import Path

import pytest

import fednpg
from fednpg.config import Settings
from fednpg.presets import Request, resolve
from fednpg.storage.tensors import FORMAT_VERSION
from fednpg.studies.grid import read_sweep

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
