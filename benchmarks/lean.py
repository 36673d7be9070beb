"""The bytes and iterations that fednpg-lean needs to reach the return of Algorithm 1.

That return is the baseline's mean over the last tenth of its runs. A method reaches it when its
curve, smoothed as in a report and averaged over the seeds, first does. If fednpg-lean stops short,
the two are compared at its own final return. On Humanoid the return is at least 3,000. If the
baseline stops short of that, its whole run is counted, and a factor is a lower bound.
Name the tables to make, or none for all:

    python benchmarks/lean.py tasks critics against-fedppo half ablation humanoid
"""

import sys
from statistics import mean

from studies import FIGURES, carry_out, seeded
from tables import listed, write_table

from fednpg.studies.figures import Panel, draw_returns
from fednpg.studies.statistics import Curves, final_return

TASKS = ("Swimmer-v5", "Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "Ant-v5")
LEAN = {"algo": "fednpg-lean"}
ADMM, PPO = "fednpg-admm", "fedppo, 1 bit"
# With own critics, which cost no bytes, and the settings that were tuned for that.
OWN = {"critic": "own", "mean_gradient": False, "bits": 32, "thinning": 1}
BASELINE = OWN | {"gae_lambda": 0.9, "delta": 0.04, "rho": 0.1, "damping": 0.03, "std_rate": 0.3}
# At this length it has spent more bytes than a whole run of fednpg-lean.
FEDPPO = {"algo": "fedppo", "critic": "own", "bits": 1, "eta": 2, "iterations": 100}
LEAST_TARGET = {"Humanoid-v5": 3000}
# It learns Ant slowly, so it gets the best setting that we know for it.
TUNED = {("Ant-v5", ADMM): {"log_std": -1.5}}
HALF = {"participation": 0.5, "iterations": 500}
SHORT = {"iterations": 175}  # longer than the baseline takes to reach its own final return
ABLATION = {
    ADMM: BASELINE,
    "fednpg-admm, 3 bits": SHORT | BASELINE | {"bits": 3},
    "shared basis": SHORT | LEAN | {"coordinates": 1, "bits": 32},
    "shared basis, few coordinates": SHORT | LEAN | {"bits": 32},
    "fednpg-lean": SHORT | LEAN,
    "fednpg-lean, no momentum": SHORT | LEAN | {"momentum": 0},
}
TABLES = {
    "tasks": (TASKS, {ADMM: BASELINE, "fednpg-lean": LEAN}),
    "critics": (
        ["Hopper-v5", "Walker2d-v5"],
        {"shared critic": LEAN | {"critic": "shared"}, "fednpg-lean": LEAN},
    ),
    "against-fedppo": (TASKS, {PPO: FEDPPO, "fednpg-lean": LEAN}),
    "half": (["Hopper-v5", "HalfCheetah-v5"], {ADMM: BASELINE | HALF, "fednpg-lean": LEAN | HALF}),
    # On HalfCheetah, which of two gaits a seed falls into would hide every other difference.
    "ablation": (["Hopper-v5"], ABLATION),
    "humanoid": (
        ["Humanoid-v5"],
        {ADMM: OWN | {"preset": "tuned"}, "fednpg-lean": LEAN | {"preset": "tuned"}},
    ),
}


def plan(table):
    envs, methods = TABLES[table]
    return {
        (env, name): seeded(env, **it, **TUNED.get((env, name), {}))
        for env in envs
        for name, it in methods.items()
    }


def row(records, baseline):
    """A factor is the baseline's cost over the method's."""
    target = mean(final_return(it.history) for it in baseline)
    target = max(target, LEAST_TARGET.get(baseline[0].settings.env, target))
    curves, finals = Curves.of(records), [final_return(it.history) for it in records]
    level = target if curves.cost_to_reach(target) else mean(finals)
    base_curves = Curves.of(baseline)
    cost, reached = curves.cost_to_reach(level), base_curves.cost_to_reach(level)
    base = reached or {name: totals[-1] for name, totals in base_curves.costs.items()}
    fewer = {name: base[name] / cost[name] for name in ("bytes", "iterations")}
    return {
        "target": round(target),
        "final_return": round(mean(finals)),
        "final_seeds": listed(finals),
        "iterations_run": curves.common,
        "bytes_run": round(curves.costs["bytes"][-1]),
        "compared_at": round(level),
        "iterations": round(cost["iterations"]),
        "bytes": round(cost["bytes"]),
        "factor_per_iteration": round(fewer["bytes"] / fewer["iterations"], 1),
        "factor_iterations": round(fewer["iterations"], 2),
        "factor_bytes": round(fewer["bytes"], 1),
        "lower_bound": not reached,
    }


def draw(name, records, envs, axes=("bytes", "iterations")):
    lines = {env: {} for env in envs}
    for (env, method), seeds in records.items():
        if env in lines:
            lines[env][method] = Curves.of(seeds)
    panels = [Panel(env, axis, lines[env]) for env in envs for axis in axes]
    FIGURES.mkdir(parents=True, exist_ok=True)
    (FIGURES / f"{name}.png").write_bytes(draw_returns(panels)["png"])


def make(table):
    """A table's first method is its baseline."""
    records, (baseline, *_) = carry_out(plan(table)), TABLES[table][1]
    rows = [
        {"env": env, "method": method} | row(seeds, records[env, baseline])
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
