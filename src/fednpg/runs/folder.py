"""The files of a run, and the lock that keeps them to one writer."""

import json
import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel, ValidationError

from fednpg.aggregation.privacy import privacy_of
from fednpg.algorithms.catalogue import ALGORITHMS, with_options
from fednpg.config import Learning, Settings, read_toml, validated
from fednpg.engines.base import RUN_ID
from fednpg.errors import InputError
from fednpg.importing import class_name
from fednpg.policy import earlier
from fednpg.policy.saved import POLICY_FILE, Policy, StoredPolicy, personal_file
from fednpg.runs.metrics import Metrics
from fednpg.storage.files import (
    appending,
    as_path,
    make_subfolder,
    naming,
    new_folder,
    write_atomically,
)
from fednpg.storage.tensors import FORMAT_VERSION, check_version
from fednpg.storage.version_1 import migrated_config

RECORD_FILE = "run.json"
_LIBRARIES = ("fednpg", "jax", "numpy", "numba", "gymnasium", "mujoco")


@dataclass(frozen=True)
class Port:
    """Where a server meets its sites, and its folder of certificates."""

    listen: str
    certs: str


class RunRecord(BaseModel, frozen=True):
    """What run.json holds."""

    format_version: int
    parameters: int
    versions: dict[str, str]
    serve: Port | None = None
    factory: str | None = None  # the fingerprint of the environments' factories
    task: str | None = None  # what a report calls a factory's environment
    source: str | None = None  # the digest of the user's algorithm and network
    site: bool = False  # whether it is a site's own record of a federation
    fallback: tuple[str, ...] = ()  # the names by which a resume finds the agents' controllers
    changed: tuple[str, ...] = ()  # each value that a resume has replaced, with its last iteration
    seals: tuple[str, ...] = ()  # They show which addresses and modules this user chose.

    @property
    def comparable_source(self) -> str | None:
        """The digest of the source, or None if an earlier format made it in another way."""
        return self.source if self.format_version == FORMAT_VERSION else None

    @classmethod
    def new(cls, parameters: int, **notes: Any) -> "RunRecord":
        """Return a new run's record, with the versions in use. `notes` are its other fields."""
        libraries = {name: version(name) for name in _LIBRARIES}
        versions = {"python": platform.python_version()} | libraries
        return cls(format_version=FORMAT_VERSION, parameters=parameters, versions=versions, **notes)


