"""The report on any set of runs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.runs.metrics import TABLES
from fednpg.runs.watchers import SMOOTHING
from fednpg.storage.files import as_path
from fednpg.studies.breakdowns import agents_section, setting_section, tasks_section
from fednpg.studies.figures import Drawing, Panel, draw_returns, figure_name, legible
from fednpg.studies.groups import (
    EVALUATION,
    RETURNS,
    TRAINING,
    Group,
    by_task,
    find_runs,
    grouped,
)
from fednpg.studies.page import Cell, Row, Section, check_page, write_page
from fednpg.studies.statistics import (
    AXES,
    FEWEST_SEEDS,
    Curves,
    common_length,
    contests,
    finals,
    interval,
    mean,
)

Lines = dict[str, list[tuple[Group, Curves]]]  # by measure

MAX_RIVALS = 12  # the most groups of one task that are drawn, and that are compared in every pair
TARGET_SHARE = 0.9  # of the way from the lowest return to the highest, for an unset target
_TABLE = (
    "A row's seeds are cut to the length of its shortest run. A final value is the mean over the "
    "last tenth of that, at most 100 iterations. Where a task's rows differ in length, the return "
    "at common length compares them at the shortest. The last columns are the cost at which the "
    "mean curve first reaches the target, and are empty if it never does. A worst agent is the "
    "lowest at each iteration of each seed, and so need not be the same one throughout."
)
_OLDER = (
    " Runs of formats 1 to 3 logged a mean over episodes, which counts an agent for more the "
    "sooner its episodes end. Later ones log a mean over agents. A column says which a row shows."
)
_INTERVALS = (
    f" With {FEWEST_SEEDS} seeds or more, low and high bound a 95% interval: Student's for a "
    "return, and a bootstrap over the seeds for a cost or a probability."
)
_CONTESTS = (
    "The probability that a run of the one method has a higher final training return than a run "
    "of the other, over all pairs of their seeds. The p-value is Mann and Whitney's, on both "
    "sides. A winner is named only where that is below 0.05 after Benjamini and Hochberg's "
    "correction for the number of the task's pairs. Without one, a pair's order may be chance."
)
# Besides the algorithm, these settings change how many bytes an iteration takes.
_OF_BYTES = (
    "bits",
    "critic",
    "secure",
    "agents",
    "participation",
    "local_steps",
    "hidden",
    "replay",
)


def report(
    folders: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    target: float | None = None,
    smoothing: int = SMOOTHING,
    x: str | Sequence[str] = (),
) -> Path:
    """Compare runs in one page, and return its path. Figures and tables lie beside it as files.

    Args:
        folders: Runs, or folders of runs.
        out: The folder where the report goes.
        target: The return whose cost is tabulated. Unset: 90% of the way to the best.
        smoothing: The most iterations on each side over which a training curve is averaged.
        x: A swept setting, or an environment's argument, to draw the final return against.
    """
    if smoothing < 0:
        raise InputError(f"smoothing must be 0 or more, not {smoothing}")
    check_page(as_path(out))
    if isinstance(folders, str | Path):
        folders = [folders]
    groups = grouped(find_runs(folders))
    tasks = by_task(groups)
    lines = _lines(groups, smoothing)
    drawn = {task: _drawn_labels(rivals) for task, rivals in tasks.items()}

    summary = _with_legend_numbers(summary_rows(groups, target, smoothing), drawn)
    sections = [Section(name="table", title="Results", text=table_caption(groups), rows=summary)]
    sections.append(tasks_section(groups))
    sections += [setting_section(groups, name) for name in ([x] if isinstance(x, str) else x)]
    pairs = [row for rivals in tasks.values() for row in _contest_rows(rivals)]
    if pairs:
        sections.append(
            Section(name="contests", title="Is a method better?", text=_CONTESTS, rows=pairs)
        )
    caption = curves_caption(groups, smoothing)
    if any(len(rivals) > MAX_RIVALS for rivals in tasks.values()):
        caption += f" Only a task's highest {MAX_RIVALS} are drawn; the file has all."
    sections.append(Section(name="curves", title="Curves", text=caption, data=_curve_rows(lines)))
    for axis, title in AXES.items():
        figures = _figures(axis, lines, drawn)
        sections.append(
            Section(name=axis, title=f"Against {title.lower()}", text="", figures=figures)
        )
    shown = [group for group in groups if group.label in drawn[group.task]]
    by_agent = agents_section(shown, groups, smoothing)
    if by_agent.rows:
        sections.append(by_agent)
    return write_page(as_path(out), "fednpg report", sections)


def summary_rows(
    groups: Sequence[Group], target: float | None = None, smoothing: int = SMOOTHING
) -> list[Row]:
    """Return a row for each group: its seeds, its final values, and its cost to reach `target`."""
    tasks = by_task(groups).values()
    other_measures = [measure for measure in _measures(groups) if measure != TRAINING]
    has_older = _has_older(groups)
    lengths_differ = any(len({group.shortest for group in rivals}) > 1 for rivals in tasks)
    rows: list[Row] = []
    for rivals in tasks:
        lines = [Curves.of(group.runs, smoothing=smoothing) for group in rivals]
        task_target = _usual_target(lines) if target is None else target
        common = common_length(rivals)
        for group, curves in zip(rivals, lines, strict=True):
            row: dict[str, Cell] = {"task": group.task, "label": group.label, **group.differing}
            row["seeds"] = " ".join(str(run.settings.seed) for run in group.runs)
            row["unfinished"] = sum(not run.finished for run in group.runs)
            row["shortest_run"] = group.shortest
            if has_older:
                row["mean_over"] = group.mean_over
            returns = finals(group, group.shortest)
            row["final_return"] = float(mean(returns))
            row["low"], row["high"] = interval(returns)
            if lengths_differ:
                row["common_length"] = common
                row["return_at_common_length"] = float(mean(finals(group, common)))
            for measure in other_measures:
                row[f"final_{measure}"] = float(mean(finals(group, group.shortest, measure)))
            rows.append(row | _cost_cells(curves, task_target, _has_intervals(groups)))
    return rows


def _cost_cells(curves: Curves, target: float, with_intervals: bool) -> dict[str, Cell]:
    costs = {"to_target": curves.cost_to_reach(target)}
    if with_intervals:  # Without enough seeds, these columns would say nothing.
        costs["to_target_low"], costs["to_target_high"] = curves.cost_interval(target)
    cells: dict[str, Cell] = {"target": target}
    for axis in AXES:
        for name, cost in costs.items():
            cells[f"{axis}_{name}"] = cost.get(axis)
    return cells


def table_caption(groups: Sequence[Group]) -> str:
    """Return the text that explains these groups' `summary_rows`."""
    text = _TABLE + (_OLDER if _has_older(groups) else " A return is a mean over the agents.")
    if _has_intervals(groups):
        return text + _INTERVALS
    return f"{text} An interval needs {FEWEST_SEEDS} seeds, so a gap between rows may be noise."


