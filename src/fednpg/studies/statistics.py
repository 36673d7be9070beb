"""Curves and final returns over seeds, and how sure they are. SciPy does the statistics."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from fednpg.arrays import Array
from fednpg.runs.watchers import REACH, smoothed
from fednpg.studies.groups import TRAINING, Series, StoredRun

FEWEST_SEEDS = 5  # for an interval in a report
RESAMPLES = 1000
AXES = {
    "iterations": "Iterations",
    "samples_per_agent": "Samples per agent (steps)",
    "bytes": "Bytes up and down, all agents",
    "bytes_up": "Bytes up, all agents",
    "seconds": "Training time (s)",
}


def _costs(run: StoredRun) -> Array:
    """A row for each of the axes."""
    it, up = run.history, run.history["bytes_up"]
    samples = it["env_steps"] / run.settings.agents
    return np.array([it["iteration"], samples, up + it["bytes_down"], up, it.seconds])


@dataclass(frozen=True)
class Curves:
    """A row per seed and a column per iteration. A row is NaN where its run has no value."""

    returns: Array
    costs: dict[str, Array]  # per axis, the mean over the seeds at each iteration
    common: int  # the iterations that every seed has done

    @classmethod
    def of(
        cls, runs: Sequence[StoredRun], measure: str = TRAINING, smoothing: int = REACH
    ) -> "Curves":
        """Evaluations are few, and are not smoothed."""
        lengths = [len(run.history) for run in runs]
        returns = np.full((len(runs), max(lengths)), np.nan)
        spent = np.full((len(AXES), *returns.shape), np.nan)
        for seed, (run, length) in enumerate(zip(runs, lengths, strict=True)):
            own = run.history[measure]
            returns[seed, :length] = (
                own if measure.startswith("eval_") else smoothed(own, smoothing)
            )
            spent[:, seed, :length] = np.diff(_costs(run), prepend=0)
        # The mean of increments, so that a total never falls when a slow seed ends.
        costs = {axis: np.cumsum(mean(it)) for axis, it in zip(AXES, spent, strict=True)}
        return cls(returns, costs, min(lengths))

    def cost_to_reach(self, target: float) -> dict[str, float]:
        """Every cost where the mean of all seeds first reaches `target`. Empty if it never does."""
        return self._costs_at(int(self._first(np.arange(len(self.returns)), target)))

    def cost_interval(self, target: float) -> list[dict[str, float]]:
        """Its two ends, by resampling the seeds. An end is empty if it lies beyond the runs."""
        if len(self.returns) < FEWEST_SEEDS:
            return [{}, {}]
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

    def _costs_at(self, at: int) -> dict[str, float]:
        return {axis: float(it[at]) for axis, it in self.costs.items() if at < self.common}


def mean(rows: Array) -> Array:
    """The mean of the rows that are not NaN, or NaN where all are."""
    return np.asarray(_weighted(np.ones(len(rows)), rows))


def interval(rows: Array, fewest: int = FEWEST_SEEDS) -> Array:
    """The two ends of Student's 95% interval of `mean`. NaN where there are too few rows."""
    counts, middle = np.isfinite(rows).sum(axis=0), mean(rows)
    freedom = np.arange(len(rows) + 1) - 1.0
    freedom[:fewest] = np.nan
    factors = stats.t.ppf(0.975, freedom) / np.sqrt(freedom)
    reach = factors[counts] * np.sqrt(mean((rows - middle) ** 2))
    return np.array([middle - reach, middle + reach])


def beats(one: Array, other: Array) -> bool:
    """Whether it leads beyond the noise of training, and beyond that of evaluation.

    Each has a row per seed and a column per episode. The episodes are the same for both, so
    that lead is a paired difference. One seed or one episode shows no noise, and never wins.
    """
    lowest = interval(one.mean(axis=1), fewest=2)[0]
    highest = interval(other.mean(axis=1), fewest=2)[1]
    lead = one.mean(axis=0) - other.mean(axis=0)
    return bool(lowest > highest and interval(lead, fewest=2)[0] > 0)


def probability_of_improvement(one: Array, other: Array, axis: int = -1) -> Array:
    """That a run of the one ends above a run of the other. A tie counts half."""
    test = stats.mannwhitneyu(one, other, axis=axis, method="asymptotic")
    return np.asarray(test.statistic / (one.shape[axis] * other.shape[axis]))


def contests(pairs: Sequence[tuple[Array, Array]]) -> Iterator[tuple[dict[str, float], bool]]:
    """Each pair's probability of improvement, and whether the two differ beyond the noise."""
    p_values = np.nan_to_num([stats.mannwhitneyu(*pair).pvalue for pair in pairs], nan=1)
    # Among many pairs, one in twenty would pass the test by chance.
    adjusted = stats.false_discovery_control(p_values)
    for pair, p_value, clear in zip(pairs, p_values, adjusted < 0.05, strict=True):
        enough = min(map(len, pair)) >= FEWEST_SEEDS
        low, high = _bootstrapped(pair, probability_of_improvement) if enough else [math.nan] * 2
        probability = float(probability_of_improvement(*pair))
        yield {"probability": probability, "low": low, "high": high, "p_value": p_value}, clear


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
    weights = None if measure.startswith(("eval_", "algorithm/")) else history["episodes"][within]
    return float(np.average(values[within], weights=weights))


def _bootstrapped(samples: Sequence[Array], statistic: Callable[..., Array]) -> list[float]:
    options = {"n_resamples": RESAMPLES, "batch": 250, "method": "percentile", "rng": 0}
    return list(stats.bootstrap(samples, statistic, vectorized=True, **options).confidence_interval)


def _weighted(weights: Array, rows: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights @ np.nan_to_num(rows) / (weights @ np.isfinite(rows)))
