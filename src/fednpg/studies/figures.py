"""Drawing figures for a paper: each panel is as wide as a column, with type of 8 points.

Matplotlib is slow to import, so each function imports what it needs of it. A command that only
shows its help, or refuses its input, then need not wait.
"""

import io
import math
import re
import textwrap
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from fednpg.arrays import Array
from fednpg.studies.statistics import AXES, FEWEST_SEEDS, Curves, interval, mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

Drawing = dict[str, bytes]  # a figure in each format, by its suffix

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#E69F00", "#56B4E9")
MARKERS = "os^DvPX*"
MAX_POINTS = 500  # per line
COLUMN_INCHES = 3.3
_LEGEND_ROW_INCHES = 0.16
_LETTERS = 48  # in a line of a legend
_SHORT_LETTERS = 17  # in a label of which two fit side by side in a column
_LAST_NARROW_LETTER = "\u2e7f"  # CJK letters come after it, and are twice as wide.
_MARKERS_PER_LINE = 6
_LOGARITHMIC_RATIO = 8  # A setting whose values span this ratio gets a logarithmic axis.
# With no date in it, a figure's file is the same each time.
_UNDATED: dict[str, dict[str, None]] = {
    "png": {},
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}
_STYLE: Any = {
    "text.parse_math": False,  # A label is the user's text, in which a dollar starts no formula.
    "text.usetex": False,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "fednpg",
}


@dataclass(frozen=True)
class Panel:
    """One plot of learning curves."""

    title: str
    axis: str  # the cost on its horizontal axis, one of `AXES`
    lines: Mapping[str, Curves]  # by label
    measure: str = "Training return per episode"
    seeds: bool = True  # whether each line's seeds, or its interval, are drawn too


def figure_name(parts: Sequence[str], taken: Container[str]) -> str:
    """Return a name for a figure's files, from the user's words, that is not `taken`."""
    name = "-".join(re.findall(r"\w+", " ".join(parts).lower(), re.ASCII))[:100]
    candidates = (f"{name}-{number}" if number else name for number in count())
    return next(candidate for candidate in candidates if candidate not in taken)


def draw_returns(
    panels: Sequence[Panel], columns: int = 2, order: Sequence[str] = (), of_task: str | None = None
) -> Drawing:
    """Draw the panels in a grid, with one legend.

    A label has the same colour and marker in every panel, and in every figure of one `order`.
    Panels that are all `of_task` get its name above them, and share their vertical axis.
    """
    shown = [label for panel in panels for label in panel.lines]
    labels = list(dict.fromkeys([*order, *shown]))
    texts = dict(zip(labels, legible(labels), strict=True))
    entries = [texts[label] for label in labels if label in shown]
    columns = min(len(panels), columns)
    all_short = all(len(entry) <= _SHORT_LETTERS and entry.isascii() for entry in entries)
    legend_columns = 2 * columns if all_short else columns
    legend_rows = math.ceil(sum(1 + entry.count("\n") for entry in entries) / legend_columns)

    with _figure(len(panels), columns, legend_rows) as figure:
        if of_task:
            figure.suptitle(_title(of_task), fontsize="medium")
            for axes in figure.axes[1:]:
                axes.sharey(figure.axes[0])
        handles = {}
        for panel, axes in zip(panels, figure.axes, strict=True):
            for label, curves in panel.lines.items():
                handles[texts[label]] = _draw_line(axes, curves, panel, labels.index(label))
            _label_axes(axes, panel)
        figure.legend(
            handles.values(), handles.keys(), loc="outside lower center", ncols=legend_columns
        )
        return _saved(figure)


def draw_choices(title: str, agents: Sequence[str], choices: Mapping[str, Array]) -> Drawing:
    """Draw each agent's return under each choice: its seeds, their mean, and its interval.

    `choices` has, for each label, an array with a row per seed and a column per agent.
    """
    from matplotlib.ticker import MaxNLocator

    height = 1.0 + 0.35 * min(len(agents), 40)
    with _figure(legend_rows=len(choices), height=height) as figure:
        (axes,) = figure.axes
        for index, (label, values) in enumerate(choices.items()):
            style = _style(index)
            places = np.arange(len(agents)) + (index + 1) / (len(choices) + 1)
            axes.hlines(places, *interval(values, fewest=2), color=style["color"])
            axes.plot(values.T, places, "|", color=style["color"], markersize=4, alpha=0.6)
            axes.plot(mean(values), places, linestyle="", label=label, **style)
        axes.set_yticks(np.arange(len(agents)) + 0.5, agents)
        axes.set(title=_title(title), xlabel="Evaluation return", ylim=(len(agents), 0))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(axis="y", visible=False)
        figure.legend(loc="outside lower center")
        return _saved(figure)


def draw_against(
    title: str,
    setting: str,
    measure: str,
    places: Mapping[str, float] | None,
    lines: Mapping[str, Mapping[str, Array]],
) -> Drawing:
    """Draw final returns against a setting: the seeds, their mean, and its interval.

    `lines` has, for each label and each value of the setting, every seed's return. `places` has
    the number that each value is, or is None if they are merely names.
    """
    values = list(dict.fromkeys(value for points in lines.values() for value in points))
    where = places or {value: index for index, value in enumerate(values)}
    texts = legible(list(lines))
    with _figure(legend_rows=sum(1 + text.count("\n") for text in texts)) as figure:
        (axes,) = figure.axes
        for index, (text, points) in enumerate(zip(texts, lines.values(), strict=True)):
            style = _style(index)
            ordered = sorted(points, key=lambda value: where[value])
            for value in ordered:
                seeds = points[value]
                place = [where[value]] * len(seeds)
                axes.plot(place, seeds, "_", color=style["color"], markersize=4, alpha=0.6)
                axes.vlines(where[value], *interval(seeds), color=style["color"])
            means = [mean(points[value]) for value in ordered]
            axes.plot([where[value] for value in ordered], means, label=text, **style)
        if places and 0 < _LOGARITHMIC_RATIO * min(places.values()) <= max(places.values()):
            axes.set_xscale("log")
        axes.set_xticks([where[value] for value in values], legible(values))
        axes.set_xticks([], minor=True)
        axes.set(title=_title(title), xlabel=_title(setting), ylabel=measure)
        figure.legend(loc="outside lower center")
        return _saved(figure)


