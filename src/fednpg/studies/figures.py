"""Drawing figures for a paper: each panel is as wide as a column, with type of 8 points."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from fednpg.arrays import Array
from fednpg.studies.lettering import fonts, legible
from fednpg.studies.statistics import AXES, FEWEST_SEEDS, Curves, interval, mean

Drawing = dict[str, bytes]  # a figure in each format, by its suffix

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#E69F00", "#56B4E9")
MARKERS = "os^DvPX*"
MAX_POINTS = 500  # per line
COLUMN_INCHES = 3.3
_STYLE: Any = {
    "text.parse_math": False,  # a label is the user's text, in which a dollar starts no formula
    "text.usetex": False,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "fednpg",
}


@dataclass(frozen=True)
class Panel:
    title: str
    axis: str
    lines: Mapping[str, Curves]
    measure: str = "Training return per episode"


@dataclass(frozen=True)
class Scaling:
    """Points on two logarithmic axes."""

    title: str
    x_title: str
    y_title: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]


def draw_returns(panels: Sequence[Panel], columns: int = 2, order: Sequence[str] = ()) -> Drawing:
    """A label has the same colour and marker in every panel, and in every figure of one `order`."""
    labels = list(dict.fromkeys([*order, *(label for panel in panels for label in panel.lines)]))
    texts, handles = dict(zip(labels, legible(labels), strict=True)), {}
    shown = [texts[label] for label in labels if any(label in it.lines for it in panels)]
    words = [*labels, *(text for it in panels for text in (it.title, it.measure))]
    across, rows = _legend_shape(shown, min(len(panels), columns))
    with _figure(len(panels), columns, rows, words) as (figure, cells):
        for panel, axes in zip(panels, cells, strict=True):
            for label, curves in panel.lines.items():
                style = _style(labels.index(label))
                handles[texts[label]] = _draw_line(axes, curves, panel.axis, style)
            axis = AXES[panel.axis]
            axes.set(xlabel=axis.title, ylabel=_whole(panel.measure), title=_whole(panel.title))
            if axis.logarithmic:
                _logarithmic(axes, "x", "B")
            else:
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=across)
        return _saved(figure)


def draw_choices(title: str, agents: Sequence[str], choices: Mapping[str, Array]) -> Drawing:
    """For each choice, a row per seed and a column per agent."""
    with _figure(1, 1, len(choices), [title], height=1.0 + 0.35 * min(len(agents), 40)) as (
        figure,
        (axes,),
    ):
        for index, (label, values) in enumerate(choices.items()):
            style, places = _style(index), np.arange(len(agents)) + (index - 1) / 4
            if len(values) >= FEWEST_SEEDS:
                axes.hlines(places, *interval(values), color=style["color"])
            else:
                axes.plot(values.T, places, "|", color=style["color"], markersize=4, alpha=0.6)
            axes.plot(mean(values), places, linestyle="", label=label, **style)
        axes.set_yticks(range(len(agents)), agents)
        axes.set(title=_whole(title), xlabel="Evaluation return", ylim=(len(agents) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(axis="y", visible=False)
        figure.legend(loc="outside lower center")
        return _saved(figure)


def draw_scalings(scalings: Sequence[Scaling]) -> Drawing:
    with _figure(len(scalings), 2, 0, []) as (figure, cells):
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
        return _saved(figure)


@contextmanager
def _figure(
    count: int, columns: int, legend_rows: int, words: Iterable[str], height: float = 2.3
) -> Iterator[tuple[Figure, list[Any]]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    with matplotlib.rc_context(_STYLE | {"font.family": fonts(words)}):
        size = (COLUMN_INCHES * columns, height * rows + 0.16 * legend_rows)
        figure = Figure(figsize=size, layout="constrained")
        yield figure, [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def _legend_shape(texts: Sequence[str], columns: int) -> tuple[int, int]:
    """Its columns, and its lines of text."""
    narrow = all(len(text) <= 17 and text.isascii() for text in texts)
    across = columns * (2 if narrow else 1)
    return across, -(-sum(1 + text.count("\n") for text in texts) // across)


def _draw_line(axes: Any, curves: Curves, axis: str, style: dict[str, Any]) -> Any:
    """Solid while every seed runs, and dotted where only some do."""
    known = np.flatnonzero(np.isfinite(curves.returns).any(axis=0))
    spread = known[np.linspace(0, len(known) - 1, min(MAX_POINTS, len(known))).astype(int)]
    at = np.union1d(spread, known[known < curves.common][-1:])
    costs, returns, colour = curves.costs[axis][at], curves.returns[:, at], style["color"]
    middle, everyone = mean(returns), int(np.count_nonzero(at < curves.common))
    if len(returns) >= FEWEST_SEEDS:
        axes.fill_between(costs, *interval(returns), color=colour, alpha=0.15, linewidth=0)
    elif len(returns) > 1:
        axes.plot(costs, returns.T, color=colour, alpha=0.35, linewidth=0.5)
    axes.plot(costs[max(0, everyone - 1) :], middle[max(0, everyone - 1) :], ":", color=colour)
    return axes.plot(costs[:everyone], middle[:everyone], markevery=max(1, everyone // 6), **style)[
        0
    ]


def _logarithmic(axes: Any, name: str, unit: str = "") -> None:
    getattr(axes, f"set_{name}scale")("log")
    axis, formatter = getattr(axes, f"{name}axis"), EngFormatter(unit, sep=" " if unit else "")
    low, high = axis.get_view_interval()
    if high < 30 * low:  # too short for a tick at each power of ten alone
        axis.get_major_locator().set_params(subs=(1, 2, 5))
    else:
        axis.get_major_locator().set_params(numticks=5)  # more labels would touch
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())


def _style(index: int) -> dict[str, Any]:
    colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.5}


def _whole(text: str) -> str:
    return legible([text])[0].removeprefix("#1 ")


def _saved(figure: Figure) -> Drawing:
    drawing, undated = {}, {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
    for suffix, metadata in undated.items():
        figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=200, metadata=metadata)
        figure.set_layout_engine("none")  # laying out takes longer than drawing
        drawing[suffix] = buffer.getvalue()
    return drawing
