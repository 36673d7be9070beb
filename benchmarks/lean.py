"""The bytes and iterations that fednpg-lean needs to reach the return of Algorithm 1.

That return is the baseline's mean over the last tenth of its runs. A method reaches it when its
curve, smoothed as in a report and averaged over the seeds, first does. If fednpg-lean stops short,
the two are compared at its own final return.

    python benchmarks/lean.py
"""

from statistics import mean

from studies import FIGURES, carry_out, seeded
from tables import listed, write_table

from fednpg.studies.figures import Panel, draw_returns
from fednpg.studies.statistics import Curves, final_return

TASKS = ("Swimmer-v5", "Hopper-v5", "HalfCheetah-v5", "Walker2d-v5")
ADMM = "fednpg-admm"
# With own critics, which cost no bytes, and the settings that were tuned for that.
OWN = {"critic": "own", "mean_gradient": False, "bits": 32, "thinning": 1}
BASELINE = OWN | {"gae_lambda": 0.9, "delta": 0.04, "rho": 0.1, "damping": 0.03, "std_rate": 0.3}
METHODS = {ADMM: BASELINE, "fednpg-lean": {"algo": "fednpg-lean"}}


def row(records, baseline):
    """A factor is the baseline's cost over the method's."""
    target = mean(final_return(it.history) for it in baseline)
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


if __name__ == "__main__":
    records = carry_out(
        {(env, name): seeded(env, **it) for env in TASKS for name, it in METHODS.items()}
    )
    rows = [
        {"env": env, "method": method} | row(seeds, records[env, ADMM])
        for (env, method), seeds in records.items()
    ]
    write_table("lean-tasks", rows)
    draw("lean-tasks", records, TASKS)
    draw("headline", records, ["Hopper-v5", "HalfCheetah-v5"], ["bytes"])
