"""The training loop: iterate, log, evaluate, checkpoint and stop."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from fednpg.aggregation.privacy import privacy_of
from fednpg.aggregation.robust import changes
from fednpg.algorithms.private_lean import RETURN_NOISE, TOO_NOISY, remedies
from fednpg.config import MAX_EPISODE_STEPS, Settings
from fednpg.engines.base import Engine, announce
from fednpg.errors import AgentError
from fednpg.federation.cohort import NO_REPLY, TooFewAgents
from fednpg.federation.server import Outcome, Server
from fednpg.learning.moments import WILD_NOTICE
from fednpg.policy.saved import Policy
from fednpg.runs.checkpoint import CheckpointWriter, personal_policies, write_personal
from fednpg.runs.evaluation import Evaluator, usual_trial
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import (
    RECENT_EPISODES,
    Metrics,
    assured_return,
    recent_return,
)
from fednpg.runs.watchers import watchers

Callback = Callable[[Metrics], bool | np.bool_ | None]

MAX_FAILURES = 5  # attempts at one iteration in which too few agents reply
PATIENCE = 8  # iterations in a row that the noise of --epsilon may take, before the run says so

log = logging.getLogger(__name__)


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
        if privacy_of(settings).noisy_returns:
            recent = assured_return(history, RETURN_NOISE)
        else:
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
    writer: CheckpointWriter
    evaluator: Evaluator | None
    history: list[Metrics]
    _said_cut: bool = False
    _said_noisy: bool = False
    _said_wild: frozenset[int] = frozenset()

    def run(self, callback: Callback | None, progress: bool) -> Run:
        self.folder.curve.unlink(missing_ok=True)  # a sweep takes a run with a curve as ended
        self.folder.rewrite_metrics(self.history)
        self.writer.keep_policy()
        try:
            if self.history and self.history[-1].eval_return is None:  # it may have failed
                self.history[-1] = self._evaluated(self.history[-1])
                self.folder.rewrite_metrics(self.history)
            # One thread, as in the workers: the shared state must come out the same everywhere.
            with threadpool_limits(1):
                stopped_by = self._until_stopped(callback, progress)
            self.writer.keep_policy(final=True)
            self.writer.checkpoint()
            self.server.finish()
        except BaseException:
            self.writer.rescue()
            raise
        self._warn_of_noise(self.history, at_least=1)
        for key in self.settings.info:
            if not any(key in it.info for it in self.history):
                log.warning("no episode ended with %r in its info", key)
        policy = self.writer.policy
        return Run(self.folder.path, self.settings, policy, tuple(self.history), stopped_by)

    def _until_stopped(self, callback: Callback | None, progress: bool) -> str:
        with watchers(self.folder, self.settings, self.history, progress) as show:
            clock = time.perf_counter()
            while not (stopped_by := reason_to_stop(self.settings, self.history)):
                outcome = self._iterate()
                before, clock = clock, time.perf_counter()
                previous = self.history[-1] if self.history else None
                metrics = Metrics.after(previous, outcome, clock - before)
                wild = WILD_NOTICE + ", at one of these" * bool(self.settings.secure)
                announce(dict.fromkeys(set(outcome.wild) - self._said_wild, wild))
                announce(
                    changes(dict(previous.distrusted if previous else ()), outcome.distrusted),
                    self.engine.names,
                )
                self._said_wild |= set(outcome.wild)
                try:
                    paused = time.perf_counter()
                    metrics = self._evaluated(metrics)
                    clock += time.perf_counter() - paused
                finally:
                    self.history.append(metrics)
                    self.folder.append_metrics(metrics)
                    self.writer.note_iteration()
                self._warn_of_noise(self.history[-PATIENCE:], at_least=PATIENCE)
                show(metrics)
                if callback and _is_false(callback(metrics)):
                    return "callback"
                if metrics.iteration % self.settings.checkpoint_every == 0 or self.writer.overdue:
                    self.writer.checkpoint()
        return stopped_by

    def _warn_of_noise(self, stretch: Sequence[Metrics], at_least: int) -> None:
        """Once, if no step was taken in these iterations, and noise cost at least so many."""
        noisy = sum(it.skipped == TOO_NOISY for it in stretch)
        if self._said_noisy or noisy < at_least or not all(it.skipped for it in stretch):
            return
        self._said_noisy = True
        log.warning(
            "the policy has stayed put for %d iterations, since the noise of --epsilon hides "
            "whatever is left to learn. %s",
            len(stretch),
            remedies(self.settings, len(stretch[-1].agents)),
        )

    def _iterate(self) -> Outcome:
        """An attempt with too few agents does not count. The run is saved, and waits for more."""
        failures = count(1)
        while True:
            try:
                return self.server.iterate()
            except TooFewAgents as error:
                text = f"iteration {len(self.history) + 1} had too few agents ({error})"
                if any(NO_REPLY in why for why in error.lost.values()):
                    text += (
                        f"; if that goes on, raise --timeout from {self.settings.timeout:g} s, "
                        "or lower --min-agents"
                    )
                if error.lost and next(failures) == MAX_FAILURES:
                    raise AgentError(f"{MAX_FAILURES} times, {text}") from None
                if error.lost:
                    log.warning("%s", text)
            self.writer.keep_policy()
            self.writer.checkpoint()
            self.engine.wait()

    def _evaluated(self, metrics: Metrics) -> Metrics:
        if self.evaluator is None or metrics.iteration % self.settings.eval_every:
            return metrics
        policy = self.server.policy()
        agents = self.engine.save(metrics.iteration + 1) if self.settings.personal else {}
        own = personal_policies(policy, agents)
        result = self.evaluator.run(
            usual_trial(policy, self.settings.eval_episodes, self.settings.measured), own=own
        )
        if result.capped:
            if not self._said_cut:
                log.warning(
                    "an evaluation with an episode that is cut at %d steps gets no score; "
                    "give the environment a time limit, as with --env-arg max_episode_steps=N",
                    MAX_EPISODE_STEPS,
                )
            self._said_cut = True
            return metrics
        score = result.return_mean
        # A tie goes to the later policy. In a zero-sum world, all scores differ only by rounding.
        rounding = 1e-6 * np.nanmax(np.abs(result.agent_returns))
        rivals = [past.eval_return for past in self.history if past.eval_return is not None]
        if all(rival <= score + rounding for rival in rivals):
            policy.write(self.folder.best)
            write_personal(own, self.folder.best)
        return replace(metrics, eval_return=score, eval_info=result.info)


def _is_false(verdict: object) -> bool:
    """Python's False, or an array library's. Whatever else a callback returns means nothing."""
    return verdict is False or (str(getattr(verdict, "dtype", "")).endswith("bool") and not verdict)
