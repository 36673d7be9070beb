"""What is logged for each iteration."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Literal

from pydantic import TypeAdapter, ValidationError

from fednpg.errors import InputError

if TYPE_CHECKING:
    from fednpg.federation.server import Outcome
    from fednpg.federation.standing import Standing

RECENT_EPISODES = 20
RECENT_ITERATIONS = 20  # over which noisy returns may be averaged
# A noisy return's bound is this many deviations below it: many, as every iteration looks at it.
DEVIATIONS = 3.5
AGENT = "agent_return"  # One agent's own return is named AGENT/NUMBER.
EVALUATED_AGENT = "eval_agent_return"
# These are the fields whose keys a task or an algorithm chooses.
TABLES = ("info", "eval_info", "algorithm", "costs", "eval_costs")


@dataclass(frozen=True)
class Metrics:
    """One line of metrics.jsonl. `env_steps`, the bytes and `seconds` are running totals."""

    iteration: int
    # The mean over the agents, of the return of each one's latest episodes. None if no episode
    # ended in this iteration, or some agent's first has yet to end.
    return_mean: float | None
    episodes: int  # that ended in this iteration
    kl: float  # measured on the agents' samples
    agents: tuple[int, ...]  # those who took part
    env_steps: int
    bytes_up: int
    bytes_down: int
    seconds: float
    skipped: str | None = None  # why no step was taken
    gain: float = 0.0  # of the surrogate, in standard deviations of the advantage
    step_size: float = 0.0
    agent_returns: tuple[float | None, ...] = ()  # in the order of `agents`; None under masks
    left_out: tuple[tuple[int, str], ...] = ()  # the agents that were lost or refused, and why
    repaired: tuple[int, ...] = ()  # the agents that were out of sync, and were sent θ whole
    # Under --robust: the agents that count for nothing, and why.
    distrusted: tuple[tuple[int, str], ...] = ()
    eval_return: float | None = None
    eval_agent_returns: tuple[float | None, ...] = ()  # each agent's, in its own environment
    # The task's own measures, in training and in evaluation. They are means as the return is.
    info: dict[str, float] = field(default_factory=dict)
    eval_info: dict[str, float] = field(default_factory=dict)
    algorithm: dict[str, float] = field(default_factory=dict)  # what the algorithm logs
    # These five are means over the agents that have them. A server never learns them.
    costs: dict[str, float] = field(default_factory=dict)  # of the last 20 episodes, by their keys
    overridden: float | None = None  # the share of the policy's steps
    controller_return: float | None = None  # of the fallback's controller
    fallback_share: float | None = None  # of the last 100 episodes
    taken_back: float | None = None  # the share of the policy's last 5 that the controller finished
    eval_costs: dict[str, float] = field(default_factory=dict)
    eval_keeps_limits: bool = True  # whether every agent kept every limit in the evaluation
    went_back_to: int | None = None  # the earlier iteration whose policy this one began with
    # What the returns are means over. The lines of formats 1 to 3 have no such entry.
    mean_over: Literal["agents", "episodes"] = "episodes"

    @classmethod
    def before_any(cls) -> "Metrics":
        """Return the metrics of iteration 0, in which every total is zero."""
        return cls(
            iteration=0,
            return_mean=None,
            episodes=0,
            kl=0.0,
            agents=(),
            env_steps=0,
            bytes_up=0,
            bytes_down=0,
            seconds=0.0,
        )

    @classmethod
    def after(cls, previous: "Metrics | None", outcome: "Outcome", seconds: float) -> "Metrics":
        """Return the metrics of an iteration that took `seconds`, and came after `previous`."""
        totals = previous or cls.before_any()
        return cls(
            iteration=outcome.iteration,
            return_mean=outcome.mean_return,
            episodes=outcome.episodes,
            kl=outcome.step.kl,
            agents=tuple(outcome.participants),
            env_steps=totals.env_steps + outcome.samples,
            bytes_up=totals.bytes_up + outcome.traffic.up,
            bytes_down=totals.bytes_down + outcome.traffic.down,
            seconds=round(totals.seconds + seconds, 4),
            skipped=outcome.step.skipped,
            gain=outcome.step.gain,
            step_size=outcome.step.size,
            agent_returns=tuple(map(outcome.agent_returns.get, outcome.participants)),
            left_out=tuple(sorted(outcome.left_out.items())),
            repaired=tuple(outcome.repaired),
            distrusted=tuple(outcome.distrusted.items()),
            info=outcome.info,
            algorithm=dict(outcome.step.metrics),
            mean_over="agents",
        )

    def with_standings(self, standings: "Sequence[Standing]") -> "Metrics":
        """Return these metrics with the means of what only the agents' owner knows."""

        def mean(values: Iterable[float | None]) -> float | None:
            known = [value for value in values if value is not None]
            return fmean(known) if known else None

        costs = [standing.mean_costs for standing in standings]
        keys = dict.fromkeys(key for own in costs for key in own)
        return replace(
            self,
            costs={key: fmean(own[key] for own in costs if key in own) for key in keys},
            overridden=mean(standing.overridden for standing in standings),
            controller_return=mean(standing.controller_return for standing in standings),
            taken_back=mean(standing.taken_back for standing in standings),
            fallback_share=mean(standing.fallback_share for standing in standings),
        )

    @property
    def bytes_total(self) -> int:
        """The bytes sent so far, in both directions."""
        return self.bytes_up + self.bytes_down

    def flat(self) -> dict[str, float]:
        """Return each of its numbers under a name that loggers take, such as info/KEY.

        This suits `mlflow.log_metrics` and `wandb.log`.
        """
        numbers = {name: value for name, value in vars(self).items() if _is_number(value)}
        numbers["bytes_total"] = self.bytes_total
        returns = zip(self.agents, self.agent_returns, strict=False)
        numbers |= {f"{AGENT}/{agent}": value for agent, value in returns}
        evaluations = enumerate(self.eval_agent_returns)
        numbers |= {f"{EVALUATED_AGENT}/{agent}": value for agent, value in evaluations}
        for table in TABLES:
            numbers |= {f"{table}/{key}": value for key, value in getattr(self, table).items()}
        return {name: value for name, value in numbers.items() if value is not None}

    def line(self) -> str:
        """Return its line of metrics.jsonl."""
        return json.dumps(vars(self)) + "\n"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


