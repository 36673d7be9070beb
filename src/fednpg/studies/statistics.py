"""Curves and final returns over seeds, with bootstrap intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fednpg.arrays import Array
from fednpg.runs.curve import smoothed
from fednpg.runs.metrics import Metrics
from fednpg.studies.groups import StoredRun

RESAMPLES = 1000


@dataclass(frozen=True)
class Axis:
    title: str
    logarithmic: bool
    read: Callable[[Metrics, int], float]  # from an iteration's metrics and the number of agents


AXES = {
    "iterations": Axis("Iterations", False, lambda it, _: it.iteration),
    "samples_per_agent": Axis("Samples per agent (steps)", False, lambda it, n: it.env_steps / n),
    "bytes": Axis("Bytes up and down, all agents", True, lambda it, _: it.bytes_total),
    "bytes_up": Axis("Bytes up, all agents", True, lambda it, _: it.bytes_up),
    "seconds": Axis("Training time (s)", False, lambda it, _: it.seconds),
}


@dataclass(frozen=True)
class Curves:
    """A row per seed and a column per iteration. A row is NaN after its run has ended."""

    returns: Array
    costs: dict[str, Array]  # per axis, the mean over the seeds at each iteration
    common: int  # the iterations that every seed has done

    @classmethod
    def of(cls, records: Sequence[StoredRun]) -> "Curves":
        lengths = [len(record.history) for record in records]

        def padded(rows: Sequence[Sequence[float] | Array]) -> Array:
            table = np.full((len(rows), max(lengths)), np.nan)
            for row, values in zip(table, rows, strict=True):
                row[: len(values)] = values
            return table

        costs = {}
        for name, axis in AXES.items():
            totals = [[axis.read(one, it.settings.agents) for one in it.history] for it in records]
            # The mean of increments, so that a total never falls when a slow seed ends.
            costs[name] = np.cumsum(mean(np.diff(padded(totals), prepend=0)))
        return cls(padded([smoothed(it.history) for it in records]), costs, min(lengths))

    def cost_to_reach(self, target: float) -> dict[str, float] | None:
        """Every cost at the first iteration at which the mean of all seeds reaches `target`."""
        reached = np.flatnonzero(mean(self.returns)[: self.common] >= target)
        if not len(reached):
            return None
        return {name: float(costs[reached[0]]) for name, costs in self.costs.items()}


def mean(rows: Array) -> Array:
    """The mean of the rows that are not NaN, or NaN where all are."""
    return np.asarray(_weighted(np.ones(len(rows)), rows))


def interval(rows: Array) -> Array:
    """The two ends of a 95% percentile bootstrap interval of `mean`, resampling the rows."""
    count = len(rows)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    ordered = np.sort(_weighted(weights, rows), axis=0)  # NaN sorts last
    last = np.maximum(np.isfinite(ordered).sum(axis=0) - 1, 0)
    ranks = np.rint(np.multiply.outer([0.025, 0.975], last)).astype(int)
    return np.take_along_axis(ordered, ranks, axis=0)


def final_return(history: Sequence[Metrics]) -> float:
    """The mean training return of the last tenth of a run, or its last 100 iterations if fewer."""
    last = max((at for at, one in enumerate(history, 1) if one.episodes), default=0)
    window = min(100, math.ceil(len(history) / 10))
    # If no episode ended there, the window goes back to the last one that did.
    end = min(len(history), last + window - 1)
    ended = history[max(0, end - window) : end]
    episodes = sum(one.episodes for one in ended)
    total = sum(one.episodes * (one.return_mean or 0) for one in ended)
    return total / episodes if episodes else math.nan


def slope(xs: Sequence[float], ys: Sequence[float]) -> float:
    """The exponent of the power law that fits best."""
    return float(np.polyfit(np.log(xs), np.log(ys), 1)[0]) if len(xs) > 1 else math.nan


def _weighted(weights: Array, rows: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights @ np.nan_to_num(rows) / (weights @ np.isfinite(rows)))
