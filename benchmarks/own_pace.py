"""Sites at their own pace, over loopback, at the defaults. Name the parts, or none for all.

A site's pace is a pause in each step, so that two cores can hold eight sites.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
from commands import free_port, pace, scratch, trained
from tables import listed, merge_table, write_table

import fednpg
from fednpg.runs.metrics import read_metrics, recent_return

ENV, TARGET, SAMPLES, SEEDS = "Hopper-v5", 2000, 600_000, range(30, 35)
PAUSES = np.geomspace(1e-3, 1e-2, 8)  # seconds

os.environ["PYTHONPATH"] = str(Path(__file__).parent)


class Paced(gym.Wrapper):
    """When it is closed, it leaves a file with the number of its steps."""

    def __init__(self, pause, name=""):
        super().__init__(gym.make(ENV))
        self.pause, self.name, self.steps = pause, name, 0

    def step(self, action):
        time.sleep(self.pause)
        self.steps += 1
        return super().step(action)

    def close(self):
        Path(f"{self.name}.steps").write_text(str(self.steps))


def federation(pauses, samples=np.inf, **settings):
    """The server's metrics, and each site's steps: those learned from, and those taken."""

    def goes_on(metrics):
        return bool(metrics.env_steps < samples)

    with scratch() as place:
        address, sites = f"127.0.0.1:{free_port()}", []
        for certs, pause in zip(place.certify(len(pauses)), pauses, strict=True):
            arguments = f"--env-arg=pause={pause}", f"--env-arg=name={certs.name}"
            where = {"certs": certs, "out": certs.name}
            sites.append(place.start("join", address, "own_pace:Paced", *arguments, **where))
        settings |= {"agents": len(pauses), "out": place.path / "run", "progress": False}
        run = fednpg.serve(address, place.path / "certs/server", callback=goes_on, **settings)
        list(map(place.finish, sites))
        steps = [
            (read_metrics(it.with_suffix("") / "metrics.jsonl")[-1].env_steps, int(it.read_text()))
            for it in sorted(place.path.glob("*.steps"))
        ]
        return run.metrics, steps


def seconds_an_iteration(metrics):
    return round((metrics[-1].seconds - metrics[2].seconds) / (len(metrics) - 3), 2)


def slow_site():
    cases = {
        "three sites": ([2e-3] * 3, {"iterations": 20}),
        "and one 15 times slower": ([2e-3] * 3 + [3e-2], {"iterations": 20}),
        "the same in lockstep": ([2e-3] * 3 + [3e-2], {"iterations": 4, "own_pace": False}),
    }
    for case, (pauses, settings) in cases.items():
        metrics, steps = federation(pauses, **settings)
        row = {"case": case, "seconds_an_iteration": seconds_an_iteration(metrics)}
        row |= {"last_site_learned": steps[-1][0], "last_site_took": steps[-1][1]}
        merge_table("own-pace-slow-site", [row], key=("case",))


def loop(address, certs, pause):
    env, steps = gym.make(ENV), 0
    spaces, out = (env.observation_space, env.action_space), certs.with_suffix(".out")
    with fednpg.connect(address, *spaces, certs=certs, out=out, time_limit=1000) as site:
        observation, _ = env.reset()
        while site.running:
            observation, reward, terminated, truncated, _ = env.step(site.act(observation))
            site.observe(reward, observation, terminated, truncated)
            observation, steps = (
                env.reset()[0] if terminated or truncated else observation,
                steps + 1,
            )
            time.sleep(pause)
    return read_metrics(out / "metrics.jsonl")[-1].env_steps / steps


def loops():
    rows = []
    for pause in (2e-3, 2e-4):
        with scratch() as place, ThreadPoolExecutor() as pool:
            sites, port = place.certify(3), free_port()
            place.serve(port, agents=3, iterations=20)
            shares = [pool.submit(loop, f"127.0.0.1:{port}", it, pause) for it in sites]
            rows.append({"pause": pause, "share_learned": listed(it.result() for it in shares)})
    write_table("own-pace-loops", rows)


def hopper_row(seed, name, metrics):
    metrics = [it for it in metrics if it.env_steps <= SAMPLES]
    returns = [recent_return(metrics[: at + 1]) or 0 for at in range(len(metrics))]
    reached = (one.env_steps for it, one in zip(returns, metrics, strict=True) if it >= TARGET)
    late = [it for it, one in zip(returns, metrics, strict=True) if one.env_steps > 0.9 * SAMPLES]
    row = {"pace": name, "seed": seed, "return": round(np.mean(late))}
    row["samples_to_target"] = next(reached, "")
    merge_table("own-pace-hopper", [row], key=("pace", "seed"))


def own_pace():
    for seed in SEEDS:
        hopper_row(seed, "own", federation(PAUSES, SAMPLES, seed=seed, iterations=1000)[0])


def lockstep():
    """Sites in lockstep repeat a local run."""
    for seed in SEEDS:
        hopper_row(seed, "lockstep", trained(ENV, seed=seed, iterations=SAMPLES // 4096))


def rates():
    rows = []
    for name, iterations in (("own", 20), ("lockstep", 9)):
        metrics, _ = federation(PAUSES, iterations=iterations, own_pace=name == "own")
        row = {"pace": name, "seconds_an_iteration": seconds_an_iteration(metrics)}
        rows.append(row | {"samples_a_second": round(pace(metrics))})
    write_table("own-pace-rates", rows)


if __name__ == "__main__":
    parts = {it.__name__: it for it in (slow_site, loops, own_pace, lockstep, rates)}
    for name in sys.argv[1:] or parts:
        parts[name]()
