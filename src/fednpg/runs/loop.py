"""The training loop: iterate, log, evaluate, checkpoint and stop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from fednpg.arrays import Tree, save_tree
from fednpg.config import Settings
from fednpg.engines.base import Engine
from fednpg.experience.environments import Source
from fednpg.federation.server import Server
from fednpg.policy.saved import Policy
from fednpg.runs.evaluation import run_episodes
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import RECENT_EPISODES, Metrics, recent_return
from fednpg.runs.watchers import watchers

Callback = Callable[[Metrics], bool | None]


@dataclass(frozen=True, repr=False)
class Run:
    """A run that has ended."""

    path: Path
    settings: Settings
    policy: Policy
    metrics: tuple[Metrics, ...]
    stopped_by: str  # "iterations", "target_return", "byte_budget" or "callback"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {len(self.metrics)} iterations)"


def reason_to_stop(settings: Settings, history: Sequence[Metrics]) -> str:
    """The setting that ends a run with this history, or an empty string."""
    if settings.target_return is not None:
        recent = recent_return(history, at_least=RECENT_EPISODES)
        if recent is not None and recent >= settings.target_return:
            return "target_return"
    if history and settings.byte_budget and history[-1].bytes_total >= settings.byte_budget:
        return "byte_budget"
    return "iterations" if len(history) >= settings.iterations else ""


@dataclass
class Loop:
    folder: RunFolder
    settings: Settings
    engine: Engine
    server: Server
    sources: Sequence[Source]
    history: list[Metrics]

    def run(self, callback: Callback | None, progress: bool) -> Run:
        folder, server = self.folder, self.server
        folder.curve.unlink(missing_ok=True)  # a sweep takes a run with a curve as ended
        folder.rewrite_metrics(self.history)
        server.policy().save(folder.policy)
        # One thread, as in the workers: the shared state must come out the same everywhere.
        with threadpool_limits(1), watchers(folder, self.settings, self.history, progress) as show:
            stopped_by, clock = reason_to_stop(self.settings, self.history), time.perf_counter()
            try:
                while not stopped_by:
                    outcome = server.iterate()
                    before, clock = clock, time.perf_counter()
                    previous = self.history[-1] if self.history else None
                    metrics = self._evaluated(Metrics.after(previous, outcome, clock - before))
                    del outcome  # it holds every reply, and the next iteration needs the room
                    self.history.append(metrics)
                    folder.append_metrics(metrics)
                    show(metrics)
                    stopped_by = (
                        "callback"
                        if callback and callback(metrics) is False
                        else reason_to_stop(self.settings, self.history)
                    )
                    due = metrics.iteration % self.settings.checkpoint_every == 0
                    # After an iteration with too few agents, a long wait for them may follow.
                    if stopped_by or due or (metrics.skipped and metrics.left_out):
                        self._checkpoint()
            except KeyboardInterrupt:
                server.policy().save(folder.policy)
                raise
        return Run(folder.path, self.settings, server.policy(), tuple(self.history), stopped_by)

    def _evaluated(self, metrics: Metrics) -> Metrics:
        if not self.settings.eval_every or metrics.iteration % self.settings.eval_every:
            return metrics
        policy = self.server.policy()
        score = run_episodes(policy, self.sources, self.settings.eval_episodes).return_mean
        if all(past.eval_return is None or past.eval_return < score for past in self.history):
            policy.save(self.folder.best)
        return replace(metrics, eval_return=score)

    def _checkpoint(self) -> None:
        self.folder.sync_metrics()  # a checkpoint must never be ahead of its metrics
        tree: Tree = {"server": self.server.save(), "engine": self.engine.save()}
        policy = self.server.policy()
        details = {
            "learning": self.settings.learning.model_dump(),
            "spaces": policy.spaces.describe(),
        }
        save_tree(self.folder.checkpoint, "checkpoint", tree, details)
        policy.save(self.folder.policy)
