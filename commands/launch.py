"""`facemill launch`: gives the ranks time to save when the job is interrupted."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from types import FrameType

import click
import psutil

from facemill.engines.launch import is_rank
from facemill.errors import FacemillError
from facemill.training.stopping import INSISTING_AFTER, stop_signals


def _listeners(job: psutil.Process) -> list[psutil.Process]:
    """Who must get SIGUSR1 for the ranks to hear of it. mpirun passes it on, but a shell or torchrun dies of it."""
    if job.name() in ("mpirun", "prterun", "orterun") or is_rank(job):
        return [job]
    return [listener for child in job.children() for listener in _listeners(child)]


def _ask_to_stop(job: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(job.pid)
        for listener in _listeners(process) or [process]:
            listener.send_signal(signal.SIGUSR1)


def _end(job: subprocess.Popen[bytes]) -> None:
    """The launcher ends the ranks on other hosts. Those here would take its SIGTERM as one more request to save."""
    with suppress(psutil.NoSuchProcess):
        for rank in filter(is_rank, psutil.Process(job.pid).children(recursive=True)):
            rank.kill()
    job.terminate()


@click.command("launch", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("line", nargs=-1, required=True, type=click.UNPROCESSED)
def command(line: tuple[str, ...]) -> int:
    """Run an mpirun, horovodrun or torchrun LINE so that Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 save the run.

    After a signal of its own, Open MPI 5 kills its ranks in 0.25 s, and torchrun in 30 s. So the first signal goes
    to the ranks as SIGUSR1, and they take the time that they need. The same one again, 2 s later, ends the job.
    """
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    if not shutil.which(line[0], path=environment["PATH"]):
        raise FacemillError(f"{line[0]} is not installed")
    job = subprocess.Popen(line, stdin=subprocess.DEVNULL, env=environment, process_group=0)
    asked: dict[int, float] = {}

    def relay(number: int, _: FrameType | None) -> None:
        first = asked.setdefault(number, time.monotonic())  # a scheduler's SIGTERM after its SIGUSR1 is no repeat
        if number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() - first > INSISTING_AFTER:
            _end(job)
        else:
            _ask_to_stop(job)

    for number in stop_signals():
        signal.signal(number, relay)
    status = job.wait()
    return status if status >= 0 else 128 - status
