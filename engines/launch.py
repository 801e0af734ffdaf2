"""Where this process stands in its job, and the share of the machine that it should use."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

# launcher: the variables for rank, size, rank on this host and ranks on this host. The innermost comes first.
VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "mpirun": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
RANK_MARKS = {"OMPI_COMM_WORLD_RANK", "TORCHELASTIC_RUN_ID"}  # only a launcher that outlives its ranks sets these


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def detect(cls) -> "Launch":
        for launcher, names in VARIABLES.items():
            if all(name in os.environ for name in names[:3]):
                rank, size, local_rank = (int(os.environ[name]) for name in names[:3])
                hosts = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
                return cls(launcher, rank, size, local_rank, int(os.environ.get(names[3], -(-size // hosts))))
        return cls()


def is_rank(process: psutil.Process) -> bool:
    """Whether mpirun or torchrun started this process, or one of its ancestors, as a rank."""
    try:
        return not RANK_MARKS.isdisjoint(process.environ())
    except psutil.Error:
        return False


def launcher_process() -> psutil.Process | None:
    """The mpirun or torchrun, or its agent on this host, that started this process. A script may stand between."""
    if RANK_MARKS.isdisjoint(os.environ):
        return None
    return next((parent for parent in psutil.Process().parents() if not is_rank(parent)), None)


def _limit(name: str) -> list[str]:
    """A limit that a container puts on this process, if there is one."""
    path = Path("/sys/fs/cgroup") / name
    return [word for word in path.read_text().split() if word != "max"] if path.exists() else []


def host_memory(launch: Launch) -> int:
    """The bytes of main memory that one rank may count on."""
    return min([psutil.virtual_memory().total, *map(int, _limit("memory.max"))]) // launch.local_size


def threads_per_core() -> int:
    return max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1))


def launcher_cpus(launch: Launch) -> set[int]:
    launcher = launcher_process()
    return os.sched_getaffinity(launcher.pid if launcher else os.getppid() if launch.launcher else 0)


def cpus_of_job(launch: Launch) -> set[int]:
    """Those that this host's ranks have between them."""
    return launcher_cpus(launch) | os.sched_getaffinity(0)


def cores(launch: Launch) -> int:
    """This rank's share of the host's cores."""
    mine = os.sched_getaffinity(0)
    cpus = min(len(mine), len(cpus_of_job(launch)) // launch.local_size) // threads_per_core()
    if len(quota := _limit("cpu.max")) == 2:
        cpus = min(cpus, int(quota[0]) // int(quota[1]) // launch.local_size)
    return max(1, cpus)
