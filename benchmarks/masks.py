"""What masks cost, with 8 sites on Hopper. Name the parts, or none for all:

    python benchmarks/masks.py pace masking acting

They are timings, and need an idle machine.
"""

import sys
import time
from contextlib import suppress
from itertools import zip_longest
from statistics import median

import gymnasium as gym
import numpy as np
from commands import free_port, pace, scratch
from tables import listed, write_table

import fednpg
from fednpg.aggregation.base import Exchange, Participants
from fednpg.aggregation.layout import NOTHING
from fednpg.aggregation.pipeline import Aggregation
from fednpg.federation.channel import Reply
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import Census, Report
from fednpg.federation.step_size import Effects
from fednpg.policy.spaces import Spaces
from fednpg.presets import resolve, with_defaults

ENV, SITES, ROUNDS = "Hopper-v5", 8, 3
ALGORITHMS = ("fednpg-admm", "fednpg-lean")


def paces():
    """The sites stay, and a new server takes over from the last for each round."""
    rounds = {(algo, secure): [] for algo in ALGORITHMS for secure in (False, True)}
    with scratch() as place:
        port = free_port()
        for site in place.certify(SITES):
            place.start("join", f"127.0.0.1:{port}", ENV, certs=site, min_sites=1)
        for number, (algo, secure) in enumerate(list(rounds) * ROUNDS):
            history = []

            def stop(metrics, history=history):
                history.append(metrics)
                if len(history) == 33:
                    raise TimeoutError  # a run that finished would send the sites home

            options = {
                "algo": algo,
                "secure": secure,
                "own_pace": False,
                "callback": stop,
                "progress": False,
            }
            with suppress(TimeoutError):
                where = f"127.0.0.1:{port}", place.path / "certs/server"
                fednpg.serve(*where, out=place.path / str(number), **options)
            rounds[algo, secure].append(pace(history))
    rows = [
        {
            "algo": algo,
            "share_of_plain": round(median(rounds[algo, True]) / median(rounds[algo, False]), 2),
            "masked_rounds": listed(rounds[algo, True]),
            "plain_rounds": listed(rounds[algo, False]),
        }
        for algo in ALGORITHMS
    ]
    write_table("masks-pace", rows)


def masking_row(algo, sites=64):
    """One site masks terms of every size that an iteration has, with the normaliser's moments."""
    env, random = gym.make(ENV), np.random.default_rng(0)
    spaces = Spaces(env.observation_space, env.action_space)
    settings = with_defaults(resolve({"algo": algo, "agents": sites}), 0.995, spaces, served=True)
    spec = Spec(settings.learning, spaces)
    ours, *others = (Aggregation(spec.learning, agent) for agent in range(sites))
    ours.keys.add_peers(list(enumerate(it.keys.new_key() for it in [ours, *others])))
    shared, riding = (
        spec.states.initial,
        [it.uplink for it in spec.critic.steps(1)] if spec.critic else [],
    )
    asked = [Census.layout(spec), Report.layout(spec, shared), spec.algorithm.uplink(8)]
    asked += [spec.vector] * (algo == "fednpg-admm") + [Effects.layout(ladder=True)]
    layouts = [Reply.layout(*it) for it in zip_longest(asked, riding, fillvalue=NOTHING)]
    terms = [it.build(*(random.normal(size=slot.length) for slot in it.slots)) for it in layouts]
    times = []
    for attempt in range(30):
        began = time.perf_counter()
        ours.keys.begin(Participants(attempt, 2, range(sites)).pack(), b"")
        for at, (term, layout) in enumerate(zip(terms, layouts, strict=True)):
            sent = ours.send(term, layout, Exchange(8, at))
            if vectors := sum(bool(it.numbers and not it.exact) for it in layout.slots):
                sent.rest(np.ones(vectors, "<f4").tobytes())
        times.append(time.perf_counter() - began)
    return {"algo": algo, "sites": sites, "milliseconds": round(1e3 * median(times), 1)}


def masking():
    write_table("masks-masking", [masking_row(algo) for algo in ALGORITHMS])


def acting():
    """One site is a program whose loop pauses for a millisecond. The other seven run flat out."""
    env, times = gym.make(ENV), []
    with scratch() as place:
        (ours, *others), port = place.certify(SITES), free_port()
        place.serve(port, iterations=30)
        for site in others:
            place.start("join", f"127.0.0.1:{port}", ENV, certs=site)
        spaces = env.observation_space, env.action_space
        with fednpg.connect(f"127.0.0.1:{port}", *spaces, certs=ours) as site:
            observation, _ = env.reset()
            while site.running:
                began = time.perf_counter()
                action = site.act(observation)
                times.append(1e3 * (time.perf_counter() - began))
                observation, reward, terminated, truncated, _ = env.step(action)
                site.observe(reward, observation, terminated, truncated)
                if terminated or truncated:
                    observation, _ = env.reset()
                time.sleep(1e-3)
    marks = {f"percentile_{it}_ms": round(np.percentile(times, it), 3) for it in (50, 99, 100)}
    write_table(
        "masks-acting", [{"actions": len(times), "iterations": site.policy.iterations} | marks]
    )


if __name__ == "__main__":
    parts = {"pace": paces, "masking": masking, "acting": acting}
    for name in sys.argv[1:] or parts:
        parts[name]()
