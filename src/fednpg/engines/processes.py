"""The environment variables of a process that runs agents, and the cores and memory it has."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from threadpoolctl import threadpool_limits

# Every process computes on one thread. The agents are the parallelism, and another number of
# threads would change the rounding.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",
)

# The user's own value of any of these takes precedence.
_JAX_DEFAULTS = {
    # Otherwise the first worker takes most of a GPU's memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # A GPU's default precision is too coarse for conjugate gradients.
    "JAX_DEFAULT_MATMUL_PRECISION": "float32",
    # Each result is needed at once.
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}

_CONTAINER_MEMORY_LIMIT = "/sys/fs/cgroup/memory.max"


def agent_environment() -> dict[str, str]:
    """Return the environment variables that a process needs before it imports NumPy and JAX."""
    defaults = dict(_JAX_DEFAULTS)
    cache = _compilation_cache()
    if cache is not None:
        defaults["JAX_COMPILATION_CACHE_DIR"] = str(cache)

    variables = dict.fromkeys(_THREAD_VARIABLES, "1")
    for name, default in defaults.items():
        variables[name] = os.environ.get(name, default)
    variables["JAX_ENABLE_X64"] = "false"
    return variables


def _compilation_cache() -> Path | None:
    """Return the folder where JAX may keep what it compiles, or None if there is no safe one.

    JAX runs what it finds there, so nobody but this user may be able to write to it.
    """
    folder = user_cache_path("fednpg")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None  # With a read-only home, everything is compiled each time.
    is_ours = status.st_uid == os.getuid()
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder / "jax" if is_ours and not others_may_write else None


def cores() -> int:
    """Count the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory() -> int:
    """Return the bytes of memory that this process may use."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # There is no container, or it has no limit.
        return min(total, int(Path(_CONTAINER_MEMORY_LIMIT).read_text()))
    return total


def prepare_this_process() -> None:
    """Set up a process that we did not start as we do a worker. Call it before JAX is imported."""
    os.environ.update(agent_environment())
    threadpool_limits(1)  # NumPy has read the variables already.
