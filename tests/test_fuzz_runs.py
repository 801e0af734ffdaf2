"""Damaged config files and run folders give a message or are mended, and never a traceback.

python tests/test_fuzz_runs.py SECONDS      fuzzes each file for that long, under a memory cap
"""

import contextlib
import itertools
import random
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import TESTS, cli, train

from facemill import FacemillError
from facemill.settings import resolve

PIECES = [
    b"[" * 3000,
    b'{"a":' * 3000,
    b"9" * 5000,
    b"null",
    b"[]",
    b"{}",
    b"-1",
    b"1e999",
    b"nan",
    b'"x"',
    b"\xff",
    b"\0",
]
FILES = ["run/config.json", "run/people.json", "run/metrics.jsonl", "run/0_hist.log", "run/checkpoints/*/manifest.json"]
FILES += ["run/log_tensorboard/*", "run.toml"]


def damaged(data, chance):
    """With a stretch, or the value after a colon or an equals sign, replaced."""
    start = chance.randrange(len(data))
    end = start + chance.choice([0, 1, 8, len(data)])
    if values := [place + 1 for place, byte in enumerate(data) if byte in b":=" and chance.random() < 0.7]:
        start = chance.choice([start, chance.choice(values)])
        end = min(place for place in (data.find(b",", start), data.find(b"\n", start), len(data)) if place >= 0)
    return data[:start] + chance.choice([*PIECES, chance.randbytes(4), b""]) + data[max(start, end) :]


def sound_run(root):
    fixture = shutil.copytree(TESTS / "fixtures/format-1", root / "sound")
    train(fixture / "people", fixture / "run", "mxnet", config=fixture / "run.toml", max_update=5, keep_last=1)
    return fixture


def try_one(sound, name, chance):
    copy = shutil.copytree(sound, sound.with_name("copy"))
    try:
        path = next(copy.glob(name))
        path.write_bytes(damaged(path.read_bytes(), chance))
        with contextlib.suppress(FacemillError):
            if name == "run.toml":
                resolve({}, path)
                return
            cli("inspect", copy / "run")
        with contextlib.suppress(FacemillError):
            train(copy / "people", copy / "run", "mxnet", config=copy / "run.toml", max_update=6)
    finally:
        shutil.rmtree(copy)


@pytest.mark.parametrize("name", FILES)
def test_damage_gives_no_traceback(tmp_path, name):
    sound, chance = sound_run(tmp_path), random.Random(0)
    for _ in range(12):
        try_one(sound, name, chance)


@pytest.mark.parametrize("name", ["run/config.json", "run/people.json", "run/checkpoints/*/manifest.json"])
def test_deep_nesting_names_the_file(tmp_path, name):
    sound = sound_run(tmp_path)
    (path := next(sound.glob(name))).write_text("[" * 100_000)
    with pytest.raises(FacemillError, match=rf"{path.name} is (missing or )?damaged"):
        train(sound / "people", sound / "run", "mxnet", config=sound / "run.toml")


if __name__ == "__main__":
    import conftest  # noqa: F401  the tests' environment

    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    with tempfile.TemporaryDirectory() as root:
        sound = sound_run(Path(root))
        for name in FILES:
            deadline = time.monotonic() + float(sys.argv[1])
            for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):  # noqa: B023
                try_one(sound, name, random.Random(seed))
            print(f"{name}: {seed + 1} tries")
