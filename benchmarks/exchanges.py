"""The exchanges and the bytes of an iteration on Hopper, with 8 agents in one process.

Each is a mean over the first 60 iterations of one seed. Bytes are an agent's, in both directions.

    python benchmarks/exchanges.py
"""

import gymnasium as gym
from studies import SEEDS
from tables import write_table

from fednpg.engines.processes import prepare_this_process
from fednpg.presets import resolve

ITERATIONS = 60
LEAN = {"algo": "fednpg-lean"}
CASES = {
    "fednpg-admm": {},
    "fednpg-admm, secure": {"secure": True},
    "Algorithm 1, own critics": {"critic": "own", "mean_gradient": False, "bits": 32},
    "fednpg-lean": LEAN,
    "fednpg-lean, shared critic": LEAN | {"critic": "shared"},
    "fednpg-lean, shared critic, secure": LEAN | {"critic": "shared", "secure": True},
}


def row(case):
    from fednpg.testing.federation import Federation

    settings = resolve({"gamma": 0.995, "seed": SEEDS[0]} | CASES[case])  # its time limit's γ
    federation = Federation([lambda: gym.make("Hopper-v5")], settings)
    moved = sum(it.traffic.up + it.traffic.down for it in federation.iterate(ITERATIONS))
    return {
        "case": case,
        "exchanges": round(len(federation.traffic) / ITERATIONS, 2),
        "bytes": round(moved / (settings.agents * ITERATIONS)),
    }


if __name__ == "__main__":
    prepare_this_process()
    write_table("exchanges", list(map(row, CASES)))
