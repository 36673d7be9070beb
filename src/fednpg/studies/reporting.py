"""The report on any set of runs."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product
from pathlib import Path

import numpy as np

from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.runs.watchers import REACH
from fednpg.storage.files import as_path
from fednpg.studies.figures import Drawing, Panel, draw_returns, legible
from fednpg.studies.groups import EVALUATION, TRAINING, Group, by_task, find_runs, grouped
from fednpg.studies.page import Cell, Row, Section, check_page, write_page
from fednpg.studies.statistics import (
    AXES,
    FEWEST_SEEDS,
    Curves,
    contests,
    final_return,
    interval,
    mean,
)

Lines = dict[str, list[tuple[Group, Curves]]]  # by measure

MAX_RIVALS = 12  # of one task, that are drawn, and that are compared in every pair
_TABLE = (
    "A row's seeds are cut to the length of its shortest run. A final value is the mean over the "
    "last tenth of that, at most 100 iterations. Where a task's rows differ in length, the return "
    "at common length compares them at the shortest. The last columns are the cost at which the "
    "mean curve first reaches the target, and are empty if it never does."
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
_TITLES = {TRAINING: "Training return per episode", EVALUATION: "Evaluation return per episode"}


def report(
    folders: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    target: float | None = None,
    smoothing: int = REACH,
) -> Path:
    """Compare runs in one page, and return its path. Figures and tables lie beside it as files.

    Args:
        folders: Runs, or folders of runs.
        out: The folder where the report goes.
        target: The return whose cost is tabulated. Unset: 90% of the way to the best.
        smoothing: The most iterations on each side over which a training curve is averaged.
    """
    if smoothing < 0:
        raise InputError(f"smoothing must be 0 or more, not {smoothing}")
    check_page(as_path(out))
    groups = grouped(find_runs([folders] if isinstance(folders, str | Path) else folders))
    lines: Lines = {}
    for measure in _measures(groups):
        pairs = [(it, Curves.of(it.runs, measure, smoothing)) for it in groups]
        lines[measure] = [pair for pair in pairs if np.isfinite(pair[1].returns).any()]
    tasks = by_task(groups)
    drawn = {task: _drawn(rivals) for task, rivals in tasks.items()}
    rows = _with_legend_numbers(summary_rows(groups, target, smoothing), drawn)
    sections = [Section("table", "Results", of_table(groups), rows=rows)]
    if rows := [row for rivals in tasks.values() for row in _contest_rows(rivals)]:
        sections.append(Section("contests", "Is a method better?", _CONTESTS, rows=rows))
    text = of_curves(groups, smoothing)
    if any(len(rivals) > MAX_RIVALS for rivals in tasks.values()):
        text += f" Only a task's highest {MAX_RIVALS} are drawn; the file has all."
    sections.append(Section("curves", "Curves", text, data=_curve_rows(lines)))
    for axis, title in AXES.items():
        figures = dict(_figures(axis, lines, drawn))
        sections.append(Section(axis, f"Against {title.lower()}", "", figures))
    return write_page(as_path(out), "fednpg report", sections)


def summary_rows(
    groups: Sequence[Group], target: float | None = None, smoothing: int = REACH
) -> list[Row]:
    tasks, others = by_task(groups).values(), _measures(groups)[1:]
    uneven = any(len({it.shortest for it in rivals}) > 1 for rivals in tasks)
    # A cost has no interval without enough seeds, and its columns would say nothing.
    ends = ("", "_low", "_high") if any(len(it.runs) >= FEWEST_SEEDS for it in groups) else ("",)
    rows: list[Row] = []
    for rivals in tasks:
        lines = [Curves.of(it.runs, smoothing=smoothing) for it in rivals]
        aim = _usual_target(lines) if target is None else target
        common = min(it.shortest for it in rivals)
        for group, curves in zip(rivals, lines, strict=True):
            finals = _finals(group, group.shortest)
            row: dict[str, Cell] = {"task": group.task, "label": group.label, **group.differing}
            row["seeds"] = " ".join(str(it.settings.seed) for it in group.runs)
            row["unfinished"] = sum(not it.finished for it in group.runs)
            row["shortest_run"] = group.shortest
            if _has_older(groups):
                row["mean_over"] = group.mean_over
            row["final_return"] = float(mean(finals))
            row["low"], row["high"] = interval(finals)
            if uneven:
                row["common_length"] = common
                row["return_at_common_length"] = float(mean(_finals(group, common)))
            for measure in others:
                row[f"final_{measure}"] = float(mean(_finals(group, group.shortest, measure)))
            row["target"] = aim
            costs = [curves.cost_to_reach(aim), *curves.cost_interval(aim)]
            for axis in AXES:
                for end, cost in zip(ends, costs, strict=False):
                    row[f"{axis}_to_target{end}"] = cost.get(axis)
            rows.append(row)
    return rows


def of_table(groups: Sequence[Group]) -> str:
    text = _TABLE + (_OLDER if _has_older(groups) else " A return is a mean over the agents.")
    if any(len(it.runs) >= FEWEST_SEEDS for it in groups):
        return text + _INTERVALS
    return f"{text} An interval needs {FEWEST_SEEDS} seeds, so a gap between rows may be noise."


def _has_older(groups: Sequence[Group]) -> bool:
    return any(run.over_episodes for group in groups for run in group.runs)


def of_curves(groups: Sequence[Group], smoothing: int = REACH) -> str:
    counts = [len(it.runs) for it in groups]
    sentences = {
        "A thick line is the mean over seeds, and is dotted where only some have run.": True,
        f"Training curves are smoothed over up to {smoothing} iterations on each side.": smoothing,
        "A band is Student's 95% interval of the mean.": max(counts) >= FEWEST_SEEDS,
        "A thin line is one seed, where those are too few for an interval.": any(
            1 < it < FEWEST_SEEDS for it in counts
        ),
    }
    return " ".join(sentence for sentence, holds in sentences.items() if holds)


def _contest_rows(rivals: Sequence[Group]) -> Iterator[Row]:
    """Every pair of a task's groups or, where those are many, the highest against each other."""
    length = min(it.shortest for it in rivals)
    finals = [(it.label, _finals(it, length)) for it in _ranked(rivals)]
    finals = [(label, it[np.isfinite(it)]) for label, it in finals if np.isfinite(it).any()]
    few = len(finals) <= MAX_RIVALS
    pairs = list(combinations(finals, 2) if few else product(finals[:1], finals[1:]))
    results = contests([(one, other) for (_, one), (_, other) in pairs])
    for ((label, one), (rival, other)), (figures, clear) in zip(pairs, results, strict=False):
        names: Row = {"task": rivals[0].task, "method": label, "against": rival}
        seeds = f"{len(one)} and {len(other)}"
        winner = (label if figures["probability"] > 0.5 else rival) if clear else None
        yield {**names, "at_iteration": length, "seeds": seeds, **figures, "winner": winner}


