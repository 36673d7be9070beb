"""What masks cost, with 8 sites on Hopper. Name the parts, or none for all:

    python benchmarks/masks.py pace acting

They are timings, and need an idle machine.
"""

import sys
import time
from contextlib import suppress
from statistics import median

import gymnasium as gym
import numpy as np
from commands import free_port, pace, scratch
from tables import listed, write_table

import fednpg

ENV, SITES, ROUNDS = "Hopper-v5", 8, 3


def paces():
    """The sites stay, and a new server takes over from the last for each round."""
    rounds = {False: [], True: []}
    with scratch() as place:
        port = free_port()
        for site in place.certify(SITES):
            place.start("join", f"127.0.0.1:{port}", ENV, certs=site, min_sites=1)
        for number, secure in enumerate(list(rounds) * ROUNDS):
            history = []

            def stop(metrics, history=history):
                history.append(metrics)
                if len(history) == 33:
                    raise TimeoutError  # a run that finished would send the sites home

            options = {"secure": secure, "own_pace": False, "callback": stop, "progress": False}
            with suppress(TimeoutError):
                where = f"127.0.0.1:{port}", place.path / "certs/server"
                fednpg.serve(*where, out=place.path / str(number), **options)
            rounds[secure].append(pace(history))
    row = {"share_of_plain": round(median(rounds[True]) / median(rounds[False]), 2)}
    row |= {"masked_rounds": listed(rounds[True]), "plain_rounds": listed(rounds[False])}
    write_table("masks-pace", [row])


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
    parts = {"pace": paces, "acting": acting}
    for name in sys.argv[1:] or parts:
        parts[name]()
