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
from fednpg.collectors.demos import fallbacks_of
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

_POLL_SECONDS = 0.25
# A run takes these settings from its starting policy, whatever was asked.
_FROM_POLICY = frozenset({"network", "hidden", "activation", "squash"})

Cost = Callable[[Settings], float]  # of one iteration, in any unit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tally:
    """What became of a sweep's runs."""

    skipped: int  # the runs that were finished before
    finished: int
    failed: dict[Path, str]  # the last line of each failed run's log
    paths: tuple[Path, ...]  # of all its runs, in the order that they were asked for


class _Job:
    """One run of a sweep. `source` is the digest of the user's algorithm and network."""

    def __init__(
        self, path: Path, settings: Settings, made: Sequence[Source], source: str | None
    ) -> None:
        self._sources = made
        self.settings = settings.model_copy(
            update={"env": stored_names(made), "workers": settings.workers or 1}
        )
        self.folder = _folder_for_start(path, settings.init_policy)
        self.outdated = False  # whether another source has left this run in the sweep
        while _source_in(self.folder) not in (None, source):
            self.folder = RunFolder(f"{self.folder.path}-{source}")
            self.outdated = True
        self.log = self.folder.path / "log.txt"
        if self.folder.path.is_symlink() and not self.is_finished():
            make_subfolder(self.folder.path)  # This refuses the link before any run has started.

    def is_finished(self) -> bool:
        """Tell whether the folder holds the whole run, under the label that is asked for now."""
        try:
            # The curve is the last thing that a run writes.
            history = read_metrics(self.folder.metrics) if self.folder.curve.exists() else []
            if history and self.folder.read_settings().label != self.settings.label:
                return False
        except InputError:
            return False  # The resume then fails, and says why.
        return bool(reason_to_stop(self.settings, history))

    def warn_of_other_settings(self) -> None:
        """Warn if the stored run differs: its name omits the defaults, which releases change."""
        try:
            stored = self.folder.read_settings()
        except InputError:
            return  # There is no run yet, or its resume fails and says why.
        ignored = INCIDENTAL | _FROM_POLICY if stored.init_policy else INCIDENTAL
        differences = []
        for name, wanted in self.settings:
            found = getattr(stored, name, wanted)
            if name in ignored or wanted in (None, found):
                continue
            if name in ARGUMENTS:  # An argument may be a password.
                differences.append(f"other {name}")
            else:
                differences.append(f"{name} = {found}, not {wanted}")
        if differences:
            text = "; ".join(differences)
            log.warning("%s has %s. Move it away to train it anew.", self.folder.path, text)

    def iterations_left(self) -> int:
        """Count the iterations that have yet to be logged."""
        metrics = self.folder.metrics
        done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        return max(0, self.settings.iterations - done)

    def start(self) -> Child:
        """Start or resume the run in a process of its own."""
        path = make_subfolder(self.folder.path).absolute()
        with appending(self.log, private=self.settings.has_arguments) as file:
            child = Child(calling("fednpg.studies.sweeping:_work"), {}, file, ending="TERM")
        with suppress(ConnectionError):  # The child's log then says why.
            child.connection.send_bytes(cloudpickle.dumps((path, self.settings, self._sources)))
        return child


