"""Running many runs, one per core, each in a process of its own."""

import logging
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from fednpg.child import Child, calling
from fednpg.config import ARGUMENTS, INCIDENTAL, Settings
from fednpg.engines.processes import cores
from fednpg.envs.making import Envs, Source, sources, stored_names
from fednpg.envs.naming import Origin
from fednpg.errors import FedNPGError, InputError, as_printed
from fednpg.policy.saved import StoredPolicy
from fednpg.presets import Request
from fednpg.runs.fingerprint import fingerprint, source_digest
from fednpg.runs.folder import RunFolder
from fednpg.runs.launch import begin, carry_on
from fednpg.runs.loop import reason_to_stop
from fednpg.runs.metrics import read_metrics
from fednpg.runs.watchers import status_line
from fednpg.storage.files import appending, as_path, make_subfolder
from fednpg.studies.grid import by_folder, folder_name, read_sweep, stored_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tally:
    skipped: int
    finished: int
    failed: dict[Path, str]  # each failed run's last words
    paths: tuple[Path, ...]  # of all its runs, in the order that they were asked for


class _Job:
    def __init__(
        self, path: Path, settings: Settings, made: Sequence[Source], source: str | None
    ) -> None:
        self.folder, self._sources = RunFolder(path), made
        self.settings = settings.model_copy(
            update={"env": stored_names(made), "workers": settings.workers or 1}
        )
        if settings.init_policy is not None:
            with suppress(InputError):  # there is no run yet, or it fails and says why
                digest = StoredPolicy.read(settings.init_policy).digest
                if StoredPolicy.read(self.folder.start).digest != digest:  # the file was replaced
                    self.folder = RunFolder(f"{path}-{digest}")
        self.outdated = False  # whether another source has left this run in the sweep
        while _source_in(self.folder) not in (None, source):
            self.folder, self.outdated = RunFolder(f"{self.folder.path}-{source}"), True
        self.log = self.folder.path / "log.txt"
        if self.folder.path.is_symlink() and not self.is_finished():
            make_subfolder(self.folder.path)  # which refuses it, before any run has started

    def is_finished(self) -> bool:
        try:  # the curve is the last thing that a run writes
            history = read_metrics(self.folder.metrics) if self.folder.curve.exists() else []
            relabelled = history and self.folder.read_settings().label != self.settings.label
        except InputError:
            return False  # the resume then fails, and says why
        return bool(reason_to_stop(self.settings, history)) and not relabelled

    def warn_of_other_settings(self) -> None:
        """A folder's name omits the defaults, and those can differ between releases."""
        try:
            stored = self.folder.read_settings()
        except InputError:
            return  # no run yet, or one whose resume fails and says why
        from_policy = {"network", "hidden", "activation", "squash"} if stored.init_policy else set()
        differences = [
            f"other {name}"
            if name in ARGUMENTS
            else f"{name} = {getattr(stored, name)}, not {wanted}"
            for name, wanted in self.settings
            if name not in INCIDENTAL | from_policy
            and wanted not in (None, getattr(stored, name, wanted))
        ]
        if differences:
            text = "; ".join(differences)
            log.warning("%s has %s. Move it away to train it anew.", self.folder.path, text)

    def iterations_left(self) -> int:
        metrics = self.folder.metrics
        done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        return max(0, self.settings.iterations - done)

    def start(self) -> Child:
        path = make_subfolder(self.folder.path).absolute()
        with appending(self.log, private=self.settings.has_arguments) as file:
            child = Child(calling("fednpg.studies.sweeping:_work"), {}, file, ending="TERM")
        with suppress(ConnectionError):  # its log then says why
            child.connection.send_bytes(cloudpickle.dumps((path, self.settings, self._sources)))
        return child


