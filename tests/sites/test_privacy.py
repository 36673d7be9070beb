"""What a server that follows the protocol, but is curious, can find out about a site."""

import json

import gymnasium as gym
import numpy as np
import pytest
from deployments import CONSENT, Deployment
from toys import Target

import fednpg
from fednpg.collectors.base import Behaviour
from fednpg.collectors.choice import single_collector
from fednpg.engines.grpc.engine import SitesEngine
from fednpg.federation.server import Server
from fednpg.federation.spec import Spec
from fednpg.presets import resolve

pytestmark = pytest.mark.slow

GRAVITY = 7.31
SETTLED = {"gamma": 0.99, "gae_lambda": 0.9, "log_std": -0.5, "delta": 0.05, "critic": "own"}
SETTINGS = resolve({"agents": 1, "seed": 5} | SETTLED)


def first_report(deployment, *flags):
    """Be the server for one iteration of a pendulum whose gravity is its owner's secret."""
    place = deployment.address, deployment.certs / "server", deployment.certs / "sites.json"
    private = [f"--env-arg=g={GRAVITY}", "--env-arg=diary=steps.txt", "--min-sites=1"]
    with SitesEngine(SETTINGS, *place) as engine:
        deployment.join("a", *private, *flags, env="toys:Watched-v0")
        spec = Spec(SETTINGS.learning, engine.open(None)[0].spaces)
        engine.start(spec, {})
        return spec, Server(SETTINGS, spec, engine).iterate()


def replay(spec, gravity):
    """The site's batch, if it had this gravity and drew from the run's seed."""
    sampler, shared = (
        single_collector(gym.make("Pendulum-v1", g=gravity), SETTINGS.seed, 0),
        spec.states.initial,
    )
    return sampler.collect(Behaviour(spec.network, shared.parameters, shared.normaliser), 512, 1)


def steps_rebuilt(batch, truth):
    following = np.roll(batch.observations, -1, axis=0)
    following[batch.truncations] = batch.final_observations
    return int(np.isclose(following, truth, atol=1e-3).all(axis=1).sum())


@pytest.mark.parametrize("flags", [[f"--seed={SETTINGS.seed}"], []], ids=["seeded", "defaults"])
def test_it_can_replay_a_site_only_if_the_site_has_the_runs_seed(spawn, tmp_path, flags):
    spec, report = first_report(Deployment(tmp_path, spawn, "a"), *flags)
    truth = np.loadtxt(tmp_path / "steps.txt")
    batches = {gravity: replay(spec, gravity) for gravity in np.arange(650, 850) / 100}
    misfits = {g: abs(it.returns.mean() - report.mean_return) for g, it in batches.items()}
    guess = min(misfits, key=misfits.get)
    if flags:
        assert (guess, steps_rebuilt(batches[guess], truth)) == (GRAVITY, 512)
    else:  # no guess replays it, not even the right one
        assert max(steps_rebuilt(batch, truth) for batch in batches.values()) < 5


def test_a_site_refuses_before_it_takes_a_step_and_the_server_knows_why(tmp_path, caplog):
    deployment = Deployment(tmp_path)
    server = deployment.serving(agents=1, steps=2, iterations=2)
    site = deployment.joining("a", log=tmp_path / "sent.jsonl", min_sites=1)
    assert "batches of 2 steps, under this site's --min-steps of 64" in str(site.exception(60))
    assert "Counts" not in (tmp_path / "sent.jsonl").read_text()
    assert "will leave: the server asks for batches of 2 steps" in caplog.text
    assert all(it.result(120) for it in (deployment.joining("b", min_steps=2, min_sites=1), server))


def test_a_site_says_that_its_environment_fixes_its_own_seed(tmp_path, caplog):
    class Fixed(Target):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=1)

    assert "no server" in str(Deployment(tmp_path).joining("a", Fixed, patience=0).exception(60))
    assert "fixes a seed of its own" in caplog.text


def test_under_epsilon_neither_a_sites_seed_nor_its_steps_show(tmp_path):
    deployment, played = Deployment(tmp_path), []

    class SeededOnce(Target):
        def reset(self, *, seed=None, options=None):
            if self._np_random is None:
                self.first_seed = seed
                return super().reset(seed=seed)
            return super().reset()

        def step(self, action):
            played.append(self.first_seed)
            return super().step(action)

    for length in (3, 7):
        place = tmp_path / f"run{length}"
        server = deployment.serving(agents=1, epsilon=1, episodes=2, iterations=2, out=place)
        ours = {"seed": 0, "min_sites": 1, "env_args": {"length": length}}
        deployment.joining("a", SeededOnce, out=tmp_path / str(length), **ours).result(120)
        assert server.result(60)
    assert len(set(played)) == 2
    assert fednpg.load(tmp_path / "3").samples == fednpg.load(tmp_path / "7").samples


def test_a_site_relies_on_all_of_a_sum_only_if_it_says_so(tmp_path):
    deployment = Deployment(tmp_path)
    server = deployment.serving(epsilon=1, honest=2, episodes=2, iterations=2)
    wary = deployment.joining("c", max_epsilon=1)
    first = deployment.joining("a", honest=2, out=tmp_path / "home")
    assert "relies on all but one of 2" in str(wary.exception(60))
    assert all(it.result(120) for it in (deployment.joining("b", honest=2), first, server))
    assumed = " ".join(json.loads((tmp_path / "home/privacy.json").read_text())["assumptions"])
    assert all(it in assumed for it in ("2 agents", "the protocol", "same settings", "false site"))


def test_under_epsilon_a_replys_time_tells_nothing_or_the_site_leaves(tmp_path):
    deployment = Deployment(tmp_path)
    server = deployment.serving(agents=1, epsilon=1, episodes=2, iterations=2)
    slow = deployment.joining("a", min_sites=1, reply_after=0.2, env_args={"pause": 0.1})
    assert "--reply-after is 0.2" in str(slow.exception(120))
    sent = deployment.joining("b", min_sites=1).result(120)
    assert sent.messages["Counts"] == 2
    assert server.result(60).metrics[-1].seconds >= 2 * CONSENT["reply_after"]
