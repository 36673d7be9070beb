"""The bytes and iterations that each method needs to reach the return of fednpg-admm.

That return is fednpg-admm's mean over the last tenth of its runs. A method reaches it when its
curve, smoothed over 10 iterations and averaged over the seeds, first does. Name the tables to
make, or none for all: python benchmarks/lean.py tasks half ablation humanoid
"""

import sys
from pathlib import Path
from statistics import mean

from studies import carry_out, seeded
from tables import listed, write_table

from fednpg.report.figures import Panel, draw_returns
from fednpg.report.statistics import Curves, final_return

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
TASKS = ("Swimmer-v5", "Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "Ant-v5")
LEAN = {"algo": "fednpg-lean"}
ADMM = "fednpg-admm"
METHODS = {
    ADMM: {},
    "fednpg-lean": LEAN,
    # At this length it has spent more bytes than a whole run of fednpg-lean.
    "fedppo, 1 bit": {"algo": "fedppo", "bits": 1, "eta": 2, "iterations": 100},
}
HALF = {"participation": 0.5, "iterations": 500}
ABLATION = {
    ADMM: {},
    "fednpg-admm, 3 bits": {"bits": 3},
    "shared basis": LEAN | {"coordinates": 1, "bits": 32},
    "shared basis, few coordinates": LEAN | {"bits": 32},
    "fednpg-lean": LEAN,
    "fednpg-lean, no momentum": LEAN | {"momentum": 0},
}
TABLES = {
    "tasks": (TASKS, METHODS),
    "half": (["HalfCheetah-v5"], {ADMM: HALF, "fednpg-lean": LEAN | HALF}),
    "ablation": (["HalfCheetah-v5"], ABLATION),
    "humanoid": (
        ["Humanoid-v5"],
        {ADMM: {"preset": "tuned"}, "fednpg-lean": LEAN | {"preset": "tuned"}},
    ),
}


def plan(table):
    envs, methods = TABLES[table]
    return {(env, name): seeded(env, **it) for env in envs for name, it in methods.items()}


def row(records, baseline):
    """A factor is fednpg-admm's cost over the method's. A return not reached has none."""
    target = mean(final_return(it.history) for it in baseline)
    curves, finals = Curves.of(records), [final_return(it.history) for it in records]
    cost, base = curves.cost_to_reach(target), Curves.of(baseline).cost_to_reach(target)
    cells = {
        "target": round(target),
        "final_return": round(mean(finals)),
        "final_seeds": listed(finals),
        "iterations_run": curves.common,
        "bytes_run": round(curves.costs["bytes"][-1]),
    }
    if cost and base:
        fewer = {name: base[name] / cost[name] for name in ("bytes", "iterations")}
        cells |= {
            "iterations": round(cost["iterations"]),
            "bytes": round(cost["bytes"]),
            "factor_per_iteration": round(fewer["bytes"] / fewer["iterations"], 1),
            "factor_iterations": round(fewer["iterations"], 2),
            "factor_bytes": round(fewer["bytes"], 1),
        }
    return cells


def draw(name, records, envs, axes=("bytes", "iterations")):
    lines = {env: {} for env in envs}
    for (env, method), seeds in records.items():
        if env in lines:
            lines[env][method] = Curves.of(seeds)
    panels = [Panel(env, axis, lines[env]) for env in envs for axis in axes]
    FIGURES.mkdir(parents=True, exist_ok=True)
    (FIGURES / f"{name}.png").write_bytes(draw_returns(panels))


def make(table):
    records = carry_out(plan(table))
    rows = [
        {"env": env, "method": method} | row(seeds, records[env, ADMM])
        for (env, method), seeds in records.items()
    ]
    write_table(f"lean-{table}", rows)
    if table in ("tasks", "humanoid"):
        draw(f"lean-{table}", records, TABLES[table][0])
    if table == "tasks":
        draw("headline", records, ["Hopper-v5", "HalfCheetah-v5"], ["bytes"])


if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        make(table)
