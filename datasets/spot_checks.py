"""Checksums of a few images, spread over a dataset. They tell whether it is still there, and still the same."""

import zlib
from typing import NamedTuple

import numpy as np

from facemill.datasets.images import BadImage, decode
from facemill.datasets.sets import Dataset

SPOTS = 128


class Spot(NamedTuple):
    place: int  # the image's number in the dataset
    person: str  # what the source calls its class
    checksum: int


def choose_spots(dataset: Dataset) -> list[Spot]:
    """Evenly spaced images, from the first to the last. Damaged ones are passed over, so that they may be mended."""
    spots = []
    for place in np.unique(np.linspace(0, len(dataset) - 1, SPOTS).astype(int)).tolist():
        try:
            decode(data := dataset.read(place))
        except BadImage:
            continue
        spots.append(Spot(place, str(dataset.classes[dataset.labels[place]]), zlib.crc32(data)))
    return spots


def _holds(dataset: Dataset, place: int, checksum: int) -> bool:
    try:
        return zlib.crc32(dataset.read(place)) == checksum
    except BadImage:
        return False


def missing_spots(dataset: Dataset, spots: list[Spot], removed: int = 0) -> list[Spot]:
    """Those that their person no longer has. If some images were `removed`, a spot may be that many places earlier."""

    def found(spot: Spot) -> bool:
        first = max(0, spot.place - removed)
        people = dataset.classes[dataset.labels[first : spot.place + 1]]
        places = first + np.flatnonzero(people == np.array(spot.person).astype(people.dtype))
        return any(_holds(dataset, place, spot.checksum) for place in places[::-1].tolist())

    return [spot for spot in spots if not found(spot)]
