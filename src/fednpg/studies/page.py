"""Writing a report: one self-contained page, and beside it each figure and table as files."""

import base64
import csv
import hashlib
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
    name: str  # of its files
    title: str
    text: str
    figures: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)  # by name and suffix
    rows: Sequence[Row] = ()
    data: bytes = b""  # a table that is too long for the page, as CSV


def check_page(out: Path) -> None:
    check_replaceable(out / "index.html", "a report", _is_page)


def write_page(out: Path, title: str, sections: Sequence[Section]) -> Path:
    """It replaces an earlier report, which is a page and the files that it links to."""
    parts = [
        *_HEAD,
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
    ]
    files: dict[Path, bytes] = {}

    def link(name: str, content: bytes) -> str:
        files[out / name] = content
        return f'<a href="{name}" data-sha256="{_digest(content)}">{name}</a>'

    for section in sections:
        parts.append(f"<h2>{escape(section.title)}</h2><p>{escape(section.text)}</p>")
        for name, drawing in section.figures.items():
            links = " ".join(link(f"{name}.{suffix}", it) for suffix, it in drawing.items())
            width = int.from_bytes(drawing["png"][16:20]) * 5 // 8  # from the PNG's header
            picture = f'width="{width}" src="{_embedded(drawing["png"])}"'
            parts.append(
                f'<figure><img alt="{name}" {picture}><figcaption>{links}</figcaption></figure>'
            )
        if section.rows:
            parts.append(_table(section.rows))
        if data := section.data or (
            section.rows and as_csv(section.rows[0], map(_cells, section.rows))
        ):
            parts.append(f'<p class="files">{link(f"{section.name}.csv", data)}</p>')

    check_page(out)
    page = out / "index.html"
    earlier = page.read_text(encoding="utf-8", errors="replace") if page.exists() else ""
    for path in files:
        check_replaceable(path, "part of a report", lambda file: _is_shown(file, earlier))
    out.mkdir(parents=True, exist_ok=True)
    stale = [
        it for name in re.findall(r'<a href="([\w.-]+)"', earlier) if (it := out / name).is_file()
    ]
    # In this order, an interrupt leaves no file that the page does not show.
    for path in (*files, *(it for it in stale if _is_shown(it, earlier))):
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
    if "data-sha256" in page:
        return f'"{path.name}" data-sha256="{_digest(path.read_bytes())}"' in page
    if path.suffix == ".png":  # a page of format version 1 has no links
        return _embedded(path.read_bytes()) in page
    with path.open(encoding="utf-8", errors="replace") as file:
        return _heading(next(csv.reader([file.readline(100_000)]))) in page


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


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
    return f'<td class="number">{_number(cell) or "–"}</td>'


def as_csv(names: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Any text in the rows must have passed through `as_text`."""
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(map(as_text, names))
    writer.writerows(rows)
    return text.getvalue().encode("utf-8")


def as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless it is a plain number."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula and not re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell) else cell


def _cells(row: Row) -> list[str]:
    return [as_text(it) if isinstance(it, str) else _number(it, ".10g") for it in row.values()]


def _number(value: float | None, form: str | None = None) -> str:
    if value is None or math.isnan(value):
        return ""
    return format(value, form or (",.0f" if abs(value) >= 1000 else ".4g"))
