"""Curves and final returns over seeds, and how sure they are. SciPy does the statistics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from fednpg.arrays import Array
from fednpg.runs.curve import REACH, smoothed
from fednpg.studies.groups import StoredRun
from fednpg.studies.series import TRAINING, Series

FEWEST_SEEDS = 5  # for an interval
RESAMPLES = 1000


@dataclass(frozen=True)
class Axis:
    title: str
    logarithmic: bool
    read: Callable[[Series, int], Array]  # from a run's metrics and its number of agents


AXES = {
    "iterations": Axis("Iterations", False, lambda it, _: it["iteration"]),
    "samples_per_agent": Axis(
        "Samples per agent (steps)", False, lambda it, n: it["env_steps"] / n
    ),
    "bytes": Axis(
        "Bytes up and down, all agents", True, lambda it, _: it["bytes_up"] + it["bytes_down"]
    ),
    "bytes_up": Axis("Bytes up, all agents", True, lambda it, _: it["bytes_up"]),
    "seconds": Axis("Training time (s)", False, lambda it, _: it.seconds),
}


@dataclass(frozen=True)
class Curves:
    """A row per seed and a column per iteration. A row is NaN where its run has no value."""

    returns: Array
    costs: dict[str, Array]  # per axis, the mean over the seeds at each iteration
    common: int  # the iterations that every seed has done

    @classmethod
    def of(
        cls, records: Sequence[StoredRun], measure: str = TRAINING, smoothing: int = REACH
    ) -> "Curves":
        """Evaluations are few, and are not smoothed."""
        lengths = [len(record.history) for record in records]

        def padded(rows: Sequence[Array]) -> Array:
            table = np.full((len(rows), max(lengths)), np.nan)
            for row, values in zip(table, rows, strict=True):
                row[: len(values)] = values
            return table

        costs = {}
        for name, axis in AXES.items():
            totals = [axis.read(it.history, it.settings.agents) for it in records]
            # The mean of increments, so that a total never falls when a slow seed ends.
            costs[name] = np.cumsum(mean(np.diff(padded(totals), prepend=0)))
        values = [it.history[measure] for it in records]
        if not measure.startswith("eval_"):
            values = [smoothed(it, smoothing) for it in values]
        return cls(padded(values), costs, min(lengths))

    def cost_to_reach(self, target: float) -> dict[str, float] | None:
        """Every cost at the first iteration at which the mean of all seeds reaches `target`."""
        return self._costs_at(int(self._first(np.arange(len(self.returns)), target)))

    def cost_interval(self, target: float) -> list[dict[str, float] | None]:
        """Its two ends, by resampling the seeds. An end is None if it lies beyond the runs."""
        if len(self.returns) < FEWEST_SEEDS:
            return [None, None]
        seeds = np.arange(len(self.returns))
        low, high = _bootstrapped([seeds], lambda drawn, axis: self._first(drawn, target))
        return [self._costs_at(math.floor(low)), self._costs_at(math.ceil(high))]

    def _first(self, seeds: Array, target: float) -> Array:
        """For each row of seeds. It is `common` if their mean never gets there."""
        rows, count = np.atleast_2d(seeds).astype(int), len(self.returns)
        weights = np.array([np.bincount(row, minlength=count) for row in rows], float)
        reached = _weighted(weights, self.returns[:, : self.common]) >= target
        first = np.where(reached.any(axis=1), reached.argmax(axis=1), self.common)
        return first.reshape(seeds.shape[:-1]).astype(float)

    def _costs_at(self, at: int) -> dict[str, float] | None:
        return (
            {name: float(it[at]) for name, it in self.costs.items()} if at < self.common else None
        )


def mean(rows: Array) -> Array:
    """The mean of the rows that are not NaN, or NaN where all are."""
    return np.asarray(_weighted(np.ones(len(rows)), rows))


def interval(rows: Array) -> Array:
    """The two ends of Student's 95% interval of `mean`. NaN where there are too few rows."""
    counts, middle = np.isfinite(rows).sum(axis=0), mean(rows)
    freedom = np.arange(len(rows) + 1) - 1.0
    freedom[:FEWEST_SEEDS] = np.nan
    factors = stats.t.ppf(0.975, freedom) / np.sqrt(freedom)
    reach = factors[counts] * np.sqrt(mean((rows - middle) ** 2))
    return np.array([middle - reach, middle + reach])


@dataclass(frozen=True)
class Contest:
    probability: float  # that a run of the one ends above a run of the other; a tie counts half
    low: float | None
    high: float | None
    p_value: float  # of the Mann-Whitney test, on both sides


def contest(one: Array, other: Array) -> Contest:
    def share(first: Array, second: Array, axis: int = -1) -> Any:
        test = stats.mannwhitneyu(first, second, axis=axis, method="asymptotic")
        return test.statistic / (len(one) * len(other))

    enough = min(len(one), len(other)) >= FEWEST_SEEDS
    low, high = _bootstrapped([one, other], share) if enough else (None, None)
    return Contest(
        float(share(one, other)), low, high, float(stats.mannwhitneyu(one, other).pvalue)
    )


def final_return(history: Series, measure: str = TRAINING) -> float:
    """The mean of the last tenth of a run, or of its last 100 iterations if those are fewer."""
    values = history[measure]
    known = np.isfinite(values)
    if not known.any():
        return math.nan
    window = min(100, math.ceil(len(history) / 10))
    # If there is no value there, the window goes back to the last one.
    end = min(len(history), int(np.flatnonzero(known)[-1]) + window)
    within = known & (np.arange(len(known)) >= end - window)
    weights = None if measure.startswith("eval_") else history["episodes"][within]
    return float(np.average(values[within], weights=weights))


def slope(xs: Sequence[float], ys: Sequence[float]) -> float:
    """The exponent of the power law that fits best."""
    return float(stats.linregress(np.log(xs), np.log(ys)).slope) if len(xs) > 1 else math.nan


def _bootstrapped(samples: list[Array], statistic: Callable[..., Any]) -> tuple[float, float]:
    options = {"n_resamples": RESAMPLES, "batch": 250, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap(samples, statistic, vectorized=True, **options).confidence_interval
    return float(low), float(high)


def _weighted(weights: Array, rows: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights @ np.nan_to_num(rows) / (weights @ np.isfinite(rows)))
