"""What makes a run this run. A folder never goes on with another."""

import logging
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from facemill.datasets.sets import Dataset
from facemill.datasets.spot_checks import Spot, missing_spots
from facemill.default import Settings
from facemill.errors import FacemillError, some
from facemill.networks.base import Model, Network
from facemill.settings import without_place
from facemill.training.pretrained import find_pretrained
from facemill.training.state import Saved
from facemill.training.store import Classes

log = logging.getLogger(__name__)
DATASET, CLASS_COUNT, PRETRAINED = "the dataset", "the class count", "--pretrained"
CHANGED_SHARE = 0.1  # of the spot checks: a few images may be swapped or deleted by hand
Identity = dict[str, Any]


def _listing(dataset: Dataset) -> str:
    return f"{len(dataset)} images (fingerprint {dataset.fingerprint})"


def fingerprint(stored: Identity) -> str:
    return stored[DATASET].removesuffix(")").rpartition(" ")[2]


def has_same_listing(dataset: Dataset, stored: Identity) -> bool:
    return stored[DATASET] == _listing(dataset)


def identity(settings: Settings, dataset: Dataset) -> Identity:
    return {
        DATASET: _listing(dataset),
        CLASS_COUNT: len(dataset.classes),
        "--network": None if settings.pretrained else without_place(str(settings.network)),
        "--embedding-size": None if settings.pretrained else settings.embedding_size,
        "--dropout": settings.dropout,
        PRETRAINED: settings.pretrained,
        "--input-mean": settings.input_mean and list(settings.input_mean),
        "--input-std": settings.input_std and list(settings.input_std),
        "--bgr": settings.bgr,
        "--drop-path": settings.drop_path,
        "--image-size": None if settings.pretrained else settings.image_size and list(settings.image_size),
        "--loss": without_place(settings.loss),
        "--sub-centres": settings.sub_centres,
        "--optimizer": without_place(settings.optimizer),
        "--seed": settings.seed,
    }


def weights_checksum(model: Model[Network]) -> int:
    checksum = 0
    for values in model.weights.values():
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    return checksum


def _checksum_of(spec: str, settings: Settings) -> int | None:
    try:
        return weights_checksum(find_pretrained(spec, settings).load())
    except FacemillError:
        return None


def _same_pretrained(settings: Settings, stored: object, checksum: int | None) -> bool:
    """The same place, even if the model has gone from there; or the same weights, wherever they are."""
    if settings.pretrained is None or not isinstance(stored, str):
        return settings.pretrained is stored
    if os.path.realpath(settings.pretrained) == os.path.realpath(stored):
        return True
    checksum = checksum or _checksum_of(stored, settings)
    return checksum is not None and checksum == _checksum_of(settings.pretrained, settings)


def _refusal(folder: Path, differences: list[str]) -> FacemillError:
    return FacemillError(f"{folder} holds a different run: {'; '.join(differences)}. Use another --models-root.")


def _differences(names: list[str], stored: Identity, wanted: Identity) -> list[str]:
    changed = (name for name in names if stored.get(name) != wanted[name])
    return [f"{name} was {stored.get(name)} and is now {wanted[name]}" for name in changed]


def refuse_other_settings(
    folder: Path, settings: Settings, dataset: Dataset, stored: Identity, pretrained_checksum: int | None
) -> None:
    wanted = identity(settings, dataset)
    names = [name for name in wanted if name not in (DATASET, CLASS_COUNT)]
    if _same_pretrained(settings, stored.get(PRETRAINED), pretrained_checksum):
        names.remove(PRETRAINED)
    if differences := _differences(names, stored, wanted):
        raise _refusal(folder, differences)


def _rows_of_classes(dataset: Dataset, stored_classes: Classes) -> np.ndarray | None:
    """Where each of the dataset's classes is among the stored ones. None if any is new, or if there is no telling."""
    classes, stored, own = dataset.classes, stored_classes.labels, Classes.of(dataset)
    if own.are_named and stored_classes.are_named:  # a name outlasts a new pack, and a number does not
        classes, stored = own.names, stored_classes.names
    if classes.dtype.kind != stored.dtype.kind or not np.isin(classes, stored).all():
        return None
    if classes.dtype.kind == "i" and len(classes) < len(stored) and classes[-1] == len(classes) - 1:
        return None  # the numbers have no gap, so later people may have moved up
    order = np.argsort(stored)
    return order[np.searchsorted(stored, classes, sorter=order)]


def _only_bad_images_went(saved: Saved, images: int, removed: int) -> bool:
    """Without spot checks there is no proof. But the bad images that the run met tell about how many the set had."""
    expected = len(saved.parts["bad_images"].data) * images / min(images, saved.record["seen"])
    return 0 < removed <= min(2 * expected, images / 2)


def match_dataset(
    folder: Path, settings: Settings, dataset: Dataset, saved: Saved, stored_classes: Classes
) -> np.ndarray | None:
    """Raise unless this is the checkpoint's dataset, perhaps with images mended or removed.

    Returns the checkpoint's row for each class, or None if the classes are the same.
    """
    stored, wanted, spot_checks = saved.record["identity"], identity(settings, dataset), saved.record["spot_checks"]
    differences = _differences([DATASET, CLASS_COUNT], stored, wanted)
    removed = int(re.split(r"\D", stored[DATASET])[0]) - len(dataset)
    rows = None
    if differences:
        rows = _rows_of_classes(dataset, stored_classes)
        plausible = spot_checks is not None or _only_bad_images_went(saved, len(dataset) + removed, removed)
        if rows is None or removed < 0 or not plausible:
            raise _refusal(folder, differences)
    spots = [Spot(*each) for each in spot_checks or []]
    if rows is not None:  # a new pack may have given the people other numbers
        labels = dict(zip(map(str, stored_classes.labels[rows]), map(str, dataset.classes), strict=True))
        spots = [spot._replace(person=labels.get(spot.person, spot.person)) for spot in spots]
    missing = missing_spots(dataset, spots, removed)
    if len(missing) > CHANGED_SHARE * len(spots):
        people = some(dict.fromkeys(spot.person for spot in missing), 3)
        changed = (
            f"{len(missing)} of {len(spots)} images tried are no longer in {dataset.path}, such as those of {people}"
        )
        raise _refusal(folder, [*differences, changed])
    if differences or missing:
        log.info(
            "%s has changed a little, with %d images and %d people fewer. The run goes on with what is there.",
            dataset.path,
            removed,
            len(stored_classes.labels) - len(dataset.classes),
        )
    return rows
