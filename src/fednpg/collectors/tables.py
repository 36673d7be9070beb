"""Logs in a table, with a row for each step: a CSV or a Parquet file.

The setting `columns` says which columns make each array. A row that has an empty cell in any of
them is left out, and the rows on its two sides are not taken to follow each other.
"""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.logs import Logs, RowError, array_key, checked_rows
from fednpg.collectors.outcomes import SPELLINGS
from fednpg.columns import OF_SPACES, SINGLE, parsed
from fednpg.errors import InputError, require
from fednpg.policy.spaces import Spaces, leaves
from fednpg.storage.files import as_path

if TYPE_CHECKING:
    from fednpg.collectors.cells import Cells

_PARQUET = (".parquet", ".pq")
_SUFFIXES = (".csv", ".tsv", *_PARQUET)
_ENDS = ("terminations", "truncations", "dones")

log = logging.getLogger(__name__)

Shapes = dict[str, tuple[int, ...]]  # the shape of one row of each array


def is_table(name: str) -> bool:
    """Tell whether a file's name is that of a table."""
    return name.lower().endswith(_SUFFIXES)


def read_table(name: str, spaces: Spaces, columns: Sequence[str] = ()) -> Logs:
    """Read and check a table of logs. `columns` has entries such as `actions=valve,fan`."""
    cells = _opened(name)
    try:
        return _as_logs(name, cells, spaces, parsed(columns))
    except InputError as error:
        raise InputError(f"in the demos {name}, {error}") from None


def _opened(name: str) -> "Cells":
    require("fednpg.collectors.cells", "tables")
    from fednpg.collectors.cells import Cells

    is_parquet = name.lower().endswith(_PARQUET)
    try:
        return Cells.of_parquet(as_path(name)) if is_parquet else Cells.of_csv(as_path(name))
    except InputError:
        raise
    except Exception as error:  # The system, csv, pandas and Arrow each have their own errors.
        form = "a Parquet file" if is_parquet else "a CSV file whose first line names its columns"
        raise InputError(f"{name} cannot be read as {form}: {error}") from None


def _as_logs(name: str, cells: "Cells", spaces: Spaces, named: dict[str, list[str]]) -> Logs:
    row_numbers = cells.row_numbers
    if not len(row_numbers):
        raise InputError("there are no rows under the header")
    shapes = _shapes(spaces)
    chosen = _chosen_columns(cells, shapes, named)
    id_columns = chosen.pop("episodes", None)
    ids = cells.labels(id_columns[0]) if id_columns else np.zeros(len(row_numbers), int)
    _check_order(ids, row_numbers)

    used = list(dict.fromkeys(column for columns in chosen.values() for column in columns))
    numbers = cells.numbers(used)
    arrays = {key: _array(key, columns, numbers, shapes[key]) for key, columns in chosen.items()}
    _check_flags(arrays, row_numbers)
    empty = {column: np.any(np.isnan(values), axis=1) for column, values in numbers.items()}
    if id_columns:
        empty[id_columns[0]] = ids < 0
    complete = _complete_rows(name, empty, row_numbers)

    arrays |= _trajectories(arrays, ids, complete, has_ids=bool(id_columns))
    try:
        return checked_rows(name, {key: array[complete] for key, array in arrays.items()}, spaces)
    except RowError as error:
        raise InputError(f"row {row_numbers[complete][error.row]:,} {error.fault}") from None


def _shapes(spaces: Spaces) -> Shapes:
    """Return the shape of a row for every array that a table may have."""
    shapes: Shapes = dict.fromkeys(SINGLE, ())
    shapes["action_masks"] = (sum(spaces.action_map.groups),)
    for kind in OF_SPACES:
        space = spaces.action if kind == "actions" else spaces.observation
        for path, leaf in leaves(space):
            shapes[array_key(kind, path)] = leaf.shape
    return shapes


