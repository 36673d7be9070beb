"""`--replay` over real connections."""

import time

import numpy as np
import pytest
from deployments import Deployment
from toys import Target, error_on_target

import fednpg
from fednpg.storage.tensors import load_tree

pytestmark = pytest.mark.slow

REPLAY = {"replay": True, "steps": 64, "replay_updates": 16, "critic_hidden": (32, 32)}


def steps_kept(folder):
    saved, _ = load_tree(next(folder.rglob("critic.safetensors")), "replay critic")
    return saved["buffer"]["level"]["transitions"]


def test_a_site_still_has_its_steps_after_a_restart(tmp_path):
    deployment = Deployment(tmp_path)

    def join_both():
        return [deployment.joining(name, out=tmp_path / name) for name in "ab"]

    server = deployment.serving(iterations=20, own_pace=False, **REPLAY)
    assert all(it.result(120) for it in (*join_both(), server))
    assert steps_kept(tmp_path / "a") == 20 * 64

    resumed = deployment.resuming(iterations=25)
    assert all(it.result(120) for it in (*join_both(), resumed))
    assert steps_kept(tmp_path / "a") == 25 * 64
    assert error_on_target(resumed.result().policy) < 0.1


def test_a_program_in_connect_learns_beside_a_site_that_brings_a_table(tmp_path):
    random = np.random.default_rng(0)
    x, actions = random.uniform(-1, 1, (2, 500))
    rows = np.column_stack([x, np.full(500, 7.0), actions, -((actions - 0.5 * x) ** 2)])
    np.savetxt(tmp_path / "logs.csv", rows, delimiter=",", header="x,seven,u,paid", comments="")
    logs = {"demos": tmp_path / "logs.csv"}
    logs["columns"] = {"observations": ["x", "seven"], "actions": ["u"], "rewards": ["paid"]}

    deployment, plant = Deployment(tmp_path), Target()
    server = deployment.serving(iterations=40, **REPLAY)
    other = deployment.joining("a", **logs)
    spaces = plant.observation_space, plant.action_space
    with fednpg.connect(
        deployment.address, *spaces, certs=deployment.certs / "b", min_sites=2, **logs
    ) as site:
        seen, _ = plant.reset(seed=0)
        while site.running:
            seen, reward, *_ = plant.step(site.act(seen))
            site.observe(reward, seen, False, False)
            time.sleep(0.001)
    assert error_on_target(server.result(60).policy) < 0.12
    assert other.result(60)
