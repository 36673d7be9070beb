"""The cells of a CSV or Parquet file, as numbers. `tables.py` makes logs of them.

pandas reads both formats. A frame's index here holds the file's own row numbers, for messages.
"""

import csv
import io
import math
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from fednpg.arrays import Array
from fednpg.errors import InputError, require

# The first that fits is taken. Among so many numbers, there are too few letters to guess from.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
_SEPARATORS = ",;\t|"
_TRUTH_VALUES = {"true": "1", "false": "0"}
_MOST_LISTED = 20  # columns, in a message


class Cells:
    """A table whose columns are found by name, and are converted only if they are used."""

    def __init__(self, frame: pd.DataFrame, separator: str = ",") -> None:
        self._frame = frame
        self._separator = separator
        self._names = [str(name).strip() for name in frame.columns]

    @classmethod
    def of_csv(cls, path: Path) -> "Cells":
        """Read a CSV file whose first line names the columns. Blank lines are passed over."""
        readings = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf)
        if not readings:
            raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
        decoded = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding))
        text = io.StringIO(str(decoded).lstrip("\ufeff"), newline=None).read()
        header = text.lstrip().partition("\n")[0]
        try:
            separator = csv.Sniffer().sniff(header, _SEPARATORS).delimiter
        except csv.Error:
            raise ValueError(f"that line is {header!r:.60}") from None
        # The header is read as a row, because pandas would rename a column that comes twice.
        frame = pd.read_csv(
            io.StringIO(text), sep=separator, header=None, dtype=str, skipinitialspace=True
        )
        blanks = " \t".replace(separator, "")
        lines = [number for number, line in enumerate(text.split("\n"), 1) if line.strip(blanks)]
        # If a cell has several lines, the rows are counted as a spreadsheet counts them.
        frame.index = lines if len(lines) == len(frame) else frame.index + 1
        frame.columns = frame.iloc[0].fillna("")
        filled = np.flatnonzero(frame.notna().any(axis=1))
        return cls(frame.iloc[1 : filled[-1] + 1], separator)

    @classmethod
    def of_parquet(cls, path: Path) -> "Cells":
        """Read a Parquet file. Its first row has the number 1."""
        require("pyarrow", "tables")
        frame = pd.read_parquet(path, engine="pyarrow")
        index_names = [name for name in frame.index.names if name and name not in frame.columns]
        if index_names:
            frame = frame.reset_index(index_names)
        frame.index = pd.RangeIndex(1, len(frame) + 1)
        return cls(frame)

    @property
    def row_numbers(self) -> Array:
        """The number by which the file knows each row."""
        return np.asarray(self._frame.index)

    def has(self, name: str) -> bool:
        """Tell whether any column has this name, in capitals or not."""
        return bool(self._places(name))

    def listed(self) -> str:
        """List the columns for a message."""
        more = ", ..." if len(self._names) > _MOST_LISTED else ""
        return ", ".join(f"{name!r:.40}" for name in self._names[:_MOST_LISTED]) + more

    def labels(self, name: str) -> Array:
        """Return a whole number for each distinct value of a column, and -1 for an empty cell."""
        column = self._column(name)
        if not pd.api.types.is_numeric_dtype(column):
            column = _as_text(column)
        return np.asarray(pd.factorize(column)[0])

    def numbers(self, names: Sequence[str]) -> dict[str, Array]:
        """Return each of these columns as rows of numbers, with NaN for an empty cell.

        They are converted together, since one column may show what a comma means in another.
        """
        columns = {name: self._column(name) for name in names}
        texts = {name: _as_text(column) for name, column in columns.items() if _is_text(column)}
        self._check_decimal_marks(texts)
        numbers = {}
        for name, column in columns.items():
            values = _from_text(name, texts[name]) if name in texts else _from_values(name, column)
            infinite = np.isinf(values).any(axis=1)
            if infinite.any():
                raise InputError(f"{_cell(name, column[infinite])}, which is not a finite number")
            numbers[name] = values
        return numbers

    def _places(self, name: str) -> list[int]:
        exact = [place for place, own in enumerate(self._names) if own == name]
        alike = [place for place, own in enumerate(self._names) if own.lower() == name.lower()]
        return exact or alike

    def _column(self, name: str) -> pd.Series:
        places = self._places(name)
        if not places:
            near = get_close_matches(name, self._names, n=1)
            hint = f"the nearest is {near[0]!r}" if near else f"the header has {self.listed()}"
            raise InputError(f"there is no column {name!r}; {hint}")
        if len(places) > 1:
            raise InputError(
                f"columns {places[0] + 1} and {places[1] + 1} are both named {name!r}; rename one"
            )
        return self._frame.iloc[:, places[0]]

    def _check_decimal_marks(self, texts: dict[str, pd.Series]) -> None:
        """Refuse numbers in which a comma or a point may be there to group thousands."""
        commas = _with_mark(texts, ",")
        if not commas and self._separator != ";":
            return
        points = _with_mark(texts, ".")
        if commas and points:
            raise InputError(
                f"{_first_cell(commas)}, and {_first_cell(points)}; write all numbers with one "
                "decimal mark, and with no separator of thousands"
            )
        marked = commas or points
        grouped = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
        if marked and all(cells.str.fullmatch(grouped).all() for cells in marked.values()):
            raise InputError(
                f"{_first_cell(marked)}, which may be a fraction or thousands; save the file with "
                "commas between its columns, decimal points, and no separator of thousands"
            )


