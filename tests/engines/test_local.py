"""The local engine, and how a run's seed reaches the environments in its workers."""

import random

import numpy as np
import pytest
from checks import outcome
from toys import SMALL, Target

import fednpg
from fednpg.presets import resolve
from fednpg.runs.fingerprint import source_digest


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
@pytest.mark.slow
def test_a_seed_gives_one_result_on_any_number_of_workers(train_on_workers, algo):
    settings = {"algo": algo, "agents": 4, "participation": 0.75, "hidden": (64, 64)}
    one, two = (train_on_workers("Hopper-v5", workers=count, **settings) for count in (1, 2))
    assert outcome(one.path) == outcome(two.path)
    assert (two.path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_another_seed_gives_another_policy(train):
    assert (train(seed=0).policy.parameters != train(seed=1).policy.parameters).all()


@pytest.mark.slow
def test_draws_from_the_global_generators_follow_the_seed_on_any_number_of_workers(
    train_on_workers,
):
    one = train_on_workers("toys:Global-v0", agents=3, workers=1, iterations=6)
    two = train_on_workers("toys:Global-v0", agents=3, workers=2, iterations=3)
    fednpg.resume(two.path, iterations=6, workers=1, progress=False)
    assert outcome(one.path) == outcome(two.path)


class Secretive(Target):
    """It notes what it drew as it was made, and the first seed that it was given."""

    def __init__(self, diary):
        super().__init__()
        self.diary = diary
        self.draws = [np.random.random(), random.random()]

    def reset(self, *, seed=None, options=None):
        if self._np_random is None:
            with open(self.diary, "a") as file:
                print(*self.draws, seed, file=file)
        return super().reset(seed=seed)


@pytest.mark.parametrize("epsilon", [None, 1])
def test_under_epsilon_a_resume_makes_and_seeds_no_environment_as_before(train, tmp_path, epsilon):
    diary = tmp_path / "diary.txt"
    settings = {"epsilon": epsilon, "episodes": 2, "envs": 2, "env_args": {"diary": str(diary)}}
    path = train(Secretive, iterations=1, **settings).path
    first = set(diary.read_text().split())
    diary.unlink()
    fednpg.resume(path, env=Secretive, iterations=2, progress=False)
    again = set(diary.read_text().split())
    assert len(again) == 12
    assert first.isdisjoint(again) == bool(epsilon)


def test_the_digest_of_an_algorithm_is_of_its_own_file_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    own = (
        "import digested_aid\nfrom momentum import Momentum\nclass Own(Momentum):\n    rate = {}\n"
    )

    def digest(rate, aid):
        (tmp_path / "digested.py").write_text(own.format(rate))
        (tmp_path / "digested_aid.py").write_text(f"VALUE = {aid}")
        return source_digest(resolve({"algo": "digested:Own"}))

    assert digest(1, aid=1) == digest("1  # a comment", aid=2) != digest(2, aid=2)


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
