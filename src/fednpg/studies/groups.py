"""Reading stored runs, and grouping those that differ only in their seed."""

import ast
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fednpg.algorithms.catalogue import idle_options
from fednpg.arguments import flattened
from fednpg.arrays import Array
from fednpg.config import ARGUMENTS, INCIDENTAL, Settings
from fednpg.errors import InputError
from fednpg.policy.saved import StoredPolicy
from fednpg.runs.folder import RECORD_FILE, RunFolder, RunRecord
from fednpg.runs.loop import reason_to_stop
from fednpg.runs.metrics import AGENT, EVALUATED_AGENT, TABLES, Metrics, read_metrics
from fednpg.runs.watchers import SMOOTHING, smoothed
from fednpg.storage.files import as_path

TRAINING = "return_mean"
EVALUATION = "eval_return"
WORST = "worst_agent_return"
EVALUATED_WORST = "eval_worst_agent_return"
RETURNS = {  # the measures that are returns, with their titles
    TRAINING: "Training return per episode",
    EVALUATION: "Evaluation return per episode",
    WORST: "Worst agent, in training",
    EVALUATED_WORST: "Worst agent, in evaluation",
}
MAX_AGENT_COLUMNS = 64  # A run with more agents has only the worst one's columns.
_COUNTS = ("iteration", "episodes", "env_steps", "bytes_up", "bytes_down")
_COLUMNS = (*_COUNTS, TRAINING, EVALUATION, "kl", "gain", "seconds")
_OF_SAFEGUARDS = ("controller_return", "fallback_share", "taken_back", "overridden")
# A label uses these settings before any other.
_FOREMOST = ("env", "label", "algo", "agents", "participation")
# These traits, and the environment's arguments, make a task of their own.
_OF_TASKS = ("wrapper", "factory", "limit")

Description = dict[str, str]  # a group's traits as text, by name

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Series:
    """A run's metrics as columns, which take far less memory than its lines.

    NaN stands for no value. An entry of a table of metrics is TABLE/KEY, as in info/KEY.
    """

    columns: dict[str, Array]

    @classmethod
    def of(cls, history: Sequence[Metrics]) -> "Series":
        """Turn a run's lines of metrics into columns."""
        columns = {name: [getattr(metrics, name) for metrics in history] for name in _COLUMNS}
        for kind in TABLES:
            tables = [getattr(metrics, kind) for metrics in history]
            for key in dict.fromkeys(key for table in tables for key in table):
                columns[f"{kind}/{key}"] = [table.get(key) for table in tables]
        for name in _OF_SAFEGUARDS:
            if any(getattr(metrics, name) is not None for metrics in history):
                columns[name] = [getattr(metrics, name) for metrics in history]
        arrays = {name: np.array(values, float) for name, values in columns.items()}
        training = [zip(one.agents, one.agent_returns, strict=False) for one in history]
        evaluations = [enumerate(one.eval_agent_returns) for one in history]
        arrays |= _by_agent(training, AGENT, WORST, SMOOTHING)
        arrays |= _by_agent(evaluations, EVALUATED_AGENT, EVALUATED_WORST, smoothing=None)
        return cls(arrays)

    def __len__(self) -> int:
        return len(self.columns["iteration"])

    def __getitem__(self, name: str) -> Array:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def cut(self, length: int) -> "Series":
        """Return its first `length` iterations."""
        return Series({name: values[:length] for name, values in self.columns.items()})

    def starts(self, longer: "Series") -> bool:
        """Tell whether it is a copy of that run, or of its beginning."""
        names = self.columns.keys() - {
            "seconds",
            WORST,
        }  # The last is smoothed, and so looks ahead.
        return all(
            np.array_equal(self[name], longer[name][: len(self)], equal_nan=True) for name in names
        )

    @property
    def seconds(self) -> Array:
        """The time so far without start-up: the first iteration counts as a typical one at most."""
        durations = np.diff(self["seconds"], prepend=0)
        start_up = 0
        if len(durations) > 1:
            start_up = max(0, durations[0] - np.median(durations[1:]))
        return self["seconds"] - start_up


