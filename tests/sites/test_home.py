"""What a site takes home, and a site that is a program with its own loop."""

import errno
import shutil
import signal
import time
from pathlib import Path

import pytest
from brought import Linear, Mixed
from checks import logged, wait_until, weights
from deployments import Deployment, free_port, in_thread
from toys import Target, error_on_target

import fednpg
from fednpg import AgentError, InputError
from fednpg.storage.files import appending

pytestmark = pytest.mark.slow

SPACES = Target.observation_space, Target.action_space


def test_a_site_keeps_the_final_policy_and_its_own_metrics(command, tmp_path, caplog):
    deployment = Deployment(tmp_path)
    server = deployment.serving(iterations=5, info="distance")
    ours = {"out": tmp_path / "home", "env_args": {"length": 8}, "info": "distance"}
    sites = [
        deployment.joining("a", "toys:Scored-v0", **ours),
        deployment.joining("b", "toys:Scored-v0", env_args={"offset": 1000}),
    ]
    assert all(it.result(120) for it in (*sites, server))
    assert "withholds" in caplog.text
    assert weights(fednpg.load(tmp_path / "home")) == weights(fednpg.load(deployment.run))
    own = logged(tmp_path / "home")
    assert [(it.iteration, it.episodes, it.env_steps) for it in own] == [
        (k, 8, 64 * k) for k in range(1, 6)
    ]
    # The other site did not allow it, so the server's mean would be this site's.
    assert all("distance" in it.info for it in own)
    assert not any("distance" in it.info for it in logged(deployment.run))
    assert fednpg.evaluate(tmp_path / "home").lengths == (8,) * 10
    tune = "train", "toys:Target-v0", "--init-policy=home", "--agents=1", "--iterations=1"
    for line in (("export", "home", "--onnx=a.onnx"), tune, ("report", "home", "--out=report")):
        assert command(*line)[0] == 0
    assert "is a site's folder" in command("resume", "home")[2]


def test_its_folder_is_current_after_ctrl_c_or_a_lost_server_and_is_carried_on(spawn, tmp_path):
    deployment, home = Deployment(tmp_path, spawn), tmp_path / "home"
    server = deployment.serve("--iterations=1000000")
    deployment.joining("b", patience=1)
    site = deployment.join("a", "--out=home")
    wait_until(lambda: len(logged(home)) > 5)
    site.send_signal(signal.SIGINT)
    assert site.wait(30) == 130
    done = len(logged(deployment.run))
    assert (fednpg.load(home).iterations >= done - 1, (home / "curve.png").exists()) == (True, True)
    site = deployment.join("a", "--out=home", "--patience=1")
    wait_until(lambda: len(logged(home)) > done + 10)
    server.kill()
    assert site.wait(60) == 1
    assert fednpg.load(home).iterations >= len(logged(deployment.run)) - 1
    assert "already holds a run" in str(deployment.joining("c", out=deployment.run).exception(60))


def alone(deployment, **options):
    return deployment.joining("a", min_sites=1, **options)


def resumed(deployment, iterations):
    return deployment.resuming(iterations=iterations)


def contents(folder):
    """What a site has learned and logged. Its status is only that of its latest process."""
    files = [it for it in folder.iterdir() if it.suffix not in ("", ".png")]
    return {it.name: it.read_bytes() for it in files if it.name != "status.json"}


@pytest.mark.parametrize("has_id", [True, False], ids=["with an id", "with none"])
def test_a_sites_folder_goes_on_with_its_own_run_and_with_no_other(tmp_path, has_id):
    deployment, home = Deployment(tmp_path), tmp_path / "home"
    server = deployment.serving(agents=1, iterations=3)
    assert alone(deployment, out=home).result(120)
    assert server.result(60)
    if not has_id:  # as in format 2
        for folder in (home, deployment.run):
            (folder / "federation-id.txt").unlink()
    before = contents(home)

    server = deployment.serving(agents=1, iterations=3, out=tmp_path / "other")
    assert "from another run" in str(alone(deployment, out=home).exception(120))
    if has_id:
        place = {"certs": deployment.certs / "a", "out": home, "min_sites": 1}
        plant = fednpg.connect(deployment.address, *SPACES, **place)
        with pytest.raises(InputError, match="from another run"), plant:
            run_plant(plant, until=lambda: False)
    assert alone(deployment).result(120)
    assert (bool(server.result(60)), contents(home)) == (True, before)

    for iterations in (5, 6):
        server = resumed(deployment, iterations)
        assert len(alone(deployment, out=home).result(120).metrics) == iterations
        assert weights(server.result(60).policy) == weights(fednpg.load(home))
    assert [contents(it) for it in home.glob("earlier-*")] == ([] if has_id else [before])


