"""What a command prints: stdout is kept for results, and a run ends with a summary."""

import atexit
import ctypes
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from rich.filesize import decimal

from fednpg.aggregation.privacy import privacy_of
from fednpg.runs.metrics import RECENT_EPISODES, Metrics, recent_return
from fednpg.runs.watchers import sparkline

if TYPE_CHECKING:
    from fednpg.runs.loop import Run

# The file descriptors, to which C code writes whatever `sys.stdout` is.
_STDOUT = 1
_STDERR = 2

_SHOWN_AGENTS = 16


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Send all that Python or C prints to stderr, while a simulator may run in this process."""
    sys.stdout.flush()
    real_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)  # C holds its output back when that goes to a file.
        os.dup2(real_stdout, _STDOUT)
        os.close(real_stdout)
        atexit.register(_divert_stdout)  # A library may print as the process exits.


def _divert_stdout() -> None:
    if not sys.stdout.closed:
        sys.stdout.flush()
    os.dup2(_STDERR, _STDOUT)


def print_summary(run: "Run") -> None:
    """Print a table of how a run went. A row with nothing to say is left out."""
    history = run.metrics
    last = history[-1]
    skips = Counter(metrics.skipped for metrics in history if metrics.skipped)
    latest_info = {key: value for metrics in history for key, value in metrics.info.items()}
    speed = last.env_steps / last.seconds
    rows = {
        "iterations": f"{last.iteration}, {skips.total()} skipped; stopped by {run.stopped_by}",
        "skipped because": "; ".join(f"{why} ({count})" for why, count in skips.most_common()),
        "return": _return_row(run),
        "controller": _controller_row(last),
        "costs": ", ".join(f"{key} {value:.4g}" for key, value in last.costs.items()),
        "overridden": "" if last.overridden is None else f"{last.overridden:.1%} of the steps",
        "curve": sparkline(history),
        "latest by agent": _agents_row(run),
        "distrusted": "; ".join(f"agent {agent}: {why}" for agent, why in last.distrusted),
        "privacy": _privacy_row(run),
        "info": ", ".join(f"{key} {value:.4g}" for key, value in latest_info.items()),
        "best evaluation": _evaluation_row(run),
        "steps": f"{last.env_steps:,} in {last.seconds:,.0f} s, {speed:,.0f} a second",
        "traffic": f"{decimal(last.bytes_up)} up, {decimal(last.bytes_down)} down",
        "saved": f"{run.path} (policy.safetensors, metrics.jsonl, curve.png)",
    }
    # The encoding of stdout may lack the characters of the curve.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for name, text in rows.items():
        if text:
            print(f"{name:<16}{text}")


def _return_row(run: "Run") -> str:
    """Give the first and the recent return, or the reason why the run has none."""
    history = run.metrics
    recent = recent_return(history)
    if recent is not None:
        returns = [metrics.return_mean for metrics in history if metrics.return_mean is not None]
        return f"{returns[0]:.5g} at first, {recent:.5g} at last"
    if privacy_of(run.settings).noisy_returns:
        return "hidden by the noise"
    if any(metrics.episodes for metrics in history):
        return "some agent has yet to end an episode"
    if run.settings.secure:  # The server cannot tell whose episodes a controller has taken.
        return "too few agents have ended an episode of the policy"
    return "no episode ended"


def _controller_row(last: Metrics) -> str:
    if last.controller_return is None:
        return ""
    return f"{last.controller_return:.5g}; it took {last.fallback_share:.0%} of the latest episodes"


def _agents_row(run: "Run") -> str:
    """List the latest return of each of the first agents."""
    latest = {}
    for metrics in run.metrics[-RECENT_EPISODES:]:
        for agent, value in zip(metrics.agents, metrics.agent_returns, strict=True):
            if value is not None:
                latest[agent] = value
    shown = sorted(latest)[:_SHOWN_AGENTS]
    return " ".join(f"{latest[agent]:.4g}" for agent in shown)


def _privacy_row(run: "Run") -> str:
    guarantee = privacy_of(run.settings).description
    return f"{guarantee} for each episode; see privacy.json" if guarantee else ""


def _evaluation_row(run: "Run") -> str:
    scores = [
        metrics.eval_return
        for metrics in run.metrics
        if metrics.eval_return is not None and metrics.eval_keeps_limits
    ]
    return f"{max(scores):.5g}, in best.safetensors" if scores else ""