class RunFolder:
    """The paths of a run's files, and the reading and writing of its record and settings."""

    def __init__(self, path: str | Path) -> None:
        self.path = as_path(path)
        self.config = self.path / "config.toml"
        self.record = self.path / RECORD_FILE
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.private = self.path / "private"
        self.part = self.private / "personal.safetensors"  # a site's personal part
        self.replay = self.private / "replay"  # the chunks of the steps that agents keep
        self.critic = self.private / "critic.safetensors"  # the rest of a site's state of replay
        self.policy = self.path / POLICY_FILE
        self.best = self.path / "best.safetensors"
        self.start = self.path / "start.safetensors"
        self.curve = self.path / "curve.png"
        self.sites = self.path / "sites.json"
        self.guarantee = self.path / "privacy.json"
        self.lock = self.path / ".lock"
        self.status = self.path / "status.json"  # of a server or a site
        self.agents_status = self.private / "status.json"  # of a run with agents of its own
        self.account = self.path / "fallback.safetensors"  # of a site's fallback
        self.earlier = self.path / earlier.FOLDER
        self.tensorboard = self.path / "tensorboard"

    @classmethod
    @contextmanager
    def for_new_run(cls, out: str | Path | None, settings: Settings) -> Iterator["RunFolder"]:
        """Yield an unused folder: `out`, or else a new one under runs/.

        A new one is claimed at once, and is given up if the run writes nothing.
        """
        if out is not None:
            folder = cls(out)
            folder.check_unused()
            yield folder
            return
        path = _claim_folder(settings)
        try:
            yield cls(path)
        finally:
            with suppress(OSError):
                os.removedirs(path)

    def check_unused(self) -> None:
        """Raise `InputError` if a new run here would replace another run, or a user's file."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder")
        if self.record.exists() and self.config.exists():
            raise InputError(
                f"{self.path} already holds a run; choose another folder, or use fednpg resume"
            )
        first_files = [
            self.record,
            self.guarantee,
            self.start,
            self.checkpoint,
            self.private,
            self.earlier,
        ]
        with suppress(InputError, OSError):
            self._record()
            first_files = []  # They are ours, from a start that was cut short before it trained.
        # A server writes the run's id just before its list of sites.
        if not (self.path / RUN_ID).exists():
            first_files.append(self.sites)
        for file in (self.config, self.metrics, self.policy, self.best, self.curve, *first_files):
            if os.path.lexists(file):
                raise InputError(f"a run would replace {file}; move it, or choose another folder")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock. The system drops it when a process ends, so none is stale."""
        self.path.mkdir(parents=True, exist_ok=True)
        path = self.lock
        if path.is_symlink():
            path.unlink()
        try:
            held = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is writing the run in {self.path}") from None
        with held:
            yield

    def make_private(self) -> None:
        """Make the subfolder for the agents' data, which other users and git do not see."""
        make_subfolder(self.private, private=True)
        ignore = self.private / ".gitignore"
        if not ignore.exists():
            write_atomically(ignore, b"*\n")

    def keep_earlier(self, policy: Policy, own: Mapping[int, Policy] | None = None) -> None:
        """Add a policy to the earlier ones, with any agents' `own`, and thin the older ones out."""
        make_subfolder(self.earlier)
        file = earlier.earlier_file(self.path, policy.iterations)
        is_repeated = file.exists() and policy.iterations == max(earlier.kept_files(self.path))
        if is_repeated and not _holds(file, policy):
            # A site's server has gone back, and so has another policy under the same number.
            left = earlier.earlier_file(self.path, policy.iterations, left_behind=True)
            if not left.exists():
                file.rename(left)
        for agent, personal in (own or {}).items():
            personal.write(personal_file(file, agent))
        policy.write(file)
        kept = earlier.kept_files(self.path)
        for iteration in earlier.surplus(list(kept), (1 + len(own or ())) * file.stat().st_size):
            file = earlier.earlier_file(self.path, iteration)
            for old in (file, *(personal_file(file, agent) for agent in own or ())):
                old.unlink(missing_ok=True)

    def copy_to(self, path: Path) -> None:
        """Copy the whole run to `path`, unless that exists."""
        if not path.exists():
            with new_folder(path) as draft:
                shutil.copytree(self.path, draft, symlinks=True, dirs_exist_ok=True)

    def write_record(self, record: RunRecord) -> None:
        """Write run.json."""
        text = record.model_dump_json(indent=2, exclude_defaults=True)
        write_atomically(self.record, text.encode() + b"\n")

    def write_settings(self, settings: Settings) -> None:
        """Write config.toml. A new run does so last, since a folder that has it can be resumed."""
        write_atomically(self.config, settings.to_toml().encode(), settings.has_arguments)

    def read_record(self) -> RunRecord:
        """Read run.json, or raise `InputError` if the folder holds no run."""
        if self.sites.exists() and not (self.config.exists() or self.metrics.exists()):
            raise InputError(f"{self.path} holds no run yet: repeat fednpg serve, with that --out")
        if not (self.record.is_file() and self.config.is_file()):
            raise InputError(f"{self.path} holds no run: it needs a run.json and a config.toml")
        return self._record()

    def read_settings(self, **changes: object) -> Settings:
        """Read the run's settings in today's format, and apply the changes to them."""
        self.read_record()
        stored = migrated_config(read_toml(self.config))
        try:
            settings = validated(Settings, stored)
            if settings.algo in ALGORITHMS:  # The user's own is imported only for training.
                settings = with_options(Settings, stored)
        except InputError as error:
            raise InputError(f"{self.config}: {error}") from None
        return validated(Settings, settings.values() | changes) if changes else settings

    def rewrite_metrics(self, history: Sequence[Metrics]) -> None:
        """Replace metrics.jsonl with these iterations."""
        write_atomically(self.metrics, "".join(metrics.line() for metrics in history).encode())

    def append_metrics(self, metrics: Metrics) -> None:
        """Add one iteration to metrics.jsonl."""
        with naming(self.metrics), appending(self.metrics) as file:
            file.write(metrics.line().encode())

    def sync_metrics(self) -> None:
        """Wait until the logged metrics are on the disk."""
        if self.metrics.exists():
            with naming(self.metrics), self.metrics.open("rb") as file:
                os.fsync(file.fileno())

    def _record(self) -> RunRecord:
        content = self.record.read_bytes()
        try:
            check_version(self.record, _Versioned.model_validate_json(content).format_version)
            return RunRecord.model_validate_json(content)
        except ValidationError:
            raise InputError(f"{self.record} is truncated, or is not a run's record") from None


def _holds(file: Path, policy: Policy) -> bool:
    with suppress(InputError):
        return StoredPolicy.read(file).parameters.tobytes() == policy.parameters.tobytes()
    return False


class _Versioned(BaseModel):
    """The one field that the record of any format has."""

    format_version: int | None = None


def _claim_folder(settings: Settings) -> Path:
    """Make the first folder runs/TASK-ALGORITHM-NUMBER that does not exist yet."""
    task = re.sub(r"[^\w-]+", "-", settings.env) if isinstance(settings.env, str) else "run"
    number = 1
    while True:
        path = Path("runs", f"{task}-{class_name(settings.algo)}-{number}")
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir()
            return path
        number += 1


def write_guarantee(path: Path, learning: Learning) -> None:
    """Write the run's guarantee of privacy. If it gives none, remove one from an earlier start."""
    statement = privacy_of(learning).statement()
    if statement is None:
        if path.is_file() and b'"noise_multiplier"' in path.read_bytes():
            path.unlink()
        return
    write_atomically(path, json.dumps(statement, indent=2).encode() + b"\n")
