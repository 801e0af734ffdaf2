"""`pack` with a source that goes away, with signals, and beside another pack."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import cli, write_people

from facemill import FacemillError
from facemill.datasets import packing
from facemill.datasets.sources import open_dataset

# The real command, which signals itself just before its Nth change to the names in the output folder.
SIGNALLED = """
import os, sys
from facemill.commands.main import main
number, countdown, folder = int(sys.argv.pop(1)), int(sys.argv.pop(1)), sys.argv[-1]
def watch(event, arguments):
    global countdown
    if event in ("os.rename", "os.remove") and os.path.dirname(arguments[event == "os.rename"]) == folder:
        countdown -= 1
        if not countdown:
            os.kill(os.getpid(), number)
sys.addaudithook(watch)
main()
"""
# The real command, which waits for its input to close when it has written the records.
PAUSED = """
import sys
from facemill.commands.main import main
def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("contact_sheet.jpg"):
        print(flush=True)
        sys.stdin.read()
sys.addaudithook(watch)
main()
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.fixture
def people(tmp_path):
    return write_people(tmp_path / "people", list("abcdefgh"), 4)


def paused(source, output):
    line = [sys.executable, "-c", PAUSED, "pack", source, "-o", output]
    process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


@pytest.mark.parametrize("kind", ["folder", "list", "rec"])
def test_a_source_that_goes_away_replaces_nothing(people, tmp_path, monkeypatch, kind):
    (people / "a.lst").write_text("".join(f"{path} {ord(path.parent.name)}\n" for path in people.glob("*/*")))
    cli("pack", people, output=tmp_path / "rec")
    source = {"folder": people, "list": people / "a.lst", "rec": tmp_path / "rec"}[kind]
    cli("pack", source, output=tmp_path / "out")
    before, write_set = contents(tmp_path / "out"), packing.write_set

    def lose_the_end_and_write(*arguments):
        shutil.rmtree(people / "h")
        os.truncate(tmp_path / "rec/train.rec", (tmp_path / "rec/train.rec").stat().st_size - 5000)
        return write_set(*arguments)

    monkeypatch.setattr(packing, "write_set", lose_the_end_and_write)
    with pytest.raises(FacemillError, match="went away or changed while it was being packed"):
        cli("pack", source, output=tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == before and not any(tmp_path.rglob(".*"))


def test_a_source_that_half_went_away_earlier_replaces_nothing(people, tmp_path):
    (people / "a.lst").write_text("".join(f"{path} {ord(path.parent.name)}\n" for path in people.glob("*/*")))
    cli("pack", people / "a.lst", output=tmp_path / "out")
    for name in "efgh":
        shutil.rmtree(people / name)
    with pytest.raises(FacemillError, match=r"16 pictures are unusable.*replace the 32 images .* with 16"):
        cli("pack", people / "a.lst", output=tmp_path / "out", overwrite=True)
    assert len(open_dataset(tmp_path / "out")) == 32


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_at_any_point_of_the_swap_leaves_a_whole_set(people, tmp_path, number):
    fewer = write_people(tmp_path / "fewer", list("uvwxyz"), 4, first=20)
    cli("pack", fewer, output=tmp_path / "old")
    cli("pack", people, output=tmp_path / "new", holdout=3)
    whole = [contents(tmp_path / "old"), contents(tmp_path / "new")]
    for countdown in itertools.count(1, 1 if number == signal.SIGKILL else 4):
        out = shutil.copytree(tmp_path / "old", tmp_path / f"out-{countdown}")
        line = [sys.executable, "-c", SIGNALLED, int(number), countdown, "pack", people, "--holdout=3", "--overwrite"]
        result = subprocess.run(list(map(str, ["env", "--default-signal", *line, "-o", out])), capture_output=True)
        assert (out / "train.rec").read_bytes() in [each["train.rec"] for each in whole]
        if number == signal.SIGKILL:
            open_dataset(out)
        assert contents(out) in whole
        if result.returncode == 0:
            break
    assert countdown > 8 and contents(out) == whole[1]


@pytest.mark.parametrize("exists", [True, False])
def test_of_two_packs_into_one_folder_the_second_is_refused(people, tmp_path, exists):
    if exists:
        (tmp_path / "out").mkdir()
    others = write_people(tmp_path / "others", list("xy"))
    with paused(people, tmp_path / "out") as first:
        with pytest.raises(FacemillError, match="another pack is writing"):
            cli("pack", others, output=tmp_path / "out")
        first.communicate()
    assert first.returncode == 0 and len(open_dataset(tmp_path / "out")) == 32


@pytest.mark.parametrize("exists", [True, False])
def test_the_next_pack_sweeps_what_a_killed_one_left(people, tmp_path, exists):
    if exists:
        (tmp_path / "out").mkdir()
    with paused(people, tmp_path / "out") as killed:
        killed.kill()
    assert any(tmp_path.rglob("*.partial")) and not (tmp_path / "out/train.rec").exists()
    cli("pack", people, output=tmp_path / "out")
    assert not any(tmp_path.rglob(".*"))
