"""Run folders that the release with format version 1 wrote open whole."""

import csv
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from checks import logged
from deployments import Deployment

import fednpg
from fednpg.runs.checkpoint import Checkpoint
from fednpg.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "fixtures" / "version-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
CHECKPOINTED = {"interrupted": 3, "interrupted-early": 0}  # the rest, at their end


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize("name", EXPECTED)
def test_its_policy_acts_as_it_did(name, tmp_path):
    fednpg.load(STORED / name).save(tmp_path / "again.safetensors")
    for path in (STORED / name, tmp_path / "again.safetensors"):
        actions, _ = fednpg.load(path).predict(np.array(EXPECTED[name]["observations"]))
        np.testing.assert_allclose(actions, EXPECTED[name]["actions"], atol=1e-6)


@pytest.mark.slow
def test_every_run_is_reported_with_the_return_that_it_had(command, tmp_path):
    assert command("report", STORED, "--out=report")[0] == 0
    with (tmp_path / "report/table.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sum(len(row["seeds"].split()) for row in rows) >= len(EXPECTED) - 2  # copies of a seed
    finals = {format(float(row["final_return"] or "nan"), ".4g") for row in rows}
    for name in ("fednpg-admm", "fednpg-lean", "fednpg", "fednpg-cg", "fedppo", "half", "raw"):
        assert format(EXPECTED[name]["final_return"], ".4g") in finals


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("name", ["half", "continued", "half/best.safetensors"])
def test_it_is_evaluated_in_its_own_environment(command, name):
    code, out, _ = command("evaluate", STORED / name, "--json", "--episodes=2")
    assert (code, json.loads(out)["episodes"]) == (0, 2)


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("name", [name for name in EXPECTED if name != "served"])
def test_it_resumes_with_its_metrics_whole(stored, name):
    before = logged(stored / name)
    kept = CHECKPOINTED.get(name, len(before))
    env = (lambda: gym.make("CartPole-v1")) if name == "factory" else None
    run = fednpg.resume(stored / name, iterations=9, env=env, progress=False)
    assert list(run.metrics) == logged(stored / name)
    assert list(run.metrics[:kept]) == before[:kept]
    assert [it.iteration for it in run.metrics] == list(range(1, 10))
    assert (np.diff([(it.env_steps, it.bytes_total) for it in run.metrics], axis=0) > 0).all()
    assert not any(it.left_out for it in run.metrics)
    assert any(it.step_size for it in run.metrics[kept:])


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("name", ["fednpg-admm", "fednpg-lean", "half", "raw"])
def test_its_checkpoint_holds_its_policy(stored, name):
    run = fednpg.resume(stored / name, progress=False)
    actions, _ = run.policy.predict(np.array(EXPECTED[name]["observations"]))
    np.testing.assert_allclose(actions, EXPECTED[name]["actions"], atol=1e-6)


def test_its_sweep_is_recognised_as_done(stored, command):
    code, out, err = command("sweep", stored / "sweep.toml", "--out", stored / "sweep")
    assert (code, out) == (0, "0 finished, 5 done before, 0 failed\n")
    assert err.count("mean_gradient = False, not True") == 2


def test_its_config_means_what_it_did_wherever_it_is(train, tmp_path):
    config = shutil.copy(STORED / "fednpg-admm/config.toml", tmp_path)
    settings = train(None, config=config).settings
    assert (settings.critic, settings.mean_gradient) == ("own", False)


@pytest.mark.usefixtures("train")
def test_its_agents_keep_their_duals(stored):
    def duals():
        agents = Checkpoint.read(RunFolder(stored / "half")).agents
        return np.array([agents[it]["state"]["algorithm"]["dual"] for it in sorted(agents)])

    before = duals()
    (last,) = fednpg.resume(stored / "half", iterations=5, progress=False).metrics[4:]
    assert [agent for agent in range(4) if (duals() != before)[agent].any()] == list(last.agents)
    fednpg.resume(stored / "half", iterations=12, progress=False)
    assert np.abs(duals().sum(axis=0)).max() < 1e-4 * np.abs(before).max()


@pytest.mark.slow
def test_its_served_run_resumes_with_its_metrics_whole(stored, spawn, tmp_path):
    deployment, path = Deployment(tmp_path, spawn, ["north", "south"]), stored / "served"
    before = logged(path)
    place = ["--listen", deployment.address, "--certs", deployment.certs / "server"]
    server = spawn("resume", path, "--iterations=8", *place)
    sites = [deployment.join(name, env="CartPole-v1") for name in ("north", "south")]
    assert [process.wait(120) for process in (server, *sites)] == [0, 0, 0]
    assert logged(path)[:4] == before
    assert [(it.iteration, it.agents) for it in logged(path)] == [(k, (0, 1)) for k in range(1, 9)]
