"""Reading stored runs, and grouping those that differ only in their seed."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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
from fednpg.runs.metrics import TABLES, Metrics, read_metrics
from fednpg.runs.watchers import smoothed
from fednpg.storage.files import as_path

TRAINING, EVALUATION = "return_mean", "eval_return"
_COUNTS = ("iteration", "episodes", "env_steps", "bytes_up", "bytes_down")
_COLUMNS = (*_COUNTS, TRAINING, EVALUATION, "kl", "gain", "seconds")
# A label uses these settings before any other.
_FOREMOST = ("env", "label", "algo", "agents", "participation")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Series:
    """A run's metrics as columns, which take far less memory than its lines.

    NaN stands for no value. An entry of a table of metrics is TABLE/KEY, as in info/KEY.
    """

    columns: dict[str, Array]

    @classmethod
    def of(cls, history: Sequence[Metrics]) -> "Series":
        columns = {name: [getattr(it, name) for it in history] for name in _COLUMNS}
        for kind in TABLES:
            tables = [getattr(it, kind) for it in history]
            for key in dict.fromkeys(key for table in tables for key in table):
                columns[f"{kind}/{key}"] = [table.get(key) for table in tables]
        return cls({name: np.array(values, float) for name, values in columns.items()})

    def __len__(self) -> int:
        return len(self.columns["iteration"])

    def __getitem__(self, name: str) -> Array:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def cut(self, length: int) -> "Series":
        return Series({name: values[:length] for name, values in self.columns.items()})

    def starts(self, longer: "Series") -> bool:
        """Whether it is a copy of that run, or of its beginning."""
        names = self.columns.keys() - {"seconds"}
        return all(
            np.array_equal(self[it], longer[it][: len(self)], equal_nan=True) for it in names
        )

    @property
    def seconds(self) -> Array:
        """Without start-up: the first iteration counts for no more than a typical one."""
        spans = np.diff(self["seconds"], prepend=0)
        return self["seconds"] - (max(0, spans[0] - np.median(spans[1:])) if len(spans) > 1 else 0)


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
        folder = RunFolder(path)
        record, settings = folder.read_record(), folder.read_settings()
        history = read_metrics(folder.metrics)
        start = StoredPolicy.read(folder.start).digest if folder.start.exists() else None
        finished = record.site or bool(reason_to_stop(settings, history))
        over_episodes = sum(metrics.mean_over == "episodes" for metrics in history)
        return cls(settings, record, Series.of(history), start, finished, path, over_episodes)

    def as_asked(self, settings: Settings) -> "StoredRun":
        """Experiments share runs, so each cuts them to the length that it asked for."""
        return replace(self, settings=settings, history=self.history.cut(settings.iterations))

    def traits(self) -> dict[str, object]:
        """All that makes it an experiment of its own. Each argument of its environment is one."""
        omitted = {*INCIDENTAL, "seed", *idle_options(self.settings)}
        values = {name: it for name, it in self.settings if name not in omitted}
        values |= {"env": self.settings.env or self.record.task, "label": self.settings.label}
        values["secure"] = bool(self.settings.secure)
        arguments = {name: it for name in ARGUMENTS if (it := values.pop(name))}
        return (
            {name: values[name] for name in _FOREMOST}
            | values
            | {key: repr(it) for key, it in sorted(flattened(arguments).items())}
            | {"factory": self.record.factory, "start": self.start, "source": self.record.source}
        )


@dataclass(frozen=True)
class Group:
    task: str
    label: str
    differing: dict[str, str]  # its value of each setting that differs between the groups
    runs: Sequence[StoredRun]

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def mean_over(self) -> str:
        """What its returns are means over."""
        kinds = {"episodes" for run in self.runs if run.over_episodes}
        kinds |= {"agents" for run in self.runs if run.over_episodes < len(run.history)}
        return " and ".join(sorted(kinds))

    @property
    def shortest(self) -> int:
        return min(len(run.history) for run in self.runs)


def curves(folder: str | Path, *more: str | Path, smoothing: int = 0) -> list[dict[str, object]]:
    """Return a row for each iteration of each run in the folders, for `pandas.DataFrame`.

    A row has the run's path, task, label, algorithm, agents and seed, each setting that differs
    between the runs, and the metrics. A missing value is None.

    Args:
        folder: A run, or a folder of runs.
        more: Further runs, or folders of runs.
        smoothing: The most iterations on each side over which the training return is averaged.
    """
    members = [(group, run) for group in grouped(find_runs([folder, *more])) for run in group.runs]
    names = dict.fromkeys(name for _, run in members for name in run.history.columns)
    rows = []
    for group, run in members:
        history, traits = run.history, run.traits()
        head = {"run": str(run.path), "task": group.task, "label": group.label}
        head |= {name: getattr(run.settings, name) for name in ("algo", "agents", "seed")}
        differing = {
            name: text if "." in name else traits.get(name, text)
            for name, text in group.differing.items()
        }
        columns = {name: history[name] for name in names} | {"seconds": history.seconds}
        columns |= {name: history[name].astype(int) for name in _COUNTS}
        if smoothing > 0:
            columns[TRAINING] = smoothed(history[TRAINING], smoothing)
        for values in zip(*(it.tolist() for it in columns.values()), strict=True):
            cells = (None if math.isnan(it) else it for it in values)
            metrics = dict(zip(columns, cells, strict=True))
            older = (metrics["iteration"] or 0) <= run.over_episodes
            kind = {"mean_over": "episodes" if older else "agents"}
            rows.append(head | differing | metrics | kind)
    return rows


def find_runs(folders: Iterable[str | Path]) -> list[StoredRun]:
    """Every run at or below the folders that has logged an iteration."""
    paths = {path for folder in folders for path in _runs_in(folder)}
    if not (runs := [run for path in sorted(paths) if (run := begun(path))]):
        raise InputError("no run has finished an iteration yet")
    return runs


def begun(path: Path) -> StoredRun | None:
    if RunFolder(path).config.exists() and (run := StoredRun.read(path)).history:
        return run
    log.warning("%s has no iteration yet, and is left out", path)
    return None


def grouped(runs: Sequence[StoredRun]) -> list[Group]:
    traits = [(run, run.traits()) for run in runs]
    names = list(dict.fromkeys(name for _, own in traits for name in own))
    members: dict[tuple[str, ...], list[StoredRun]] = {}
    for run, own in sorted(traits, key=lambda it: [_order(it[1].get(name)) for name in names]):
        members.setdefault(tuple(_text(own.get(name)) for name in names), []).append(run)
    rows, seeds = [], []
    for key, alike in members.items():
        for number, one_of_each in enumerate(_without_repeated_seeds(alike), 1):
            rows.append(dict(zip(names, key, strict=True)) | {"repeat": str(number)})
            seeds.append(one_of_each)
    _blank_shared_arguments(rows)
    options = {"source", *(name for run in runs for name in run.settings.options)}
    # An algorithm's own setting differs only among the runs that have it.
    differing = [
        name
        for name in [*names[1:], "repeat"]
        if len({row[name] for row in rows if row[name] or name not in options}) > 1
    ]
    shown = [name for name in differing if name != "label"]
    return [
        Group(row["env"] or "unnamed environment", label, {it: row[it] for it in shown}, own)
        for row, label, own in zip(rows, _labels(rows, differing), seeds, strict=True)
    ]


def by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    tasks: dict[str, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.task, []).append(group)
    return tasks


def _labels(rows: list[dict[str, str]], differing: list[str]) -> list[str]:
    """A user's label, and then only what tells apart the groups that share it."""
    labels = [[row["label"]] if row["label"] else [] for row in rows]
    for label in {row["label"] for row in rows}:
        sharing = {at: row for at, row in enumerate(rows) if row["label"] == label}
        for name in _telling(list(sharing.values()), differing) or ["algo"] * (not label):
            for at, row in sharing.items():
                labels[at].append(row[name] if name == "algo" else f"{name} = {row[name]}")
    return [", ".join(parts) for parts in labels]


