"""The paper's experiments, cut to a tier's lengths and seeds, and what they will cost."""

from pathlib import Path

from fednpg.config import Settings, read_toml
from fednpg.errors import unknown
from fednpg.studies.grid import read_sweep

EXPERIMENTS = Path(__file__).with_name("experiments")
START_SECONDS = 6.0  # imports and compilation, per run

_TABLES = read_toml(Path(__file__).with_name("tiers.toml"))


def plan(tier: str) -> dict[str, list[Settings]]:
    """Each experiment's runs."""
    if tier not in _TABLES["tier"]:
        raise unknown("tier", tier, _TABLES["tier"])
    limits = _TABLES["tier"][tier]
    experiments = {}
    for name in limits["experiments"]:
        runs = read_sweep(EXPERIMENTS / f"{name}.toml")
        runs = [run for run in runs if run.seed < limits["seeds"][run.env]]
        if name != "full-length":
            caps = [min(run.iterations, limits["iterations"][run.env]) for run in runs]
            runs = [
                run.model_copy(update={"iterations": cap})
                for run, cap in zip(runs, caps, strict=True)
            ]
        experiments[name] = runs
    return experiments


def iteration_seconds(run: Settings) -> float:
    """One iteration's time on one core."""
    per_step: float = _TABLES["microseconds"][run.env] * 1e-6
    return per_step * run.participation * run.agents * run.steps[0]
