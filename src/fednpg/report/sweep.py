"""Running many runs, one per core, each in a process of its own."""

import logging
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from fednpg.config import Settings
from fednpg.engines.process_setup import cores
from fednpg.errors import InputError
from fednpg.report.grid import INCIDENTAL, by_folder
from fednpg.runs.folder import RunFolder
from fednpg.runs.loop import reason_to_stop
from fednpg.runs.metrics import read_metrics
from fednpg.runs.watchers import status_line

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
        self.log = path / "log.txt"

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
            f"{name} = {getattr(stored, name)}, not {wanted}"
            for name, wanted in self.settings
            if name not in INCIDENTAL | from_policy and getattr(stored, name) != wanted
        ]
        if differences:
            text = "; ".join(differences)
            log.warning("%s has %s. Move it away to train it anew.", self.folder.path, text)

    def work_left(self) -> float:
        metrics = self.folder.metrics
        done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        return self._cost * max(0, self.settings.iterations - done)

    def start(self) -> "subprocess.Popen[bytes]":
        path = self.folder.path.absolute()
        path.mkdir(exist_ok=True)
        if self.folder.config.exists():
            command = ["resume", str(path), f"--iterations={self.settings.iterations}"]
        else:
            (path / "request.toml").write_text(self.settings.to_toml(), encoding="utf-8")
            command = ["train", f"--config={path / 'request.toml'}", f"--out={path}"]
        command.append(f"--workers={self.settings.workers or 1}")
        with self.log.open("ab") as file:
            return subprocess.Popen(
                [sys.executable, "-m", "fednpg", *command], stdout=file, stderr=file
            )

    def last_words(self) -> str:
        return "".join(self.log.read_text(errors="replace").splitlines()[-1:])


def samples(run: Settings) -> float:
    return run.participation * sum(map(run.steps_of, range(run.agents)))


def run_sweep(
    runs: Iterable[Settings], out: Path, jobs: int | None = None, cost: Cost = samples
) -> Tally:
    """Finished runs are skipped, and others resumed. A failure does not stop the rest."""
    everything = [_Job(out / name, run, cost(run)) for name, run in by_folder(runs).items()]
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
