"""Run folders that earlier releases wrote open whole, act as they did, and resume."""

import csv
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from checks import logged, weights
from deployments import Deployment

import fednpg
from fednpg.runs.checkpoint import Checkpoint
from fednpg.runs.folder import RunFolder
from fednpg.studies.grid import by_folder, read_sweep

STORED = Path(__file__).parents[1] / "fixtures"
EXPECTED = {
    f"{file.parent.name}/{name}": expected
    for file in sorted(STORED.glob("*/expected.json"))
    for name, expected in json.loads(file.read_text()).items()
}
SITE = "version-2/site"
SERVED = [f"version-{version}/served" for version in (1, 2, 3)]
TRAINED = [name for name in EXPECTED if not name.endswith(("/site", "/served"))]
# The rest have a checkpoint at their end.
CHECKPOINTED = {"version-1/interrupted": 3, "version-1/interrupted-early": 0}


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / "stored")


def assert_acts_as_it_did(policy, name):
    actions, _ = policy.predict(np.array(EXPECTED[name]["observations"]), None, True)
    np.testing.assert_allclose(actions, EXPECTED[name]["actions"], atol=1e-6)


@pytest.mark.parametrize("name", EXPECTED)
def test_its_policy_acts_as_it_did(name, tmp_path):
    fednpg.load(STORED / name).save(tmp_path / "again.safetensors")
    for path in (STORED / name, tmp_path / "again.safetensors"):
        assert_acts_as_it_did(fednpg.load(path), name)


