"""Pair sets: InsightFace's `.bin` files."""

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facemill.datasets.images import BadImage, Size, decode, fit
from facemill.datasets.unpickling import load_images_and_flags
from facemill.errors import FacemillError
from facemill.files import atomic

FOLDS = 10
USUAL_SETS = ("lfw", "cfp_ff", "cfp_fp", "agedb_30", "holdout")


class Origin(NamedTuple):
    person: str  # or "" if it is not known
    path: str
    group: str = ""


@dataclass(frozen=True)
class PairSet:
    path: Path
    images: list[bytes]  # the distinct ones
    pairs: np.ndarray  # P x 2 indexes into `images`
    same: np.ndarray  # P flags
    origins: Sequence[Origin] = ()  # of the images, if they are known
    is_dataset: bool = False  # its pairs were drawn from a labelled dataset, and leave some images out

    @property
    def title(self) -> str:
        path = Path(os.path.abspath(self.path))
        if path.name == "train.rec":
            return path.parent.name
        return path.name if path.is_dir() else path.stem

    @property
    def names_people(self) -> bool:
        return bool(self.origins) and all(origin.person for origin in self.origins)

    def name(self, index: int) -> str:
        if self.origins:
            return self.origins[index].path
        pair, side = np.argwhere(self.pairs == index)[0] + 1
        return f"{self.path}, pair {pair}, image {side}"

    def decode(self, index: int, size: Size | None = None) -> np.ndarray:
        try:
            image = decode(self.images[index])
        except BadImage as error:
            raise FacemillError(f"{self.name(index)}: {error}") from None
        return fit(image, size, resize=True) if size else image

    def check_scorable(self, folds: int = FOLDS) -> None:
        for kind, present in (("matching", self.same.any()), ("non-matching", not self.same.all())):
            if not present:
                raise FacemillError(f"{self.path} has no {kind} pair, so no accuracy or threshold can come from it")
        if len(self.same) < folds:
            raise FacemillError(f"{self.path} has {len(self.same)} pairs, too few for {folds} folds")


def read_pairs(path: Path) -> PairSet:
    if path.exists() and not path.is_file():
        raise FacemillError(f"{path} is not a file")
    with path.open("rb") as file:
        try:
            images, flags = load_images_and_flags(file)
        except FacemillError as error:
            raise FacemillError(f"{path} is refused: {error}") from None
        except EOFError as error:
            raise FacemillError(f"{path} is truncated: {error}") from None
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise FacemillError(f"{path} is not a pair set, a pickle of (images, flags): {error}") from None
    if len(images) != 2 * len(flags) or not images:
        raise FacemillError(f"{path} has {len(images)} images for {len(flags)} flags; each pair needs two")
    if not np.isin(flags, (0, 1)).all():
        raise FacemillError(f"{path} has flags other than 0 and 1")
    distinct: dict[bytes, int] = {}
    indexes = [distinct.setdefault(image, len(distinct)) for image in images]
    return PairSet(path, list(distinct), np.array(indexes).reshape(-1, 2), flags == 1)


def write_pairs(path: Path, images: Sequence[bytes], same: Sequence[bool]) -> None:
    """`images` holds two for each flag. One that recurs as the same object is stored once."""
    with atomic(path) as partial, partial.open("wb") as file:
        pickle.dump((list(images), [bool(flag) for flag in same]), file, protocol=4)


def find_pairs(target: str, folder: Path) -> Path:
    """The file of a validation set that is named (`lfw`) or given by path (`sets/lfw.bin`)."""
    path = folder / (target if target.endswith(".bin") else f"{target}.bin")
    if target.endswith(".bin") and not path.exists():
        path = Path(target)
    if not path.is_file():
        present = ", ".join(sorted(each.stem for each in folder.glob("*.bin"))) or "none"
        raise FacemillError(f"the validation set {path} does not exist (sets in {folder}: {present}). See --data-dir.")
    return path
