"""Strike a run with faults at random moments, restart it each time, and check that nothing is lost.

    python tests/soak.py --engine mxnet --faults 200

The full disk is a small tmpfs, so it is among the faults only for root.
"""

import contextlib
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import click
import psutil
from support import TESTS, arrays, assert_same, checkpoints, metrics, started, steps, train, train_line, write_people

from facemill.datasets.synthetic import write_faces
from facemill.training import store

SAVE_EVERY = 4
# The schedule does not depend on the run's length, which is known only after the last fault.
OPTIONS = {"save_every": SAVE_EVERY, "verify_every": 14, "sample_ratio": 0.5, "augment_photometric": 0.5}
OPTIONS |= {"lr_steps": 20, "warmup": 5, "margin_ramp": 30, "compile": "off"}


@dataclass
class Faults:
    """Each method strikes a running job, waits for its end, and says whether the job had the chance to save."""

    people: Path
    folder: Path
    chance: random.Random

    def kill_a_rank(self, job):
        self.chance.choice(job.ranks).kill()
        assert job.wait(60) != 0
        return False

    def kill_inside_a_save(self, job):
        writer, deadline = job.ranks[0], time.monotonic() + 60
        while True:
            writer.suspend()
            time.sleep(0.01)
            if any(self.folder.glob("checkpoints/.step-*")):
                break
            assert time.monotonic() < deadline
            writer.resume()
            time.sleep(self.chance.uniform(0, 0.01))
        writer.kill()
        assert job.wait(60) != 0
        return False

    def kill_mpirun(self, job):
        job.ranks[0].parent().kill()
        job.wait(60)
        return False

    def signal_a_rank(self, job):
        rank = self.chance.choice(job.ranks)
        rank.send_signal(self.chance.choice([signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]))
        assert job.wait(60) == 0, job.output()
        return True

    def signal_the_launcher_twice(self, job):
        for _ in range(2):
            job.send_signal(self.chance.choice([signal.SIGHUP, signal.SIGINT, signal.SIGTERM]))
            time.sleep(self.chance.uniform(0, 0.3))
        job.wait(60)  # the second may reach a rank that has saved and is on its way out
        return True

    def move_the_data(self, job):
        away = self.people.rename(self.people.with_name("away"))
        assert job.wait(60) != 0 and "was moved" in job.output(), job.output()
        away.rename(self.people)
        return True

    def lose_the_data_for_a_moment(self, job):
        away = self.people.rename(self.people.with_name("away"))
        time.sleep(self.chance.uniform(0, 0.05))
        away.rename(self.people)
        time.sleep(0.3)
        (self.folder / "STOP").touch()
        job.wait(60)
        (self.folder / "STOP").unlink(missing_ok=True)
        return True

    def fill_the_disk(self, job):
        ballast, spare = self.folder.with_name("ballast"), self.chance.choice([0, self.chance.randrange(1_500_000)])
        with ballast.open("wb", buffering=0) as file:
            while job.poll() is None:  # it also takes the space that pruning frees
                with contextlib.suppress(OSError):
                    while psutil.disk_usage(self.folder).free > spare:
                        file.write(bytes(1 << 16))
                time.sleep(0.01)
        assert job.returncode != 0 and "No space left" in job.output() and "Traceback" not in job.output(), job.output()
        ballast.unlink()
        return False


KINDS = [name for name in vars(Faults) if not name.startswith("_")]


@contextlib.contextmanager
def small_disk(path):
    """Yields whether `path` could be made a file system of its own."""
    path.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", path]).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", path], check=True)


def wait_for(processes):
    deadline = time.monotonic() + 30
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "a rank outlives its job"
                time.sleep(0.05)


def kill_during_the_start(line, chance):
    job = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=TESTS)
    time.sleep(chance.uniform(0.5, 3))
    family = psutil.Process(job.pid).children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.kill()
    job.wait()
    wait_for(family)


def strike(kind, faults, line):
    """One job and its fault. Returns the steps that were lost."""
    folder, newest = faults.folder, max(steps(faults.folder), default=0)
    with started(line, folder.parent.parent / "job", newest + 2) as job:
        time.sleep(faults.chance.uniform(0, 0.3))
        could_save = getattr(faults, kind)(job)
        wait_for(job.ranks)
    output = job.output()
    assert re.findall(r"from step (\d+)", output) == [str(newest)] * bool(newest), output
    assert "damaged" not in output and "left out" not in output, output
    for path in checkpoints(folder):
        store.verify(path)
    lost = int(re.findall(r"Iter:(\d+)", output)[-1]) - max(steps(folder), default=0)
    assert lost <= (0 if could_save else 2 * SAVE_EVERY), output  # one interval, and the one whose save was under way
    return max(0, lost)


def soak(root, engine, count, seed):
    """Returns how often each kind of fault struck, and the most steps that one lost."""
    chance, struck, most_lost = random.Random(seed), Counter(), 0
    people = write_people(root / "people", [f"person{number}" for number in range(23)], 6)
    write_faces(root / "sets", people=23, images=1, held_out=8, pairs=40)
    options = OPTIONS | {"data_dir": root / "sets"}
    with small_disk(root / "disk") as mounted:
        folder = root / "disk/run"
        line = ["env", "--default-signal", "facemill", "launch"]
        line += train_line(people, folder, engine, max_update=10**6, **options)
        kinds = [kind for kind in KINDS if mounted or kind != "fill_the_disk"]
        for kind in chance.sample(kinds * -(-count // len(kinds)), count):
            if chance.random() < 0.1:
                kill_during_the_start(line, chance)
                struck["kill_during_the_start"] += 1
            most_lost = max(most_lost, strike(kind, Faults(people, folder, chance), line))
            struck[kind] += 1
        last = max(steps(folder), default=0) + 2 * SAVE_EVERY + 1
        for each in (folder, root / "whole"):
            train(people, each, engine, 2, max_update=last, **options)
        assert_same(arrays(folder), arrays(root / "whole"))
        for name in ("model", "model_average", "model_best"):
            assert (folder / f"{name}-0000.params").read_bytes() == (root / f"whole/{name}-0000.params").read_bytes()
        ours, theirs = ([(row["step"], row["loss"]) for row in metrics(each)] for each in (folder, root / "whole"))
        assert ours == theirs and len(ours) == last and not any(folder.rglob("*.partial"))
    return struck, most_lost


@click.command(help=__doc__)
@click.option("--engine", default="mxnet")
@click.option("--faults", default=200)
@click.option("--seed", default=0)
def main(engine, faults, seed):
    import conftest  # noqa: F401  the tests' environment

    with tempfile.TemporaryDirectory() as root:
        struck, most_lost = soak(Path(root), engine, faults, seed)
    click.echo(f"Bit for bit the uninterrupted run, after {dict(struck)}. No fault lost over {most_lost} steps.")


if __name__ == "__main__":
    main()
