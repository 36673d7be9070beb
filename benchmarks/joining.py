"""Was joining worth it? Four pendulums whose gravity differs a little, and four that differ a lot.

A policy does not see gravity, so one policy has to suit them all. The batch and the radius are
those at which one agent alone learned best, on other seeds.
"""

import shutil

from studies import FIGURES, RUNS
from tables import write_table

import fednpg

GRAVITIES = {"little": (9, 10, 11, 12), "lot": (1, 5, 15, 20)}
SETTINGS = {"agents": 4, "steps": 1024, "iterations": 60, "delta": 0.02, "eval_episodes": 20}

if __name__ == "__main__":
    rows = []
    for name, values in GRAVITIES.items():
        arguments, out = [{"g": float(it)} for it in values], RUNS / f"joining-{name}"
        result = fednpg.compare("Pendulum-v1", out=out, agent_env_args=arguments, **SETTINGS)
        shutil.copy(out / "compare.png", FIGURES / f"joining-{name}.png")
        for gravity, row in zip(values, result.rows, strict=True):
            rounded = {
                key: round(it, 2) if isinstance(it, float) else it for key, it in row.items()
            }
            rows.append({"differ": name, "gravity": gravity} | rounded)
    write_table("joining", rows)
