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
from fednpg.runs.metrics import RECENT_EPISODES, recent_return
from fednpg.runs.watchers import sparkline

if TYPE_CHECKING:
    from fednpg.runs.loop import Run


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """For as long as a simulator's code may run in this process, in Python or in C."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)  # C holds its output back when that goes to a file
        os.dup2(results, 1)
        os.close(results)
        atexit.register(_divert)  # a library may have last words


def _divert() -> None:
    if not sys.stdout.closed:
        sys.stdout.flush()
    os.dup2(2, 1)


_SHOWN_AGENTS = 16


def print_summary(run: "Run") -> None:
    history, last = run.metrics, run.metrics[-1]
    returns = [one.return_mean for one in history if one.return_mean is not None]
    recent = recent_return(history)
    privacy = privacy_of(run.settings)
    no_return = "no episode ended"
    if privacy.noisy_returns:
        no_return = "hidden by the noise"
    elif any(one.episodes for one in history):
        no_return = "some agent has yet to end an episode"
    latest = {
        agent: value
        for one in history[-RECENT_EPISODES:]
        for agent, value in zip(one.agents, one.agent_returns, strict=True)
        if value is not None
    }
    info = {key: value for one in history for key, value in one.info.items()}  # the latest
    scores = [one.eval_return for one in history if one.eval_return is not None]
    skips = Counter(one.skipped for one in history if one.skipped)
    pace = last.env_steps / last.seconds
    guarantee = f"{privacy.description} for each episode; see privacy.json"
    rows = {
        "iterations": f"{last.iteration}, {skips.total()} skipped; stopped by {run.stopped_by}",
        "skipped because": "; ".join(f"{why} ({count})" for why, count in skips.most_common()),
        "return": no_return
        if recent is None
        else f"{returns[0]:.5g} at first, {recent:.5g} at last",
        "curve": sparkline(history),
        "latest by agent": " ".join(
            f"{latest[agent]:.4g}" for agent in sorted(latest)[:_SHOWN_AGENTS]
        ),
        "distrusted": "; ".join(f"agent {agent}: {why}" for agent, why in last.distrusted),
        "privacy": guarantee if privacy.description else "",
        "info": ", ".join(f"{key} {value:.4g}" for key, value in info.items()),
        "best evaluation": f"{max(scores):.5g}, in best.safetensors" if scores else "",
        "steps": f"{last.env_steps:,} in {last.seconds:,.0f} s, {pace:,.0f} a second",
        "traffic": f"{decimal(last.bytes_up)} up, {decimal(last.bytes_down)} down",
        "saved": f"{run.path} (policy.safetensors, metrics.jsonl, curve.png)",
    }
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for name, text in rows.items():
        if text:
            print(f"{name:<16}{text}")
