"""3 liars of 10 under --robust, beside the 7 honest agents alone; and --robust with no liar.

A score is the mean of five evaluations over a run's second half, with deterministic actions. All
settings are the defaults. Name the tasks, or none for all:

    python benchmarks/robust.py CartPole-v1 Hopper-v5 Pendulum-v1
"""

import sys
from functools import partial
from statistics import mean
from unittest import mock

from fednpg.engines.processes import prepare_this_process

prepare_this_process()

import gymnasium as gym
import liars
from studies import SEEDS
from tables import listed, merge_table

from fednpg.envs.episodes import Episode, play
from fednpg.federation.spec import Spec
from fednpg.presets import resolve
from fednpg.runs.evaluation import usual_trial
from fednpg.testing.federation import Federation

ITERATIONS = {"CartPole-v1": 30, "Hopper-v5": 120, "Pendulum-v1": 60}
GRAVITIES = (4, 6, 8, 10, 12, 14)


def federation_of(envs, settings):
    """Its parties share one `Spec`, and so the work that it caches, as a worker's agents do."""
    specs = {}

    def shared(learning, spaces):
        return specs.setdefault(None, Spec(learning, spaces))

    with mock.patch("fednpg.testing.federation.Spec", shared):
        return Federation(envs, resolve(settings))


def run(env, envs, lie, episodes, **settings):
    """The score, and who was distrusted at the end."""
    federation, scores = federation_of(envs, settings), []
    with liars.told(lie, (7, 8, 9) if lie else ()):
        for tenth in range(10):
            last = federation.iterate(ITERATIONS[env] // 10)[-1]
            for make in envs if tenth >= 5 else ():
                played = play(usual_trial(federation.server.policy(), episodes), make())
                scores += [it.total for it in played if isinstance(it, Episode)]
    return mean(scores), sorted(last.distrusted)


def row(env, case, envs, lie=None, episodes=3, **settings):
    scores, named = zip(
        *(run(env, envs, lie, episodes, seed=it, **settings) for it in SEEDS), strict=True
    )
    named = " / ".join(" ".join(map(str, it)) or "none" for it in named)
    result = {"return": round(mean(scores)), "seeds": listed(scores), "distrusted": named}
    merge_table("robust", [{"env": env, "case": case} | result], key=("env", "case"))


def measure(env):
    if env == "Pendulum-v1":
        envs = [partial(gym.make, env, g=g) for g in GRAVITIES]
        for case, robust in (("plain", False), ("robust", True)):
            row(env, case, envs, agents=len(envs), steps=1024, delta=0.02, robust=robust)
        return
    envs = [partial(gym.make, env)]
    for lie in liars.LIES:
        row(env, lie.__name__, envs, lie, agents=10, robust=True)
    row(env, "7 honest alone", envs, agents=7)
    for lie in liars.LIES if env == "CartPole-v1" else ():
        row(env, f"{lie.__name__}, without --robust", envs, lie, agents=10)


if __name__ == "__main__":
    for name in sys.argv[1:] or ITERATIONS:
        measure(name)
