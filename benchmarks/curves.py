"""The learning curves of runs that take hours, kept so that a figure can be drawn without them."""

import csv

from tables import FOLDER

from fednpg.runs.metrics import Metrics
from fednpg.studies.grid import folder_name
from fednpg.studies.groups import StoredRun

COUNTS = ("iteration", "episodes", "env_steps", "bytes_up", "bytes_down")
MEASURES = ("return_mean", "kl", "seconds")


def keep(record):
    path = _path(record.settings)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["parameters", *COUNTS, *MEASURES])
        for one in record.history:
            counts = [getattr(one, name) for name in COUNTS]
            measures = [f"{getattr(one, name) or 0:.5g}" for name in MEASURES]
            writer.writerow([record.parameters, *counts, *measures])


def kept(runs):
    """The records of those runs whose curves were kept."""
    return [_read(run) for run in runs if _path(run).exists()]


def _path(run):
    return FOLDER / "curves" / f"{folder_name(run)}.csv"


def _read(run):
    with _path(run).open(newline="") as file:
        rows = list(csv.DictReader(file))
    history = [
        Metrics(
            agents=(),
            **{name: int(row[name]) for name in COUNTS},
            **{name: float(row[name]) for name in MEASURES},
        )
        for row in rows
    ]
    return StoredRun(run, int(rows[0]["parameters"]), history)
