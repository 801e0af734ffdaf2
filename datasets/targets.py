"""What a model is scored on: pair sets, and labelled datasets as pair sets."""

import logging
from pathlib import Path

import numpy as np

from facemill.datasets.align import Cropper
from facemill.datasets.cropping import Cropping
from facemill.datasets.holding import HOLDOUT_PAIRS
from facemill.datasets.holdout import choose_pairs
from facemill.datasets.origins import with_origins
from facemill.datasets.pairs import FOLDS, USUAL_SETS, Origin, PairSet, find_pairs, read_pairs
from facemill.datasets.people import Person, Reader, gather
from facemill.datasets.sources import check_usable, open_dataset
from facemill.errors import FacemillError, some
from facemill.terminal import printable

log = logging.getLogger(__name__)


def _as_pair_set(path: Path, cropper: Cropper, person_depth: int | None) -> PairSet:
    """All its distinct images, with pairs drawn as for a holdout."""
    dataset = open_dataset(path, person_depth)
    if not (cropper.align or cropper.resize):
        check_usable(dataset, cropper.size, False, "Pass --align if these are photos")
    cropping = Cropping(Reader([dataset]), cropper)
    origins: dict[bytes, Origin] = {}
    counts: dict[Person, int] = {}
    for crop in cropping.crops(gather([dataset], "apart"), "reading", checksums=0):
        if crop.data in origins:
            cropping.leave_out(crop.picture, f"a copy of {origins[crop.data].path}")
        else:
            origins[crop.data] = Origin(crop.person.name, cropping.reader.source_name(crop.picture))
            counts[crop.person] = counts.get(crop.person, 0) + 1
    if left_out := [": ".join(each) for each in cropping.left_out]:
        log.warning("%s: left out %d: %s", printable(path), len(left_out), printable(some(left_out, 3)))
    sizes = list(counts.values())
    try:
        chosen, same = choose_pairs(sizes, HOLDOUT_PAIRS, np.random.default_rng(0))
    except FacemillError:
        raise FacemillError(f"{path} is too small to score: it needs {FOLDS} pairs of each kind") from None
    starts = np.cumsum([0, *sizes])
    pairs = np.array([starts[person] + image for person, image in chosen]).reshape(-1, 2)
    return PairSet(path, list(origins), pairs, np.array(same), list(origins.values()), is_dataset=True)


def _find(target: str, folder: Path) -> Path:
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
        paths = [_find(name, folder) for name in named]
    else:
        present = [name for name in USUAL_SETS if (folder / f"{name}.bin").exists()]
        paths = [find_pairs(name, folder) for name in present or USUAL_SETS]
    sets = [
        with_origins(read_pairs(path))
        if path.suffix == ".bin"
        else _as_pair_set(path, cropper or Cropper(), person_depth)
        for path in dict.fromkeys(paths)
    ]
    if len({pairs.title for pairs in sets}) < len(sets):
        raise FacemillError(f"two sets in --target {targets} have the same name; rename one")
    for pairs in sets:
        pairs.check_scorable(folds)
    return sets
