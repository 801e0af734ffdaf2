"""Inputs of any size for the benchmarks, made from drawn faces."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from facemill.datasets import recordio
from facemill.datasets.images import encode
from facemill.datasets.pairs import write_pairs
from facemill.datasets.synthetic import draw_face
from facemill.default import NETWORKS
from facemill.evaluation.embedding import unit
from facemill.networks import backbones
from facemill.networks.checkpoint import save_model


@cache
def jpegs() -> list[bytes]:
    """About 5 kB each, like InsightFace's crops."""
    return [encode(draw_face(person, 0), 80) for person in range(200)]


@cache
def packed(root: Path, classes: int) -> Path:
    (folder := root / f"packed{classes}").mkdir()
    recordio.write_set(folder, ((jpegs()[index % 200], index // 2) for index in range(2 * classes)), (112, 112))
    return folder


@cache
def photos(root: Path, count: int) -> Path:
    """A folder of 50 images for each person. They are hard links, so a million need little disk."""
    folder = root / f"photos{count}"
    for index in range(count):
        path = folder / str(index // 50) / f"{index % 50}.jpg"
        if index % 50 == 0:
            path.parent.mkdir(parents=True)
        first = index % 200
        path.write_bytes(jpegs()[index]) if index < 200 else os.link(folder / f"{first // 50}/{first % 50}.jpg", path)
    return folder


@cache
def pairs(root: Path, count: int) -> Path:
    """With LFW's share of distinct images: 7,701 in 6,000 pairs."""
    distinct = [jpegs()[index % 200] + b"%d" % index for index in range(count * 7701 // 6000)]
    path = root / f"pairs{count}.bin"
    write_pairs(path, [distinct[index % len(distinct)] for index in range(2 * count)], np.arange(count) % 2 == 0)
    return path


@cache
def model(root: Path, network: str, size: int = 0) -> str:
    prefix = root / f"{network}{size or ''}"
    save_model(prefix, backbones.initialise(backbones.build(network, size or NETWORKS[network]), 0))
    return f"{prefix},0"


def embeddings(people: np.ndarray) -> np.ndarray:
    """Of 512 numbers, with a cosine of about 0.5 between two of one person."""
    distinct, places = np.unique(people, return_inverse=True)
    centres = np.stack([np.random.default_rng(person).standard_normal(512, np.float32) for person in distinct])
    noise = np.random.default_rng([*people[:1], len(people), 1]).standard_normal((len(people), 512), np.float32)
    return unit(centres[places] + noise)


def noisy_list(root: Path, count: int) -> Path:
    """Image n is of person n // 10, and has a random label one time in twenty."""
    folder, random = photos(root, 200), np.random.default_rng(0)
    labels = np.where(random.random(count) < 0.05, random.integers(count // 10, size=count), np.arange(count) // 10)
    lines = (f"{index % 4}/{index % 50}.jpg {label}\n" for index, label in enumerate(labels))
    (path := folder / f"noisy{count}.lst").write_text("".join(lines))
    return path


def many_records(root: Path, count: int) -> Path:
    """A set whose images are 4 bytes each: enough to time its index."""
    (folder := root / "records").mkdir()
    records = np.tile(np.frombuffer(recordio.frame(recordio.pack(0, 0, b"abcd")), "<u4"), (count, 1))
    records[:, 3] = (np.arange(count) // 47).astype("<f4").view("<u4")
    records.tofile(folder / "train.rec")
    with (folder / "train.idx").open("w") as file:
        file.writelines(f"{key}\t{key * 36}\n" for key in range(count))
    return folder


def ijb_c(root: Path) -> Path:
    """Protocol files of IJB-C's size: 470,000 images, 23,000 templates, 15.7 million pairs."""
    (folder := root / "ijb").mkdir()
    (folder / "ijbc_name_5pts_score.txt").write_text("".join(f"{i}.jpg{' 51.25' * 10} 0.9\n" for i in range(470_000)))
    (folder / "ijbc_face_tid_mid.txt").write_text(
        "".join(f"{i}.jpg {i % 23_000} {i // 90_000}\n" for i in range(470_000))
    )
    with (folder / "ijbc_template_pair_label.txt").open("w") as file:
        for first in range(3500):
            seconds = np.random.default_rng(first).integers(3500, 23_000, 4486).tolist()
            file.writelines(f"{first} {second} {int(place < 6)}\n" for place, second in enumerate(seconds))
    return folder
