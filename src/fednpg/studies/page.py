"""Writing a report: one self-contained page, with each figure as PNG and each table as CSV."""

import base64
import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from fednpg.storage.files import check_replaceable, write_atomically

Cell = str | float | None
Row = Mapping[str, Cell]

_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8">',
    '<meta name="viewport" content="width=device-width">',
)
_TITLE = re.compile(r"<title>fednpg[^<]*</title><style>", re.IGNORECASE)
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 1220px; margin: 2em auto; padding: 0 1em }
img { max-width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px }
th, td { padding: .3em .7em; border-bottom: 1px solid #ccc; text-align: left }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
"""


@dataclass(frozen=True)
class Section:
    name: str  # of its files
    title: str
    text: str
    png: bytes | None = None
    rows: Sequence[Row] = ()


def check_page(out: Path) -> None:
    check_replaceable(out / "index.html", "a report", _is_page)


def write_page(out: Path, title: str, sections: Sequence[Section]) -> Path:
    """It replaces an earlier report, which is a page and the files whose content that shows."""
    parts = [
        *_HEAD,
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
    ]
    files = {}
    for section in sections:
        parts.append(f"<h2>{escape(section.title)}</h2><p>{escape(section.text)}</p>")
        if section.png:
            files[out / f"{section.name}.png"] = section.png
            parts.append(f'<img alt="{escape(section.title)}" src="{_embedded(section.png)}">')
        if section.rows:
            files[out / f"{section.name}.csv"] = _csv(section.rows)
            parts.append(_table(section.rows))

    check_page(out)
    page = out / "index.html"
    earlier = page.read_text(encoding="utf-8", errors="replace") if page.exists() else ""
    for path in files:
        check_replaceable(path, "part of a report", lambda file: _is_shown(file, earlier))
    out.mkdir(parents=True, exist_ok=True)
    for path in files:  # in this order, an interrupt leaves no file that the page does not show
        path.unlink(missing_ok=True)
    write_atomically(page, ("\n".join(parts) + "</html>\n").encode())
    for path, content in files.items():
        write_atomically(path, content)
    return page


def _is_page(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        start = file.read(1000)
    return start.startswith("\n".join(_HEAD)) and bool(_TITLE.search(start))


def _is_shown(path: Path, page: str) -> bool:
    if path.suffix == ".png":
        return _embedded(path.read_bytes()) in page
    with path.open(encoding="utf-8", errors="replace") as file:
        return _heading(next(csv.reader([file.readline(100_000)]))) in page


def _embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _heading(names: Iterable[str]) -> str:
    cells = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in names)
    return f"<tr>{cells}</tr>"


def _table(rows: Sequence[Row]) -> str:
    body = "".join(f"<tr>{''.join(map(_html, row.values()))}</tr>\n" for row in rows)
    return f'<div class="table"><table>{_heading(rows[0])}\n{body}</table></div>'


def _html(cell: Cell) -> str:
    if isinstance(cell, str):
        return f"<td>{escape(cell)}</td>"
    return f'<td class="number">{_number(cell, ",") or "–"}</td>'


def _csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows(map(_spreadsheet, row.values()) for row in rows)
    return text.getvalue().encode()


def _spreadsheet(cell: Cell) -> str:
    if not isinstance(cell, str):
        return _number(cell, "")
    # A spreadsheet runs a cell that starts like a formula.
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _number(value: float | None, separator: str) -> str:
    if value is None or math.isnan(value):
        return ""
    return format(value, f"{separator}.0f" if abs(value) >= 1000 else ".4g")