_READER = TypeAdapter(Metrics)


def read_metrics(path: Path) -> list[Metrics]:
    """Read metrics.jsonl. A last line that is being written, or was cut short, is left out."""
    content = path.read_bytes() if path.exists() else b""
    lines = content.split(b"\n")
    history: list[Metrics] = []
    for number, line in enumerate(lines, 1):
        try:
            history.append(_READER.validate_json(line))
        except ValidationError:
            if line.strip() and number < len(lines):
                raise InputError(f"line {number} of {path} is not a line of metrics") from None
        if history and history[-1].iteration != len(history):
            raise InputError(
                f"{path} is damaged: line {number} has iteration {history[-1].iteration}, "
                f"where {len(history)} is due"
            )
    return history


def recent_return(history: Sequence[Metrics], at_least: int = 1) -> float | None:
    """Return the mean return of the fewest latest iterations that hold 20 episodes, or of all.

    It is None if they hold fewer than `at_least` episodes.
    """
    episodes = 0
    total = 0.0
    for metrics in reversed(history):
        if metrics.mean_over != history[-1].mean_over:
            break
        if metrics.return_mean is not None:
            episodes += metrics.episodes
            total += metrics.episodes * metrics.return_mean
        if episodes >= RECENT_EPISODES:
            break
    return total / episodes if episodes >= at_least else None


def assured_return(history: Sequence[Metrics], noise: str) -> float | None:
    """Return the best lower confidence bound on a mean of the latest noisy returns.

    `noise` is the algorithm's metric with each one's deviation. A line without it assures nothing.
    """
    total = 0.0
    variance = 0.0
    bounds: list[float] = []
    for metrics in reversed(history[-RECENT_ITERATIONS:]):
        if metrics.return_mean is not None and noise in metrics.algorithm:
            total += metrics.return_mean
            variance += metrics.algorithm[noise] ** 2
            count = len(bounds) + 1
            bounds.append((total - DEVIATIONS * math.sqrt(variance)) / count)
    return max(bounds, default=None)


def sampled_return(history: Sequence[Metrics]) -> float | None:
    """Return a lower confidence bound on the return, from means that each had only some agents."""
    known = (metrics.return_mean for metrics in reversed(history))
    latest = list(islice((mean for mean in known if mean is not None), RECENT_ITERATIONS))
    if len(latest) < RECENT_ITERATIONS:
        return None
    return fmean(latest) - DEVIATIONS * stdev(latest) / math.sqrt(len(latest))