def curves_caption(groups: Sequence[Group], smoothing: int = SMOOTHING) -> str:
    """Return the text that explains the lines and bands of these groups' curves."""
    text = "A thick line is the mean over seeds, and is dotted where only some have run."
    if smoothing:
        text += f" Training curves are smoothed over up to {smoothing} iterations on each side,"
        text += " and one for every 10 done."
    if _has_intervals(groups):
        text += " A band is Student's 95% interval of the mean."
    if any(1 < len(group.runs) < FEWEST_SEEDS for group in groups):
        text += " A thin line is one seed, where those are too few for an interval."
    return text


def _has_older(groups: Sequence[Group]) -> bool:
    """Tell whether any run logged its return as a mean over episodes, as formats 1 to 3 did."""
    return any(run.over_episodes for group in groups for run in group.runs)


def _has_intervals(groups: Sequence[Group]) -> bool:
    return any(len(group.runs) >= FEWEST_SEEDS for group in groups)


def _lines(groups: Sequence[Group], smoothing: int) -> Lines:
    """Return, for each measure, the curves of the groups that have it."""
    lines: Lines = {}
    for measure in _measures(groups):
        lines[measure] = []
        for group in groups:
            curves = Curves.of(group.runs, measure, smoothing)
            if np.isfinite(curves.returns).any():
                lines[measure].append((group, curves))
    return lines


def _contest_rows(rivals: Sequence[Group]) -> Iterator[Row]:
    """Compare every pair of a task's groups or, where those are many, the highest with the rest."""
    length = common_length(rivals)
    entrants = []
    for group in _ranked(rivals):
        returns = finals(group, length)
        if np.isfinite(returns).any():
            entrants.append((group.label, returns[np.isfinite(returns)]))
    if len(entrants) <= MAX_RIVALS:
        pairs = list(combinations(entrants, 2))
    else:
        highest, *rest = entrants
        pairs = [(highest, rival) for rival in rest]
    if not pairs:
        return

    results = contests([(one, other) for (_, one), (_, other) in pairs])
    for pair, (statistics, differs) in zip(pairs, results, strict=True):
        (label, one), (rival, other) = pair
        leader = label if statistics["probability"] > 0.5 else rival
        yield {
            "task": rivals[0].task,
            "method": label,
            "against": rival,
            "at_iteration": length,
            "seeds": f"{len(one)} and {len(other)}",
            **statistics,
            "winner": leader if differs else None,
        }


