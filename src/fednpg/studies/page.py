"""Writing a report: one self-contained page, and beside it each figure and table as files."""

import base64
import csv
import hashlib
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from html import escape
from pathlib import Path

from fednpg.storage.files import check_replaceable, write_atomically

Cell = str | float | None
Row = Mapping[str, Cell]

# In LaTeX, a user's text must stay text.
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)
_PNG_WIDTH = slice(16, 20)  # the bytes of a PNG's header that hold its width
_FIGURE_SCALE = 5 / 8  # of a PNG's size, at which the page shows it
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">"""
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 1220px; margin: 2em auto; padding: 0 1em }
figure { display: inline-block; vertical-align: top; margin: 0 1em 1em 0 }
img { max-width: 100% }
figcaption { width: 0; min-width: 100% }
figcaption, .files { font-size: 14px }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px }
th, td { padding: .3em .7em; border-bottom: 1px solid #ccc; text-align: left }
td { white-space: nowrap }
.number { text-align: right; font-variant-numeric: tabular-nums }
"""


@dataclass(frozen=True)
class Section:
    """A part of a report: a heading, a paragraph, and any figures and table."""

    name: str  # of its files
    title: str
    text: str
    figures: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)  # by name and suffix
    rows: Sequence[Row] = ()
    data: Iterable[Row] = ()  # a table that is too long for the page, and is only a file


def check_page(out: Path) -> None:
    """Raise `InputError` if the folder has an index.html that is not a report of ours."""
    check_replaceable(out / "index.html", "a report", _is_page)


def write_page(out: Path, title: str, sections: Sequence[Section]) -> Path:
    """Write a report in the folder, and return the path of its page.

    It replaces an earlier report, which is a page and the files that it links to.
    """
    parts = [
        _HEAD,
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
    ]
    files: dict[Path, bytes] = {}
    for section in sections:
        parts.append(f"<h2>{escape(section.title)}</h2><p>{escape(section.text)}</p>")
        for name, drawing in section.figures.items():
            parts.append(_figure(name, drawing))
            files |= {out / f"{name}.{suffix}": content for suffix, content in drawing.items()}
        if section.rows:
            parts.append(_table(section.rows))
        tables = {"csv": _csv(section.rows or section.data), "tex": _latex(section.rows)}
        named = {f"{section.name}.{suffix}": data for suffix, data in tables.items() if data}
        if named:
            links = " ".join(_link(name, data) for name, data in named.items())
            parts.append(f'<p class="files">{links}</p>')
            files |= {out / name: data for name, data in named.items()}
    return _replace_report(out, "\n".join(parts) + "</html>\n", files)


def _replace_report(out: Path, html: str, files: Mapping[Path, bytes]) -> Path:
    check_page(out)
    page = out / "index.html"
    earlier = page.read_text(encoding="utf-8", errors="replace") if page.exists() else ""
    for path in files:
        check_replaceable(path, "part of a report", lambda file: _is_shown(file, earlier))
    out.mkdir(parents=True, exist_ok=True)
    linked = [out / name for name in re.findall(r'<a href="([\w.-]+)"', earlier)]
    outdated = [path for path in linked if path.is_file() and _is_shown(path, earlier)]
    # In this order, an interrupt leaves no file that the page does not show.
    for path in (*files, *outdated):
        path.unlink(missing_ok=True)
    write_atomically(page, html.encode())
    for path, content in files.items():
        write_atomically(path, content)
    return page


def _is_page(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(1000).lower().startswith(f"{_HEAD}\n<title>fednpg")


def _is_shown(path: Path, page: str) -> bool:
    """Tell whether the page links to this file, with the content that it has now."""
    return _link(path.name, path.read_bytes()) in page


def _link(name: str, content: bytes) -> str:
    return f'<a href="{name}" data-sha256="{hashlib.sha256(content).hexdigest()}">{name}</a>'


def _figure(name: str, drawing: Mapping[str, bytes]) -> str:
    """Return a figure's HTML: its PNG, inline, and a link to the file of each format."""
    links = " ".join(_link(f"{name}.{suffix}", content) for suffix, content in drawing.items())
    width = int(int.from_bytes(drawing["png"][_PNG_WIDTH]) * _FIGURE_SCALE)
    png = base64.b64encode(drawing["png"]).decode()
    picture = f'width="{width}" src="data:image/png;base64,{png}"'
    return f'<figure><img alt="{name}" {picture}><figcaption>{links}</figcaption></figure>'


def _table(rows: Sequence[Row]) -> str:
    head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in rows[0])
    body = "".join(f"<tr>{''.join(map(_html, row.values()))}</tr>\n" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>'


def _html(cell: Cell) -> str:
    if isinstance(cell, str):
        return f"<td>{escape(cell)}</td>"
    return f'<td class="number">{_number(cell) or "–"}</td>'


def _csv(rows: Iterable[Row]) -> bytes:
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    for row in rows:
        if not text.tell():
            writer.writerow(map(_as_text, row))
        writer.writerow(
            _as_text(cell) if isinstance(cell, str) else _number(cell, ".10g")
            for cell in row.values()
        )
    return text.getvalue().encode("utf-8")


def _latex(rows: Sequence[Row]) -> bytes:
    """Return a table for LaTeX's package booktabs, without the columns that are empty."""
    columns = {name: [_latex_cell(row[name]) for row in rows] for name in (rows[0] if rows else ())}
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    if not columns:
        return b""
    head = [_latex_cell(name if "." in name else name.replace("_", " ")) for name in columns]
    # The braces keep a row that begins with a bracket or a star from being read as an option.
    top, *body = (
        "{}" + " & ".join(cells) + r" \\" for cells in [head, *zip(*columns.values(), strict=True)]
    )
    are_numbers = [all(re.match(r"$|\d|\$-", cell) for cell in cells) for cells in columns.values()]
    alignment = "".join("r" if is_number else "l" for is_number in are_numbers)
    begin = rf"\begin{{tabular}}{{{alignment}}}"
    lines = [begin, r"\toprule", top, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines).encode("utf-8")


def _latex_cell(cell: Cell) -> str:
    text = cell if isinstance(cell, str) else _number(cell)
    escaped = " ".join(text.split()).translate(_LATEX)
    return re.sub(r"^-(?=\d)", "$-$", escaped)


@lru_cache
def _as_text(cell: str) -> str:
    """Quote a cell that starts like a formula, and is no plain number: a spreadsheet runs it."""
    like_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    if like_formula and not re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell):
        return f"'{cell}"
    return cell


def _number(value: float | None, form: str | None = None) -> str:
    if value is None or math.isnan(value):
        return ""
    if form is None:
        form = ",.0f" if abs(value) >= 1000 else ".4g"
    return format(value, form)
