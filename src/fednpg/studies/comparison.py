"""The report on any set of runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fednpg.arrays import Array
from fednpg.runs.curve import REACH
from fednpg.runs.loop import reason_to_stop
from fednpg.studies.figures import Panel, draw_returns
from fednpg.studies.groups import Group, StoredRun, grouped
from fednpg.studies.page import Row, Section, write_page
from fednpg.studies.statistics import AXES, Curves, final_return, interval, mean

CURVES = (
    f"Means over seeds, smoothed over up to {REACH} iterations on each side, with 95% bootstrap "
    "intervals. "
    "A line is dotted where only some of its seeds have run."
)
TABLE = (
    "Each row lists its seeds by number. "
    "A row's seeds are cut to the length of its shortest run. The final return is the mean "
    "training return of the last tenth of that, at most 100 iterations, with a 95% bootstrap "
    "interval over seeds. Where a task's rows differ in length, the return at common length "
    "compares them at the shortest. The last columns are the cost at which the mean curve first "
    "reaches the target, and are empty if it never does."
)


def write_report(records: Sequence[StoredRun], out: Path, target: float | None) -> Path:
    groups = grouped(records)
    tasks = dict.fromkeys(group.task for group in groups)
    lines = {
        task: {it.label: Curves.of(it.records) for it in groups if it.task == task}
        for task in tasks
    }
    sections = [Section("table", "Results", TABLE, rows=summary_rows(groups, target))]
    for name, axis in AXES.items():
        png = draw_returns([Panel(task, name, lines[task]) for task in tasks])
        sections.append(Section(name, f"Return against {axis.title.lower()}", CURVES, png))
    return write_page(out, "fednpg report", sections)


def summary_rows(groups: Sequence[Group], target: float | None = None) -> list[Row]:
    targets = {
        task: usual_target([it for it in groups if it.task == task]) if target is None else target
        for task in {group.task for group in groups}
    }
    rows: list[Row] = []
    lengths = {task: {it.shortest for it in groups if it.task == task} for task in targets}
    uneven = any(len(of_task) > 1 for of_task in lengths.values())
    for group in groups:
        records = group.records
        finals, common = _finals(group, group.shortest), min(lengths[group.task])
        level = float(mean(_finals(group, common))[0])
        low, high = interval(finals)[:, 0].tolist() if len(records) > 1 else (None, None)
        costs = Curves.of(records).cost_to_reach(targets[group.task]) or {}
        rows.append(
            {
                "task": group.task,
                **group.differing,
                "seeds": " ".join(map(str, sorted(it.settings.seed for it in records))),
                "unfinished": sum(not reason_to_stop(it.settings, it.history) for it in records),
                "shortest_run": group.shortest,
                "final_return": float(mean(finals)[0]),
                "low": low,
                "high": high,
                **({"common_length": common, "return_at_common_length": level} if uneven else {}),
                "target": targets[group.task],
                **{f"{name}_to_target": costs.get(name) for name in AXES},
            }
        )
    return rows


def _finals(group: Group, length: int) -> Array:
    return np.array([[final_return(it.history[:length])] for it in group.records])


def usual_target(groups: Sequence[Group], share: float = 0.9) -> float:
    """A share of the way from the lowest point of any mean curve to the highest."""
    values = np.concatenate([mean(Curves.of(it.records).returns)[: it.shortest] for it in groups])
    values = values[np.isfinite(values)]
    return float(values.min() + share * np.ptp(values)) if len(values) else float("nan")
