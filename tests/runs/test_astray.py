"""Files end up where the user said, and say what they depend on."""

import json
import os
import shutil

import onnx
import pytest
from deployments import Deployment
from toys import SMALL_FLAGS

import fednpg
from fednpg import InputError
from fednpg.presets import resolve

WANDERING = """
import os, tempfile
from toys import Target

os.chdir(tempfile.mkdtemp(dir="."))
open("model.txt", "w").close()

class Plant(Target):
    def __init__(self):
        super().__init__()
        open("model.txt").close()
        os.chdir(tempfile.mkdtemp(dir="."))
        open("model.txt", "w").close()
"""


def test_a_simulator_that_changes_the_working_folder_sends_no_run_astray(command, tmp_path):
    (tmp_path / "wandering.py").write_text(WANDERING)
    flags = *SMALL_FLAGS, "--iterations=1", "--workers=1", "--out=run"
    assert command("train", "wandering:Plant", *flags)[0] == 0
    assert os.getcwd() == str(tmp_path)
    assert (tmp_path / "run/policy.safetensors").exists()


@pytest.mark.slow
def test_nor_a_sites_folder_or_log(spawn, tmp_path):
    (tmp_path / "wandering.py").write_text(WANDERING)
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serving(agents=1, iterations=2)
    flags = "--certs=certs/a", "--min-sites=1", "--out=home", "--log=sent.jsonl"
    site = deployment.join("a", *flags, env="wandering:Plant")
    assert site.wait(120) == 0, site.log.read_text()
    assert server.result(60)
    assert all((tmp_path / it).exists() for it in ("home/policy.safetensors", "sent.jsonl"))


def test_a_policy_file_records_its_wrappers(train, tmp_path, caplog):
    doubled = "promises.tasks:Doubled"
    run = train(wrapper=doubled, iterations=1)
    expected = fednpg.evaluate(run.path).return_mean
    assert f"evaluating under the wrappers: {doubled}" in caplog.text
    copy = shutil.copy(run.path / "policy.safetensors", tmp_path / "copy.safetensors")
    assert fednpg.load(copy).wrappers == (doubled,)
    with pytest.raises(InputError, match=f"give --wrapper {doubled}"):
        fednpg.evaluate(copy, env="toys:Target-v0")
    assert fednpg.evaluate(copy, env="toys:Target-v0", wrapper=doubled).return_mean == expected
    with pytest.raises(InputError, match=f"give --wrapper {doubled}"):
        train(init_policy=copy, iterations=1)
    assert train(init_policy=copy, wrapper=doubled, iterations=1).policy.wrappers == (doubled,)
    model = onnx.load(fednpg.export(copy, tmp_path / "policy.onnx"))
    assert json.loads(model.metadata_props[0].value)["wrappers"] == [doubled]
    assert f"the wrappers {doubled}, which the graph does not apply" in caplog.text


def test_a_list_of_environments_in_a_config_file_sets_the_agents(tmp_path):
    (config := tmp_path / "config.toml").write_text('env = ["CartPole-v1", "CartPole-v0"]')
    assert resolve({}, config).agents == 2
