"""Array types, and the one file format in which arrays are stored."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fednpg.errors import InputError

Array = NDArray[Any]
Tree = dict[str, Any]  # nested dicts whose leaves are arrays or numbers

FORMAT_VERSION = 1


def on_grid(values: Array, bits: int = 10) -> Array:
    """Round float64 results to a grid `bits` binary places below their typical size.

    CPUs differ in the last bits of a float64 result. On this grid they all but always agree.
    """
    _, exponent = np.frexp(np.sqrt(np.mean(np.square(values))))
    spacing = np.ldexp(1.0, exponent - bits)
    return np.asarray(np.rint(values / spacing) * spacing + 0.0, np.float32)  # + 0.0 clears -0.0


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` whole or not at all, even if the disk fills or the power fails."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def save_tree(path: Path, kind: str, tree: Tree, details: Any = None) -> None:
    """Write arrays as safetensors, marked with their kind, the format version and a checksum."""
    leaves = dict(_leaves(tree))
    header = {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "details": details,
        "sha256": _checksum(leaves),
    }
    # One metadata key: safetensors writes several in a random order, and equal runs must give
    # equal files.
    write_atomically(path, safetensors.numpy.save(leaves, {"fednpg": json.dumps(header)}))


def load_tree(path: Path, kind: str) -> tuple[Tree, Any]:
    """Read what `save_tree` wrote: the arrays, and their details."""
    if not path.is_file():
        raise InputError(f"there is no {kind} at {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get("fednpg", "{}"))
            if not isinstance(header, dict) or header.get("kind") != kind:
                raise InputError(f"{path} is not a fednpg {kind}")
            check_version(path, header.get("format_version"))
            leaves = file.get_tensors()
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is truncated, or is not a fednpg {kind} ({error})") from error
    if header.get("sha256") != _checksum(leaves):
        raise InputError(f"{path} is damaged: its checksum does not match")
    tree: Tree = {}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = leaf
    return tree, header.get("details")


def check_version(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so fednpg did not write it")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} "
            "that this release reads; upgrade fednpg"
        )


def _leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Array]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}/")
        else:
            yield prefix + name, np.asarray(value, order="C")


def _checksum(leaves: dict[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(leaves):
        digest.update(name.encode() + leaves[name].tobytes())
    return digest.hexdigest()
