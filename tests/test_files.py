"""Half-written files, locks and tables."""

import csv
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from facemill import FacemillError, files

WRITER = """
import sys
from pathlib import Path
from facemill import files
with files.atomic(Path(sys.argv[1])) as partial:
    partial.write_text("whole")
    print(flush=True)
    sys.stdin.read()
"""


def writer(path):
    """A process that is in the middle of writing `path`, until its input is closed."""
    process = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_a_write_sweeps_what_killed_commands_left_and_spares_the_living(tmp_path):
    with writer(tmp_path / "killed") as killed, writer(tmp_path / "alive") as alive:
        killed.kill()
        killed.wait()
        (tmp_path / f".bare.{killed.pid}.partial").mkdir()
        (tmp_path / f".bare.{alive.pid}.partial").touch()
        (tmp_path / ".download.partial").touch()
        files.write_text(tmp_path / "other", "text")
    assert (tmp_path / "alive").read_text() == "whole"
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"alive", "other", f".bare.{alive.pid}.partial", ".download.partial"}


def test_a_sweep_goes_by_the_lock_and_not_by_the_process_number(tmp_path):
    """On a shared disk, the number in a name may be that of a process on another host."""
    with writer(tmp_path / "a") as process:
        [partial] = tmp_path.iterdir()
        elsewhere = partial.rename(tmp_path / ".a.999999999-0123abcd.partial")
        files.sweep(tmp_path)
        assert (elsewhere / "a").read_text() == "whole"
        process.kill()
    elsewhere.rename(tmp_path / ".a.1-0123abcd.partial")
    files.sweep(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_failure_is_laid_to_the_right_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FacemillError, match=r"cannot write .*file/out"):
        files.write_text(tmp_path / "file/out", "text")
    with pytest.raises(FileNotFoundError, match="input"), files.atomic(tmp_path / "out"):
        (tmp_path / "input").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@given(st.lists(st.text("a\r\n\t\"'=- \u2028", max_size=6), min_size=1, max_size=4))
def test_any_text_stays_one_cell_of_a_table(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("table") / "a.tsv"
    files.write_table(path, [(number, name, "end") for number, name in enumerate(names)])
    with path.open(newline="") as file:
        found = list(csv.reader(file, delimiter="\t"))
    assert [(row[0], row[2:]) for row in found] == [(str(number), ["end"]) for number in range(len(names))]
    assert not any(row[1].lstrip().startswith(("=", "-")) for row in found)
    assert [row[1] for row in files.read_table(path)] == names
