"""RFW's test set as it is distributed: for each group a list of pairs, a list of landmarks and a folder of photos."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facemill.datasets.holdout import join_folds
from facemill.datasets.lists import NUMBER, folded, join_path, read_rows
from facemill.datasets.pairs import Origin
from facemill.datasets.protocols import Pair, read_pair_list
from facemill.errors import FacemillError


class Rfw(NamedTuple):
    pairs: list[Pair]  # fold k joins the groups' k-th folds
    origins: dict[str, Origin]  # by path, as are the landmarks
    landmarks: dict[str, np.ndarray]


def pair_lists(folder: Path) -> list[Path]:
    """Those that have landmarks beside them."""
    found = (path for depth in range(4) for path in folder.glob("*/" * depth + "*_pairs.txt"))
    return sorted(path for path in found if _landmark_list(path).exists())


def _landmark_list(pairs: Path) -> Path:
    return pairs.with_name(pairs.name.removesuffix("pairs.txt") + "lmk.txt")


def _key(path: str) -> str:
    return folded(path.rpartition("/")[2])


def _landmarks(fields: list[str]) -> tuple[str, np.ndarray]:
    if len(fields) < 12 or not all(map(NUMBER.fullmatch, fields[-10:])):
        raise ValueError("expected a path, a label and ten numbers")
    return _key(join_path(fields[:-11])), np.array([float(field.replace(",", ".")) for field in fields[-10:]])


def _photos(listed: Path, group: str, root: Path) -> Path:
    folders = (path for depth in range(3) for path in root.glob("*/" * depth + "*") if path.name == group)
    photos = next((path for path in folders if next(path.glob("*/*_[0-9][0-9][0-9][0-9].*"), None)), None)
    if photos is None:
        raise FacemillError(f"{listed}: {root} has no folder {group} with its photos. See --images.")
    return photos


def read_rfw(folder: Path, images: Path | None) -> Rfw:
    """An ID that occurs in two groups is one person."""
    parts, origins, landmarks = [], {}, {}
    for listed in pair_lists(folder):
        group = listed.name.removesuffix("_pairs.txt")
        parts.append(read_pair_list(listed, _photos(listed, group, images or folder)))
        marks = dict(row for _, row in read_rows(_landmark_list(listed), _landmarks))
        for path in (path for pair in parts[-1] for path in pair[:2]):
            if _key(path) not in marks:
                raise FacemillError(f"{_landmark_list(listed)} has no landmarks for {path}. Is it cut off?")
            origins[path] = Origin(os.path.basename(os.path.dirname(path)), path, group)
            landmarks[path] = marks[_key(path)]
    return Rfw(join_folds(parts), origins, landmarks)
