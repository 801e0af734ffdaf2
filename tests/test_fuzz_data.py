"""Mutated files for every dataset parser. Each must be read or refused with a message, in bounded memory.

python tests/test_fuzz_data.py SECONDS SEED [TARGET...]    # a longer run than the test's
"""

import contextlib
import faulthandler
import io
import itertools
import logging
import os
import pickle
import random
import resource
import struct
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pillow_heif
import psutil
import pytest
from PIL import Image
from support import run

from facemill import FacemillError, files
from facemill.datasets import recordio, sets
from facemill.datasets.boxes import check_boxes
from facemill.datasets.images import BadImage, decode
from facemill.datasets.names import Listed, held_out_among, stable_names, write_people
from facemill.datasets.pairs import read_pairs
from facemill.datasets.protocols import read_cfp, read_pair_list
from facemill.datasets.sources import open_dataset
from facemill.datasets.synthetic import draw_face

ROUNDS = 300  # of each target in the test
MEMORY = 256 << 20  # bytes, on top of what the imports take
WORDS = [
    *(struct.pack("<I", number) for number in (0, 1, 2**27, 2**29 - 1, 2**31 - 1, 2**32 - 1, recordio.MAGIC)),
    *(struct.pack("<f", number) for number in (-1, 0.5, 2**24, 1e30, float("inf"), float("nan"))),
    *(bytes([byte]) for byte in b"\n\r\t ,;|\"'#/\\-.()]tejrqhR\x85\x8e\x94\x95\x96"),
    *(text.encode() for text in ("9" * 19, "9" * 5000, "1e999", "-1", "²", "٣", "\u2028", "\ufeff", "C:/", "../")),
    *(text.encode() for text in (".jpg", "x,y,w,h", "label", "true", "\n10 300\n", str(2**63 - 1), "a/" * 3000)),
]


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 4))):
        start = chance.randrange(len(data) + 1)
        end, word = start + chance.choice((1, 2, 4, 8, 40)), chance.choice(WORDS)
        match chance.randrange(7):
            case 0:
                data[start : start + 1] = chance.randbytes(1)
            case 1:
                data[start:start] = word
            case 2:
                data[start : start + len(word)] = word
            case 3:
                start -= start % 4
                data[start : start + len(word)] = word
            case 4:
                del data[start:end]
            case 5:
                data[start:start] = data[start:end] * chance.choice((1, 3, 500))
            case 6:
                del data[start:]
    return bytes(data)


def use(path):
    dataset = open_dataset(path)
    assert 0 <= dataset.labels.min() <= dataset.labels.max() == len(dataset.classes) - 1
    assert dataset.fingerprint and len(stable_names(dataset)) <= len(dataset.classes)
    for index in range(min(len(dataset), 12)):
        assert dataset.name(index) and len(dataset.marks(index)) in (0, 4, 10)
        with contextlib.suppress(BadImage):
            dataset.read(index)
    if isinstance(dataset, sets.FileSet):
        check_boxes(path, *dataset.boxes, dataset.name)
    return dataset


