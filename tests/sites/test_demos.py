"""Sites that bring logs, over real connections."""

import time

import numpy as np
import pytest
from checks import logged, wait_until
from deployments import Deployment
from toys import Target, error_on_target

import fednpg
from fednpg import InputError

pytestmark = pytest.mark.slow

X = np.linspace(-1, 1, 200)
LOGS = np.column_stack([X, np.full_like(X, 7.0)]), 0.8 * X


@pytest.mark.parametrize("demos", [None, lambda seen: 0.8 * seen[:1]], ids=["none", "controller"])
def test_a_plant_never_acts_on_a_random_policy(tmp_path, demos):
    deployment, plant = Deployment(tmp_path), Target()
    server = deployment.serving(agents=3, iterations=3)
    others = [deployment.joining(name, demos=LOGS) for name in "ab"]
    spaces, pairs = (plant.observation_space, plant.action_space), []
    with fednpg.connect(
        deployment.address, *spaces, certs=deployment.certs / "c", demos=demos, min_sites=2
    ) as site:
        seen, _ = plant.reset(seed=0)
        while site.running:
            action = site.act(seen)
            pairs.append((0.8 * seen[0], action[0]))
            seen, reward, *_ = plant.step(action)
            site.observe(reward, seen, False, False)
            time.sleep(0.002 * (demos is None or len(pairs) > 4096))
    misses = np.abs(np.subtract(*np.transpose(pairs)))
    assert (misses[0] == 0) == bool(demos)
    assert 0 < misses[misses > 0].mean() < 0.2  # a random policy's is over 0.5
    assert error_on_target(server.result(60).policy, 0.8) < 0.03
    assert all(it.result(60) for it in others)


def test_too_few_sites_with_logs_are_told_so_and_one_may_consent(tmp_path, caplog):
    deployment = Deployment(tmp_path)
    server = deployment.serving()
    for party in (deployment.joining("a", demos=LOGS), deployment.joining("b"), server):
        assert "consent with --min-sites 1" in str(party.exception(120))
    with pytest.raises(InputError, match="repeat fednpg serve"):
        fednpg.resume(deployment.run)

    server = deployment.serving(agents=3, min_agents=2, iterations=10**6, callback=lambda _: going)
    going = True
    deployment.joining("a", demos=LOGS, min_sites=1), deployment.joining("b")
    wait_until(lambda: server.done() or logged(deployment.run))
    assert error_on_target(fednpg.load(deployment.run / "start.safetensors"), 0.8) < 0.03
    assert "not used" not in caplog.text
    late = deployment.joining("c", demos=LOGS)
    wait_until(lambda: "this site's demos are not used" in caplog.text)
    going = False
    assert all(it.result(60) for it in (server, late))


def test_a_site_keeps_its_logs_from_a_private_run_and_from_too_small_a_sum(tmp_path):
    deployment = Deployment(tmp_path)
    server = deployment.serving(agents=1, epsilon=10, episodes=4, iterations=1)
    with pytest.raises(InputError, match="--min-steps"):
        deployment.joining("a", demos=tuple(it[:10] for it in LOGS)).result(60)
    with pytest.raises(InputError, match="cannot cover logs"):
        deployment.joining("a", demos=LOGS, min_sites=1).result(60)
    assert deployment.joining("b", min_sites=1).result(60)
    assert server.result(60)
