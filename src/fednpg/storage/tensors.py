"""The one file format in which arrays are stored."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fednpg.arrays import Array, Saved
from fednpg.errors import InputError
from fednpg.storage import version_1, version_2, version_3
from fednpg.storage.files import write_atomically

FORMAT_VERSION = 4
# Each migration leads from its version to the next.
_MIGRATIONS = {1: version_1.migrated, 2: version_2.migrated, 3: version_3.migrated}


def save_tree(path: Path, kind: str, tree: Saved, details: object, private: bool = False) -> None:
    """Write arrays as safetensors, marked with their kind, the format version and a checksum."""
    leaves = dict(_leaves(tree))
    header = {"kind": kind, "format_version": FORMAT_VERSION, "details": details}
    header["sha256"] = _checksum(header, leaves)
    # The header is one key of the metadata, because safetensors writes several in a random order,
    # and equal runs must give equal files.
    content = safetensors.numpy.save(leaves, {"fednpg": json.dumps(header)})
    write_atomically(path, content, private)


def load_tree(path: Path, kind: str) -> tuple[Saved, Saved]:
    """Return the arrays and the details that any release's `save_tree` wrote, in today's format."""
    header, leaves = _read(path, kind)
    version = header["format_version"]
    stated = header.pop("sha256", None)
    actual = version_1.checksum(leaves) if version == 1 else _checksum(header, leaves)
    if stated != actual:
        raise InputError(f"{path} is damaged: its checksum does not match")
    try:
        tree = _tree(leaves)
        details = header["details"]
        for older in range(version, FORMAT_VERSION):
            tree, details = _MIGRATIONS[older](kind, tree, details)
        return tree, details
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: its header does not fit its arrays") from error


def kind_of(path: Path) -> str | None:
    """Return what a file says that it holds, or None if it is not one of ours."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _header(file).get("kind")
    except (safetensors.SafetensorError, json.JSONDecodeError):
        return None


def check_version(path: Path, version: object) -> None:
    """Raise `InputError` unless this release can read the version that the file states."""
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so fednpg did not write it")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} "
            "that this release reads; upgrade fednpg"
        )


def _read(path: Path, kind: str) -> tuple[Saved, dict[str, Array]]:
    """Return a file's header and its arrays, if it is of this kind and of a known version."""
    if not path.is_file():
        raise InputError(f"there is no {kind} at {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(file)
            if header.get("kind") != kind:
                raise InputError(f"{path} is not a fednpg {kind}")
            check_version(path, header.get("format_version"))
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, TypeError) as error:
        raise InputError(f"{path} is truncated, or is not a fednpg {kind} ({error})") from error


def _header(file: Any) -> Saved:
    header = json.loads((file.metadata() or {}).get("fednpg", "{}"))
    return header if isinstance(header, dict) else {}


def _leaves(tree: Saved, prefix: str = "") -> Iterator[tuple[str, Array]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}/")
        else:
            yield prefix + name, np.asarray(value, order="C")


def _tree(leaves: dict[str, Array]) -> Saved:
    tree: Saved = {}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = leaf
    return tree


def _checksum(header: Saved, leaves: dict[str, Array]) -> str:
    """Hash all that gives a file its meaning: the header, and the arrays with their forms."""
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, leaf in sorted(leaves.items()):
        digest.update(f"{name} {leaf.dtype.name} {leaf.shape}".encode())
        digest.update(leaf.data)
    return digest.hexdigest()
