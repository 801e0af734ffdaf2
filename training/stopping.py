"""Requests to save and stop: signals, the stop file, and a launcher that has died."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

STOP_FILES = ("STOP", "stop")
INSISTING_AFTER = 2.0  # seconds; one interruption often arrives as several signals, or as a double keystroke
ON_CTRL_C = (
    f"\nSaving after this step. Another Ctrl-C, {INSISTING_AFTER:g} s from now or later, quits without saving.\n"
)


def stop_signals() -> list[signal.Signals]:
    """A hang-up is among them, unless nohup has asked to ignore it."""
    usual = [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT]
    return usual if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [*usual, signal.SIGHUP]


def pass_on_signal(reason: str | None) -> None:
    """In someone else's program, once the run is saved: the signal that stopped it was meant for that program too."""
    if number := next((each for each in stop_signals() if each.name == reason), None):
        handler = signal.getsignal(number)
        if callable(handler):
            handler(number, None)  # Ctrl-C's raises KeyboardInterrupt
        elif handler != signal.SIG_IGN:
            raise SystemExit(0)


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class StopRequests:
    """Turns each kind of request into a reason that the loop reads between steps."""

    def __init__(self, launcher: psutil.Process | None) -> None:
        self.launcher, self.files = launcher, list[Path]()
        self._reason: str | None = None
        self._interrupted_at: float | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def listen(self, folder: Path) -> None:
        """Until now there was nothing to save, and a signal ended the process. A stop file made meanwhile holds."""
        self.files = [folder / name for name in STOP_FILES]
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._handlers = {number: signal.signal(number, self._receive) for number in stop_signals()}

    def _receive(self, number: int, _: FrameType | None) -> None:
        self.request(signal.Signals(number).name)
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            with suppress(OSError):
                os.write(2, ON_CTRL_C.encode())  # the signal may have come in the middle of a print
        elif time.monotonic() - self._interrupted_at > INSISTING_AFTER:
            raise KeyboardInterrupt

    def request(self, reason: str) -> None:
        self._reason = self._reason or reason

    def reason(self) -> str | None:
        if self.launcher and _has_ended(self.launcher):
            self.request("the end of the launcher")
        return self._reason or next((f"the file {path}" for path in self.files if os.path.exists(path)), None)

    def clear(self) -> None:
        """The stop file goes only once it has been obeyed."""
        for path in self.files:
            path.unlink(missing_ok=True)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
