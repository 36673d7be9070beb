"""The small tables that the benchmarks leave in benchmarks/results."""

import csv
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("results")


def read_table(name):
    path = FOLDER / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def write_table(name, rows, quiet=False):
    """Replace a table, and print it unless it is to be `quiet`."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{name}.csv").open("w", newline="") as file:
        for target in [file] if quiet else [file, sys.stdout]:
            writer = csv.DictWriter(target, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def merge_table(name, rows, key, quiet=False):
    """Replace only the rows with these values in the `key` columns."""
    merged = {tuple(str(row[it]) for it in key): row for row in (*read_table(name), *rows)}
    write_table(name, list(merged.values()), quiet)


def listed(values):
    """Every seed's or round's figure, in one cell."""
    return " ".join(f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}" for value in values)