def _curve_rows(lines: Lines) -> Iterator[Row]:
    """Each measure's lines, as they are drawn."""
    columns = (*AXES, "value", "low", "high")
    for measure, pairs in lines.items():
        for group, curves in pairs:
            returns, known = curves.returns, np.isfinite(curves.returns).any(axis=0)
            seeds = {"mean": [mean(returns), *interval(returns)]}
            if 1 < len(returns) < FEWEST_SEEDS:
                for run, own in zip(group.runs, returns, strict=True):
                    seeds[str(run.settings.seed)] = [own, own * np.nan, own * np.nan]
            for seed, values in seeds.items():
                head = {"task": group.task, "label": group.label, "measure": measure, "seed": seed}
                for point in np.transpose([*curves.costs.values(), *values])[known].tolist():
                    yield head | dict(zip(columns, point, strict=True))


def _with_legend_numbers(rows: list[Row], drawn: dict[str, list[str]]) -> list[Row]:
    numbers: dict[tuple[Cell, Cell], str] = {
        (task, label): text.split()[0]
        for task, labels in drawn.items()
        for label, text in zip(labels, legible(labels), strict=True)
        if text.startswith("#") and text.split() != label.split()
    }
    if not numbers:
        return rows
    return [{"in_legend": numbers.get((row["task"], row["label"]), ""), **row} for row in rows]


def _measures(groups: Sequence[Group]) -> list[str]:
    """The training return, and then whatever else any run has."""
    columns = (it for group in groups for run in group.runs for it in run.history.columns.items())
    known = {name for name, values in columns if np.isfinite(values).any()}
    return [TRAINING, *known & {EVALUATION}, *sorted(name for name in known if "/" in name)]


def _ranked(rivals: Sequence[Group]) -> list[Group]:
    """From the highest return at their common length."""
    length = min(it.shortest for it in rivals)
    return sorted(rivals, key=lambda it: -np.nan_to_num(mean(_finals(it, length)), nan=-np.inf))


def _drawn(rivals: Sequence[Group]) -> list[str]:
    highest = {it.label for it in _ranked(rivals)[:MAX_RIVALS]}
    return [it.label for it in rivals if it.label in highest]


def _finals(group: Group, length: int, measure: str = TRAINING) -> Array:
    return np.array([final_return(it.history.cut(length), measure) for it in group.runs])


def _usual_target(lines: Sequence[Curves], share: float = 0.9) -> float:
    """A share of the way from the lowest point of any mean curve to the highest."""
    values = np.concatenate([mean(it.returns)[: it.common] for it in lines])
    values = values[np.isfinite(values)]
    return float(values.min() + share * np.ptp(values)) if len(values) else math.nan


def _figures(axis: str, lines: Lines, drawn: dict[str, list[str]]) -> Iterator[tuple[str, Drawing]]:
    """One per task and measure, so that each fits a column. Only returns get every axis."""
    taken: set[str] = set()
    for task, labels in drawn.items():
        for measure, pairs in lines.items():
            own = {it.label: line for it, line in pairs if it.task == task and it.label in labels}
            if own and (measure in _TITLES or axis == "samples_per_agent"):
                words = [axis, task * (len(drawn) > 1), measure * (measure != TRAINING)]
                name = "-".join(re.findall(r"\w+", " ".join(words).lower(), re.ASCII))[:100]
                name += f"-{len(taken)}" * (name in taken)
                taken.add(name)
                kind, _, key = measure.partition("/")
                title = _TITLES.get(measure) or key + ", in evaluation" * (kind == "eval_info")
                yield name, draw_returns([Panel(task, axis, own, title)], order=labels)
