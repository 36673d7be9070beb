"""The setting `columns`, which says where a table of logs has each of its arrays.

An entry is NAME=A,B. The columns are written as a line of CSV, so one that has a comma in its own
name is put in double quotes.
"""

import csv
import io
from collections.abc import Iterable, Mapping

from fednpg.errors import unknown

# Each of these may have several columns, and a name for each part, as in `observations.level`.
OF_SPACES = ("observations", "actions", "next_observations")
SINGLE = ("rewards", "episodes", "terminations", "truncations", "dones", "episode_starts")
NAMES = (*OF_SPACES, "action_masks", *SINGLE)


def as_entries(value: object) -> object:
    """Turn one entry, or a mapping from names to their columns, into a tuple of entries."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    if isinstance(value, Mapping):
        return tuple(f"{name}={_as_line(columns)}" for name, columns in value.items())
    return value


def parsed(entries: Iterable[str]) -> dict[str, list[str]]:
    """Return the columns of each name, or raise `ValueError` for an entry that is malformed."""
    by_name: dict[str, list[str]] = {}
    for entry in entries:
        name, _, line = entry.partition("=")
        name = name.strip()
        cells = next(csv.reader([" ".join(line.splitlines())], skipinitialspace=True))
        columns = [cell.strip() for cell in cells]
        if not columns or not all(columns):
            raise ValueError(f"columns takes NAME=A,B, as in actions=valve,fan, not {entry!r:.60}")
        if name not in NAMES and name.partition(".")[0] not in OF_SPACES:
            raise unknown("name in columns", name, NAMES)
        if name in by_name:
            raise ValueError(f"columns has {name} twice; list all of its columns as {name}=A,B")
        if len(set(columns)) < len(columns):
            raise ValueError(f"columns has the same column twice in {entry!r:.60}")
        if name in SINGLE and len(columns) > 1:
            raise ValueError(f"columns takes one column for {name}, not {len(columns)}")
        by_name[name] = columns
    return by_name


def _as_line(columns: object) -> str:
    if not isinstance(columns, Iterable) or isinstance(columns, str):
        return str(columns)
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(columns)
    return line.getvalue()
