"""A real Ray cluster of two nodes on this machine."""

import os
import shutil
import socket
from itertools import groupby

import numpy as np
import pytest
from checks import outcome
from toys import error_on_target

import fednpg
from fednpg import InputError
from fednpg.runs.checkpoint import Checkpoint
from fednpg.runs.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.ray]


@pytest.fixture(scope="module", autouse=True)
def _only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray probes other hosts when it starts; run this under tests/loopback-only")


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100e6)
    cluster.second = cluster.add_node(num_cpus=1, object_store_memory=100e6)
    yield cluster
    cluster.shutdown()


def test_with_no_address_it_starts_a_cluster_of_its_own(train):
    assert outcome(train(engine="ray", workers=2).path) == outcome(train().path)


def test_a_cluster_of_its_own_that_is_not_on_loopback_is_stopped(train, monkeypatch):
    import ray

    calls = []
    monkeypatch.setattr(ray, "init", lambda *_, **__: calls.append("init"))
    monkeypatch.setattr(ray, "shutdown", lambda: calls.append("shutdown"))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with pytest.raises(InputError, match=r"on 192\.0\.2\.1 and not on loopback"):
        train(engine="ray")
    assert calls == ["init", "shutdown"]
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_a_cluster_that_is_down_is_named(train):
    with pytest.raises(InputError, match=r"cannot join a Ray cluster at 127\.0\.0\.1:9"):
        train(engine="ray", ray_address="127.0.0.1:9")


def test_a_run_whose_head_has_gone_resumes_on_another_cluster_or_locally(
    train, cluster, monkeypatch, caplog
):
    from ray.cluster_utils import Cluster

    gone = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        path = train(engine="ray", ray_address=gone.address).path
    finally:
        gone.shutdown()
    whole = outcome(train(iterations=6).path)
    ways = {"local": {}, "flag": {"ray_address": cluster.address}, "variable": {}}
    for name, flags in ways.items():
        if name == "variable":
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        copy = shutil.copytree(path, path.with_name(name))
        run = fednpg.resume(copy, iterations=6, progress=False, **flags)
        assert (run.settings.engine == "local") == (name == "local")
        assert outcome(copy) == whole
    assert caplog.text.count("goes on in local processes") == 1


@pytest.mark.parametrize("algo", ["fednpg-admm", "momentum:Momentum"])
def test_it_gives_the_local_engines_run(train, cluster, algo):
    # Wide enough that a broadcast goes through the object store.
    settings = {"algo": algo, "agents": 4, "participation": 0.75, "hidden": (32, 32)}
    remote = train(engine="ray", ray_address=cluster.address, **settings)
    assert outcome(remote.path) == outcome(train(**settings).path)


def test_it_gives_the_local_run_with_many_environments(train, cluster):
    env = "lockstep_toys:JaxWalk"
    remote = train(env, envs=4, engine="ray", ray_address=cluster.address)
    assert outcome(remote.path) == outcome(train(env, envs=4).path)


def test_it_outlives_a_node_and_takes_its_agents_back(train, cluster, caplog):
    counts = []

    def meddle(metrics):
        counts.append(len(metrics.agents))
        if metrics.iteration == 5:
            cluster.remove_node(cluster.second, allow_graceful=False)
        if counts[-1] == 2 and counts.count(2) == 10:  # a worker outlives its node by a moment
            cluster.second = cluster.add_node(num_cpus=1, object_store_memory=100e6)
        has_recovered = 2 in counts and set(counts[-10:]) == {4}
        return len(counts) < 80 or not has_recovered

    settings = {"agents": 4, "gamma": 0, "iterations": 5000}
    run = train(engine="ray", ray_address=cluster.address, callback=meddle, **settings)
    assert run.stopped_by == "callback"
    assert counts[:5] == [4] * 5
    assert [count for count, _ in groupby(counts)] == [4, 2, 4]
    assert "died; they start afresh" in caplog.text
    assert error_on_target(run.policy) < 0.1
    agents = Checkpoint.read(RunFolder(run.path)).agents
    duals = np.array([agent["state"]["algorithm"]["dual"] for agent in agents.values()])
    assert np.abs(duals.sum(axis=0)).max() < 1e-4 * np.abs(duals).max()


def test_the_workers_fit_what_is_free(train, cluster, caplog):
    assert len(train(engine="ray", ray_address=cluster.address, agents=3, workers=3).metrics) == 4
    assert "only 2 workers of 1 CPU fit" in caplog.text


def test_a_gpu_that_this_machine_lacks_is_named(train):
    with pytest.raises(InputError, match="reserves 1 CPU and 99 GPU, and this machine has less"):
        train(engine="ray", ray_gpus=99)


def test_a_node_that_lacks_a_module_is_named(train, cluster, monkeypatch):
    class Lacking:
        def __init__(self, paths):
            import fednpg_on_this_node  # noqa: F401

        def run(self, *_):
            pass

    monkeypatch.setattr("fednpg.engines.ray_cluster._Actor", Lacking)
    with pytest.raises(fednpg.AgentError, match="could not start: ModuleNotFoundError: No module"):
        train(engine="ray", ray_address=cluster.address)


def test_versions_that_differ_are_named(train, cluster, monkeypatch):
    monkeypatch.setattr("ray.__version__", "1.0.0")
    with pytest.raises(InputError, match=r"cannot join a Ray cluster .*Version mismatch"):
        train(engine="ray", ray_address=cluster.address)


def test_a_worker_that_ray_kills_for_memory_counts_as_lost(train, cluster, monkeypatch, caplog):
    import ray

    get = ray.get
    due = []

    def short_of_memory(*arguments, **options):
        if due and due.pop():
            raise ray.exceptions.OutOfMemoryError("the node is low on memory")
        return get(*arguments, **options)

    monkeypatch.setattr(ray, "get", short_of_memory)
    settings = {"iterations": 30, "callback": lambda metrics: due.append(metrics.iteration == 2)}
    run = train(engine="ray", ray_address=cluster.address, **settings)
    assert len(run.metrics[2].agents) == 1
    assert len(run.metrics[-1].agents) == 2
    assert "died" in caplog.text