def _runs_in(folder: str | Path) -> list[Path]:
    """Links are followed, but no folder is entered twice."""
    entered, found = set(), []
    for parent, children, files in os.walk(as_path(folder), followlinks=True):
        if (path := Path(parent).resolve()) in entered:
            children.clear()
        elif RECORD_FILE in files:
            found.append(path)
        entered.add(path)
    if not found:
        raise InputError(f"there is no run in {folder}")
    return found


def _without_repeated_seeds(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Copies of a run count once. Runs that share a seed, yet differ, go to different groups."""
    by_seed: dict[int, list[StoredRun]] = {}
    for run in sorted(runs, key=lambda it: (it.settings.seed, -len(it.history))):
        distinct = by_seed.setdefault(run.settings.seed, [])
        if not any(run.history.starts(longer.history) for longer in distinct):
            distinct.append(run)
    repeats = range(max(map(len, by_seed.values())))
    return [[own[at] for own in by_seed.values() if at < len(own)] for at in repeats]


def _blank_shared_arguments(rows: list[dict[str, str]]) -> None:
    """An argument may be a password. It is shown only where it tells a task's runs apart."""
    for task in {row["env"] for row in rows}:
        own = [row for row in rows if row["env"] == task]
        for name in (name for name in own[0] if name.startswith(ARGUMENTS)):
            if len({row[name] for row in own}) == 1:
                for row in own:
                    row[name] = ""


def _telling(rows: list[dict[str, str]], names: list[str]) -> list[str]:
    """The settings that tell groups apart, without those that merely follow from earlier ones."""
    chosen: list[str] = []

    def distinct(names: list[str]) -> int:
        return len({tuple(row[name] for name in ["env", *names]) for row in rows})

    for name in names:
        if distinct([*chosen, name]) > distinct(chosen):
            chosen.append(name)
    return chosen


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    return "" if value is None else str(value)


def _order(value: object) -> tuple[list[float], str]:
    parts = value if isinstance(value, tuple) else (value,)
    return [part for part in parts if isinstance(part, int | float)], _text(value)
