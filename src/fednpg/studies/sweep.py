"""Running many runs, one per core, each in a process of its own."""

import logging
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from fednpg.config import ARGUMENTS, INCIDENTAL, Settings
from fednpg.engines.process_setup import cores
from fednpg.errors import InputError
from fednpg.policy.saved import load
from fednpg.runs.folder import RunFolder
from fednpg.runs.loop import reason_to_stop
from fednpg.runs.metrics import read_metrics
from fednpg.runs.watchers import status_line
from fednpg.storage.files import appending, make_subfolder, write_atomically
from fednpg.studies.grid import by_folder, stored_name

Cost = Callable[[Settings], float]  # of one iteration, in any unit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tally:
    skipped: int
    finished: int
    failed: dict[Path, str]  # each failed run's last words


class _Job:
    def __init__(self, path: Path, settings: Settings, cost: float) -> None:
        self.folder, self.settings, self._cost = RunFolder(path), settings, cost
        if settings.init_policy is not None:
            with suppress(InputError):  # there is no run yet, or it fails and says why
                digest = load(settings.init_policy).digest
                if load(self.folder.start).digest != digest:  # the file was replaced
                    self.folder = RunFolder(f"{path}-{digest}")
        self.log = self.folder.path / "log.txt"
        if self.folder.path.is_symlink() and not self.is_finished():
            make_subfolder(self.folder.path)  # which refuses it, before any run has started

    def is_finished(self) -> bool:
        try:  # the curve is the last thing that a run writes
            history = read_metrics(self.folder.metrics) if self.folder.curve.exists() else []
        except InputError:
            return False  # the resume then fails, and says why
        return bool(reason_to_stop(self.settings, history))

    def warn_of_other_settings(self) -> None:
        """A folder's name omits the defaults, and those can differ between releases."""
        try:
            stored = self.folder.read_settings()
        except InputError:
            return  # no run yet, or one whose resume fails and says why
        from_policy = {"hidden", "activation", "squash"} if stored.init_policy else set()
        differences = [
            f"other {name}"
            if name in ARGUMENTS
            else f"{name} = {getattr(stored, name)}, not {wanted}"
            for name, wanted in self.settings
            if name not in INCIDENTAL | from_policy and wanted not in (None, getattr(stored, name))
        ]
        if differences:
            text = "; ".join(differences)
            log.warning("%s has %s. Move it away to train it anew.", self.folder.path, text)

    def work_left(self) -> float:
        metrics = self.folder.metrics
        done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        return self._cost * max(0, self.settings.iterations - done)

    def start(self) -> "subprocess.Popen[bytes]":
        path, settings = make_subfolder(self.folder.path).absolute(), self.settings
        if self.folder.config.exists():
            command = ["resume", str(path), *_incidental_flags(settings)]
        else:
            request = path / "request.toml"
            write_atomically(request, settings.to_toml().encode(), settings.has_arguments)
            command = ["train", f"--config={request}", f"--out={path}"]
        command.append(f"--workers={settings.workers or 1}")
        with appending(self.log, private=settings.has_arguments) as file:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "fednpg", *command], stdout=file, stderr=file
            )

    def last_words(self) -> str:
        return "".join(self.log.read_text(errors="replace").splitlines()[-1:])


def _incidental_flags(settings: Settings) -> Iterator[str]:
    for name in sorted(INCIDENTAL):
        flag, value = name.replace("_", "-"), getattr(settings, name)
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield f"--{flag}={value}"


def samples(run: Settings) -> float:
    return run.participation * sum(map(run.steps_of, range(run.agents)))


def run_sweep(
    runs: Iterable[Settings], out: Path, jobs: int | None = None, cost: Cost = samples
) -> Tally:
    """Finished runs are skipped, and others resumed. A failure does not stop the rest."""
    named = by_folder(runs)
    stored = {name: stored_name(run, out) for name, run in named.items()}
    everything = [
        _Job(out / (name if stored[name] in named else stored[name]), run, cost(run))
        for name, run in named.items()
    ]
    with RunFolder(out).locked():
        for job in everything:
            job.warn_of_other_settings()
        left = {job: job.work_left() for job in everything if not job.is_finished()}
        waiting = deque(sorted(left, key=lambda job: -left[job]))  # so the cores end together
        skipped, total, began = len(everything) - len(left), sum(left.values()), time.monotonic()
        running: dict[_Job, subprocess.Popen[bytes]] = {}
        failed = {}
        try:
            with status_line(len(everything), skipped) as show:
                while left:
                    while waiting and len(running) < (jobs or cores()):
                        job = waiting.popleft()
                        running[job] = job.start()
                    time.sleep(0.25)
                    for job, process in list(running.items()):
                        left[job] = job.work_left()
                        if process.poll() is not None:
                            del running[job], left[job]
                            if process.returncode:
                                failed[job.folder.path] = job.last_words()
                                log.warning("%s failed: %s", job.folder.path, job.last_words())
                    eta = _time_left(sum(left.values()), total, time.monotonic() - began)
                    show(len(everything) - len(left), f"runs, {len(failed)} failed, {eta} left")
        finally:
            for process in running.values():
                process.terminate()
            for process in running.values():
                process.wait()
    return Tally(skipped, len(everything) - skipped - len(failed), failed)


def _time_left(work: float, total: float, seconds: float) -> str:
    return str(timedelta(seconds=round(seconds * work / (total - work)))) if work < total else "?"
