"""A run's learning curve, smoothed, as a picture and as a line of text."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fednpg.arrays import Array
from fednpg.runs.metrics import Metrics

_BLOCKS = "▁▂▃▄▅▆▇█"


def smoothed(history: Sequence[Metrics], window: int) -> Array:
    """The mean return of the episodes that ended in the last `window` iterations, at each one.

    Where none ended the value before is kept, and it is NaN before the first.
    """
    episodes = np.array([metrics.episodes for metrics in history], float)
    totals = episodes * [metrics.return_mean or 0.0 for metrics in history]
    counts, sums = (
        np.convolve(values, np.ones(window))[: len(history)] for values in (episodes, totals)
    )
    means = np.divide(sums, counts, out=np.full(len(history), np.nan), where=counts > 0)
    return np.asarray(
        means[np.maximum.accumulate(np.where(counts > 0, np.arange(len(history)), 0))]
    )


def sparkline(history: Sequence[Metrics], width: int = 50) -> str:
    values = smoothed(history, max(1, len(history) // width))
    values = values[np.isfinite(values)]
    if not len(values):
        return ""
    values = values[np.linspace(0, len(values) - 1, min(width, len(values))).astype(int)]
    heights = (values - values.min()) / (np.ptp(values) or 1) * (len(_BLOCKS) - 1)
    return "".join(_BLOCKS[round(height)] for height in heights)


def draw_curve(history: Sequence[Metrics], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and the first iteration need not wait
    from matplotlib.ticker import EngFormatter

    steps, window = [metrics.env_steps for metrics in history], min(10, 1 + len(history) // 10)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    each = np.array([metrics.return_mean for metrics in history], float)
    axes.plot(steps, each, ".", color="#56B4E9", markersize=3, label="each iteration")
    axes.plot(steps, smoothed(history, window), color="#0072B2", label=f"mean of {window}")
    if scored := [
        (one.env_steps, one.eval_return) for one in history if one.eval_return is not None
    ]:
        axes.plot(
            *zip(*scored, strict=True), "s--", color="#D55E00", markersize=4, label="evaluation"
        )
    axes.set(xlabel="Environment steps, all agents", ylabel="Return per episode")
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