def _chosen_columns(
    cells: "Cells", shapes: Shapes, named: dict[str, list[str]]
) -> dict[str, list[str]]:
    """Return each array's columns: those that the user has named, or the one with its own name."""
    for key in named:
        if key not in shapes:
            kind = key.partition(".")[0]
            parts = [part for part in shapes if part.partition(".")[0] == kind]
            raise InputError(f"--columns names {key}, but the space has {', '.join(parts)}")

    chosen = dict(named)
    taken = {column.lower() for columns in named.values() for column in columns}
    for key in shapes:
        if key in named:
            continue
        spellings = (key, *SPELLINGS.get(key, ()))
        found = [name for name in spellings if cells.has(name) and name.lower() not in taken]
        if len(found) > 1:
            raise InputError(
                f"either {found[0]!r} or {found[1]!r} may be the {key}; "
                f"choose with --columns {key}=NAME"
            )
        if found:
            chosen[key] = found
        elif key.startswith(("observations", "actions")):
            raise InputError(
                f"there is no column {key!r}; name its columns with --columns {key}=A,B. "
                f"The header has {cells.listed()}"
            )
    return chosen


def _array(key: str, columns: list[str], numbers: dict[str, Array], shape: Sequence[int]) -> Array:
    """Put an array's columns side by side, and give each row its shape."""
    values = np.hstack([numbers[column] for column in columns])
    if values.shape[1] != math.prod(shape):
        raise InputError(
            f"{key} needs {math.prod(shape)} numbers in a row, and has {values.shape[1]} in "
            f"{', '.join(map(repr, columns))}; name its columns with --columns {key}=A,B"
        )
    return values.reshape(len(values), *shape)


def _check_order(ids: Array, row_numbers: Array) -> None:
    """Refuse an episode whose rows are not together. Ids count up in the order that they appear."""
    recurs = (ids >= 0) & (ids < np.maximum.accumulate(ids))
    if recurs.any():
        row = recurs.argmax()
        first = (ids == ids[row]).argmax()
        raise InputError(
            f"row {row_numbers[row]:,} goes back to the episode of row {row_numbers[first]:,}; "
            "sort the rows by episode and then by time, and give each episode an id of its own"
        )


def _check_flags(arrays: dict[str, Array], row_numbers: Array) -> None:
    for key in (*_ENDS, "episode_starts"):
        if key not in arrays:
            continue
        is_other = ~np.isin(arrays[key], (0, 1)) & ~np.isnan(arrays[key])
        if is_other.any():
            row = is_other.argmax()
            raise InputError(
                f"row {row_numbers[row]:,} of {key} is {arrays[key][row]:g}, "
                "and needs true or false"
            )


def _complete_rows(name: str, empty: dict[str, Array], row_numbers: Array) -> Array:
    """Mark the rows that have no empty cell, and log how many cells are empty."""
    counts = {column: int(marks.sum()) for column, marks in empty.items()}
    emptiest = max(counts, key=counts.__getitem__)
    complete = np.asarray(~np.any(list(empty.values()), axis=0))
    if not complete.any():
        raise InputError(f"every row has an empty cell, and the column {emptiest!r} has the most")
    if not complete.all():
        log.warning(
            "in the demos %s, empty cells end runs of steps: %d in %d of %d rows, which are left "
            "out. The first is in row %d, and the column %r has the most",
            name,
            sum(counts.values()),
            (~complete).sum(),
            len(complete),
            row_numbers[complete.argmin()],
            emptiest,
        )
    return complete


def _trajectories(
    arrays: dict[str, Array], ids: Array, complete: Array, has_ids: bool
) -> dict[str, Array]:
    """Return the arrays that say where runs of steps begin, and what follows their last steps."""
    never = np.zeros(len(ids))
    is_marked_end = np.any([arrays.get(key, never) == 1 for key in _ENDS], axis=0)[:-1]
    is_marked_start = arrays.get("episode_starts", never)[1:] == 1
    same_episode = (ids[1:] == ids[:-1]) & ~is_marked_start
    goes_on = same_episode & ~is_marked_end
    added = {"episode_starts": np.append(True, ~(goes_on & complete[:-1]))}
    if "rewards" not in arrays or any(key.startswith("next_observations") for key in arrays):
        return added

    # A row that is left out may still have the observation that the step before it led to. After
    # a marked end, only an id can show that it is not the next episode's first.
    has_final = (same_episode if has_ids else goes_on) & ~complete[1:]
    if has_final.any():
        rows = np.flatnonzero(has_final)
        for key, values in arrays.items():
            if key.startswith("observations"):
                following = np.full_like(values, np.nan)
                following[rows] = values[rows + 1]
                added[f"next_{key}"] = following
    return added
