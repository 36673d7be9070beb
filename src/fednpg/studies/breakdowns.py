"""The sections of a report that cut its runs another way: by agent, by task, or by one setting."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from fednpg.arrays import Array
from fednpg.errors import InputError, unknown
from fednpg.runs.metrics import AGENT, EVALUATED_AGENT
from fednpg.studies.figures import Drawing, Panel, draw_against, draw_returns, figure_name
from fednpg.studies.groups import EVALUATION, RETURNS, TRAINING, Group, Series, by_task
from fednpg.studies.page import Cell, Row, Section
from fednpg.studies.statistics import (
    FEWEST_SEEDS,
    FEWEST_STRATIFIED,
    Curves,
    common_length,
    finals,
    interquartile_mean,
    interval,
    mean,
)

MAX_DRAWN_AGENTS = 16

_AGENTS = (
    "Each agent's final return in its own environment, as a mean over the seeds. Under secure "
    "aggregation a run does not log these."
)
_TASKS = "The final training return of each method on each task, at the task's common length."
_STUDENTS = f" With {FEWEST_SEEDS} seeds or more, ± is Student's 95% interval."
_INTERQUARTILE = (
    " The last columns are the interquartile mean over all tasks and seeds (Agarwal et al., 2021), "
    "for a method that ran on every task. A task's lowest run counts as 0, and its highest as 1. "
    f"With {FEWEST_STRATIFIED} seeds or more on each, low and high bound a 95% interval, by a "
    "bootstrap that is stratified by task."
)
_AGAINST = (
    "The final returns, at the length of the shortest run in a figure. A tick is one seed, "
    f"and with {FEWEST_SEEDS} seeds or more a bar is Student's 95% interval."
)


def tasks_section(groups: Sequence[Group]) -> Section:
    """Tabulate each method on each task, as a paper would, and sum up several tasks."""
    scores: dict[str, dict[str, Array]] = {group.label: {} for group in groups}
    tasks = by_task(groups)
    for task, rivals in tasks.items():
        for group in rivals:
            values = finals(group, common_length(rivals))
            scores[group.label][task] = values[np.isfinite(values)]

    rows: list[Row] = []
    for label, own in scores.items():
        row: dict[str, Cell] = {"method": label}
        row |= {task: _with_interval(own.get(task, np.empty(0))) for task in tasks}
        if len(tasks) > 1:
            summary = [math.nan] * 3
            if all(len(own.get(task, ())) for task in tasks):
                summary = interquartile_mean([_normalised(own[task], task, scores) for task in own])
            row |= dict(zip(("normalised_interquartile_mean", "low", "high"), summary, strict=True))
        rows.append(row)
    has_intervals = any(len(group.runs) >= FEWEST_SEEDS for group in groups)
    text = (
        _TASKS + (_STUDENTS if has_intervals else "") + (_INTERQUARTILE if len(tasks) > 1 else "")
    )
    return Section(name="tasks", title="Each method on each task", text=text, rows=rows)


def _with_interval(values: Array) -> str:
    if not len(values):
        return ""
    middle = float(values.mean())
    _, high = interval(values)
    text = f"{middle:,.0f}" if abs(middle) >= 1000 else f"{middle:.4g}"
    return text if math.isnan(high) else f"{text} ± {float(f'{high - middle:.2g}'):,g}"


def _normalised(values: Array, task: str, scores: dict[str, dict[str, Array]]) -> Array:
    every_run = np.concatenate([own[task] for own in scores.values() if task in own])
    return np.asarray((values - every_run.min()) / (np.ptp(every_run) or 1))


def agents_section(drawn: Sequence[Group], groups: Sequence[Group], smoothing: int) -> Section:
    """Tabulate each agent's returns in all `groups`, and draw them in the `drawn` ones."""
    figures: dict[str, Drawing] = {}
    for task, rivals in by_task(drawn).items():
        panels = []
        for group in rivals:
            lines = {
                f"Agent {agent}": Curves.of(group.runs, f"{AGENT}/{agent}", smoothing)
                for agent in _agents_of(group)[:MAX_DRAWN_AGENTS]
            }
            lines = {name: line for name, line in lines.items() if np.isfinite(line.returns).any()}
            if lines:
                panels.append(Panel(group.label, "samples_per_agent", lines, seeds=False))
        if panels:
            figures[figure_name(["agents", task], figures)] = draw_returns(panels, of_task=task)
    rows = [row for group in groups for row in _agent_rows(group)]
    return Section(name="agents", title="Each agent", text=_AGENTS, figures=figures, rows=rows)


