"""Writing a report: one self-contained page, with each figure as PNG and each table as CSV."""

import base64
import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

Cell = str | float | None
Row = Mapping[str, Cell]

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


def write_page(out: Path, title: str, sections: Sequence[Section]) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
    ]
    for section in sections:
        parts.append(f"<h2>{escape(section.title)}</h2><p>{escape(section.text)}</p>")
        if section.png:
            (out / f"{section.name}.png").write_bytes(section.png)
            data = base64.b64encode(section.png).decode()
            parts.append(f'<img alt="{escape(section.title)}" src="data:image/png;base64,{data}">')
        if section.rows:
            _write_csv(out / f"{section.name}.csv", section.rows)
            parts.append(_table(section.rows))
    page = out / "index.html"
    page.write_text("\n".join(parts) + "</html>\n", encoding="utf-8")
    return page


def _table(rows: Sequence[Row]) -> str:
    head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in rows[0])
    body = "".join(f"<tr>{''.join(map(_html, row.values()))}</tr>\n" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>'


def _html(cell: Cell) -> str:
    if isinstance(cell, str):
        return f"<td>{escape(cell)}</td>"
    return f'<td class="number">{_number(cell, ",") or "–"}</td>'


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows(map(_spreadsheet, row.values()) for row in rows)


def _spreadsheet(cell: Cell) -> str:
    if not isinstance(cell, str):
        return _number(cell, "")
    # A spreadsheet runs a cell that starts like a formula.
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _number(value: float | None, separator: str) -> str:
    if value is None or math.isnan(value):
        return ""
    return format(value, f"{separator}.0f" if abs(value) >= 1000 else ".4g")