def _work(sweep: Connection) -> None:
    """A job's own process. What it unpickles comes from the sweep's."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        path, settings, made = cloudpickle.loads(sweep.recv_bytes())
        folder = RunFolder(path)
        if folder.config.exists():
            own = {"network": settings.network} if settings.network else {}
            changes = {key: getattr(settings, key) for key in (*INCIDENTAL, "algo")} | own
            carry_on(folder, folder.read_settings(**changes), made, None, True)
        else:
            begin(folder, Request(settings.values(), None, frozenset()), made)
    except (FedNPGError, OSError) as error:
        sys.exit(as_printed(str(error)))
    except KeyboardInterrupt:
        sys.exit("fednpg: interrupted; what was saved can be resumed")


def _source_in(folder: RunFolder) -> str | None:
    with suppress(InputError):  # there is no run yet, or it fails and says why
        return folder.read_record().comparable_source
    return None


def samples(run: Settings) -> float:
    return run.participation * sum(map(run.steps_of, range(run.agents)))


def sweep(
    study: str | Path | Mapping[str, object],
    out: str | Path,
    *,
    env: Envs | None = None,
    jobs: int | None = None,
) -> Tally:
    """Run a grid of settings and seeds, and return which runs finished and which failed.

    Call it again to carry on. A failure stops no other run.

    Args:
        study: A TOML file of settings and a `[grid]`, or the same as a dict.
        out: Where the run folders go.
        env: An environment, or one for each agent, instead of any that the study names.
        jobs: How many runs go on at a time. Unset: one per core.
    """
    return run_sweep(read_sweep(study, env), as_path(out), jobs, env=env)


def run_sweep(
    runs: Iterable[Settings],
    out: Path,
    jobs: int | None = None,
    cost: Callable[[Settings], float] = samples,
    env: Envs | None = None,
) -> Tally:
    """Finished runs are skipped, and others resumed. It trusts their environments' names.

    `cost` is that of one iteration, in any unit.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be 1 or more, not {jobs}")
    asked, made = [], {}
    for run in runs:
        own = sources(run, env, Origin.USER)
        asked.append(run.model_copy(update={"env": run.env or f"factory-{fingerprint(own)}"}))
        made[folder_name(asked[-1])] = own
    named = by_folder(asked)
    alike = {(run.algo, run.network): run for run in named.values()}
    digests = {classes: source_digest(run) for classes, run in alike.items()}
    by_name = {}
    for name, run in named.items():
        stored = stored_name(run, out)
        path = out / (name if stored in named else stored)
        by_name[name] = _Job(path, run, made[name], digests[run.algo, run.network])
    with RunFolder(out).locked():
        for job in by_name.values():
            job.warn_of_other_settings()
        due = [job for job in by_name.values() if not job.is_finished()]
        if outdated := sum(job.outdated for job in due):
            text = "the source of an algorithm or network has changed, so %d runs are trained anew"
            log.warning(f"{text}; the earlier ones stay, and a report keeps them apart", outdated)
        failed = _carry_out(due, len(named), jobs or cores(), cost)
    paths = tuple(by_name[folder_name(run)].folder.path for run in asked)
    return Tally(len(named) - len(due), len(due) - len(failed), failed, paths)


def _carry_out(
    due: Sequence[_Job], count: int, at_once: int, cost: Callable[[Settings], float]
) -> dict[Path, str]:
    """Gives each failed run's last words. `count` includes the runs that were done before."""
    left = {job: cost(job.settings) * job.iterations_left() for job in due}
    waiting = deque(sorted(left, key=lambda job: -left[job]))  # so the cores end together
    total, began = sum(left.values()), time.monotonic()
    running: dict[_Job, Child] = {}
    failed = {}
    try:
        with status_line(count, count - len(left)) as show:
            while left:
                while waiting and len(running) < at_once:
                    job = waiting.popleft()
                    running[job] = job.start()
                time.sleep(0.25)
                for job, child in list(running.items()):
                    left[job] = cost(job.settings) * job.iterations_left()
                    if child.process.poll() is not None:
                        child.stop()
                        del running[job], left[job]
                        if child.process.returncode:
                            lines = job.log.read_text(errors="replace").splitlines()
                            failed[job.folder.path] = cause = "".join(lines[-1:])
                            log.warning("%s failed: %s", job.folder.path, cause)
                work, seconds = sum(left.values()), time.monotonic() - began
                eta = (
                    timedelta(seconds=round(seconds * work / (total - work)))
                    if work < total
                    else "?"
                )
                show(count - len(left), f"runs, {len(failed)} failed, {eta} left")
    finally:
        for child in running.values():
            child.process.terminate()
        for child in running.values():
            child.process.wait()
            child.stop()
    return failed