def draw_scaling(title: str, x: str, y: str, lines: Mapping[str, Mapping[int, float]]) -> Drawing:
    """Draw each line's points on two logarithmic axes, whose labels are `x` and `y`."""
    with _figure() as figure:
        (axes,) = figure.axes
        for index, (label, points) in enumerate(lines.items()):
            axes.loglog(list(points), list(points.values()), label=label, **_style(index))
        axes.set(title=title, xlabel=x, ylabel=y)
        ticks = sorted({tick for points in lines.values() for tick in points})
        if ticks:
            _logarithmic_ticks(axes.yaxis)
            axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
            axes.set_xticks([], minor=True)
            axes.legend()
        return _saved(figure)


def legible(labels: Sequence[str]) -> list[str]:
    """Return each label's text in a legend, on at most two lines.

    A label that is too long, or has letters that Matplotlib's fonts lack, gets its number.
    """
    known = _letters_in_fonts()
    texts = []
    for number, label in enumerate(labels, 1):
        letters = "".join(
            letter if letter.isprintable() and letter in known else "?" for letter in label
        )
        is_wide = any(letter > _LAST_NARROW_LETTER for letter in letters)
        width = _LETTERS // 2 if is_wide else _LETTERS
        lines = textwrap.wrap(letters if letters == label else f"#{number} {letters}", width)
        if len(lines) > 2:
            lines = [f"#{number} {letters[: width - 5]}…", f"…{letters[1 - width :]}"]
        texts.append("\n".join(lines))
    return texts


def _letters_in_fonts() -> set[str]:
    from matplotlib import font_manager, rcParams

    letters: set[str] = set()
    for family in rcParams["font.family"]:
        file = font_manager.findfont(font_manager.FontProperties(family=[family]))
        letters.update(map(chr, font_manager.get_font(file).get_charmap()))
    return letters


@contextmanager
def _figure(
    panels: int = 1, columns: int = 1, legend_rows: int = 0, height: float = 2.3
) -> Iterator["Figure"]:
    """Yield a figure in our style, with empty axes for each panel. `height` is a panel's."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = math.ceil(panels / columns)
    with rc_context(_STYLE):
        size = (COLUMN_INCHES * columns, height * rows + _LEGEND_ROW_INCHES * legend_rows)
        figure = Figure(figsize=size, layout="constrained")
        for number in range(1, panels + 1):
            figure.add_subplot(rows, columns, number)
        yield figure


def _draw_line(axes: "Axes", curves: Curves, panel: Panel, index: int) -> "Line2D":
    """Draw the seeds' mean: solid while every seed runs, and dotted where only some do."""
    style = _style(index)
    colour = style["color"]
    columns = _drawn_columns(curves)
    costs = curves.costs[panel.axis][columns]
    returns = curves.returns[:, columns]
    if panel.seeds and len(returns) >= FEWEST_SEEDS:
        axes.fill_between(costs, *interval(returns), color=colour, alpha=0.15, linewidth=0)
    elif panel.seeds and len(returns) > 1:
        axes.plot(costs, returns.T, color=colour, alpha=0.35, linewidth=0.5)

    middle = mean(returns)
    solid_points = int(np.count_nonzero(columns < curves.common))
    dotted_from = max(0, solid_points - 1)
    axes.plot(costs[dotted_from:], middle[dotted_from:], ":", color=colour)
    style["markevery"] = max(1, solid_points // _MARKERS_PER_LINE)
    (line,) = axes.plot(costs[:solid_points], middle[:solid_points], **style)
    return line


def _drawn_columns(curves: Curves) -> Array:
    """Choose evenly spread iterations that have a value, and the last that every seed has done."""
    known = np.flatnonzero(np.isfinite(curves.returns).any(axis=0))
    spread = known[np.linspace(0, len(known) - 1, min(MAX_POINTS, len(known))).astype(int)]
    last_common = known[known < curves.common][-1:]
    return np.union1d(spread, last_common)


def _label_axes(axes: "Axes", panel: Panel) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set(xlabel=AXES[panel.axis], ylabel=_title(panel.measure), title=_title(panel.title))
    if panel.axis.startswith("bytes"):
        axes.set_xscale("log")
        _logarithmic_ticks(axes.xaxis, "B")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _logarithmic_ticks(axis: "Axis", unit: str = "") -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    low, high = axis.get_view_interval()
    # A short axis needs ticks between the powers of ten, and on a long one more labels would touch.
    is_short = high < 30 * low
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if is_short else LogLocator(numticks=5))
    axis.set_major_formatter(EngFormatter(unit, sep=" " if unit else ""))
    axis.set_minor_formatter(NullFormatter())


def _style(index: int) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 3.5,
    }


def _title(text: str) -> str:
    return legible([text])[0].removeprefix("#1 ")


def _saved(figure: "Figure") -> Drawing:
    drawing = {}
    for suffix, metadata in _UNDATED.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format=suffix, dpi=200, metadata=metadata)
        figure.set_layout_engine("none")  # Laying out again would take longer than drawing.
        drawing[suffix] = buffer.getvalue()
    return drawing
