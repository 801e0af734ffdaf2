"""What a model is scored on: pair sets, and labelled datasets as pair sets."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from facemill.datasets.align import Cropper
from facemill.datasets.cropping import Cropping
from facemill.datasets.holding import HOLDOUT_PAIRS
from facemill.datasets.holdout import choose_pairs
from facemill.datasets.origins import with_origins
from facemill.datasets.pairs import FOLDS, USUAL_SETS, Origin, PairSet, find_pairs, read_pairs
from facemill.datasets.people import Reader, class_titles, gather
from facemill.datasets.sources import check_usable, open_dataset
from facemill.errors import FacemillError, some
from facemill.terminal import printable

log = logging.getLogger(__name__)


def _images_of(path: Path, cropper: Cropper, person_depth: int | None) -> PairSet:
    """A dataset's distinct images, person by person, with no pairs yet."""
    dataset = open_dataset(path, person_depth)
    if not (cropper.align or cropper.resize):
        check_usable(dataset, cropper.size, False, "Pass --align if these are photos")
    cropping, people = Cropping(Reader([dataset]), cropper), gather([dataset], "apart")
    titles, origins = dict(zip(people, class_titles(dataset), strict=True)), dict[bytes, Origin]()
    for crop in cropping.crops(people, "reading", checksums=0):
        if crop.data in origins:
            cropping.leave_out(crop.picture, f"a copy of {origins[crop.data].path}")
        else:
            origins[crop.data] = Origin(titles[crop.person], cropping.reader.source_name(crop.picture))
    left_out = [": ".join(each) for each in cropping.left_out]
    if not origins:
        raise FacemillError(f"{path} has no usable image: {some(left_out, 3)}")
    if left_out:
        log.warning("%s: left out %d: %s", printable(path), len(left_out), printable(some(left_out, 3)))
    return PairSet(
        path, list(origins), np.zeros((0, 2), int), np.zeros(0, bool), list(origins.values()), is_dataset=True
    )


def _with_pairs(images: PairSet) -> PairSet:
    """Drawn as for a holdout."""
    sizes = list(Counter(origin.person for origin in images.origins).values())
    try:
        chosen, same = choose_pairs(sizes, HOLDOUT_PAIRS, np.random.default_rng(0))
    except FacemillError:
        raise FacemillError(f"{images.path} is too small to score: it needs {FOLDS} pairs of each kind") from None
    starts = np.cumsum([0, *sizes])
    pairs = np.array([starts[person] + image for person, image in chosen]).reshape(-1, 2)
    return replace(images, pairs=pairs, same=np.array(same))


def open_images(path: Path, cropper: Cropper, person_depth: int | None) -> PairSet:
    """A .bin set, or a dataset's images alone. The `cropper` is for a dataset."""
    return with_origins(read_pairs(path)) if path.suffix == ".bin" else _images_of(path, cropper, person_depth)


def find_target(target: str, folder: Path) -> Path:
    """A .bin set comes before a dataset of the same name."""
    if not (target.endswith(".bin") or (folder / f"{target}.bin").exists()):
        for path in (folder / target, Path(target).expanduser()):
            if path.exists():
                return path
    return find_pairs(target, folder)


def open_targets(
    targets: str | None,
    folder: Path,
    folds: int = FOLDS,
    cropper: Cropper | None = None,
    person_depth: int | None = None,
) -> list[PairSet]:
    """Those of --target, or else the usual ones that are in the folder. The `cropper` is for datasets."""
    if named := [name.strip() for name in (targets or "").split(",") if name.strip()]:
        paths = [find_target(name, folder) for name in named]
    else:
        present = [name for name in USUAL_SETS if (folder / f"{name}.bin").exists()]
        paths = [find_pairs(name, folder) for name in present or USUAL_SETS]
    opened = (open_images(path, cropper or Cropper(), person_depth) for path in dict.fromkeys(paths))
    sets = [_with_pairs(each) if each.is_dataset else each for each in opened]
    if len({pairs.title for pairs in sets}) < len(sets):
        raise FacemillError(f"two sets in --target {targets} have the same name; rename one")
    for pairs in sets:
        pairs.check_scorable(folds)
    return sets
