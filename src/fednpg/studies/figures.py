"""Drawing curves."""

import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from fednpg.studies.statistics import AXES, Curves, interval, mean

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#E69F00", "#56B4E9")
MARKERS = "os^DvPX*"
MAX_POINTS = 500  # per line


@dataclass(frozen=True)
class Panel:
    title: str
    axis: str
    lines: Mapping[str, Curves]


@dataclass(frozen=True)
class Scaling:
    """Points on two logarithmic axes."""

    title: str
    x_title: str
    y_title: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]


def draw_returns(panels: Sequence[Panel], columns: int = 2) -> bytes:
    """A PNG of return against a cost. A label has the same colour and marker in every panel."""
    labels = list(dict.fromkeys(label for panel in panels for label in panel.lines))
    handles = {}
    with _figure(len(panels), columns, len(labels)) as (figure, cells):
        for panel, axes in zip(panels, cells, strict=True):
            for label, curves in panel.lines.items():
                handles[label] = _draw_line(axes, curves, panel.axis, _style(labels.index(label)))
            axis = AXES[panel.axis]
            axes.set(xlabel=axis.title, ylabel="Training return per episode")
            axes.set_title(_wrapped(panel.title))
            if axis.logarithmic:
                _logarithmic(axes, "x", "B")
            else:
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        texts = [_wrapped(label) for label in handles]
        wide = max(map(len, texts), default=0) > 22
        across = min(len(panels), columns) * (1 if wide else 2)
        figure.legend(handles.values(), texts, loc="outside lower center", ncols=across)
        return _png(figure)


def draw_scalings(scalings: Sequence[Scaling]) -> bytes:
    with _figure(len(scalings), 2, 0) as (figure, cells):
        for scaling, axes in zip(scalings, cells, strict=True):
            for index, (label, (xs, ys)) in enumerate(scaling.lines.items()):
                axes.plot(xs, ys, label=label, **_style(index))
            axes.set(title=scaling.title, xlabel=scaling.x_title, ylabel=scaling.y_title)
            if scaling.lines:
                _logarithmic(axes, "x")
                _logarithmic(axes, "y")
                measured = sorted({x for xs, _ in scaling.lines.values() for x in xs})
                axes.set_xticks(measured, [f"{x:,g}" for x in measured])
                axes.set_xticks([], minor=True)
                axes.legend()
        return _png(figure)


@contextmanager
def _figure(count: int, columns: int, labels: int) -> Iterator[tuple[Figure, list[Any]]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    size = (5.5 * columns, 3.4 * rows + 0.25 * -(-labels // columns))
    # A label is the user's text, in which a dollar sign starts no formula.
    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figure = Figure(figsize=size, layout="constrained")
        yield figure, [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def _draw_line(axes: Any, curves: Curves, axis: str, style: dict[str, Any]) -> Any:
    """Solid while every seed runs, and dotted where only some do."""
    spread = np.linspace(0, curves.returns.shape[1] - 1, MAX_POINTS).astype(int)
    at = np.union1d(spread, [curves.common - 1])
    costs, returns = curves.costs[axis][at], curves.returns[:, at]
    middle, everyone, rest = mean(returns), at < curves.common, at >= curves.common - 1
    axes.fill_between(costs, *interval(returns), color=style["color"], alpha=0.15, linewidth=0)
    axes.plot(costs[rest], middle[rest], ":", color=style["color"])
    marked = max(1, int(everyone.sum()) // 6)
    return axes.plot(costs[everyone], middle[everyone], markevery=marked, **style)[0]


def _logarithmic(axes: Any, name: str, unit: str = "") -> None:
    getattr(axes, f"set_{name}scale")("log")
    axis, formatter = getattr(axes, f"{name}axis"), EngFormatter(unit, sep=" " if unit else "")
    low, high = axis.get_view_interval()
    if high < 100 * low:  # too short for a tick at each power of ten alone
        axis.get_major_locator().set_params(subs=(1, 2, 5))
    else:
        axis.get_major_locator().set_params(numticks=7)  # more labels would touch
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())


def _style(index: int) -> dict[str, Any]:
    colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 5}


def _wrapped(text: str) -> str:
    return textwrap.fill("".join(filter(str.isprintable, text)), 55, max_lines=2, placeholder="…")


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
