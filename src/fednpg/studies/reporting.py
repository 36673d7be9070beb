"""The report on any set of runs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fednpg.errors import InputError
from fednpg.runs.curve import REACH
from fednpg.storage.files import as_path
from fednpg.studies import tables
from fednpg.studies.figures import Drawing, Panel, draw_returns
from fednpg.studies.groups import Group, StoredRun, find_records, grouped
from fednpg.studies.lettering import legible
from fednpg.studies.page import Section, check_page, write_page
from fednpg.studies.series import EVALUATION, TRAINING
from fednpg.studies.statistics import AXES, FEWEST_SEEDS, Curves

Lines = dict[str, list[tuple[Group, Curves]]]  # by measure

TABLE = (
    "A row's seeds are cut to the length of its shortest run. A final value is the mean over the "
    "last tenth of that, at most 100 iterations. Where a task's rows differ in length, the return "
    "at common length compares them at the shortest. The last columns are the cost at which the "
    "mean curve first reaches the target, and are empty if it never does."
)
_INTERVALS = (
    f" With {FEWEST_SEEDS} seeds or more, low and high bound a 95% interval: Student's for a "
    "return, and a bootstrap over the seeds for a cost or a probability."
)
_CONTESTS = (
    "The probability that a run of the one method has a higher final training return than a run "
    "of the other, over all pairs of their seeds. The p-value is Mann and Whitney's, on both sides."
)
_TITLES = {TRAINING: "Training return per episode", EVALUATION: "Evaluation return per episode"}


def report(
    folders: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    target: float | None = None,
    smoothing: int = REACH,
) -> Path:
    """Compare runs in one page, whose path it gives. Figures and tables lie beside it as files.

    Args:
        folders: Runs, or folders of runs.
        out: Where the report goes.
        target: The return whose cost is tabulated. Unset: 90% of the way to the best.
        smoothing: The most iterations on each side over which a training curve is averaged.
    """
    if smoothing < 0:
        raise InputError(f"smoothing must be 0 or more, not {smoothing}")
    check_page(as_path(out))
    records = find_records([folders] if isinstance(folders, str | Path) else folders)
    return write_report(records, as_path(out), target, smoothing)


def write_report(
    records: Sequence[StoredRun], out: Path, target: float | None, smoothing: int = REACH
) -> Path:
    groups = grouped(records)
    lines: Lines = {}
    for measure in tables.measures(groups):
        pairs = [(it, Curves.of(it.records, measure, smoothing)) for it in groups]
        lines[measure] = [pair for pair in pairs if np.isfinite(pair[1].returns).any()]
    drawn = {task: _drawn(rivals) for task, rivals in tables.by_task(groups).items()}
    legends = {
        (task, one): text
        for task, it in drawn.items()
        for one, text in zip(it, legible(it), strict=True)
    }
    rows = tables.summary_rows(groups, target, smoothing)
    if any(text.split() != label.split() for (_, label), text in legends.items()):
        keys = [legends.get((str(row["task"]), str(row["label"])), "") for row in rows]
        rows = [
            {"in_legend": key.partition(" ")[0] * key.startswith("#"), **row}
            for key, row in zip(keys, rows, strict=True)
        ]

    sections = [Section("table", "Results", TABLE + intervals(groups), rows=rows)]
    if contests := tables.contest_rows(groups):
        sections.append(Section("contests", "Which method is better", _CONTESTS, rows=contests))
    text = of_curves(groups, smoothing)
    if any(len(rivals) > tables.MAX_RIVALS for rivals in tables.by_task(groups).values()):
        text += f" Only a task's best {tables.MAX_RIVALS} are drawn; the file has all."
    sections.append(Section("curves", "Curves", text, data=tables.curves_csv(lines)))
    for name, axis in AXES.items():
        figures = dict(_figures(name, lines, drawn))
        sections.append(Section(name, f"Against {axis.title.lower()}", "", figures))
    return write_page(out, "fednpg report", sections)


def intervals(groups: Sequence[Group]) -> str:
    enough = any(len(it.records) >= FEWEST_SEEDS for it in groups)
    return _INTERVALS if enough else f" An interval needs {FEWEST_SEEDS} seeds, so none is given."


def of_curves(groups: Sequence[Group], smoothing: int = REACH) -> str:
    counts = [len(it.records) for it in groups]
    sentences = {
        "A thick line is the mean over seeds, and is dotted where only some have run.": True,
        f"Training curves are smoothed over up to {smoothing} iterations on each side.": smoothing,
        "A band is Student's 95% interval of the mean.": max(counts) >= FEWEST_SEEDS,
        "A thin line is one seed, where those are too few for an interval.": any(
            1 < it < FEWEST_SEEDS for it in counts
        ),
    }
    return " ".join(sentence for sentence, holds in sentences.items() if holds)


def _drawn(rivals: Sequence[Group]) -> list[str]:
    best = {it.label for it in tables.ranked(rivals)[: tables.MAX_RIVALS]}
    return [it.label for it in rivals if it.label in best]


def _figures(axis: str, lines: Lines, drawn: dict[str, list[str]]) -> Iterator[tuple[str, Drawing]]:
    """One per task and measure, so that each fits a column. Only returns get every axis."""
    taken: set[str] = set()
    for task, labels in drawn.items():
        for measure, pairs in lines.items():
            own = {
                it.label: curves for it, curves in pairs if it.task == task and it.label in labels
            }
            if own and (measure in _TITLES or axis == "samples_per_agent"):
                words = [axis, task * (len(drawn) > 1), measure * (measure != TRAINING)]
                name = "-".join(re.findall(r"\w+", " ".join(words).lower(), re.ASCII))[:100]
                name += f"-{len(taken)}" * (name in taken)
                taken.add(name)
                kind, _, key = measure.partition("/")
                title = _TITLES.get(measure) or key + ", in evaluation" * (kind == "eval_info")
                yield name, draw_returns([Panel(task, axis, own, title)], order=labels)
