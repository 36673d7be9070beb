"""Curves and final returns over seeds, and how sure they are. SciPy does the statistics."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # It imports `scipy.stats`, which is slow, only when that is first used.

from fednpg.arrays import Array
from fednpg.runs.watchers import SMOOTHING, smoothed
from fednpg.studies.groups import TRAINING, WORST, Group, Series, StoredRun

FEWEST_SEEDS = 5  # for an interval in a report
FEWEST_STRATIFIED = 3  # on each task, for an interval over several tasks
RESAMPLES = 1000
SIGNIFICANCE = 0.05
FINAL_ITERATIONS = 100  # the most over which a final return is averaged
AXES = {
    "iterations": "Iterations",
    "samples_per_agent": "Samples per agent (steps)",
    "bytes": "Bytes up and down, all agents",
    "bytes_up": "Bytes up, all agents",
    "seconds": "Training time (s)",
}


def _costs(run: StoredRun) -> Array:
    """Return a run's running totals, with a row for each of the axes."""
    history = run.history
    samples_per_agent = history["env_steps"] / run.settings.agents
    bytes_up = history["bytes_up"]
    bytes_total = bytes_up + history["bytes_down"]
    return np.array(
        [history["iteration"], samples_per_agent, bytes_total, bytes_up, history.seconds]
    )


@dataclass(frozen=True)
class Curves:
    """The learning curves of one group's seeds, and what each iteration had cost."""

    returns: Array  # a row per seed and a column per iteration; NaN where a run has no value
    costs: dict[str, Array]  # per axis, the mean over the seeds at each iteration
    common: int  # the iterations that every seed has done

    @classmethod
    def of(
        cls, runs: Sequence[StoredRun], measure: str = TRAINING, smoothing: int = SMOOTHING
    ) -> "Curves":
        """Return the runs' smoothed curves of a measure. Evaluations are few, and stay raw."""
        lengths = [len(run.history) for run in runs]
        returns = np.full((len(runs), max(lengths)), np.nan)
        increments = np.full((len(AXES), *returns.shape), np.nan)
        for seed, (run, length) in enumerate(zip(runs, lengths, strict=True)):
            values = run.history[measure]
            if not measure.startswith("eval_") and measure != WORST:  # That is smoothed already.
                values = smoothed(values, smoothing)
            returns[seed, :length] = values
            increments[:, seed, :length] = np.diff(_costs(run), prepend=0)
        # A cost sums the mean increments, so that it never falls when a slow seed ends.
        costs = {axis: np.cumsum(mean(rows)) for axis, rows in zip(AXES, increments, strict=True)}
        return cls(returns, costs, common=min(lengths))

    def cost_to_reach(self, target: float) -> dict[str, float]:
        """Return each cost where the seeds' mean first reaches `target`, or {} if it never does."""
        seeds = np.arange(len(self.returns))
        return self._costs_at(int(self._first_to_reach(seeds, target)))

    def cost_interval(self, target: float) -> list[dict[str, float]]:
        """Return both ends of the 95% interval of `cost_to_reach`, by resampling the seeds.

        An end is empty if it lies beyond the runs, or if the seeds are too few.
        """
        if len(self.returns) < FEWEST_SEEDS:
            return [{}, {}]
        seeds = np.arange(len(self.returns))
        low, high = _bootstrapped([seeds], lambda drawn, axis: self._first_to_reach(drawn, target))
        return [self._costs_at(math.floor(low)), self._costs_at(math.ceil(high))]

    def _first_to_reach(self, seeds: Array, target: float) -> Array:
        """Return the column where each row of seeds has a mean of `target`, or else `common`."""
        draws = np.atleast_2d(seeds).astype(int)
        times_drawn = [np.bincount(draw, minlength=len(self.returns)) for draw in draws]
        means = _weighted_mean(np.array(times_drawn, float), self.returns[:, : self.common])
        reached = means >= target
        first = np.where(reached.any(axis=1), reached.argmax(axis=1), self.common)
        return first.reshape(seeds.shape[:-1]).astype(float)

    def _costs_at(self, column: int) -> dict[str, float]:
        if column >= self.common:
            return {}
        return {axis: float(totals[column]) for axis, totals in self.costs.items()}


def mean(rows: Array) -> Array:
    """Return the mean of the rows that are not NaN, or NaN where all are."""
    return _weighted_mean(np.ones(len(rows)), rows)