def _by_agent(
    iterations: Sequence[Iterable[tuple[int, float | None]]],
    name: str,
    worst: str,
    smoothing: int | None,
) -> dict[str, Array]:
    """Return a column for each of several agents that has a value, and one for the lowest of them.

    The lowest of noisy returns would be too low, so with `smoothing` each is smoothed first.
    """
    columns: dict[int, Array] = defaultdict(lambda: np.full(len(iterations), np.nan))
    for row, pairs in enumerate(iterations):
        for agent, value in pairs:
            if value is not None:
                columns[agent][row] = value
    if len(columns) < 2:
        return {}
    curves = [own if smoothing is None else smoothed(own, smoothing) for own in columns.values()]
    named = {f"{name}/{agent}": columns[agent] for agent in sorted(columns)}
    return {worst: np.min(curves, axis=0)} | (named if len(named) <= MAX_AGENT_COLUMNS else {})


@dataclass(frozen=True)
class StoredRun:
    """What a run folder says, finished or not."""

    settings: Settings
    record: RunRecord
    history: Series
    start: str | None  # the digest of the policy that it started from
    finished: bool
    path: Path
    over_episodes: int = 0  # how many of its first iterations logged a mean over episodes

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        """Read the run in a folder."""
        folder = RunFolder(path)
        record = folder.read_record()
        settings = folder.read_settings()
        history = read_metrics(folder.metrics)
        return cls(
            settings=settings,
            record=record,
            history=Series.of(history),
            start=StoredPolicy.read(folder.start).digest if folder.start.exists() else None,
            finished=record.site or bool(reason_to_stop(settings, history)),
            path=path,
            over_episodes=sum(metrics.mean_over == "episodes" for metrics in history),
        )

    def as_asked(self, settings: Settings) -> "StoredRun":
        """Cut the run to the length that an experiment asked for, since experiments share runs."""
        return replace(self, settings=settings, history=self.history.cut(settings.iterations))

    def traits(self) -> dict[str, object]:
        """Return all that makes it an experiment of its own, in the order that labels use.

        Each argument of its environment is a trait by itself.
        """
        omitted = {*INCIDENTAL, "seed", *idle_options(self.settings)}
        values = {name: value for name, value in self.settings if name not in omitted}
        values["env"] = self.settings.env or self.record.task
        values["label"] = self.settings.label
        values["secure"] = bool(self.settings.secure)
        tables = {name: values.pop(name) for name in ARGUMENTS}
        arguments = flattened({name: table for name, table in tables.items() if table})
        return (
            {name: values[name] for name in _FOREMOST}
            | values
            | {key: repr(value) for key, value in sorted(arguments.items())}
            | {"factory": self.record.factory, "start": self.start, "source": self.record.source}
            | {"changed": "; ".join(self.record.changed) or None}
        )


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    task: str
    label: str
    differing: dict[str, str]  # its value of each setting that differs between the groups
    runs: Sequence[StoredRun]
    # The parts of the names of its task and of its label, each under the trait that it shows.
    task_parts: Description = field(default_factory=dict)
    label_parts: Description = field(default_factory=dict)

    def without(self, trait: str) -> "Group":
        """Return the group with one trait left out of its task's name and of its label."""
        task, label = (
            ", ".join(part for name, part in parts.items() if name != trait)
            for parts in (self.task_parts, self.label_parts)
        )
        return replace(self, task=task, label=label or self.settings.algo)

    @property
    def settings(self) -> Settings:
        """The settings of its first run."""
        return self.runs[0].settings

    @property
    def mean_over(self) -> str:
        """What its returns are means over: agents, episodes, or both."""
        kinds = {"episodes" for run in self.runs if run.over_episodes}
        kinds |= {"agents" for run in self.runs if run.over_episodes < len(run.history)}
        return " and ".join(sorted(kinds))

    @property
    def shortest(self) -> int:
        """The number of iterations in its shortest run."""
        return min(len(run.history) for run in self.runs)


