"""torch.distributed under mpirun, torchrun and srun."""

import atexit
import os
import socket
import subprocess
import sys
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from facemill.engines.launch import Launch
from facemill.engines.world import World
from facemill.errors import FacemillError

PATIENCE = timedelta(days=1)  # of a collective; Facemill's own watchdog ends a stalled job long before
MEETING = timedelta(minutes=10)  # for all ranks to start


def _meet_through_mpi(launch: Launch, host: str | None) -> dist.Store:
    """Rank 0 listens on a free port, and MPI tells the others which."""
    users_own = "mpi4py.MPI" in sys.modules
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise FacemillError(
            f"the ranks cannot find each other ({error}). Run pip install mpi4py, or give every rank MASTER_ADDR "
            "and MASTER_PORT (mpirun -x)."
        ) from None
    address = np.zeros(300, np.uint8)
    if launch.rank == 0:
        host = host or socket.gethostname()
        store = dist.TCPStore(host, 0, is_master=True, timeout=MEETING, wait_for_workers=False)
        text = f"{host} {store.port}".ljust(len(address))
        address[:] = np.frombuffer(text.encode(), np.uint8)
    MPI.COMM_WORLD.Bcast(address)
    if not users_own:
        MPI.Finalize()
    host, port = address.tobytes().decode().split()
    return store if launch.rank == 0 else dist.TCPStore(host, int(port), timeout=MEETING)


def _meet(launch: Launch) -> dist.Store | None:
    """The store at which the ranks meet, or None if MASTER_ADDR and MASTER_PORT now name it."""
    environ = os.environ
    if launch.local_size == launch.size:
        environ.setdefault("MASTER_ADDR", "127.0.0.1")
        environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if launch.launcher == "srun":
        if "MASTER_ADDR" not in environ:
            hosts = subprocess.check_output(
                ["scontrol", "show", "hostnames", environ["SLURM_STEP_NODELIST"]], text=True
            )
            environ["MASTER_ADDR"] = hosts.split()[0]
        job = int(environ["SLURM_JOB_ID"]) * 16 + int(environ.get("SLURM_STEP_ID", 0))
        environ.setdefault("MASTER_PORT", str(15000 + job % 15000))
    if "MASTER_ADDR" in environ and "MASTER_PORT" in environ:
        return None
    return _meet_through_mpi(launch, environ.get("MASTER_ADDR"))


class Distributed(World):
    """Device arrays go by NCCL on GPUs. Host arrays always go by Gloo, so they never wait for the device."""

    def __init__(self, launch: Launch, on_gpu: bool) -> None:
        super().__init__(launch.rank, launch.size)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        if dist.is_initialized():  # by the user's script
            self.group = dist.new_group(backend=backend, timeout=PATIENCE)
        else:
            store = _meet(launch)
            dist.init_process_group(backend, timeout=PATIENCE, store=store, rank=self.rank, world_size=self.size)
            self.group = dist.group.WORLD
            atexit.register(self.close)

    def start_sum(self, array: Tensor) -> dist.Work:
        """In place."""
        return dist.all_reduce(array, group=self.group, async_op=True)

    def _gather(self, values: np.ndarray) -> np.ndarray:
        return self.all_gather(torch.tensor(values)[None]).numpy()

    def _broadcast(self, values: np.ndarray, root: int) -> np.ndarray:
        dist.broadcast(torch.from_numpy(values), root, self.group)
        return values

    def all_gather(self, array: Tensor) -> Tensor:  # type: ignore[override]
        joined = array.new_empty((self.size * len(array), *array.shape[1:]))
        dist.all_gather(list(joined.chunk(self.size)), array.contiguous(), self.group)
        return joined

    def reduce_scatter(self, array: Tensor) -> Tensor:  # type: ignore[override]
        if not array.is_cuda:  # Gloo's reduce-scatter is an all-reduce underneath
            dist.all_reduce(array, group=self.group)
            return array.chunk(self.size)[self.rank]
        part = array.new_empty((len(array) // self.size, *array.shape[1:]))
        dist.reduce_scatter(part, list(array.chunk(self.size)), group=self.group)
        return part

    def close(self) -> None:
        """Gloo's threads end with the last reference to the group. One that outlives Python aborts the process."""
        group, self.group = self.group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)
