"""Jobs on the same cores take turns. What that gains is in the benchmark."""

import fcntl
import os
import signal
import sys
import time

import pytest
from support import ROOT, arrays, assert_same, metrics, started, train_flags

from facemill.engines.launch import Launch, cores
from facemill.engines.turns import turns_for
from facemill.files import cache_folder

pytestmark = pytest.mark.skipif(cores(Launch()) < 2, reason="one thread waits for no other")


@pytest.fixture
def line(faces, tmp_path, engine, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def build(name, length):
        flags = train_flags(faces, tmp_path / name, engine, max_update=length, val_targets="none", compile="off")
        return [sys.executable, ROOT / "train.py", *flags]

    return build


def test_two_jobs_hand_the_cores_over_and_learn_what_they_would_alone(line, tmp_path):
    with started(line("alone", 150), tmp_path / "alone") as alone:
        assert alone.wait(60) == 0
    (turn,), holders = cache_folder().glob("cores-*.turn"), set()
    with (
        started(line("long", 10**6), tmp_path / "long") as long,
        started(line("beside", 150), tmp_path / "beside") as job,
    ):
        while job.poll() is None:
            holders.add(turn.read_text())
            time.sleep(0.01)
    assert job.returncode == 0 and holders - {""} == {str(long.pid), str(job.pid)}
    assert_same(arrays(tmp_path / "beside"), arrays(tmp_path / "alone"))


def test_a_suspended_job_does_not_hold_up_another(line, tmp_path):
    with started(line("first", 10**6), tmp_path / "first") as first:
        first.send_signal(signal.SIGSTOP)
        turns = turns_for(Launch(), cores(Launch()), longest_wait=10**6)
        with next(cache_folder().glob("cores-*.turn")).open() as held, pytest.raises(BlockingIOError):
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        turns.take()  # would never return if it waited for the lock
        turns.close()
    assert metrics(tmp_path / "first")


def test_a_job_with_few_of_the_cores_takes_no_turns(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert turns_for(Launch(), 4, 1) is None and turns_for(Launch(local_size=64), 1, 1) is None
