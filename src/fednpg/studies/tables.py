"""A report's tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, repeat

import numpy as np

from fednpg.arrays import Array
from fednpg.runs.curve import REACH
from fednpg.studies.groups import Group
from fednpg.studies.page import Cell, Row, as_csv, as_text
from fednpg.studies.series import EVALUATION, TRAINING
from fednpg.studies.statistics import (
    AXES,
    FEWEST_SEEDS,
    Curves,
    contest,
    final_return,
    interval,
    mean,
)

MAX_RIVALS = 12  # of one task, that are drawn, and that are compared in every pair


def by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    tasks: dict[str, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.task, []).append(group)
    return tasks


def measures(groups: Sequence[Group]) -> list[str]:
    """The training return, and then whatever else any run has."""
    columns = (
        it for group in groups for run in group.records for it in run.history.columns.items()
    )
    others = {
        name
        for name, it in columns
        if ("/" in name or name == EVALUATION) and np.isfinite(it).any()
    }
    return [TRAINING, *sorted(others, key=lambda name: (name != EVALUATION, name))]


def ranked(groups: Sequence[Group]) -> list[Group]:
    """One task's, from the highest return at their common length."""
    length = min(it.shortest for it in groups)
    return sorted(groups, key=lambda it: -np.nan_to_num(mean(_finals(it, length))[0], nan=-np.inf))


def summary_rows(
    groups: Sequence[Group], target: float | None = None, smoothing: int = REACH
) -> list[Row]:
    tasks, others = by_task(groups), measures(groups)[1:]
    uneven = any(len({it.shortest for it in rivals}) > 1 for rivals in tasks.values())
    rows: list[Row] = []
    for rivals in tasks.values():
        lines = [Curves.of(it.records, smoothing=smoothing) for it in rivals]
        aim, common = (
            _usual_target(lines) if target is None else target,
            min(it.shortest for it in rivals),
        )
        for group, curves in zip(rivals, lines, strict=True):
            finals = _finals(group, group.shortest)
            low, high = interval(finals)[:, 0].tolist()
            level = float(mean(_finals(group, common))[0])
            rows.append(
                {
                    "task": group.task,
                    "label": group.label,
                    **group.differing,
                    "seeds": " ".join(str(it.settings.seed) for it in group.records),
                    "unfinished": sum(not it.finished for it in group.records),
                    "shortest_run": group.shortest,
                    "final_return": float(mean(finals)[0]),
                    "low": low,
                    "high": high,
                    **(
                        {"common_length": common, "return_at_common_length": level}
                        if uneven
                        else {}
                    ),
                    **{
                        f"final_{it}": float(mean(_finals(group, group.shortest, it))[0])
                        for it in others
                    },
                    "target": aim,
                    **_costs(curves, aim),
                }
            )
    # A cost has no interval without enough seeds, and its columns then say nothing.
    enough = any(len(group.records) >= FEWEST_SEEDS for group in groups)
    ends = ("_to_target_low", "_to_target_high")
    return [
        {name: it for name, it in row.items() if enough or not name.endswith(ends)} for row in rows
    ]


def contest_rows(groups: Sequence[Group]) -> list[Row]:
    """Every pair of a task's groups or, where those are many, the best against each other one."""
    rows: list[Row] = []
    for task, rivals in by_task(groups).items():
        length = min(it.shortest for it in rivals)
        finals = [(it.label, _finals(it, length)[:, 0]) for it in ranked(rivals)]
        finals = [(label, it[np.isfinite(it)]) for label, it in finals if np.isfinite(it).any()]
        pairs = (
            combinations(finals, 2)
            if len(finals) <= MAX_RIVALS
            else zip(repeat(finals[0]), finals[1:])
        )
        for (label, one), (rival, other) in pairs:
            names: Row = {"task": task, "method": label, "against": rival, "at_iteration": length}
            rows.append(
                {**names, "seeds": f"{len(one)} and {len(other)}", **vars(contest(one, other))}
            )
    return rows


def curves_csv(lines: Mapping[str, Sequence[tuple[Group, Curves]]]) -> bytes:
    """Each measure's lines, as they are drawn."""

    def rows() -> Iterator[tuple[object, ...]]:
        for measure, pairs in lines.items():
            for group, curves in pairs:
                at = np.isfinite(curves.returns).any(axis=0)
                names = [as_text(it) for it in (group.task, group.label, measure)]
                costs = [_listed(it[at]) for it in curves.costs.values()]
                returns = curves.returns[:, at]
                ends = map(_listed, (mean(returns), *interval(returns)))
                yield from zip(*map(repeat, (*names, "mean")), *costs, *ends, strict=False)
                if 1 < len(returns) < FEWEST_SEEDS:
                    for record, own in zip(group.records, returns, strict=True):
                        first = map(repeat, (*names, record.settings.seed))
                        yield from zip(
                            *first, *costs, _listed(own), repeat(""), repeat(""), strict=False
                        )

    return as_csv(["task", "label", "measure", "seed", *AXES, "value", "low", "high"], rows())


def _listed(values: Array) -> list[str]:
    return ["" if math.isnan(it) else f"{it:.10g}" for it in values.tolist()]


def _costs(curves: Curves, target: float) -> dict[str, Cell]:
    ends = zip(
        ("", "_low", "_high"),
        [curves.cost_to_reach(target), *curves.cost_interval(target)],
        strict=True,
    )
    found = {end: costs or {} for end, costs in ends}
    return {f"{name}_to_target{end}": found[end].get(name) for name in AXES for end in found}


def _finals(group: Group, length: int, measure: str = TRAINING) -> Array:
    return np.array([[final_return(it.history.cut(length), measure)] for it in group.records])


def _usual_target(lines: Sequence[Curves], share: float = 0.9) -> float:
    """A share of the way from the lowest point of any mean curve to the highest."""
    values = np.concatenate([mean(it.returns)[: it.common] for it in lines])
    values = values[np.isfinite(values)]
    return float(values.min() + share * np.ptp(values)) if len(values) else math.nan
