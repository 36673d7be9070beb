"""The environment variables of every process that runs agents."""

import os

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
    }
    chosen = {name: os.environ.get(name, value) for name, value in overridable.items()}
    return dict.fromkeys(threads, "1") | chosen | {"JAX_ENABLE_X64": "false"}


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prepare_this_process() -> None:
    """For a process that we did not start. Call it before JAX is imported."""
    os.environ.update(agent_environment())
    threadpool_limits(1)  # NumPy has read the variables already