def _agents_of(group: Group) -> list[int]:
    """Return the agents whose own returns the group's runs have logged, if there are several."""
    names = {name for run in group.runs for name in run.history.columns}
    agents = range(group.settings.agents if group.settings.agents > 1 else 0)
    return [agent for agent in agents if {f"{AGENT}/{agent}", f"{EVALUATED_AGENT}/{agent}"} & names]


def _agent_rows(group: Group) -> Iterator[Row]:
    for agent in _agents_of(group):
        training = finals(group, group.shortest, f"{AGENT}/{agent}")
        low, high = interval(training)
        evaluation = finals(group, group.shortest, f"{EVALUATED_AGENT}/{agent}")
        yield {
            "task": group.task,
            "label": group.label,
            "agent": str(agent),
            "final_return": float(mean(training)),
            "low": low,
            "high": high,
            f"final_{EVALUATION}": float(mean(evaluation)),
        }


def setting_section(groups: Sequence[Group], asked: str) -> Section:
    """Draw the final return against one setting, with a line for each method."""
    name = _swept(groups, asked)
    # A panel has the groups that share a task, or would but for this setting.
    panels: dict[str, list[Group]] = {}
    for group in groups:
        panels.setdefault(group.without(name).task, []).append(group)

    figures: dict[str, Drawing] = {}
    rows: list[Row] = []
    known = {name for group in groups for run in group.runs for name in _measured(run.history)}
    measures = [measure for measure in RETURNS if measure in known]
    for task, members in panels.items():
        length = common_length(members)
        lines: dict[str, dict[str, dict[str, Array]]] = {measure: {} for measure in measures}
        for group in members:
            label = group.without(name).label
            value = group.differing[name]
            row: dict[str, Cell] = {"task": task, "label": label, name: value}
            for measure in measures:
                returns = finals(group, length, measure)
                lines[measure].setdefault(label, {})[value] = returns
                column = "final_return" if measure == TRAINING else f"final_{measure}"
                row[column] = float(mean(returns))
                row[f"{column}_low"], row[f"{column}_high"] = interval(returns)
            rows.append(row)
        for measure, own in lines.items():
            parts = ["against", name, task, "" if measure == TRAINING else measure]
            drawing = draw_against(task, name, RETURNS[measure], _places(own), own)
            figures[figure_name(parts, figures)] = drawing
    file_name = figure_name(["against", name], {})
    return Section(file_name, f"Against {name}", _AGAINST, figures=figures, rows=rows)


def _measured(history: Series) -> list[str]:
    return [name for name, values in history.columns.items() if np.isfinite(values).any()]


def _swept(groups: Sequence[Group], asked: str) -> str:
    """Find a swept setting by its name. An environment's argument may go by its last part."""
    swept = list(groups[0].differing)
    asked = asked.replace("-", "_")
    found = [asked] if asked in swept else [name for name in swept if name.endswith(f".{asked}")]
    if not swept:
        raise InputError(f"the runs differ in no setting, so {asked!r} cannot be the x-axis")
    if not found:
        raise InputError(f"{unknown('swept setting', asked, swept)}; they are {', '.join(swept)}")
    if len(found) > 1:
        raise InputError(f"{asked!r} could be any of {', '.join(found)}; name one")
    return found[0]


def _places(lines: dict[str, dict[str, Array]]) -> dict[str, float] | None:
    """Return the number that each of a setting's values is, or None if some value is no number."""
    with suppress(ValueError):
        return {value: float(value) for points in lines.values() for value in points}
    return None
