"""Runs as tidy rows."""

import math
from pathlib import Path
from typing import Any

from fednpg.runs.curve import smoothed
from fednpg.studies.groups import find_records, grouped
from fednpg.studies.series import COUNTS, TRAINING


def curves(folder: str | Path, *more: str | Path, smoothing: int = 0) -> list[dict[str, Any]]:
    """A row for each iteration of each run at or below the folders, for `pandas.DataFrame`.

    A row has the run's path, task, label, algorithm, agents and seed, each setting that differs
    between the runs, and the metrics. A missing value is None. `smoothing` is as for `report`.
    """
    groups, rows = grouped(find_records([folder, *more])), []
    names = list(
        dict.fromkeys(it for group in groups for run in group.records for it in run.history.columns)
    )
    for group in groups:
        for run in group.records:
            settings, history, traits = run.settings, run.history, run.traits()
            head = {"run": str(run.path), "task": group.task, "label": group.label}
            head |= {name: getattr(settings, name) for name in ("algo", "agents", "seed")}
            head |= {
                name: text if "." in name or name not in traits else traits[name]
                for name, text in group.differing.items()
            }
            columns = {name: history[name] for name in names} | {"seconds": history.seconds}
            if smoothing > 0:
                columns[TRAINING] = smoothed(history[TRAINING], smoothing)
            lists = [
                (it.astype(int) if name in COUNTS else it).tolist() for name, it in columns.items()
            ]
            for values in zip(*lists, strict=True):
                cells = (None if math.isnan(it) else it for it in values)
                rows.append(head | dict(zip(columns, cells, strict=True)))
    return rows