@pytest.mark.parametrize("name", ["version-1/half", "version-2/cnn", SITE])
def test_its_export_acts_as_it_did(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(fednpg.export(STORED / name, tmp_path / "it.onnx"))
    dtype = fednpg.load(STORED / name).spaces.observation.dtype
    (actions,) = session.run(None, {"observation": np.array(EXPECTED[name]["observations"], dtype)})
    np.testing.assert_allclose(actions, EXPECTED[name]["actions"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "alone"),  # the runs that have a row to themselves
    [
        ("version-1", "fednpg-admm fednpg-lean fednpg fednpg-cg fedppo half raw"),
        ("version-2", "plain lean-own robust-3 robust-5 cnn cnn-own compiled"),
        ("version-3", "lean history demos world"),
    ],
)
def test_every_run_is_reported_with_the_return_that_it_had(command, tmp_path, version, alone):
    assert command("report", STORED / version, "--out=report")[0] == 0
    with (tmp_path / "report/table.csv").open() as file:
        rows = list(csv.DictReader(file))
    runs = sum(name.startswith(version) for name in EXPECTED)
    assert sum(len(row["seeds"].split()) for row in rows) >= runs - 2  # copies of a seed
    finals = {format(float(row["final_return"] or "nan"), ".4g") for row in rows}
    for name in alone.split():
        assert format(EXPECTED[f"{version}/{name}"]["final_return"], ".4g") in finals


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize(
    "name",
    [f"version-1/{it}" for it in ("half", "continued", "half/best.safetensors")]
    + [f"version-2/{it}" for it in ("private", "cnn", "compiled", "site")]
    + [f"version-3/{it}" for it in ("personal", "history", "world", "site")],
)
def test_it_is_evaluated_in_its_own_environment(command, name):
    code, out, _ = command("evaluate", STORED / name, "--json", "--episodes=2")
    assert (code, json.loads(out)["episodes"]) == (0, 2)


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("name", TRAINED)
def test_it_resumes_from_its_policy_with_its_metrics_whole(stored, name, caplog):
    path = stored(name)
    before = logged(path)
    kept = CHECKPOINTED.get(name, len(before))
    again = {"env": lambda: gym.make("CartPole-v1")} if name == "version-1/factory" else {}
    if name not in CHECKPOINTED:  # with nothing left to do, it gives what its checkpoint holds
        start = fednpg.resume(path, progress=False, **again).policy
        assert weights(start) == weights(fednpg.load(STORED / name))
        assert_acts_as_it_did(start, name)
    run = fednpg.resume(path, iterations=9, progress=False, **again)
    assert list(run.metrics) == logged(path)
    assert list(run.metrics[:kept]) == before[:kept]
    assert [it.iteration for it in run.metrics] == list(range(1, 10))
    assert (np.diff([(it.env_steps, it.bytes_total) for it in run.metrics], axis=0) > 0).all()
    assert not any(it.left_out for it in run.metrics)
    # Under ε the noise of so small a run may rightly hold the policy still.
    assert any(it.step_size for it in run.metrics[kept:]) or run.settings.epsilon
    assert "afresh" not in caplog.text


def test_a_sites_folder_starts_a_new_run(train):
    run = train("CartPole-v1", init_policy=STORED / SITE, iterations=1)
    assert_acts_as_it_did(fednpg.load(run.path / "start.safetensors"), SITE)
    assert run.policy.parameters.shape == fednpg.load(STORED / SITE).parameters.shape


def test_a_sweep_of_format_1_is_recognised_as_done(stored, command):
    code, out, err = command(
        "sweep", STORED / "version-1/sweep.toml", "--out", stored("version-1/sweep")
    )
    assert (code, out) == (0, "0 finished, 5 done before, 0 failed\n")
    assert err.count("mean_gradient = False, not True") == 2


def test_a_sweep_of_format_3_is_recognised_as_done(stored, command):
    code, out, _ = command(
        "sweep", STORED / "version-3/sweep.toml", "--out", stored("version-3/sweep")
    )
    assert (code, out) == (0, "0 finished, 2 done before, 0 failed\n")


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize("name", ["version-3/personal", "version-3/personal-own"])
def test_each_agent_of_a_personal_run_acts_as_it_did_and_goes_on_from_there(stored, name):
    path, observations = stored(name), np.array(EXPECTED[name]["observations"])

    def actions():
        return np.array([fednpg.load(path, agent=it).predict(observations)[0] for it in range(2)])

    np.testing.assert_allclose(actions(), EXPECTED[name]["agents"], atol=1e-6)
    fednpg.resume(path, progress=False)  # which writes them anew, from the agents' state
    np.testing.assert_allclose(actions(), EXPECTED[name]["agents"], atol=1e-6)


def test_a_config_with_settings_that_have_gone_opens_without_them(train, tmp_path):
    stored = train(None, config=STORED / "version-3/rules/config.toml").settings
    assert (stored.action_penalty, stored.entropy) == (0, 0)
    (tmp_path / "typed.toml").write_text("polyak = 0\ndamping_boost = 1\n")
    typed = train(config=tmp_path / "typed.toml").settings
    assert not {"polyak", "damping_boost"} & typed.options.keys()


@pytest.mark.parametrize("flag", ["--polyak=0", "--no-clipped-gradient", "--damping-boost=1"])
def test_a_flag_that_has_gone_is_refused_with_what_replaces_it(command, flag):
    code, _, err = command("train", "CartPole-v1", flag)
    assert (code, "has gone" in err) == (2, True)


def test_an_argument_that_has_gone_is_refused_with_what_replaces_it(train):
    with pytest.raises(fednpg.InputError, match="polyak has gone"):
        train(polyak=0)


def test_a_sweep_with_settings_that_have_gone_runs_without_them(caplog):
    study = {"env": "CartPole-v1", "polyak": 0, "grid": {"damping_boost": [1, 10], "seed": [0]}}
    (run,) = by_folder(read_sweep(study)).values()
    assert "polyak" not in run.options
    assert "damping_boost" in caplog.text


def test_a_config_of_format_1_means_what_it_did_wherever_it_is(train, tmp_path):
    config = shutil.copy(STORED / "version-1/fednpg-admm/config.toml", tmp_path)
    settings = train(None, config=config).settings
    assert (settings.critic, settings.mean_gradient) == ("own", False)


@pytest.mark.usefixtures("train")
def test_agents_of_format_1_keep_their_duals(stored):
    path = stored("version-1/half")

    def duals():
        agents = Checkpoint.read(RunFolder(path)).agents
        return np.array([agents[it]["state"]["algorithm"]["dual"] for it in sorted(agents)])

    before = duals()
    (last,) = fednpg.resume(path, iterations=5, progress=False).metrics[4:]
    assert [agent for agent in range(4) if (duals() != before)[agent].any()] == list(last.agents)
    fednpg.resume(path, iterations=12, progress=False)
    assert np.abs(duals().sum(axis=0)).max() < 1e-4 * np.abs(before).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_a_served_run_resumes_with_its_metrics_whole(stored, spawn, tmp_path, name):
    deployment, path = Deployment(tmp_path, spawn, ["north", "south"]), stored(name)
    before = logged(path)
    place = ["--listen", deployment.address, "--certs", deployment.certs / "server"]
    server = spawn("resume", path, "--iterations=8", *place)
    sites = [deployment.join(site, env="CartPole-v1") for site in ("north", "south")]
    assert [process.wait(120) for process in (server, *sites)] == [0, 0, 0]
    assert logged(path)[:4] == before
    assert [(it.iteration, it.agents) for it in logged(path)] == [(k, (0, 1)) for k in range(1, 9)]


@pytest.mark.slow
def test_a_sites_folder_goes_on_with_its_run_and_keeps_its_personal_part(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn, ["north", "south"])
    served, site = (
        shutil.copytree(STORED / "version-3" / name, tmp_path / f"stored-{name}")
        for name in ("served", "site")
    )
    before = logged(site)
    place = ["--listen", deployment.address, "--certs", deployment.certs / "server"]
    processes = [
        spawn("resume", served, "--iterations=5", *place),
        deployment.join("north", "--out", site, env="CartPole-v1"),
        deployment.join("south", env="CartPole-v1"),
    ]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert logged(site)[:-1] == before

    def personal_part(site, served):
        return fednpg.load(site).parameters - fednpg.load(served).parameters

    kept = personal_part(STORED / "version-3/site", STORED / "version-3/served")
    assert kept.any()
    # A code takes no step in its first batch, for lack of evidence.
    np.testing.assert_allclose(personal_part(site, served), kept, atol=1e-6)