def _work(sweep: Connection) -> None:
    """Carry out one job, in its own process. What it unpickles comes from the sweep's process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        path, settings, made = cloudpickle.loads(sweep.recv_bytes())
        folder = RunFolder(path)
        if folder.config.exists():
            changes = {
                name: getattr(settings, name) for name in (*INCIDENTAL, "algo", "delta_schedule")
            }
            if settings.network:
                changes["network"] = settings.network
            stored = folder.read_settings(**changes)
            carry_on(folder, stored, made, None, progress=True, fallbacks=fallbacks_of(settings))
        else:
            begin(folder, Request(settings.values(), None, frozenset()), made)
    except (FedNPGError, OSError) as error:
        sys.exit(as_printed(str(error)))
    except KeyboardInterrupt:
        sys.exit("fednpg: interrupted; what was saved can be resumed")


def _folder_for_start(path: Path, init_policy: str | None) -> RunFolder:
    """Return the run's folder, or one beside it if the starting policy's file was replaced."""
    folder = RunFolder(path)
    if init_policy is not None:
        with suppress(InputError):  # There is no run yet, or it fails and says why.
            digest = StoredPolicy.read(init_policy).digest
            if StoredPolicy.read(folder.start).digest != digest:
                return RunFolder(f"{path}-{digest}")
    return folder


def _source_in(folder: RunFolder) -> str | None:
    with suppress(InputError):  # There is no run yet, or it fails and says why.
        return folder.read_record().comparable_source
    return None


def samples(run: Settings) -> float:
    """Return the steps that the agents take in an iteration of the run, on average."""
    return run.participation * run.local_steps * sum(map(run.steps_of, range(run.agents)))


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
    cost: Cost = samples,
    env: Envs | None = None,
) -> Tally:
    """Carry out the runs in `out`: skip those that are finished, and start or resume the rest.

    It trusts the names of their environments. `cost` is that of one iteration, in any unit.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be 1 or more, not {jobs}")
    asked = _jobs_for(runs, out, env)
    distinct = list(dict.fromkeys(sorted(asked, key=lambda job: job.settings.iterations)))
    with RunFolder(out).locked():
        for job in distinct:
            job.warn_of_other_settings()
        due = [job for job in distinct if not job.is_finished()]
        outdated = sum(job.outdated for job in due)
        if outdated:
            log.warning(
                "the source of an algorithm or network has changed, so %d runs are trained anew; "
                "the earlier ones stay, and a report keeps them apart",
                outdated,
            )
        failed = _carry_out(due, len(distinct), jobs or cores(), cost)
    return Tally(
        skipped=len(distinct) - len(due),
        finished=len(due) - len(failed),
        failed=failed,
        paths=tuple(job.folder.path for job in asked),
    )


def _jobs_for(runs: Iterable[Settings], out: Path, env: Envs | None) -> list[_Job]:
    """Return the job of each run. Runs that differ only in their length share one."""
    asked = []
    made = {}
    for run in runs:
        own = sources(run, env, Origin.USER)
        with_task = run.model_copy(update={"env": run.env or f"factory-{fingerprint(own)}"})
        asked.append(with_task)
        made[folder_name(with_task)] = own
    distinct = by_folder(asked)

    digests = {}
    jobs = {}
    for name, run in distinct.items():
        classes = run.algo, run.network
        if classes not in digests:
            digests[classes] = source_digest(run)
        stored = stored_name(run, out)
        if stored in distinct:  # An earlier release's name for this run may be another's today.
            stored = name
        jobs[name] = _Job(out / stored, run, made[name], digests[classes])
    return [jobs[folder_name(run)] for run in asked]


def _carry_out(due: Sequence[_Job], count: int, at_once: int, cost: Cost) -> dict[Path, str]:
    """Run the jobs, and return why each failed one did. `count` includes the runs done before."""
    left = {job: cost(job.settings) * job.iterations_left() for job in due}
    # The longest go first, so that the cores end together.
    waiting = deque(sorted(left, key=lambda job: -left[job]))
    total = sum(left.values())
    began = time.monotonic()
    running: dict[_Job, Child] = {}
    failed = {}
    try:
        with status_line(count, count - len(left)) as show:
            while left:
                while waiting and len(running) < at_once:
                    job = waiting.popleft()
                    running[job] = job.start()
                time.sleep(_POLL_SECONDS)
                for job, child in list(running.items()):
                    left[job] = cost(job.settings) * job.iterations_left()
                    if child.process.poll() is None:
                        continue
                    child.stop()
                    del running[job], left[job]
                    if child.process.returncode:
                        cause = _last_line(job.log)
                        failed[job.folder.path] = cause
                        log.warning("%s failed: %s", job.folder.path, cause)
                wait = _time_left(sum(left.values()), total, time.monotonic() - began)
                show(count - len(left), f"runs, {len(failed)} failed, {wait} left")
    finally:
        for child in running.values():
            child.process.terminate()
        for child in running.values():
            child.process.wait()
            child.stop()
    return failed


def _last_line(path: Path) -> str:
    lines = path.read_text(errors="replace").splitlines()
    return lines[-1] if lines else ""


def _time_left(work_left: float, total_work: float, seconds: float) -> str:
    if work_left >= total_work:
        return "?"
    return str(timedelta(seconds=round(seconds * work_left / (total_work - work_left))))