def _is_text(column: pd.Series) -> bool:
    return bool(pd.api.types.infer_dtype(column, skipna=True) in ("string", "categorical"))


def _as_text(column: pd.Series) -> pd.Series:
    text = column.astype("string").str.strip()
    return text.mask(text.fillna("") == "")


def _with_mark(texts: dict[str, pd.Series], mark: str) -> dict[str, pd.Series]:
    """Return the cells that hold this mark, for each column that has any."""
    found = {
        name: text[text.str.contains(mark, regex=False, na=False)] for name, text in texts.items()
    }
    return {name: cells for name, cells in found.items() if len(cells)}


def _from_text(name: str, text: pd.Series) -> Array:
    plain = text.str.lower().str.replace(",", ".").str.replace("−", "-").replace(_TRUTH_VALUES)
    try:
        values = plain.fillna("nan").astype("float64")
    except ValueError:
        is_other = pd.to_numeric(plain, errors="coerce").isna() & text.notna()
        raise InputError(f"{_cell(name, text[is_other])}, which is not a number") from None
    return np.asarray(values)[:, None]


def _from_values(name: str, column: pd.Series) -> Array:
    """Convert a column of Parquet, whose cells may each be a list of numbers."""
    filled = column.dropna()
    if not len(filled):
        return np.full((len(column), 1), np.nan)
    if filled.dtype.kind in "mM":
        raise InputError(f"{_cell(name, filled)}, which is not a number")
    if isinstance(filled.iloc[0], np.ndarray):
        is_other = filled.map(len) != len(filled.iloc[0])
        if is_other.any():
            raise InputError(f"{_cell(name, filled[is_other])}, but the first has another length")
    try:
        cells = filled.tolist() if filled.dtype == object else filled
        values = np.asarray(cells, float).reshape(len(filled), -1)
    except (TypeError, ValueError):
        raise InputError(f"{_cell(name, filled)}, and needs a number or a flat list") from None
    rows = np.full((len(column), values.shape[1]), np.nan)
    rows[column.notna().to_numpy()] = values
    return rows


def _cell(name: str, cells: pd.Series) -> str:
    """Say where the first of these cells is, and what it holds."""
    return f"row {cells.index[0]:,} of the column {name!r} holds {str(cells.iloc[0])!r:.40}"


def _first_cell(columns: dict[str, pd.Series]) -> str:
    name = next(iter(columns))
    return _cell(name, columns[name])
