"""What the learning benchmarks share: three seeds of a setting, run as a sweep that resumes."""

from pathlib import Path

from fednpg.presets import resolve
from fednpg.studies.grid import folder_name
from fednpg.studies.groups import StoredRun
from fednpg.studies.sweeping import run_sweep

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
RUNS = Path("runs/benchmarks")
SEEDS = (30, 31, 32)  # no setting or rule was chosen on these


def seeded(env, preset=None, seeds=SEEDS, **settings):
    settings = {"timeout": 100_000} | settings  # so that a benchmark can be paused
    return [resolve({"env": env, "seed": seed} | settings, preset=preset) for seed in seeds]


def folder(run):
    return RUNS / folder_name(run)


def carry_out(plan):
    """From lists of settings to lists of records, under the same keys."""
    tally = run_sweep([run for runs in plan.values() for run in runs], RUNS)
    if tally.failed:
        raise SystemExit(f"{len(tally.failed)} runs failed")
    return {
        key: [StoredRun.read(folder(run)).as_asked(run) for run in runs]
        for key, runs in plan.items()
    }
