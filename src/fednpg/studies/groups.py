"""Finding runs, and grouping those that differ only in their seed."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fednpg.algorithms.catalogue import idle_options
from fednpg.arguments import flattened
from fednpg.config import ARGUMENTS, INCIDENTAL, Settings
from fednpg.errors import InputError
from fednpg.policy.saved import StoredPolicy
from fednpg.runs.folder import RECORD_FILE, RunFolder
from fednpg.runs.loop import reason_to_stop
from fednpg.runs.metrics import read_metrics
from fednpg.storage.files import as_path
from fednpg.studies.series import Series

# A label uses these settings before any other.
_FOREMOST = ("env", "label", "algo", "agents", "participation")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    """What a run folder says, finished or not."""

    settings: Settings
    parameters: int
    history: Series
    factory: str | None = None  # its fingerprint
    start: str | None = None  # the digest of the policy that it started from
    task: str | None = None  # what its factory's environment is called
    finished: bool = True
    path: Path = Path()
    source: str | None = None  # the digest of the user's algorithm and network

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        folder = RunFolder(path)
        record, start = folder.read_record(), folder.start
        settings, history = folder.read_settings(), read_metrics(folder.metrics)
        return cls(
            settings,
            record.parameters,
            Series.of(history),
            record.factory,
            StoredPolicy.read(start).digest if start.exists() else None,
            record.task,
            record.site or bool(reason_to_stop(settings, history)),
            path,
            record.source,
        )

    def cut(self, length: int) -> "StoredRun":
        return replace(self, history=self.history.cut(length))

    def traits(self) -> dict[str, Any]:
        """All that makes it an experiment of its own. Each argument of its environment is one."""
        omitted = {*INCIDENTAL, "seed", *idle_options(self.settings)}
        values = {name: it for name, it in self.settings if name not in omitted}
        values |= {"env": self.settings.env or self.task, "label": self.settings.label}
        values["secure"] = bool(self.settings.secure)
        arguments = {name: it for name in ARGUMENTS if (it := values.pop(name))}
        return (
            {name: values[name] for name in _FOREMOST}
            | values
            | {key: repr(it) for key, it in sorted(flattened(arguments).items())}
            | {"factory": self.factory, "start": self.start, "source": self.source}
        )


@dataclass(frozen=True)
class Group:
    task: str
    label: str
    differing: dict[str, str]  # its value of each setting that differs between the groups
    records: Sequence[StoredRun]

    @property
    def shortest(self) -> int:
        return min(len(record.history) for record in self.records)


def find_records(folders: Iterable[str | Path]) -> list[StoredRun]:
    """Every run at or below the folders that has logged an iteration."""
    paths = set()
    for folder in folders:
        if not (found := set(_runs_in(as_path(folder)))):
            raise InputError(f"there is no run in {folder}")
        paths |= found
    records = []
    for path in sorted(paths):
        record = StoredRun.read(path) if RunFolder(path).config.exists() else None
        if record and record.history:
            records.append(record)
        else:
            log.warning("%s has no iteration yet, and is left out", path)
    if not records:
        raise InputError("no run has finished an iteration yet")
    return records


def grouped(records: Sequence[StoredRun]) -> list[Group]:
    traits = [record.traits() for record in records]
    names = list(dict.fromkeys(name for one in traits for name in one))
    order = sorted(range(len(records)), key=lambda at: [_order(traits[at].get(n)) for n in names])
    members: dict[tuple[str, ...], list[StoredRun]] = {}
    for at in order:
        key = tuple(_text(traits[at].get(name)) for name in names)
        members.setdefault(key, []).append(records[at])
    rows, seeds = [], []
    for key, alike in members.items():
        for number, one_of_each in enumerate(_without_repeated_seeds(alike), 1):
            rows.append(dict(zip(names, key, strict=True)) | {"repeat": str(number)})
            seeds.append(one_of_each)
    _blank_shared_arguments(rows)
    options = {"source", *(name for record in records for name in record.settings.options)}
    # An algorithm's own setting differs only among the runs that have it.
    differing = [
        name
        for name in [*names[1:], "repeat"]
        if len({row[name] for row in rows if row[name] or name not in options}) > 1
    ]
    return [
        Group(
            row["env"] or "unnamed environment",
            label,
            {name: row[name] for name in differing if name != "label"},
            own,
        )
        for row, label, own in zip(rows, _labels(rows, differing), seeds, strict=True)
    ]


def _labels(rows: list[dict[str, str]], differing: list[str]) -> list[str]:
    """A user's label, and then only what tells apart the groups that share it."""
    telling = {
        label: _telling([row for row in rows if row["label"] == label], differing)
        or ["algo"] * (not label)
        for label in {row["label"] for row in rows}
    }

    def parts(row: dict[str, str]) -> Iterator[str]:
        yield from filter(None, [row["label"]])
        yield from (row[n] if n == "algo" else f"{n} = {row[n]}" for n in telling[row["label"]])

    return [", ".join(parts(row)) for row in rows]


def _runs_in(folder: Path) -> Iterator[Path]:
    """Links are followed, but no folder is entered twice."""
    entered = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        if (path := Path(parent).resolve()) in entered:
            children.clear()
        elif RECORD_FILE in files:
            yield path
        entered.add(path)


def _without_repeated_seeds(records: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Copies of a run count once. Runs that share a seed, yet differ, go to different groups."""
    by_seed: dict[int, list[StoredRun]] = {}
    for record in sorted(records, key=lambda it: (it.settings.seed, -len(it.history))):
        distinct = by_seed.setdefault(record.settings.seed, [])
        if not any(record.history.starts(longer.history) for longer in distinct):
            distinct.append(record)
    repeats = range(max(map(len, by_seed.values())))
    return [[runs[at] for runs in by_seed.values() if at < len(runs)] for at in repeats]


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


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    return "" if value is None else str(value)


def _order(value: Any) -> tuple[list[float], str]:
    parts = value if isinstance(value, tuple) else (value,)
    return [part for part in parts if isinstance(part, int | float)], _text(value)
