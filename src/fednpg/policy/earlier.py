"""The earlier policies that a run or a site keeps, in bounded space.

It keeps those of the latest iterations, and others that are spread evenly over the whole run.
"""

import os
import re
from pathlib import Path

from fednpg.errors import InputError

FOLDER = "earlier"
MOST_FILES = 80
MOST_BYTES = 200_000_000  # A large policy is kept fewer times, but always `FEWEST_FILES` times.
FEWEST_FILES = 10
_LATEST_SHARE = 5  # One in so many of the files is for the latest iterations.

# A run that goes back leaves a policy behind under the second form, which is never deleted.
_NAME = re.compile(r"policy-(\d+)(\.left)?\.safetensors")


def earlier_file(run: Path, iteration: int, left_behind: bool = False) -> Path:
    """Return where a run keeps the policy that it had after this iteration."""
    return run / FOLDER / f"policy-{iteration}{'.left' if left_behind else ''}.safetensors"


def kept_files(run: Path) -> dict[int, Path]:
    """Return the file of each iteration whose policy the run has kept, in order."""
    folder = run / FOLDER
    matches = map(_NAME.fullmatch, sorted(os.listdir(folder)) if folder.is_dir() else ())
    files: dict[int, Path] = {}
    for match in filter(None, matches):
        files.setdefault(int(match[1]), folder / match[0])  # One that was left behind sorts first.
    return dict(sorted(files.items()))


def kept_file(run: Path, iteration: int) -> Path:
    """Return the file of this iteration's policy, or raise an `InputError` that names others."""
    files = kept_files(run)
    if not files:
        raise InputError(f"{run} has no earlier policies; give the folder of a run or a site")
    if iteration not in files:
        raise InputError(
            f"{run} has not kept the policy of iteration {iteration!r}; it has those of "
            + ", ".join(map(str, files))
        )
    return files[iteration]


def surplus(iterations: list[int], file_bytes: int) -> list[int]:
    """Return those of some iterations, in rising order, whose policies are to be deleted."""
    most = min(max(MOST_BYTES // file_bytes, FEWEST_FILES), MOST_FILES)
    latest = most // _LATEST_SHARE
    older = iterations[:-latest]
    # One policy is kept from each stretch of the run, and the stretches double as the run grows.
    stretch = 1
    while True:
        first_of_stretch = {iteration // stretch: iteration for iteration in reversed(older)}
        if len(first_of_stretch) <= most - latest:
            return sorted(set(older) - set(first_of_stretch.values()))
        stretch *= 2
