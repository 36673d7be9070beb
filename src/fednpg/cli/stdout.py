"""Keeping stdout for results."""

import atexit
import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """For as long as a simulator's code may run in this process, in Python or in C."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)  # C holds its output back when that goes to a file
        os.dup2(results, 1)
        os.close(results)
        atexit.register(_divert)  # a library may have last words


def _divert() -> None:
    if not sys.stdout.closed:
        sys.stdout.flush()
    os.dup2(2, 1)
