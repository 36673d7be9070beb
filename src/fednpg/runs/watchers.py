"""Showing a run: its learning curve, a progress bar, plain log lines, and TensorBoard."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from fednpg.arrays import Array
from fednpg.config import Settings
from fednpg.errors import require
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import Metrics, recent_return
from fednpg.storage.files import make_subfolder, replacing

SMOOTHING = 5  # iterations on each side, over which a curve is smoothed
LOG_SECONDS = 5.0  # between two lines of progress, where there is no terminal
_WIDEN_EVERY = 10  # iterations, after which the smoothing window grows by one on each side
_RETURN_ITERATIONS = 100  # the most over which the status line looks for episodes
_SPEED_ITERATIONS = 20  # over which the status line measures the speed
_BLOCKS = "▁▂▃▄▅▆▇█"

Watcher = Callable[[Metrics], None]


def smoothed(returns: Array, widest: int = SMOOTHING) -> Array:
    """Return the mean return of up to `widest` iterations on each side of each one.

    The window is centred, so the curve does not lag, and narrow at first, when returns move
    fastest. At the end it keeps its earlier half, or one lucky iteration could reach a target.
    Where no episode ended the value before is kept, or NaN at the start.
    """
    index = np.arange(len(returns))
    half_width = np.minimum(widest, index // _WIDEN_EVERY)
    start = index - half_width
    stop = np.minimum(index + half_width + 1, len(returns))

    def window_sums(values: Array) -> Array:
        totals = np.append(0, np.cumsum(values, dtype=np.longdouble))
        return np.asarray(totals[stop] - totals[start], float)

    known = np.isfinite(returns)
    sums = window_sums(np.where(known, returns, 0))
    counts = window_sums(known)
    means = np.divide(sums, counts, out=np.full(len(returns), np.nan), where=counts > 0)
    latest_known = np.maximum.accumulate(np.where(counts > 0, index, 0))
    return np.asarray(means[latest_known])


def _returns(history: Sequence[Metrics]) -> Array:
    return np.array([metrics.return_mean for metrics in history], float)


def sparkline(history: Sequence[Metrics], width: int = 50) -> str:
    """Return the smoothed learning curve as a line of at most `width` block characters."""
    values = smoothed(_returns(history))
    values = values[np.isfinite(values)]
    if not len(values):
        return ""
    values = values[np.linspace(0, len(values) - 1, min(width, len(values))).astype(int)]
    heights = (values - values.min()) / (np.ptp(values) or 1) * (len(_BLOCKS) - 1)
    return "".join(_BLOCKS[round(height)] for height in heights)


def draw_curve(history: Sequence[Metrics], path: Path) -> None:
    """Draw the returns against the steps taken, as a PNG file."""
    # Matplotlib is slow to import, and the first iteration need not wait for it.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    steps = [metrics.env_steps for metrics in history]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    returns = _returns(history)
    axes.plot(steps, returns, ".", color="#56B4E9", markersize=3, label="each iteration")
    axes.plot(steps, smoothed(returns), color="#0072B2", label="smoothed")
    scores = {
        metrics.env_steps: metrics.eval_return
        for metrics in history
        if metrics.eval_return is not None
    }
    if scores:
        points = list(scores), list(scores.values())
        axes.plot(*points, "s--", color="#D55E00", markersize=4, label="evaluation")
    controller = np.array([metrics.controller_return for metrics in history], float)
    if np.isfinite(controller).any():
        axes.plot(steps, controller, ":", color="black", label="controller")
    axes.set(xlabel="Environment steps, all agents", ylabel="Return per episode")
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=120)


@contextmanager
def watchers(
    folder: RunFolder, settings: Settings, history: Sequence[Metrics], progress: bool
) -> Iterator[Watcher]:
    """Yield a function that shows an iteration's metrics, on stderr and in TensorBoard.

    `history` is the live list, whose last entry is what the function is called with.
    """
    with ExitStack() as stack:
        bar = None
        if progress:
            bar = stack.enter_context(status_line(settings.iterations, len(history)))
        board = None
        if settings.tensorboard:
            board = stack.enter_context(_tensorboard(folder, history))

        def show(metrics: Metrics) -> None:
            if bar:
                bar(metrics.iteration, _status(history, settings.iterations))
            if board:
                board(metrics)

        yield show


@contextmanager
def status_line(total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that shows a count out of `total`, and a status.

    A terminal gets a bar. Elsewhere there are plain lines: the first, the last, and one every 5 s.
    """
    if sys.stderr.isatty():
        text = TextColumn(
            "{task.completed}/{task.total} {task.description}",
            markup=False,
            table_column=Column(no_wrap=True),
        )
        with Progress(
            BarColumn(bar_width=None), text, console=Console(stderr=True), refresh_per_second=4
        ) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda count, status: bar.update(task, completed=count, description=status)
        return
    logged = -LOG_SECONDS

    def log(count: int, status: str) -> None:
        nonlocal logged
        if count == total or time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            print(f"{count}/{total} {status}", file=sys.stderr, flush=True)

    yield log


def _status(history: Sequence[Metrics], iterations: int) -> str:
    """Return the status line: the return, the KL, the speed, the traffic and the time left."""
    now = history[-1]
    recent = recent_return(history[-_RETURN_ITERATIONS:])
    span = min(len(history) - 1, _SPEED_ITERATIONS)
    earlier = history[-1 - span] if span else Metrics.before_any()
    seconds = now.seconds - earlier.seconds
    speed = (now.env_steps - earlier.env_steps) / max(seconds, 1e-4)
    iteration_seconds = seconds / max(span, 1)
    left = timedelta(seconds=round(iteration_seconds * (iterations - now.iteration)))
    shown_return = "-" if recent is None else f"{recent:.5g}"
    return (
        f"return {shown_return}  KL {now.kl:.4f}  "
        f"{speed:,.0f} steps/s  {decimal(now.bytes_total)}  {left} left"
    )


@contextmanager
def _tensorboard(folder: RunFolder, history: Sequence[Metrics]) -> Iterator[Watcher]:
    for entry in make_subfolder(folder.tensorboard).iterdir():
        if entry.is_symlink():  # A link could bear the name that the writer is about to choose.
            entry.unlink()
    # purge_step hides what an earlier process logged after its last checkpoint.
    writer = require("tensorboardX", "tensorboard").SummaryWriter(
        str(folder.tensorboard),
        purge_step=history[-1].env_steps + 1 if history else 0,
        flush_secs=5,
    )

    def log(metrics: Metrics) -> None:
        for name, value in metrics.flat().items():
            writer.add_scalar(name, value, metrics.env_steps)

    with closing(writer):
        yield log