def curves(folder: str | Path, *more: str | Path, smoothing: int = 0) -> list[dict[str, object]]:
    """Return a row for each iteration of each run in the folders, for `pandas.DataFrame`.

    A row has the run's path, task, label, algorithm, agents and seed, each setting that differs
    between the runs, and the metrics. Among those are each agent's return as agent_return/NUMBER,
    and the lowest as worst_agent_return, with eval_ before each for evaluations. A missing value
    is None.

    Args:
        folder: A run, or a folder of runs.
        more: Further runs, or folders of runs.
        smoothing: The most iterations on each side over which the training return is averaged.
    """
    groups = grouped(find_runs([folder, *more]))
    members = [(group, run) for group in groups for run in group.runs]
    names = list(dict.fromkeys(name for _, run in members for name in run.history.columns))
    rows = []
    for group, run in members:
        shared = _cells_of_run(group, run)
        rows += [shared | cells for cells in _cells_of_iterations(run, names, smoothing)]
    return rows


def _cells_of_run(group: Group, run: StoredRun) -> dict[str, object]:
    cells: dict[str, object] = {
        "run": str(run.path),
        "task": group.task,
        "label": group.label,
        "algo": run.settings.algo,
        "agents": run.settings.agents,
        "seed": run.settings.seed,
    }
    traits = run.traits()
    for name, text in group.differing.items():
        # An environment's argument follows the group's text, which is blank where it is not shown.
        is_argument = "." in name
        cells[name] = _as_value(text) if is_argument else traits.get(name, text)
    return cells


def _as_value(text: str) -> object:
    """Return the argument that a text is the `repr` of, or else the text."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _cells_of_iterations(
    run: StoredRun, names: Sequence[str], smoothing: int
) -> Iterator[dict[str, object]]:
    history = run.history
    columns = {name: history[name] for name in names}
    columns["seconds"] = history.seconds
    for name in _COUNTS:
        columns[name] = history[name].astype(int)
    if smoothing > 0:
        columns[TRAINING] = smoothed(history[TRAINING], smoothing)
    lists = [column.tolist() for column in columns.values()]
    for iteration, values in enumerate(zip(*lists, strict=True), 1):
        cells: dict[str, object] = {
            name: None if math.isnan(value) else value
            for name, value in zip(columns, values, strict=True)
        }
        cells["mean_over"] = "episodes" if iteration <= run.over_episodes else "agents"
        yield cells


def find_runs(folders: Iterable[str | Path]) -> list[StoredRun]:
    """Read every run at or below the folders that has logged an iteration."""
    paths = {path for folder in folders for path in _runs_in(folder)}
    runs = [run for run in map(read_if_begun, sorted(paths)) if run]
    if not runs:
        raise InputError("no run has finished an iteration yet")
    return runs


def read_if_begun(path: Path) -> StoredRun | None:
    """Read a run, or warn and return None if it has logged no iteration."""
    if RunFolder(path).config.exists():
        run = StoredRun.read(path)
        if run.history:
            return run
    log.warning("%s has no iteration yet, and is left out", path)
    return None


def grouped(runs: Sequence[StoredRun]) -> list[Group]:
    """Group the runs that differ only in their seed, and label each group by what sets it apart.

    Groups whose environments differ, even in one argument, are of different tasks.
    """
    traits = [run.traits() for run in runs]
    names = list(dict.fromkeys(name for own in traits for name in own))

    def sort_key(index: int) -> list[tuple[list[float], str]]:
        return [_order(traits[index].get(name)) for name in names]

    alike: dict[tuple[str, ...], list[StoredRun]] = {}
    for index in sorted(range(len(runs)), key=sort_key):
        texts = tuple(_text(traits[index].get(name)) for name in names)
        alike.setdefault(texts, []).append(runs[index])

    rows: list[Description] = []
    members = []
    for texts, same in alike.items():
        for repeat, seeds in enumerate(_without_repeated_seeds(same), 1):
            rows.append(dict(zip(names, texts, strict=True)) | {"repeat": str(repeat)})
            members.append(seeds)
    _blank_shared_arguments(rows)

    options = {"source", *(name for run in runs for name in run.settings.options)}
    differing = _differing(rows, options)
    of_tasks = [name for name in differing if name in _OF_TASKS or name.startswith(ARGUMENTS)]
    tasks = _task_parts(rows, of_tasks)
    for row, parts in zip(rows, tasks, strict=True):
        row["task"] = ", ".join(parts.values())
    labels = _label_parts(rows, [name for name in differing if name not in of_tasks])
    return [
        Group(
            task=row["task"],
            label=", ".join(label.values()),
            differing={name: row[name] for name in differing if name != "label"},
            runs=seeds,
            task_parts=task,
            label_parts=label,
        )
        for row, task, label, seeds in zip(rows, tasks, labels, members, strict=True)
    ]


def _task_parts(rows: Sequence[Description], traits: Sequence[str]) -> list[Description]:
    """Name each group's task by its environment, and by what tells that from its namesakes."""
    telling = {
        env: _telling([row for row in rows if row["env"] == env], traits, within="env")
        for env in {row["env"] for row in rows}
    }
    return [
        {"env": row["env"] or "unnamed environment"}
        | {name: f"{name} = {row[name]}" for name in telling[row["env"]]}
        for row in rows
    ]


