"""Real worker processes."""

import signal

import psutil
import pytest
from checks import logged, outcome, wait_until
from in_process import InProcess
from toys import SMALL, SMALL_FLAGS

import fednpg


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
def test_a_seed_gives_one_result_on_any_number_of_workers(train_on_workers, algo):
    settings = {"algo": algo, "agents": 4, "participation": 0.75, "hidden": (64, 64)}
    one, two = (train_on_workers("Hopper-v5", workers=count, **settings) for count in (1, 2))
    assert outcome(one.path) == outcome(two.path)
    assert (two.path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_another_seed_gives_another_policy(train):
    assert (train(seed=0).policy.parameters != train(seed=1).policy.parameters).all()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "RuntimeError: the motor burnt out .*toys.py"),
        ("nan", "observation with NaN or infinity"),
        ("infinity", "reward with NaN or infinity"),
        ("hang", "no reply within the timeout of 5 s"),
        ("kill", "was killed"),
        ("exit", "exited with code 3"),
    ],
)
def test_a_failing_environment_is_named_and_the_checkpoint_stays_good(
    train_on_workers, tmp_path, monkeypatch, fault, cause
):
    arguments, path = [{}, {"fault": fault, "at": 2 * 64 + 7}], tmp_path / "run"
    settings = {"timeout": 5 if fault == "hang" else 60, "checkpoint_every": 2, "workers": 1}
    with pytest.raises(fednpg.AgentError, match=f"agent 1: .*{cause}"):
        train_on_workers("toys:Faulty-v0", agent_env_args=arguments, out=path, **settings)
    assert not psutil.Process().children()
    monkeypatch.setattr("fednpg.runs.training.LocalEngine", InProcess)
    assert len(fednpg.resume(path, iterations=2, progress=False).metrics) == 2


SCRIPT = f"""
import os
import gymnasium as gym
import threadpoolctl
import fednpg
from toys import Target

class Mine(Target):
    def step(self, action):
        assert {{pool["num_threads"] for pool in threadpoolctl.threadpool_info()}} == {{1}}
        assert os.getppid() == parent
        return super().step(action)

parent = os.getpid()
print("the script starts")
gym.register("Mine-v0", Mine)
gym.register("Named-v0", "__main__:Mine")
envs = ["Mine-v0", "Named-v0", lambda: Mine(slope=0.1)]
run = fednpg.train(envs, workers=2, **{SMALL | {"agents": 3}})
print(run.metrics[-1].agents)
"""


def test_a_script_with_no_main_guard_and_its_own_environments_runs_on_two_workers(
    spawn, monkeypatch
):
    """`python -c` has no file to import again, like a notebook."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name)
    process = spawn(program=("-c", SCRIPT))
    assert process.wait(120) == 0, process.log.read_text()
    assert process.log.read_text().count("the script starts") == 1
    assert "(0, 1, 2)" in process.log.read_text()


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupt_leaves_a_policy_that_loads_and_no_process(spawn, tmp_path, sent, code):
    path = tmp_path / "run"
    flags = ["--iterations=100000", "--workers=2", "--out", path]
    process = spawn("train", "toys:Target-v0", *SMALL_FLAGS, *flags)
    wait_until(lambda: len(logged(path)) > 3)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(sent)
    assert (process.wait(30), len(workers)) == (code, 2)
    wait_until(lambda: not any(it.is_running() and it.status() != "zombie" for it in workers), 10)
    assert "Traceback" not in process.log.read_text()
    assert fednpg.load(path).network.size == 34
