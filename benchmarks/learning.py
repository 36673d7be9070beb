"""Training returns under the paper preset, the defaults and the tuned preset.

Name the tables to make, or none for both: python benchmarks/learning.py basics tuned
"""

import sys
from statistics import mean

from studies import RUNS, carry_out, seeded
from tables import listed, write_table

from fednpg.report.statistics import final_return

TABLES = {
    "basics": {
        "paper preset": [("Swimmer-v4", {"preset": "paper", "iterations": 200})],
        "defaults": [("Hopper-v4", {"iterations": 488}), ("CartPole-v1", {})],
    },
    "tuned": {
        "tuned preset": [
            (env, {"preset": "tuned", "algo": "fednpg-lean"})
            for env in ("Swimmer-v5", "Hopper-v5", "Humanoid-v5")
        ]
    },
}


def plan(table):
    return {
        (env, name): seeded(env, **settings)
        for name, tasks in TABLES[table].items()
        for env, settings in tasks
    }


def row(env, name, records):
    finals = [final_return(it.history) for it in records]
    return {
        "env": env,
        "settings": name,
        "algo": records[0].settings.algo,
        "steps": records[0].history[-1].env_steps,
        "final_return": round(mean(finals), 1),
        "final_seeds": listed(finals),
    }


if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        # Apart from defaults.py, which scores the last policy of a shorter CartPole run.
        root = RUNS / "basics" if table == "basics" else RUNS
        rows = [row(*key, records) for key, records in carry_out(plan(table), root).items()]
        write_table(f"learning-{table}", rows)
