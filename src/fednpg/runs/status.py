"""A run or a site at a glance: the file that it keeps up to date, and the call that reads it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event, Thread
from typing import Literal, Self

from pydantic import TypeAdapter, ValidationError

from fednpg.errors import InputError
from fednpg.federation.standing import Standing
from fednpg.policy.earlier import earlier_file
from fednpg.runs.checkpoint import Checkpoint
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import Metrics, read_metrics, recent_return
from fednpg.storage.files import write_atomically

WRITE_SECONDS = 1.0  # The file is written this often, and so shows that its writer is alive.
_SILENT_SECONDS = 30.0  # A writer that has been silent for this long was killed.


@dataclass(frozen=True)
class _Snapshot:
    """What the file holds. `time` is when it was written, or None once its writer has ended."""

    agents: tuple[Standing, ...] = ()
    time: float | None = None


_SNAPSHOT = TypeAdapter(_Snapshot)


class StatusWriter:
    """Keeps a status file up to date from a thread of its own, for the length of a `with` block.

    Args:
        path: The file. It is not written until there is a standing, and a folder for it.
        standings: A function that gives each agent's standing now. Any thread may call it.
    """

    def __init__(self, path: Path, standings: Callable[[], Sequence[Standing]]) -> None:
        self._path = path
        self._standings = standings
        self._ended = Event()
        self._thread = Thread(target=self._keep_writing, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        if self._path.exists():
            self.write()

    def write(self) -> None:
        """Write the file now. A full disk is left for the run's own files to report."""
        standings = tuple(self._standings())
        if standings:
            snapshot = _Snapshot(standings, time=None if self._ended.is_set() else time.time())
            with suppress(OSError):
                write_atomically(self._path, _SNAPSHOT.dump_json(snapshot), private=True)

    def _keep_writing(self) -> None:
        while not self._ended.wait(WRITE_SECONDS):
            self.write()


@dataclass(frozen=True)
class Status:
    """What `status` returns.

    Attributes:
        kind: Whose folder it is.
        running: Whether a process is at work on it now.
        iteration: How many iterations are done. A site counts its own batches.
        iterations: How many the run is to have. A site does not know that.
        return_mean: The mean return of the latest episodes, over all the agents.
        agents: Each agent's standing. A server knows only who is connected, and without secure
            aggregation each site's return.
        went_back_to: The iteration whose policy the run has just gone back to, if it has. No return
            is then known until its next iteration.
    """

    kind: Literal["run", "server", "site"]
    running: bool
    iteration: int
    iterations: int | None
    return_mean: float | None
    agents: tuple[Standing, ...]
    went_back_to: int | None = None


def status(path: str | Path) -> Status:
    """Tell how a run or a site is doing, while it runs or afterwards.

    Args:
        path: The folder of a run, a server or a site.
    """
    folder = RunFolder(path)
    snapshot = _read_snapshot(folder)
    running = snapshot.time is not None and time.time() - snapshot.time < _SILENT_SECONDS
    if snapshot.agents and not folder.config.exists():  # It waits for its run to begin.
        is_server = not folder.lock.exists() or folder.sites.exists()
        return Status("server" if is_server else "site", running, 0, None, None, snapshot.agents)

    record = folder.read_record()
    settings = folder.read_settings()
    history = read_metrics(folder.metrics)
    agents = snapshot.agents or [Standing(str(agent)) for agent in range(settings.agents)]
    returns = _latest_returns(history)
    went_back_to = _went_back_to(folder, len(history))
    if went_back_to is not None:
        returns = {}
        agents = [Standing(agent.name, agent.connected) for agent in agents]
    return Status(
        kind="site" if record.site else "server" if record.serve else "run",
        running=running,
        iteration=len(history),
        iterations=None if record.site else settings.iterations,
        return_mean=recent_return(history) if went_back_to is None else None,
        went_back_to=went_back_to,
        agents=tuple(
            replace(
                agent,
                connected=agent.connected and running,
                return_mean=returns.get(number) if agent.return_mean is None else agent.return_mean,
            )
            for number, agent in enumerate(agents)
        ),
    )


def _went_back_to(folder: RunFolder, done: int) -> int | None:
    """Return the iteration that a run has gone back to, if it has taken no step since."""
    if earlier_file(folder.path, done, left_behind=True).exists():
        with suppress(InputError, OSError):  # Only its owner can read a checkpoint.
            checkpoint = Checkpoint.read(folder)
            return checkpoint.went_back_to if checkpoint.done == done else None
    return None


def _read_snapshot(folder: RunFolder) -> _Snapshot:
    """Read the folder's status file. A run of an older format, or one that was shared, has none."""
    for path in (folder.agents_status, folder.status):
        if path.is_file():
            try:
                return _SNAPSHOT.validate_json(path.read_bytes())
            except ValidationError:
                raise InputError(f"{path} is not a status that fednpg wrote") from None
    return _Snapshot()


def _latest_returns(history: Sequence[Metrics]) -> dict[int, float]:
    """Return each agent's last return that the metrics have."""
    return {
        agent: value
        for metrics in history
        for agent, value in zip(metrics.agents, metrics.agent_returns, strict=False)
        if value is not None
    }
