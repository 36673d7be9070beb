"""The figures of Lan et al. (NeurIPS 2023), from the runs of its experiments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fednpg.config import Settings
from fednpg.runs.folder import RunFolder
from fednpg.studies.figures import Panel, Scaling, draw_returns, draw_scalings
from fednpg.studies.grid import stored_name
from fednpg.studies.groups import Group, StoredRun, grouped
from fednpg.studies.page import Row, Section, write_page
from fednpg.studies.reporting import TABLE, intervals, of_curves
from fednpg.studies.statistics import Curves, mean, slope
from fednpg.studies.tables import summary_rows

NAMES = {
    "fednpg": "FedNPG",
    "fednpg-cg": "FedNPG",
    "fednpg-admm": "FedNPG-ADMM",
    "fedppo": "FedPPO",
    "fednpg-lean": "fednpg-lean",
}


def write_paper(plan: Mapping[str, Sequence[Settings]], runs: Path, out: Path, tier: str) -> Path:
    """Runs that are missing are left out, and so is an experiment with none."""
    records = {name: list(_records(wanted, runs)) for name, wanted in plan.items()}
    return write_experiments(records, out, tier)


def write_experiments(records: Mapping[str, Sequence[StoredRun]], out: Path, tier: str) -> Path:
    found = {name: grouped(runs) for name, runs in records.items()}
    drawers = (
        ("agents", _agents),
        ("algorithms", _algorithms),
        ("selection", _selection),
        ("uplink", _uplink),
        ("split", _samples),
        ("full-length", _full_length),
    )
    sections = [draw(found[name]) for name, draw in drawers if found.get(name)]
    return write_page(out, f"FedNPG-ADMM reproduced: the {tier} tier", sections)


def _records(wanted: Sequence[Settings], runs: Path) -> Iterator[StoredRun]:
    """Experiments share runs, so each is cut to the length that this one asks for."""
    for settings in wanted:
        path = runs / stored_name(settings, runs)
        if RunFolder(path).config.exists() and (record := StoredRun.read(path)).history:
            yield replace(record.cut(settings.iterations), settings=settings)


def _settings(group: Group) -> Settings:
    return group.records[0].settings


def _by_method(groups: Sequence[Group]) -> dict[str, dict[int, Curves]]:
    """For each task and algorithm, the curves by number of agents."""
    panels: dict[str, dict[int, Curves]] = {}
    for group in groups:
        title = f"{group.task}, {NAMES[_settings(group).algo]}"
        panels.setdefault(title, {})[_settings(group).agents] = Curves.of(group.records)
    return panels


def _table(groups: Sequence[Group], *columns: str) -> list[Row]:
    """The usual table, without the settings that only follow from the task or the algorithm."""
    rows = summary_rows(
        [
            replace(it, differing={name: str(getattr(_settings(it), name)) for name in columns})
            for it in groups
        ]
    )
    return [{name: it for name, it in row.items() if name != "label"} for row in rows]


def _agents(groups: Sequence[Group]) -> Section:
    panels = [
        Panel(title, "iterations", {f"N = {agents}": curves for agents, curves in lines.items()})
        for title, lines in _by_method(groups).items()
    ]
    text = f"FedNPG's steps come from fednpg-cg. {of_curves(groups)} {TABLE}{intervals(groups)}"
    rows = _table(groups, "algo", "agents")
    return Section(
        "agents",
        "Return against the number of agents",
        text,
        {"agents": draw_returns(panels)},
        rows,
    )


def _algorithms(groups: Sequence[Group]) -> Section:
    lines: dict[str, dict[str, Curves]] = {}
    for group in groups:
        algo, curves = _settings(group).algo, Curves.of(group.records)
        of_task = lines.setdefault(group.task, {})
        if algo == "fednpg-cg":
            of_task["FedNPG, bytes computed"] = _as_dense(curves, group.records[0])
        else:
            of_task[NAMES[algo]] = curves
    panels = [
        Panel(task, axis, lines[task])
        for axis in ("iterations", "bytes_up", "bytes")
        for task in lines
    ]
    text = (
        "FedNPG's steps come from fednpg-cg. In the figure its bytes are computed, as "
        "d(d + 1)/2 + d float32 numbers up and d down per agent and iteration; the next experiment "
        "but one measures them where the matrix fits. The table has measured bytes only. "
        + of_curves(groups)
    )
    figure = {"algorithms": draw_returns(panels, columns=len(lines))}
    return Section(
        "algorithms", "Return and traffic with 8 agents", text, figure, _table(groups, "algo")
    )


def _as_dense(curves: Curves, record: StoredRun) -> Curves:
    size, messages = record.parameters, record.settings.agents * curves.costs["iterations"]
    up = 4.0 * (size * (size + 1) // 2 + size) * messages
    return replace(curves, costs=curves.costs | {"bytes_up": up, "bytes": up + 4 * size * messages})


def _selection(groups: Sequence[Group]) -> Section:
    lines = {f"{_settings(it).participation:.0%} drawn": Curves.of(it.records) for it in groups}
    panels = [Panel(groups[0].task, axis, lines) for axis in ("iterations", "bytes")]
    figure = {"selection": draw_returns(panels)}
    title = "FedNPG-ADMM with a share of 8 agents"
    return Section("selection", title, of_curves(groups), figure, _table(groups, "participation"))


def _uplink(groups: Sequence[Group]) -> Section:
    points: dict[str, dict[float, float]] = {}
    for (record,) in (group.records for group in groups):
        sizes = points.setdefault(NAMES[record.settings.algo], {})
        sizes[record.parameters] = record.history["bytes_up"][0]
    rows: list[Row] = [
        {"method": name, "d": size, "bytes_up": sent, "slope": _slope(sizes)}
        for name, sizes in points.items()
        for size, sent in sizes.items()
    ]
    scaling = Scaling(
        groups[0].task, "Parameters, d", "Bytes up per agent and iteration", _fitted(points)
    )
    text = "Measured, with real matrices in FedNPG's messages. The paper expects slopes of 2 and 1."
    return Section("uplink", "Uplink against d", text, {"uplink": draw_scalings([scaling])}, rows)


def _samples(groups: Sequence[Group]) -> Section:
    rows: list[Row] = []
    scalings = []
    for task in dict.fromkeys(group.task for group in groups):
        methods = _by_method([group for group in groups if group.task == task])
        means = [
            mean(curves.returns)[: curves.common]
            for lines in methods.values()
            for curves in lines.values()
        ]
        target = min(np.fmax.reduce(values) for values in means)
        points: dict[str, dict[float, float]] = {}
        for title, lines in methods.items():
            name = title.removeprefix(f"{task}, ")
            costs = {agents: curves.cost_to_reach(target) for agents, curves in lines.items()}
            points[name] = {n: it["samples_per_agent"] for n, it in costs.items() if it}
            shared: Row = {"task": task, "method": name, "target": float(target)}
            rows += [
                {**shared, "agents": n, "samples_per_agent": it, "slope": _slope(points[name])}
                for n, it in points[name].items()
            ]
        title = f"{task}, to a return of {target:.4g}"
        scalings.append(Scaling(title, "Agents, N", "Samples per agent (steps)", _fitted(points)))
    text = (
        "The agents split one batch of fixed size, as in the paper's bound. The target is the "
        "highest return that every mean curve of the task reaches. The paper expects a slope of −1."
    )
    return Section(
        "samples", "Samples per agent against N", text, {"samples": draw_scalings(scalings)}, rows
    )


def _full_length(groups: Sequence[Group]) -> Section:
    panels = [Panel(it.task, "iterations", {"FedNPG-ADMM": Curves.of(it.records)}) for it in groups]
    title = "FedNPG-ADMM with 8 agents, at the paper's length"
    figure = {"full-length": draw_returns(panels)}
    return Section("full-length", title, of_curves(groups), figure, _table(groups))


def _slope(points: Mapping[float, float]) -> float:
    return slope(list(points), list(points.values()))


def _fitted(
    lines: Mapping[str, Mapping[float, float]],
) -> dict[str, tuple[list[float], list[float]]]:
    return {
        f"{name}, slope {_slope(points):.2f}": (list(points), list(points.values()))
        for name, points in lines.items()
        if points
    }