def test_a_site_that_outlives_its_server_keeps_its_folder_from_the_next_run(spawn, tmp_path):
    deployment, home = Deployment(tmp_path, spawn), tmp_path / "home"
    server = deployment.serve("--agents=1", "--iterations=1000000")
    site = alone(deployment, out=home)
    wait_until(lambda: len(logged(deployment.run)) > 5)
    server.kill()
    server.wait()
    shutil.rmtree(deployment.run)
    server = deployment.serving(agents=1, iterations=1)
    assert "from another run" in str(site.exception(120))
    assert fednpg.load(home).iterations >= 5
    assert alone(deployment).result(120)
    assert server.result(60)


def run_plant(site, until, pause=0.0002):
    plant = Target()
    observation, _ = plant.reset()
    while site.running and not until():
        observation, reward, terminated, truncated, _ = plant.step(site.act(observation))
        site.observe(reward, observation, terminated, truncated)
        if terminated:
            observation, _ = plant.reset()
        time.sleep(pause)


@pytest.mark.parametrize("batch", [{"steps": 128}, {"episodes": 20}])
def test_a_program_with_its_own_loop_learns_and_ends_with_the_run(tmp_path, batch):
    deployment = Deployment(tmp_path)
    server = deployment.serving(agents=1, iterations=25, gamma=0, **batch)
    place = {"certs": deployment.certs / "a", "out": tmp_path / "home", "min_sites": 1}
    with fednpg.connect(deployment.address, *SPACES, **place) as site:
        run_plant(site, until=lambda: False)
    assert server.result(30)
    digests = {
        weights(it) for it in (site.policy, *map(fednpg.load, (place["out"], deployment.run)))
    }
    assert (len(digests), error_on_target(site.policy) < 0.08) == (1, True)


def test_it_acts_within_its_masks_with_a_network_of_its_own(tmp_path):
    deployment, env = Deployment(tmp_path), Mixed()
    server = deployment.serving(agents=1, iterations=2, network=Linear)
    own = {"certs": deployment.certs / "a", "min_sites": 1, "network": Linear, "action_masks": True}
    observation, _ = env.reset(seed=0)
    with fednpg.connect(deployment.address, env.observation_space, env.action_space, **own) as site:
        while site.running:
            observation, reward, *_ = env.step(site.act(observation, env.action_masks()))
            site.observe(reward, observation, False, False)
    assert server.result(60)
    assert fednpg.load(deployment.run, network=Linear).spaces.masked


def test_it_keeps_acting_while_the_server_is_away_and_learns_when_that_is_back(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--agents=1", "--iterations=1000000", "--checkpoint-every=1")
    with fednpg.connect(
        deployment.address, *SPACES, certs=deployment.certs / "a", min_sites=1
    ) as site:
        run_plant(site, until=lambda: len(logged(deployment.run)) > 2)
        server.kill()
        server.wait()
        steps, done = iter(range(2000)), len(logged(deployment.run))
        run_plant(site, until=lambda: next(steps, None) is None)
        spawn("resume", deployment.run)
        run_plant(site, until=lambda: site.policy.iterations > done + 2, pause=0.001)
        assert site.running


def test_a_first_policy_needs_no_server_and_a_connection_serves_one_block(train, tmp_path):
    place = {"certs": Deployment(tmp_path).certs / "a", "init_policy": train().path, "patience": 1}
    nowhere = fednpg.connect(f"127.0.0.1:{free_port()}", *SPACES, **place)
    with pytest.raises(AgentError, match="no server"), nowhere as site:
        run_plant(site, until=lambda: False)
    with pytest.raises(InputError, match="serves one `with` block"), nowhere:
        pass


def test_a_block_says_what_it_waits_for_and_raises_a_refusal(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fednpg.sites.connecting._QUIET_SECONDS", 0.1)
    deployment = Deployment(tmp_path)
    server = deployment.serving(iterations=1)
    plant = fednpg.connect(deployment.address, *SPACES, certs=deployment.certs / "a", min_sites=3)
    entering = in_thread(plant.__enter__)
    wait_until(lambda: "once enough sites have joined" in caplog.text)
    other = deployment.joining("b")
    assert "--min-sites of 3" in str(entering.exception(120))
    assert all(it.result(120) for it in (deployment.joining("c"), other, server))


@pytest.mark.parametrize("full", ["metrics.jsonl", "policy.safetensors"])
def test_on_a_full_disk_the_error_names_the_file_and_only_what_is_there_counts_as_saved(
    tmp_path, monkeypatch, full
):
    deployment, home, ended = Deployment(tmp_path), tmp_path / "home", []
    touch = Path.touch

    def touched(path, *arguments, **options):
        if path.parent == home and full in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        touch(path, *arguments, **options)

    monkeypatch.setattr(Path, "touch", touched)
    monkeypatch.setattr(
        "fednpg.runs.folder.appending",
        lambda path: appending(Path("/dev/full") if path == home / full else path),
    )
    server = deployment.serving(agents=1, iterations=3)
    site = deployment.joining("a", min_sites=1, out=home, ended=ended.append)
    assert str(site.exception(120)).endswith(f"No space left on device: '{home / full}'")
    assert ended[0].saved == ["policy.safetensors"] * (full == "metrics.jsonl")
    deployment.joining("b", min_sites=1)
    assert server.result(120)
