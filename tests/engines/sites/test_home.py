"""What a site takes home, and a site that is a program with its own loop."""

import signal
import time

import pytest
from brought import Linear, Mixed
from checks import logged, wait_until, weights
from deployments import Deployment, free_port
from toys import Target, error_on_target

import fednpg
from fednpg import AgentError, InputError

pytestmark = pytest.mark.slow

SPACES = Target.observation_space, Target.action_space


def test_a_site_keeps_the_final_policy_and_its_own_metrics(spawn, command, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--iterations=5", "--info=distance")
    scored = {"env": "toys:Scored-v0"}
    sites = [
        deployment.join("a", "--out=home", "--env-arg=length=8", "--info=distance", **scored),
        deployment.join("b", "--env-arg=offset=1000", **scored),
    ]
    assert [process.wait(120) for process in (server, *sites)] == [0, 0, 0]
    assert weights(fednpg.load(tmp_path / "home")) == weights(fednpg.load(deployment.run))
    own = logged(tmp_path / "home")
    assert [(it.iteration, it.episodes, it.env_steps) for it in own] == [
        (k, 8, 64 * k) for k in range(1, 6)
    ]
    # The other site did not allow it, so the server's mean is this site's.
    for ours, served in zip(own, logged(deployment.run), strict=True):
        assert served.info["distance"] == pytest.approx(ours.info["distance"])
    assert "withholds" in sites[1].log.read_text()
    assert fednpg.evaluate(tmp_path / "home").lengths == (8,) * 10
    tune = "train", "toys:Target-v0", "--init-policy=home", "--agents=1", "--iterations=1"
    for line in (("export", "home", "--onnx=a.onnx"), tune, ("report", "home", "--out=report")):
        assert command(*line)[0] == 0
    assert "is a site's folder" in command("resume", "home")[2]


def test_its_folder_is_current_after_ctrl_c_or_a_lost_server_and_is_carried_on(spawn, tmp_path):
    deployment, home = Deployment(tmp_path, spawn), tmp_path / "home"
    server = deployment.serve("--iterations=1000000")
    deployment.join("b")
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
    assert deployment.join("c", "--out", deployment.run).wait(60) == 2


def run_plant(site, until, pause=0.0002):
    plant = Target()
    observation, _ = plant.reset()
    while site.running and not until():
        observation, reward, terminated, truncated, _ = plant.step(site.act(observation))
        site.observe(reward, observation, terminated, truncated)
        if terminated:
            observation, _ = plant.reset()
        time.sleep(pause)


@pytest.mark.parametrize("batch", ["--steps=128", "--episodes=20"])
def test_a_program_with_its_own_loop_learns_and_ends_with_the_run(spawn, tmp_path, batch):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--agents=1", "--iterations=25", "--gamma=0", batch)
    place = {"certs": deployment.certs / "a", "out": tmp_path / "home", "min_sites": 1}
    with fednpg.connect(deployment.address, *SPACES, **place) as site:
        run_plant(site, until=lambda: False)
    assert server.wait(30) == 0
    digests = {
        weights(it) for it in (site.policy, *map(fednpg.load, (place["out"], deployment.run)))
    }
    assert (len(digests), error_on_target(site.policy) < 0.08) == (1, True)


def test_it_acts_within_its_masks_with_a_network_of_its_own(spawn, tmp_path):
    deployment, env = Deployment(tmp_path, spawn, "a"), Mixed()
    server = deployment.serve("--agents=1", "--iterations=2", "--network=brought:Linear")
    own = {"certs": deployment.certs / "a", "min_sites": 1, "network": Linear, "action_masks": True}
    observation, _ = env.reset(seed=0)
    with fednpg.connect(deployment.address, env.observation_space, env.action_space, **own) as site:
        while site.running:
            observation, reward, *_ = env.step(site.act(observation, env.action_masks()))
            site.observe(reward, observation, False, False)
    assert server.wait(60) == 0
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


def test_a_refusal_is_raised_and_a_first_policy_needs_no_server(spawn, train, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    deployment.serve("--agents=1")
    place = {"certs": deployment.certs / "a"}
    with (
        pytest.raises(InputError, match="--min-sites of 2"),
        fednpg.connect(deployment.address, *SPACES, **place),
    ):
        pass
    place |= {"init_policy": train().path, "patience": 1}
    nowhere = fednpg.connect(f"127.0.0.1:{free_port()}", *SPACES, **place)
    with pytest.raises(AgentError, match="no server"), nowhere as site:
        run_plant(site, until=lambda: False)
