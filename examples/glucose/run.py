"""Six simulated patients with type 1 diabetes learn one policy for their insulin pumps.

This is a simulation, and no medical device. simglucose needs an old gym, so it has its own Python:

    python -m venv simglucose && simglucose/bin/pip install simglucose==0.2.11 "setuptools<81"
    python examples/glucose/run.py simglucose runs/glucose

Each starts from basal-bolus therapy, which stays its fallback. A seventh patient does not train.
"""

import argparse
import csv
import sys
from pathlib import Path

import numpy as np

import fednpg

PATIENTS = ("child#001", "child#002", "adolescent#001", "adolescent#002", "adult#001", "adult#002")
NEWCOMER = "adult#003"
THERAPY = "patient:basal_bolus"
MINUTES_BELOW = 58  # a day's limit on the time below 70 mg/dL, which is the usual goal of 4%
DAYS = 40  # on which the policy and the therapy are compared
MEASURES = ("in_range", "below_70", "failed")


def train(python, out, **settings):
    journals = [out.with_name(f"{out.name}-{name}.csv").absolute() for name in PATIENTS]
    if not (out / "curve.png").exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        for journal in journals:
            journal.write_text("")
        fednpg.train(
            "patient:day",
            env_python=python,
            agents=len(PATIENTS),
            agent_env_args=[
                {"name": name, "journal": str(journal)}
                for name, journal in zip(PATIENTS, journals, strict=True)
            ],
            demos=THERAPY,
            limit={"below": MINUTES_BELOW},
            out=out,
            **settings,
        )
    return dict(zip(PATIENTS, journals, strict=True))


def evaluated(python, out, episodes, **patient):
    """The policy's days, with those of the therapy among its baselines."""
    place = {"env": "patient:day", "env_python": python, "env_args": patient}
    policy = fednpg.load(out)
    return fednpg.evaluate(policy, episodes=episodes, baseline=THERAPY, info=MEASURES, **place)


def therapy_failures(python, out, name, days):
    """A day's seed fixes its meals and its sensor's noise, so the therapy can live it again."""
    if not days:
        return 0
    again = evaluated(python, out, len(days), name=name, days=days)
    return round(len(days) * again.baselines[THERAPY].info["failed"])


def row(python, out, name, journal):
    result = evaluated(python, out, DAYS, name=name)
    cells = {"patient": name}
    for who, info in (("therapy", result.baselines[THERAPY].info), ("after", result.info)):
        cells |= {f"{who}_{key}": round(info[key], 2) for key in MEASURES[:2]}
        cells[f"{who}_failed"] = round(DAYS * info["failed"])
    if journal:
        days, in_range, below, failed = np.loadtxt(journal, delimiter=",", unpack=True)
        failed_days = days[failed > 0].astype(int).tolist()
        cells |= {
            "training_days": len(days),
            "training_in_range": round(in_range.mean(), 2),
            "training_below_70": round(below.mean(), 2),
            "training_failed": len(failed_days),
            "therapy_failed_too": therapy_failures(python, out, name, failed_days),
        }
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", help="the virtual environment that has simglucose")
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--seed", type=int, default=30)
    parser.add_argument("--iterations", type=int, default=250)
    asked = parser.parse_args()
    journals = train(asked.python, asked.out, seed=asked.seed, iterations=asked.iterations)
    rows = [
        row(asked.python, asked.out, name, journals.get(name)) for name in (*PATIENTS, NEWCOMER)
    ]
    table = csv.DictWriter(sys.stdout, list(rows[0]))
    table.writeheader()
    table.writerows(rows)
