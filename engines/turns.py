"""Jobs that want the same cores take turns on them.

The threads of an operator wait for each other by spinning, in OpenMP and in barriers of oneDNN's own that no setting
reaches. If two jobs' threads share the cores, most waits last a time slice, and both jobs fall to a twentieth of their
speed. Fewer threads would avoid that too, but would change the order of the sums, and so the weights.
"""

import fcntl
import os
import platform
import time
import zlib
from contextlib import suppress
from typing import BinaryIO

import psutil

from facemill.engines.launch import Launch, cpus_of_job, threads_per_core
from facemill.files import cache_folder

SHORTEST_TURN = 0.25  # seconds; idle threads spin for some milliseconds after a turn
POLL = 0.002
IDLE_AFTER = 0.1  # seconds in which the job whose turn it is has used no CPU


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Turns:
    """The job whose turn it is locks one file, and has its process number in it. Those that wait share another."""

    def __init__(self, cpus: set[int], longest_wait: float) -> None:
        name = f"cores-{platform.node()}-{zlib.crc32(repr(sorted(cpus)).encode()):08x}"
        cache_folder().mkdir(parents=True, exist_ok=True)
        self._turn = (cache_folder() / f"{name}.turn").open("a+b", buffering=0)
        self._queue = (cache_folder() / f"{name}.queue").open("a+b", buffering=0)
        self._longest_wait, self._ends = longest_wait, 0.0
        self._used, self._used_at = 0.0, 0.0  # the other job's CPU time when it was last seen to change, and when

    def _other_is_idle(self) -> bool:
        """As when it is suspended, or waits for a disk or another host."""
        with suppress(ValueError, psutil.Error):
            times = psutil.Process(int(os.pread(self._turn.fileno(), 20, 0))).cpu_times()
            if times.user + times.system != self._used:
                self._used, self._used_at = times.user + times.system, time.monotonic()
        return time.monotonic() - self._used_at > IDLE_AFTER

    def _wait(self) -> None:
        deadline = time.monotonic() + self._longest_wait
        _try_lock(self._queue, fcntl.LOCK_SH)
        while not (ours := _try_lock(self._turn, fcntl.LOCK_EX)):
            if self._other_is_idle() or time.monotonic() > deadline:
                break
            time.sleep(POLL)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        if ours and os.pread(self._turn.fileno(), 20, 0) != (number := b"%d" % os.getpid()):
            self._turn.truncate(0)
            self._turn.write(number)

    def take(self) -> None:
        """Call between pieces of work. It returns at once unless this job's turn is over and another wants one."""
        began = time.monotonic()
        if began < self._ends:
            return
        with suppress(OSError):  # a full disk, or one without locks, costs only the turns
            if not _try_lock(self._queue, fcntl.LOCK_EX):
                fcntl.flock(self._turn, fcntl.LOCK_UN)
                time.sleep(5 * POLL)
            self._wait()
        now = time.monotonic()
        self._ends = now + max(SHORTEST_TURN, now - began)  # as long as the other's, if that one has long steps

    def close(self) -> None:
        self._turn.close()
        self._queue.close()


def turns_for(launch: Launch, threads: int, longest_wait: float) -> Turns | None:
    """For the first rank of a host, if its job has several threads a rank and over half of the cores."""
    cpus = cpus_of_job(launch)
    if launch.local_rank == 0 and threads > 1 and 2 * threads * launch.local_size > len(cpus) // threads_per_core():
        with suppress(OSError):
            return Turns(cpus, longest_wait)
    return None
