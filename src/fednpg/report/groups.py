"""Finding runs, and grouping those that differ only in their seed."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fednpg.config import Settings
from fednpg.errors import InputError
from fednpg.report.grid import INCIDENTAL
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import Metrics, read_metrics

# A label uses these settings before any other.
_FOREMOST = ("env", "algo", "agents", "participation")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """What a run folder says, finished or not."""

    settings: Settings
    parameters: int
    history: Sequence[Metrics]

    @classmethod
    def read(cls, path: Path) -> "Record":
        folder = RunFolder(path)
        parameters = folder.read_record().get("parameters", 0)
        return cls(folder.read_settings(), parameters, read_metrics(folder.metrics))


@dataclass(frozen=True)
class Group:
    task: str
    label: str
    differing: dict[str, str]  # its value of each setting that differs between the groups
    records: Sequence[Record]


def find_records(folders: Iterable[Path]) -> list[Record]:
    """Every run at or below the folders that has logged an iteration."""
    paths = set()
    for folder in folders:
        found = {file.parent.resolve() for file in folder.rglob("run.json")}
        if not found:
            raise InputError(f"there is no run in {folder}")
        paths |= found
    records = []
    for path in sorted(paths):
        record = Record.read(path) if RunFolder(path).config.exists() else None
        if record and record.history:
            records.append(record)
        else:
            log.warning("%s has no iteration yet, and is left out", path)
    if not records:
        raise InputError("no run has finished an iteration yet")
    return records


def grouped(records: Sequence[Record]) -> list[Group]:
    names = [name for name in Settings.model_fields if name not in {*INCIDENTAL, "seed"}]
    names.sort(key=lambda name: _FOREMOST.index(name) if name in _FOREMOST else len(_FOREMOST))
    members: dict[tuple[str, ...], list[Record]] = {}
    for record in sorted(records, key=lambda it: [_order(getattr(it.settings, n)) for n in names]):
        key = tuple(_text(getattr(record.settings, name)) for name in names)
        members.setdefault(key, []).append(record)
    rows = [dict(zip(names, key, strict=True)) for key in members]
    differing = [name for name in names[1:] if len({row[name] for row in rows}) > 1]
    telling = _telling(rows, differing)
    return [
        Group(
            row["env"] or "unnamed environment",
            ", ".join(row[n] if n == "algo" else f"{n} = {row[n]}" for n in telling or ["algo"]),
            {name: row[name] for name in differing},
            seeds,
        )
        for row, seeds in zip(rows, members.values(), strict=True)
    ]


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
    if isinstance(value, dict):
        return " ".join(f"{key}={value[key]!r}" for key in sorted(value))
    return "" if value is None else str(value)


def _order(value: Any) -> tuple[list[float], str]:
    parts = value if isinstance(value, tuple) else (value,)
    return [part for part in parts if isinstance(part, int | float)], _text(value)
