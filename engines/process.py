"""Setting a process up for speed, and giving it back as it was."""

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil
from threadpoolctl import threadpool_limits

from facemill.engines.launch import Launch, cores, launcher_cpus, threads_per_core

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # glibc's numbers for them
LARGEST_OWN_THRESHOLD = 1 << 25  # where glibc's rule leaves the second, in a process that has had large arrays


def _set_cpus(cpus: set[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def _unpin(launch: Launch) -> None:
    """Open MPI pins each rank of a small job to one core, with its loader and NCCL threads, and idles the rest."""
    mine, launchers = os.sched_getaffinity(0), launcher_cpus(launch)
    pinned = len(mine) <= threads_per_core() and len(mine) * launch.local_size < len(launchers)
    if launch.launcher == "mpirun" and pinned:
        _set_cpus(launchers)


def _keep_freed_memory(keep: bool) -> None:
    """Every step frees and allocates the same large buffers.

    By default glibc hands each back to the kernel, which then has to fault it in and clear it again.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim") or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc.mallopt(MMAP_THRESHOLD, LARGEST_OWN_THRESHOLD)  # also the most that an older glibc accepts
    if keep:
        libc.mallopt(MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(TRIM_THRESHOLD, -1)
    else:
        libc.mallopt(TRIM_THRESHOLD, 2 * LARGEST_OWN_THRESHOLD)
        libc.malloc_trim(0)


def prepare_process(launch: Launch) -> int:
    """Before an engine loads. Returns the number of compute threads."""
    _unpin(launch)
    if not os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        os.environ["OMP_NUM_THREADS"] = str(cores(launch))
    _keep_freed_memory(True)
    return max(1, int(os.environ["OMP_NUM_THREADS"]))


@contextmanager
def environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Within the block, those of these variables that the user has not set have these values."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def borrowed_process() -> Iterator[None]:
    """For a job inside someone else's program: its environment, import path, threads and allocator are put back."""
    environment, path, cpus = dict(os.environ), list(sys.path), os.sched_getaffinity(0)
    try:
        with threadpool_limits():
            yield
    finally:
        _keep_freed_memory(False)
        if os.sched_getaffinity(0) != cpus:
            _set_cpus(cpus)
        sys.path[:] = path
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
