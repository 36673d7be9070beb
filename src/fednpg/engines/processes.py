"""Processes that run agents: their environment variables, cores and memory."""

import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from threadpoolctl import threadpool_limits


def agent_environment() -> dict[str, str]:
    """One thread per process: agents are the parallelism, and thread counts change the rounding."""
    threads = (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "PJRT_NPROC",
    )
    overridable = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or the first worker takes most of the GPU
        "JAX_DEFAULT_MATMUL_PRECISION": "float32",  # a GPU's default is too coarse for CG
        "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",  # each result is needed at once
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    } | _cache()
    chosen = {name: os.environ.get(name, value) for name, value in overridable.items()}
    return dict.fromkeys(threads, "1") | chosen | {"JAX_ENABLE_X64": "false"}


def _cache() -> dict[str, str]:
    """JAX runs what it finds there, so the folder must be this user's alone."""
    folder = user_cache_path("fednpg")
    with suppress(OSError):  # with a read-only home, everything is compiled each time
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (found := folder.stat()).st_uid == os.getuid() and not found.st_mode & 0o022:
            return {"JAX_COMPILATION_CACHE_DIR": str(folder / "jax")}
    return {}


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int:
    """The bytes that this process may use."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def prepare_this_process() -> None:
    """For a process that we did not start. Call it before JAX is imported."""
    os.environ.update(agent_environment())
    threadpool_limits(1)  # NumPy has read the variables already
