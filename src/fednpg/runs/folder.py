"""The files of a run, and the lock that keeps them to one writer."""

import fcntl
import json
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from fednpg.arrays import FORMAT_VERSION, check_version, write_atomically
from fednpg.config import Settings, read_toml, validated
from fednpg.errors import InputError
from fednpg.policy.saved import POLICY_FILE
from fednpg.runs.metrics import Metrics

_LIBRARIES = ("fednpg", "jax", "numpy", "numba", "gymnasium", "mujoco")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.policy = self.path / POLICY_FILE
        self.best = self.path / "best.safetensors"
        self.start = self.path / "start.safetensors"
        self.curve = self.path / "curve.png"
        self.sites = self.path / "sites.json"

    @classmethod
    def for_new_run(cls, out: str | Path | None, settings: Settings) -> "RunFolder":
        if out is not None:
            folder = cls(out)
            folder.check_unused()
            return folder
        task = re.sub(r"[^\w-]+", "-", settings.env) if isinstance(settings.env, str) else "run"
        paths = (Path("runs", f"{task}-{settings.algo}-{number}") for number in count(1))
        return cls(next(path for path in paths if not path.exists()))

    def check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder")
        if any(file.exists() for file in (self.config, self.metrics, self.checkpoint, self.policy)):
            raise InputError(
                f"{self.path} already holds a run; choose another folder, or use fednpg resume"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, so none is ever stale."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is writing the run in {self.path}") from None
            yield

    def create(self, settings: Settings, parameters: int, **notes: Any) -> None:
        """The config is written last: a folder that has it can be resumed."""
        versions = {"python": platform.python_version()} | {
            name: version(name) for name in _LIBRARIES
        }
        record = {"format_version": FORMAT_VERSION, "parameters": parameters, "versions": versions}
        write_atomically(self.record, json.dumps(record | notes, indent=2).encode() + b"\n")
        self.write_settings(settings)

    def write_settings(self, settings: Settings) -> None:
        write_atomically(self.config, settings.to_toml().encode())

    def read_record(self) -> dict[str, Any]:
        if not (self.record.is_file() and self.config.is_file()):
            raise InputError(f"{self.path} holds no run: it needs a run.json and a config.toml")
        try:
            record = dict(json.loads(self.record.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.record} is truncated, or is not a run's record") from error
        check_version(self.record, record.get("format_version"))
        return record

    def read_settings(self, **changes: Any) -> Settings:
        self.read_record()
        return validated(Settings, read_toml(self.config) | changes)

    def rewrite_metrics(self, history: Sequence[Metrics]) -> None:
        write_atomically(self.metrics, "".join(metrics.line() for metrics in history).encode())

    def append_metrics(self, metrics: Metrics) -> None:
        with self.metrics.open("a") as file:
            file.write(metrics.line())

    def sync_metrics(self) -> None:
        with self.metrics.open("a") as file:
            os.fsync(file.fileno())
