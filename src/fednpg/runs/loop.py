"""The training loop: iterate, log, evaluate, checkpoint and stop."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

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
from fednpg.federation.standing import Standing
from fednpg.learning.moments import OUTLIER_NOTICE
from fednpg.limits import broken, parsed
from fednpg.policy.saved import Policy
from fednpg.runs.checkpoint import CheckpointWriter, personal_policies, write_personal
from fednpg.runs.evaluation import Evaluation, Evaluator, usual_trial
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import (
    RECENT_EPISODES,
    Metrics,
    assured_return,
    recent_return,
    sampled_return,
)
from fednpg.runs.status import StatusWriter
from fednpg.runs.watchers import watchers

Callback = Callable[[Metrics], bool | np.bool_ | None]

MAX_FAILURES = 5  # attempts at one iteration in which too few agents reply
PATIENCE = 8  # iterations in a row that the noise of --epsilon may take, before the run says so
TIE = 1e-6  # Evaluations tie if they differ by less than this share of the largest return.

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
    """Return the name of the setting that ends a run with this history, or an empty string."""
    if settings.target_return is not None:
        if privacy_of(settings).noisy_returns:
            recent = assured_return(history, RETURN_NOISE)
        elif settings.secure and settings.drawn < settings.agents:
            recent = sampled_return(history)  # The server cannot remember any agent's own.
        else:
            recent = recent_return(history, at_least=RECENT_EPISODES)
        if (
            recent is not None
            and recent >= settings.target_return
            and _is_sound(history[-1], settings)
        ):
            return "target_return"
    if history and settings.byte_budget and history[-1].bytes_total >= settings.byte_budget:
        return "byte_budget"
    return "iterations" if len(history) >= settings.iterations else ""


def _is_sound(metrics: Metrics, settings: Settings) -> bool:
    """Tell whether the latest returns were earned within the limits, and mostly with no rescue."""
    # The metrics have each cost's mean over the agents, which is held to their mean limit.
    limits = {key: fmean(values) for key, values in parsed(settings.limit).items()}
    return not broken(metrics.costs, limits) and (metrics.taken_back or 0) < 0.5


@dataclass
class Loop:
    """The iterations of a run whose server and agents are up. It adds each one to `history`."""

    folder: RunFolder
    settings: Settings
    engine: Engine
    server: Server
    writer: CheckpointWriter
    evaluator: Evaluator | None
    history: list[Metrics]
    _standings: Sequence[Standing] = ()  # after the last iteration
    _warned_of_cap: bool = False
    _warned_of_noise: bool = False
    _warned_of_outliers: frozenset[int] = frozenset()  # the agents that a warning has named

    def run(self, callback: Callback | None, progress: bool) -> Run:
        """Train until there is a reason to stop. The run is saved even if an error ends it."""
        self.folder.curve.unlink(missing_ok=True)  # A sweep takes a run with a curve as ended.
        self.folder.rewrite_metrics(self.history)
        self.writer.keep_policy()
        try:
            # The last iteration's evaluation may be what failed before a resume.
            is_due = self.history and self.history[-1].eval_return is None
            if is_due and self.writer.went_back_to is None:
                self.history[-1] = self._evaluated(self.history[-1])
                self.folder.rewrite_metrics(self.history)
            # One thread, as in the workers: the shared state must come out the same everywhere.
            with threadpool_limits(1), self._status_writer():
                stopped_by = self._until_stopped(callback, progress)
            self.writer.keep_policy(final=True)
            self.writer.checkpoint()
            self.server.finish()
        except BaseException:
            self.writer.rescue()
            raise
        self._warn_of_noise(self.history, at_least=1)
        self._warn_of_standings()
        for key in self.settings.info:
            if not any(key in metrics.info for metrics in self.history):
                log.warning("no episode ended with %r in its info", key)
        return Run(
            path=self.folder.path,
            settings=self.settings,
            policy=self.writer.policy,
            metrics=tuple(self.history),
            stopped_by=stopped_by,
        )

    @contextmanager
    def _status_writer(self) -> Iterator[None]:
        """Keep the status of the run's own agents up to date. A server's is kept from its start."""
        if self.engine.remote:
            yield
            return
        self._standings = self.engine.standings()
        writer = StatusWriter(self.folder.agents_status, lambda: self._standings)
        writer.write()
        with writer:
            yield

    def _warn_of_standings(self) -> None:
        """Name the limits that are broken at the end, and the policies that are held back."""
        for agent, standing in enumerate(self._standings):
            for notice in standing.notices():
                log.warning("agent %d: %s", agent, notice)
        evaluated = [metrics for metrics in self.history if metrics.eval_return is not None]
        if evaluated and not any(metrics.eval_keeps_limits for metrics in evaluated):
            log.warning("no evaluation kept every limit, so there is no %s", self.folder.best.name)

    def _until_stopped(self, callback: Callback | None, progress: bool) -> str:
        """Iterate, and return what stopped the run."""
        with watchers(self.folder, self.settings, self.history, progress) as show:
            began = time.perf_counter()
            while True:
                stopped_by = reason_to_stop(self.settings, self.history)
                if stopped_by:
                    return stopped_by
                outcome = self._iterate()
                ended = time.perf_counter()
                previous = self.history[-1] if self.history else None
                metrics = Metrics.after(previous, outcome, ended - began)
                self._standings = self.engine.standings()
                metrics = metrics.with_standings(self._standings)
                metrics = replace(metrics, went_back_to=self.writer.went_back_to)
                self._announce_suspects(outcome, previous)
                try:
                    paused = time.perf_counter()
                    metrics = self._evaluated(metrics)
                    # The next iteration's time leaves out this evaluation.
                    began = ended + (time.perf_counter() - paused)
                finally:
                    self._record(metrics)
                self._warn_of_noise(self.history[-PATIENCE:], at_least=PATIENCE)
                show(metrics)
                if callback and _is_false(callback(metrics)):
                    return "callback"
                if metrics.iteration % self.settings.checkpoint_every == 0 or self.writer.overdue:
                    self.writer.checkpoint()

    def _record(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        self.folder.append_metrics(metrics)
        self.writer.note_iteration()

    def _announce_suspects(self, outcome: Outcome, previous: Metrics | None) -> None:
        """Name the agents that first observed an outlier, and those that lost or regained trust."""
        notice = OUTLIER_NOTICE
        if self.settings.secure:
            notice += ", at one of these"
        with_outliers = set(outcome.with_outliers)
        announce(dict.fromkeys(with_outliers - self._warned_of_outliers, notice))
        self._warned_of_outliers |= with_outliers

        distrusted_before = dict(previous.distrusted) if previous else {}
        announce(changes(distrusted_before, outcome.distrusted), self.engine.names)

    def _warn_of_noise(self, stretch: Sequence[Metrics], at_least: int) -> None:
        """Warn once if none of these iterations took a step, and noise was why in `at_least`."""
        too_noisy = sum(metrics.skipped == TOO_NOISY for metrics in stretch)
        all_skipped = all(metrics.skipped for metrics in stretch)
        if self._warned_of_noise or too_noisy < at_least or not all_skipped:
            return
        self._warned_of_noise = True
        log.warning(
            "the policy has stayed put for %d iterations, since the noise of --epsilon hides "
            "whatever is left to learn. %s",
            len(stretch),
            remedies(self.settings, len(stretch[-1].agents)),
        )

    def _iterate(self) -> Outcome:
        """Run an iteration. With too few agents, save the run, wait for more, and try again."""
        failures = 0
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
                if error.lost:
                    failures += 1
                    if failures == MAX_FAILURES:
                        raise AgentError(f"{MAX_FAILURES} times, {text}") from None
                    log.warning("%s", text)
            self.writer.keep_policy()
            self.writer.checkpoint()
            self.engine.wait()

    def _evaluated(self, metrics: Metrics) -> Metrics:
        """Add an evaluation to the metrics if one is due, and keep the policy if it is the best."""
        if self.evaluator is None or metrics.iteration % self.settings.eval_every:
            return metrics
        policy = self.server.policy()
        following = metrics.iteration + 1
        agents = self.engine.save(following, since=following) if self.settings.personal else {}
        own = personal_policies(policy, agents)
        trial = usual_trial(policy, self.settings)
        result = self.evaluator.run(trial, own=own)
        if result.capped:
            self._warn_of_cap()
            return metrics
        keeps_limits = result.keeps_limits(self.settings)
        if keeps_limits and self._is_best(result):
            policy.write(self.folder.best)
            write_personal(own, self.folder.best)
        return replace(
            metrics,
            eval_return=result.return_mean,
            eval_agent_returns=tuple(
                None if np.isnan(value) else value for value in result.agent_returns
            ),
            eval_info=result.info,
            eval_costs=result.costs,
            eval_keeps_limits=keeps_limits,
        )

    def _is_best(self, result: Evaluation) -> bool:
        # A tie goes to the later policy. In a zero-sum world, all scores differ only by rounding.
        rounding = TIE * np.nanmax(np.abs(result.agent_returns))
        highest = result.return_mean + rounding
        earlier = [past.eval_return for past in self.history if past.eval_keeps_limits]
        return all(score <= highest for score in earlier if score is not None)

    def _warn_of_cap(self) -> None:
        if not self._warned_of_cap:
            log.warning(
                "an evaluation with an episode that is cut at %d steps gets no score; "
                "give the environment a time limit, as with --env-arg max_episode_steps=N",
                MAX_EPISODE_STEPS,
            )
        self._warned_of_cap = True


def _is_false(verdict: object) -> bool:
    """Tell whether a callback gave Python's False or an array library's. No other value counts."""
    if verdict is False:
        return True
    is_boolean_array = str(getattr(verdict, "dtype", "")).endswith("bool")
    return is_boolean_array and not verdict