def _curve_rows(lines: Lines) -> Iterator[Row]:
    """Yield a row for each point of each measure's lines, as they are drawn."""
    columns = (*AXES, "value", "low", "high")
    for measure, pairs in lines.items():
        for group, curves in pairs:
            known = np.isfinite(curves.returns).any(axis=0)
            for seed, values in _values_by_seed(group, curves.returns).items():
                head = {"task": group.task, "label": group.label, "measure": measure, "seed": seed}
                points = np.transpose([*curves.costs.values(), *values])
                for point in points[known].tolist():
                    yield head | dict(zip(columns, point, strict=True))


def _values_by_seed(group: Group, returns: Array) -> dict[str, list[Array]]:
    """Return the values and the interval's ends of the mean, and of each seed that is drawn."""
    values = {"mean": [mean(returns), *interval(returns)]}
    if 1 < len(returns) < FEWEST_SEEDS:
        no_end = np.full(returns.shape[1], np.nan)
        for run, own in zip(group.runs, returns, strict=True):
            values[str(run.settings.seed)] = [own, no_end, no_end]
    return values


def _with_legend_numbers(rows: list[Row], drawn: dict[str, list[str]]) -> list[Row]:
    """Add a first column with the number that a legend gave each label, if it gave any."""
    numbers: dict[tuple[Cell, Cell], str] = {}
    for task, labels in drawn.items():
        for label, text in zip(labels, legible(labels), strict=True):
            if text.startswith("#") and text.split() != label.split():
                numbers[task, label] = text.split()[0]
    if not numbers:
        return rows
    return [{"in_legend": numbers.get((row["task"], row["label"]), ""), **row} for row in rows]


def _measures(groups: Sequence[Group]) -> list[str]:
    """Return the name of the training return, and then of every other measure that a run has."""
    known = {
        name
        for group in groups
        for run in group.runs
        for name, values in run.history.columns.items()
        if np.isfinite(values).any()
    }
    returns = [name for name in RETURNS if name in known or name == TRAINING]
    tables = [name for name in known if name.partition("/")[0] in TABLES and "/" in name]
    return returns + sorted(tables)


def _ranked(rivals: Sequence[Group]) -> list[Group]:
    """Sort a task's groups from the highest return at their common length."""
    length = common_length(rivals)

    def score(group: Group) -> float:
        return float(np.nan_to_num(mean(finals(group, length)), nan=-np.inf))

    return sorted(rivals, key=score, reverse=True)


def _drawn_labels(rivals: Sequence[Group]) -> list[str]:
    highest = {group.label for group in _ranked(rivals)[:MAX_RIVALS]}
    return [group.label for group in rivals if group.label in highest]


def _usual_target(lines: Sequence[Curves]) -> float:
    """Return the value 90% of the way from the lowest point of any mean curve to the highest."""
    values = np.concatenate([mean(curves.returns)[: curves.common] for curves in lines])
    values = values[np.isfinite(values)]
    return float(values.min() + TARGET_SHARE * np.ptp(values)) if len(values) else math.nan


def _figures(axis: str, lines: Lines, drawn: dict[str, list[str]]) -> dict[str, Drawing]:
    """Draw a figure for each task and measure, so that each fits a column."""
    figures: dict[str, Drawing] = {}
    for task, labels in drawn.items():
        for measure, pairs in lines.items():
            if measure not in (TRAINING, EVALUATION) and axis != "samples_per_agent":
                continue  # Only the mean returns are drawn against every axis.
            of_task = [pair for pair in pairs if pair[0].task == task and pair[0].label in labels]
            if not of_task:
                continue
            legend = dict(zip(labels, labels, strict=True))
            if axis.startswith("bytes"):
                legend |= _labels_for_bytes([group for group, _ in of_task])
            shown = {legend[group.label]: curves for group, curves in of_task}
            parts = [axis, task if len(drawn) > 1 else "", "" if measure == TRAINING else measure]
            panel = Panel(title=task, axis=axis, lines=shown, measure=_measure_title(measure))
            figures[figure_name(parts, figures)] = draw_returns([panel], order=[*legend.values()])
    return figures


def _labels_for_bytes(rivals: Sequence[Group]) -> dict[str, str]:
    """Add to each label the settings that it does not show, but that change the bytes."""
    values = [{name: group.differing.get(name) for name in _OF_BYTES} for group in rivals]
    differing = [name for name in _OF_BYTES if len({own[name] for own in values}) > 1]
    labels = {}
    for group, own in zip(rivals, values, strict=True):
        unshown = [f"{name} = {own[name]}" for name in differing if name not in group.label_parts]
        labels[group.label] = f"{group.label} ({', '.join(unshown)})" if unshown else group.label
    return labels


def _measure_title(measure: str) -> str:
    if measure in RETURNS:
        return RETURNS[measure]
    table, _, key = measure.partition("/")
    return f"{key}, in evaluation" if table.startswith("eval_") else key
