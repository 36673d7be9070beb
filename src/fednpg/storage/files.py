"""Writing files: whole or not at all, never through a link, and never over someone else's."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fednpg.errors import InputError

# These are the modes of new files, before the user's umask applies.
_EVERYONE = 0o666
_OWNER = 0o600


class TomlFile(dict[str, Any]):
    """The keys and values of a TOML file, with its format version kept apart from them.

    The version is no setting, so a run's config can be used wherever settings are expected.
    """

    format_version: int | None = None  # only a config that a run wrote states one


def as_path(path: str | Path) -> Path:
    """Expand a path that a user gave. No shell expands the ~ of `--out=~/run`, or of a config."""
    return Path(os.path.expanduser(path))


def absolute(path: str | Path) -> Path:
    """Expand a path that a user gave, and make it absolute."""
    return as_path(path).absolute()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make any error in writing, such as a full disk, name this path."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a new empty file to fill, which then takes the place of `path`, or of a link there.

    A full disk or a power cut leaves `path` as it was. Only its owner can read a `private` file.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming(path):
            partial.unlink(missing_ok=True)
            partial.touch(_OWNER if private else _EVERYONE, exist_ok=False)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an owner-only folder to fill, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(suffix=".partial", prefix=f".{path.name}-", dir=path.parent))
    try:
        with naming(path):
            yield draft
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_atomically(path: Path, content: bytes, private: bool = False) -> None:
    """Replace a file whole or not at all. Only its owner can read a `private` file."""
    with replacing(path, private) as partial:
        partial.write_bytes(content)


def appending(path: Path, private: bool = False) -> BinaryIO:
    """Open a file of ours to add to it. A link in its place is replaced."""
    if path.is_symlink():
        path.unlink()
    mode = _OWNER if private else _EVERYONE
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, mode))


def make_subfolder(path: Path, private: bool = False) -> Path:
    """Make a folder of ours within one that the user chose, and refuse a link in its place."""
    if path.is_symlink():
        raise InputError(f"{path} is a link, and nothing is written through one; remove it")
    path.mkdir(0o700 if private else 0o777, exist_ok=True)
    return path


def check_replaceable(path: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Raise `InputError` unless `path` is free, an empty file, or a command's earlier output.

    `kind` names that output in the error, and `is_ours` recognises it.
    """
    if not path.exists():
        return
    if path.is_file() and (path.stat().st_size == 0 or is_ours(path)):
        return
    raise InputError(
        f"{path} exists, and is not {kind} that fednpg wrote; move it, or choose another place"
    )
