"""The launchers that people use, and what signals to them do."""

import os
import signal
import socket
import sys
import time

import psutil
import pytest
from support import ROOT, metrics, mpirun, run, started, steps, train_flags, train_line

LONG = {"max_update": 10**6, "val_targets": "none", "compile": "off"}
TORCHRUN = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def script(faces, folder, engine, **values):
    return [str(ROOT / "train.py"), *train_flags(faces, folder, engine, **values)]


def test_horovodrun_trains_and_saves_on_a_signal(faces, tmp_path, engine):
    folder = tmp_path / "run"
    line = ["facemill", "launch", "horovodrun", "-np", "2", sys.executable, *script(faces, folder, engine, **LONG)]
    with started(line, folder) as job:
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 0, job.output()
    assert "2 rank(s)" in job.output() and steps(folder) == [metrics(folder)[-1]["step"]]


def test_torch_distributed_launch(faces, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.launch", "--nproc-per-node", 2, "--master-port", port]
    assert "2 rank(s)" in run([*launcher, *script(faces, tmp_path, "torch", max_update=2)])
    assert steps(tmp_path) == [2]


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_under_facemill_launch_torchrun_gives_a_save_all_the_time_it_needs(faces, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")  # in place of a save that takes over 30 s
    folder = tmp_path / "run"
    line = ["facemill", "launch", *TORCHRUN, *script(faces, folder, "torch", callbacks="plugins:SlowStep", **LONG)]
    with started(line, folder) as job:
        job.send_signal(getattr(signal, name))
        assert job.wait(60) == 0, job.output()
    assert steps(folder) == [metrics(folder)[-1]["step"]]


def test_a_schedulers_sigterm_after_its_warning_does_not_cut_the_save_short(faces, tmp_path, monkeypatch):
    monkeypatch.setenv("COMMAND", "trap '' USR1; sleep 4")
    folder = tmp_path / "run"
    line = ["facemill", "launch", *train_line(faces, folder, "mxnet", callbacks="plugins:RunCommand", **LONG)]
    with started(line, folder) as job:
        job.send_signal(signal.SIGUSR1)
        time.sleep(2.5)
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 0, job.output()
    assert steps(folder) == [4]


@pytest.mark.parametrize(
    ("launcher", "engine", "name"),
    [("mpirun", "mxnet", "SIGKILL"), ("mpirun", "torch", "SIGKILL"), ("torchrun", "torch", "SIGUSR1")],
)
def test_no_rank_outlives_its_launcher(faces, tmp_path, launcher, engine, name):
    folder = tmp_path / "run"
    line = train_line(faces, folder, engine, **LONG)
    with started(line if launcher == "mpirun" else TORCHRUN + script(faces, folder, engine, **LONG), folder) as job:
        ranks = psutil.Process(job.pid).children()
        job.send_signal(getattr(signal, name))
        _, alive = psutil.wait_procs(ranks, timeout=30)
        assert len(ranks) == 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    if engine == "torch":  # Open MPI itself ends Horovod's ranks, and may not wait for a save
        assert steps(folder) == [metrics(folder)[-1]["step"]]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one core")
def test_a_rank_is_not_left_pinned_to_one_core_when_its_threads_are_set():
    program = (
        "import os; from facemill.engines.process import *; "
        "pinned = len(os.sched_getaffinity(0)); "
        "prepare_process(Launch.detect()); print(pinned, len(os.sched_getaffinity(0)))"
    )
    line = [word for word in mpirun(1) if word != "--oversubscribe"]
    line[line.index("none")] = "core"
    pinned, freed = map(int, run([*line, sys.executable, "-c", program]).split())
    assert pinned < freed == len(os.sched_getaffinity(0))


LEAVING = """
from pathlib import Path
from facemill import engines
def threads():
    return sum("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
world = engines.start("torch").world
world.barrier()
assert threads()
world.close()
assert not threads()
"""


def test_no_thread_of_gloo_is_left_to_abort_a_finished_job():
    run([*mpirun(2), sys.executable, "-c", LEAVING])