def by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Return the groups of each task."""
    tasks: dict[str, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.task, []).append(group)
    return tasks


def _differing(rows: Sequence[Description], options: set[str]) -> list[str]:
    """Return the traits, other than the task, in which the groups differ."""
    differing = []
    for name in rows[0] if rows else ():
        values = {row[name] for row in rows}
        if name in options:  # An algorithm's own setting differs only among the runs that have it.
            values.discard("")
        if name != "env" and len(values) > 1:
            differing.append(name)
    return differing


def _label_parts(rows: Sequence[Description], differing: Sequence[str]) -> list[Description]:
    """Label each group with the user's label, and what tells apart the groups that share it."""
    telling = {}
    for label in {row["label"] for row in rows}:
        sharing = [row for row in rows if row["label"] == label]
        telling[label] = _telling(sharing, differing, within="task")
        if not label and not telling[label]:
            telling[label] = ["algo"]

    labels = []
    for row in rows:
        parts = {"label": row["label"]} if row["label"] else {}
        for name in telling[row["label"]]:
            parts[name] = row[name] if name == "algo" else f"{name} = {row[name] or 'unset'}"
        labels.append(parts)
    return labels


def _runs_in(folder: str | Path) -> list[Path]:
    """Find the runs at or below a folder. Links are followed, but no folder is entered twice."""
    entered = set()
    found = []
    for parent, children, files in os.walk(as_path(folder), followlinks=True):
        path = Path(parent).resolve()
        if path in entered:
            children.clear()
        elif RECORD_FILE in files:
            found.append(path)
        entered.add(path)
    if not found:
        raise InputError(f"there is no run in {folder}")
    return found


def _without_repeated_seeds(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Split the runs into lists that have each seed at most once. Copies of a run count once."""
    by_seed: dict[int, list[StoredRun]] = {}
    for run in sorted(runs, key=lambda run: (run.settings.seed, -len(run.history))):
        distinct = by_seed.setdefault(run.settings.seed, [])
        if not any(run.history.starts(longer.history) for longer in distinct):
            distinct.append(run)
    repeats = max(map(len, by_seed.values()))
    return [
        [distinct[repeat] for distinct in by_seed.values() if repeat < len(distinct)]
        for repeat in range(repeats)
    ]


def _blank_shared_arguments(rows: Sequence[Description]) -> None:
    """Blank each argument that does not tell a task's runs apart, since it may be a password."""
    for task in {row["env"] for row in rows}:
        of_task = [row for row in rows if row["env"] == task]
        arguments = [name for name in of_task[0] if name.startswith(ARGUMENTS)]
        for name in arguments:
            if len({row[name] for row in of_task}) == 1:
                for row in of_task:
                    row[name] = ""


def _telling(rows: Sequence[Description], names: Sequence[str], within: str) -> list[str]:
    """Return the fewest of the first traits that tell apart the groups that share `within`."""

    def count_distinct(traits: list[str]) -> int:
        return len({tuple(row[name] for name in [within, *traits]) for row in rows})

    chosen: list[str] = []
    for name in names:
        if count_distinct([*chosen, name]) > count_distinct(chosen):
            chosen.append(name)
    return chosen


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    return "" if value is None else str(value)


def _order(value: object) -> tuple[list[float], str]:
    """Return a key that sorts numbers by their size, and anything else as text."""
    parts = value if isinstance(value, tuple) else (value,)
    return [part for part in parts if isinstance(part, int | float)], _text(value)
