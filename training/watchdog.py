"""Ending a job that has stalled."""

import faulthandler
import logging
import os
import threading
import time

from facemill.engines.launch import Launch
from facemill.engines.world import World

log = logging.getLogger(__name__)
LEAST_START = 300.0  # seconds, for loading an engine and meeting the other ranks
SET_UP_ALLOWANCE = 10  # times the stall timeout: indexing, reading a checkpoint and compiling are slow


class Watchdog:
    """Ends this process when no collective completes for too long. The launcher then ends the other ranks."""

    def __init__(self, timeout: float, armed: bool = True) -> None:
        """It is not `armed` in someone else's program of one process, which may sit in a debugger."""
        self.world, self.timeout, self.limit = World(Launch.detect().rank), timeout, max(timeout, LEAST_START)
        self._closed = threading.Event()
        if armed:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def setting_up(self, world: World) -> None:
        self.world, self.limit = world, max(self.timeout * SET_UP_ALLOWANCE, LEAST_START)

    def training(self) -> None:
        self.world.beat()
        self.limit = self.timeout

    def _watch(self) -> None:
        tick, waited, last = min(1.0, self.timeout / 4), 0.0, self.world.last_progress
        while not self._closed.wait(tick):
            # Ticks are counted, not the clock, so a job that a scheduler suspends and resumes has not stalled.
            waited, last = (waited + tick if last == self.world.last_progress else 0.0), self.world.last_progress
            if waited > self.limit:
                faulthandler.dump_traceback_later(10, exit=True)  # in case it is the log that hangs
                time.sleep(min(self.world.rank, 3))
                log.error(
                    "error: rank %d has made no progress for %g s, so a rank has stalled or the network is down. "
                    "The same command resumes from the last checkpoint; --stall-timeout sets the limit.",
                    self.world.rank,
                    self.limit,
                    extra={"everywhere": True},
                )
                faulthandler.dump_traceback()
                os._exit(3)

    def close(self) -> None:
        self._closed.set()
