"""MXNet with Horovod, and PyTorch. `start` gives the rest of the program an Engine."""

import importlib

from facemill.engines.base import Engine
from facemill.engines.choice import choose
from facemill.engines.launch import Launch
from facemill.engines.process import prepare_process


def start(name: str = "auto", device: str = "auto", gpu: int | None = None, guest: bool = False) -> Engine:
    """Load an engine and join the other ranks of the job. `gpu` overrides the choice of one GPU for each rank.

    A `guest` in someone else's program joins no job, and leaves the process's threads and allocator alone.
    """
    launch = Launch() if guest else Launch.detect()
    name, on_gpu = choose(name, device, launch)
    threads = 0 if guest else prepare_process(launch)
    module = importlib.import_module(f"facemill.engines.{name}_engine")
    return module.start(launch, threads, (launch.local_rank if gpu is None else gpu) if on_gpu else None)
