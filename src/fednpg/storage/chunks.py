"""Saved states with a long series of chunks, each of which is written to disk only once.

A branch of a state has a series if it has the key `KEPT`: the numbers of its first chunk and of the
one after its last. Under `CHUNKS` it has some of those chunks, by their numbers. A state that is
written needs only the chunks that are not on the disk yet, and one that is read gets them all.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from fednpg.arrays import Saved
from fednpg.storage.files import make_subfolder
from fednpg.storage.tensors import load_tree, save_tree

KEPT = "kept_chunks"
CHUNKS = "chunks"

_KIND = "chunk of steps"
_SUFFIX = ".safetensors"


def write_chunks(state: Saved, folder: Path) -> None:
    """Move a state's chunks out of it, into files in `folder`. Do so before the state is saved."""
    for name, series in _series(state):
        for number, chunk in series.pop(CHUNKS, {}).items():
            make_subfolder(folder, private=True)
            save_tree(folder / _file_name(name, int(number)), _KIND, chunk, None, private=True)


def delete_other_chunks(state: Saved, folder: Path) -> None:
    """Delete the chunks that a state no longer has. Do so only once the state is saved."""
    kept: set[str] = set()
    for name, series in _series(state):
        kept.update(_file_name(name, number) for number in range(*series[KEPT].tolist()))
    if kept and not folder.is_symlink():
        for file_name in set(os.listdir(folder)) - kept:
            if file_name.endswith(_SUFFIX):
                (folder / file_name).unlink()


def read_chunks(state: Saved, folder: Path) -> None:
    """Put all of each series' chunks back into a state that has been read."""
    for name, series in _series(state):
        series[CHUNKS] = {}
        for number in range(*series[KEPT].tolist()):
            series[CHUNKS][str(number)], _ = load_tree(folder / _file_name(name, number), _KIND)


def _series(state: Saved, name: str = "") -> Iterator[tuple[str, Saved]]:
    """Yield each branch that has a series, after a name made of the keys that lead to it."""
    if KEPT in state:
        yield name, state
        return
    for key, branch in state.items():
        if isinstance(branch, dict):
            yield from _series(branch, f"{name}{key}-")


def _file_name(series: str, number: int) -> str:
    return f"{series}{number}{_SUFFIX}"  # A saved key never holds a slash.