def interval(rows: Array, fewest: int = FEWEST_SEEDS) -> Array:
    """Return both ends of Student's 95% interval of `mean`, or NaN with under `fewest` rows."""
    counts = np.isfinite(rows).sum(axis=0)
    middle = mean(rows)
    deviation = np.sqrt(mean((rows - middle) ** 2))
    # The quantile is slow to compute, so it is tabulated for each count of rows.
    freedom = np.arange(len(rows) + 1) - 1.0
    freedom[:fewest] = np.nan
    factors = scipy.stats.t.ppf(0.975, freedom) / np.sqrt(freedom)
    half_width = factors[counts] * deviation
    return np.array([middle - half_width, middle + half_width])


def beats(one: Array, other: Array) -> bool:
    """Tell whether `one` leads `other` beyond the noise of training, and that of evaluation.

    Each has a row per seed and a column per episode. The episodes are the same for both, so
    that lead is a paired difference. One seed or one episode shows no noise, and never wins.
    """
    lowest, _ = interval(one.mean(axis=1), fewest=2)
    _, others_highest = interval(other.mean(axis=1), fewest=2)
    least_lead, _ = interval(one.mean(axis=0) - other.mean(axis=0), fewest=2)
    return bool(lowest > others_highest and least_lead > 0)


def probability_of_improvement(one: Array, other: Array, axis: int = -1) -> Array:
    """Return the probability that a run of `one` ends above a run of `other`. A tie counts half."""
    test = scipy.stats.mannwhitneyu(one, other, axis=axis, method="asymptotic")
    return np.asarray(test.statistic / (one.shape[axis] * other.shape[axis]))


def contests(pairs: Sequence[tuple[Array, Array]]) -> Iterator[tuple[dict[str, float], bool]]:
    """Yield each pair's probability of improvement, and whether the two differ beyond the noise.

    A pair is two methods' final returns. The probability comes with its interval and p-value.
    """
    p_values = np.nan_to_num([scipy.stats.mannwhitneyu(*pair).pvalue for pair in pairs], nan=1)
    # Among many pairs, one in twenty would pass the test by chance.
    significant = scipy.stats.false_discovery_control(p_values) < SIGNIFICANCE
    for pair, p_value, differs in zip(pairs, p_values, significant, strict=True):
        low = high = math.nan
        if min(map(len, pair)) >= FEWEST_SEEDS:
            low, high = _bootstrapped(pair, probability_of_improvement)
        probability = float(probability_of_improvement(*pair))
        yield {"probability": probability, "low": low, "high": high, "p_value": p_value}, differs


def final_return(history: Series, measure: str = TRAINING) -> float:
    """Return the mean of a run's last tenth, or of its last 100 iterations if those are fewer."""
    values = history[measure]
    known = np.isfinite(values)
    if not known.any():
        return math.nan
    window = min(FINAL_ITERATIONS, math.ceil(len(history) / 10))
    # If the window holds no value, it goes back to the last one.
    last_known = int(np.flatnonzero(known)[-1])
    start = min(len(history) - window, last_known)
    within = known & (np.arange(len(known)) >= start)
    is_over_episodes = measure == TRAINING or measure.startswith("info/")
    weights = history["episodes"][within] if is_over_episodes else None
    return float(np.average(values[within], weights=weights))


def finals(group: Group, length: int, measure: str = TRAINING) -> Array:
    """Return each seed's final value, had it stopped after `length` iterations."""
    return np.array([final_return(run.history.cut(length), measure) for run in group.runs])


def common_length(groups: Sequence[Group]) -> int:
    """Return the iterations that every run of these groups has done."""
    return min(group.shortest for group in groups)


def interquartile_mean(tasks: Sequence[Array]) -> list[float]:
    """Return the mean of the middle half of all tasks' scores, and both ends of its interval.

    `tasks` has each task's seeds, which are resampled within the task (Agarwal et al., 2021).
    """

    def statistic(*scores: Array, axis: int = -1) -> Array:
        return np.asarray(scipy.stats.trim_mean(np.concatenate(scores, axis), 0.25, axis))

    ends = [math.nan, math.nan]
    if min(map(len, tasks)) >= FEWEST_STRATIFIED:
        ends = _bootstrapped(tasks, statistic)
    return [float(statistic(*tasks)), *ends]


def _bootstrapped(samples: Sequence[Array], statistic: Callable[..., Array]) -> list[float]:
    """Return both ends of the statistic's 95% percentile interval."""
    options = {"n_resamples": RESAMPLES, "batch": 250, "method": "percentile", "rng": 0}
    result = scipy.stats.bootstrap(samples, statistic, vectorized=True, **options)
    return list(result.confidence_interval)


def _weighted_mean(weights: Array, rows: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights @ np.nan_to_num(rows) / (weights @ np.isfinite(rows)))