def small_set(folder):
    recordio.write_set(folder, [(b"four" + recordio.MAGIC_BYTES * (i % 2), i // 2) for i in range(6)], (112, 112))


def as_they_are(*paths):
    return [(path, path.read_bytes()) for path in paths]


# A target sets up a folder. It returns the files to mutate, each with a sound content, and what reads them.


def records(folder):
    small_set(folder)
    return as_they_are(folder / "train.rec"), lambda: use(folder)


def records_alone(folder):
    small_set(folder)
    (folder / "train.idx").unlink()
    whole = (folder / "train.rec").read_bytes()
    headless = whole[40:-120]
    (folder / "train.rec").write_bytes(headless)
    seeds = [(folder / "train.rec", whole), *as_they_are(folder / "train.rec", folder / "property")]
    return seeds, lambda: use(folder)


def index(folder):
    small_set(folder)
    return as_they_are(folder / "train.idx"), lambda: use(folder)


def lists(folder):
    texts = [
        "1\ta/0.jpg\t0\n0\tb/0.jpg\t7\t1\t2\t30\t40" + "\t5.5" * 10,
        'Faces\npath,label,x,y,w,h\n"a/0.jpg",0,1,2,30,40\nC:\\x\\b\\0.jpg,1,5,5,20,20\n',
        "0;3,0;a/0.jpg\n1;4,0;b/0.jpg\n",
        "# MagFace\na/0.jpg 0 1 0\nb c/0.jpg 0 2 0\n",
    ]
    return [(folder / "a.lst", text.encode()) for text in texts], lambda: use(folder / "a.lst")


def two_images(folder):
    (folder / "a").mkdir()
    for name in ("a/a_0001.jpg", "a/a_0002.jpg"):
        (folder / name).touch()


def pair_lists(folder):
    two_images(folder)
    first, second = "a/a_0001.jpg", "a/a_0002.jpg"
    texts = [
        "1\t1\na\t1\t2\na\t1\ta\t2\n",
        f"a,b,same\n{first},{second},TRUE\n{second},{first},0\n",
        f"2\n1 {first} {second}\n0 {second} {first}\n",
        f"{first} 1\n{second} 1\n{second} 0\n{first} 0\n",
    ]
    return [(folder / "a.txt", text.encode()) for text in texts], lambda: read_pair_list(folder / "a.txt", folder)


def cfp(folder):
    two_images(folder)
    (folder / "Split/FP/01").mkdir(parents=True)
    texts = dict.fromkeys(("Pair_list_F.txt", "Pair_list_P.txt"), "1 ../a/a_0001.jpg\n2 ../a/a_0002.jpg\n")
    texts |= dict.fromkeys(("Split/FP/01/same.txt", "Split/FP/01/diff.txt"), "1,2\n2,1\n")
    for name, text in texts.items():
        (folder / name).write_text(text)
    return as_they_are(*(folder / name for name in texts)), lambda: read_cfp(folder, "FP", folder)


def pair_sets(folder):
    def read():
        pairs = read_pairs(folder / "a.bin")
        assert pairs.pairs.shape == (len(pairs.same), 2) and all(type(image) is bytes for image in pairs.images)

    array = np.frombuffer(b"image", np.uint8).copy()
    contents = [([b"a", bytearray(b"b")] * 2, [True, 0]), ([array] * 2, np.ones(1, bool)), ([b"a"] * 2, [np.int64(1)])]
    return [(folder / "a.bin", pickle.dumps(each, protocol)) for each in contents for protocol in range(6)], read


def cache(folder):
    def read():
        dataset = open_dataset(folder)
        assert dataset.labels.tolist() == [0, 0, 1, 1, 2, 2] and dataset.read(4) == b"four"

    small_set(folder)
    sets.CACHED_FROM = 0
    read()
    return as_they_are(*sorted(files.cache_folder().glob("*/*"))), read


def tables(folder):
    def read():
        use(folder)
        held_out_among(folder / "labels.bin", ["ann"])

    small_set(folder)
    write_people(folder / "labels.tsv", [Listed(name, 2, "a.lst", name, ("00ff",)) for name in ("ann", "=1", 'a\r"')])
    return [
        *as_they_are(folder / "labels.tsv"),
        (folder / "labels.tsv", b"label\tname\timages\tsource\n0\t7\t2\ta"),
    ], read


def images(folder):
    def read():
        image = decode((folder / "image").read_bytes())
        assert image.dtype == np.uint8 and image.shape[2] == 3

    pillow_heif.register_heif_opener()
    seeds = []
    for kind in ("TIFF", "AVIF", "HEIF"):
        Image.fromarray(draw_face(0, 0)[:8, :8]).save(data := io.BytesIO(), kind)
        seeds.append((folder / "image", data.getvalue()))
    return seeds, read


PARSERS = [records, records_alone, index, lists, pair_lists, cfp, pair_sets, cache, tables]


def fuzz(target, seed, rounds):
    """Returns how many files were read, and how many refused."""
    chance, outcomes, cached_from = random.Random(seed), [0, 0], sets.CACHED_FROM
    with tempfile.TemporaryDirectory() as place:
        os.environ["XDG_CACHE_HOME"] = f"{place}/cache"
        seeds, read = target(Path(place))
        for path, sound in seeds:
            path.write_bytes(sound)
            read()
        for _ in rounds:
            path, sound = chance.choice(seeds)
            path.write_bytes(data := mutated(sound, chance))
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                read()
                outcomes[0] += 1
            except FacemillError as error:
                hidden = isinstance(error.__context__, MemoryError) and target is not images
                assert not hidden and target is not cache, (error, data[:2000])
                outcomes[1] += 1
            except Exception as error:
                error.add_note(f"{target.__name__}, {path.name}: {data[:2000]!r}")
                raise
            path.write_bytes(sound)
    faulthandler.cancel_dump_traceback_later()
    sets.CACHED_FROM = cached_from
    return outcomes


def cap_memory():
    limit = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def test_mutated_files_are_read_or_refused():
    lines = [line.split() for line in run([sys.executable, __file__]).splitlines()]
    assert [line[0] for line in lines] == [target.__name__ for target in PARSERS]
    assert all(int(line[1]) and (int(line[3]) or line[0] == "cache") for line in lines), lines


COSTLY_PICKLES = {
    "a large memo index": b"\x80\x02Nr\x00\x00\x00\x08.",
    "a large length": b"\x80\x05\x96" + struct.pack("<Q", 2**31) + b".",
    "a large frame": b"\x80\x04\x95" + struct.pack("<Q", 2**31) + b"N.",
    "a length across a frame's end": b"\x80\x05\x95" + struct.pack("<Q", 200_008) + b"N0" * 100_000
    + b"\x96" + bytes(8) + b"G\x00\x40" + bytes(6) + b".",
    "a deep key": b"\x80\x02}N" + b"\x85" * 10**6 + b"Ns.",
    "one string made bytes many times": b"\x80\x02c_codecs\nencode\nq\x00X" + struct.pack("<I", 10**6) + bytes(10**6)
    + b"N\x86q\x01(" + b"h\x00h\x01R" * 1001 + b"l]\x86.",
}  # fmt: skip


@pytest.mark.parametrize("kind", COSTLY_PICKLES)
def test_a_small_pair_set_is_refused_in_little_memory(tmp_path, kind):
    (tmp_path / "a.bin").write_bytes(COSTLY_PICKLES[kind])
    script = """
import pathlib, sys, tracemalloc
from facemill import FacemillError
from facemill.datasets.pairs import read_pairs
tracemalloc.start()
try:
    read_pairs(pathlib.Path(sys.argv[1]))
except FacemillError:
    print(tracemalloc.get_traced_memory()[1])
"""
    assert int(run([sys.executable, "-c", script, tmp_path / "a.bin"])) < 20 << 20


def for_seconds(seconds):
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())


if __name__ == "__main__":
    seconds, seed, *chosen = sys.argv[1:] or (0, 0)
    logging.disable()
    warnings.simplefilter("error", RuntimeWarning)
    if "images" in chosen:  # the codecs are not ours. They start threads, and may use what the pixel limit allows.
        MEMORY *= 16
    cap_memory()
    for target in [globals()[name] for name in chosen] or PARSERS:
        read, refused = fuzz(target, int(seed), for_seconds(float(seconds)) if seconds else range(ROUNDS))
        print(target.__name__, read, "read,", refused, "refused", flush=True)
