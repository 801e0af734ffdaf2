"""The centres that a fine-tune takes over from the run that it starts from."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facemill.datasets.lists import name_key
from facemill.datasets.sets import Dataset
from facemill.default import Settings
from facemill.training import identity, store
from facemill.training.centre_files import file_name
from facemill.training.centres import WEIGHT, Centres
from facemill.training.pretrained import find_pretrained
from facemill.training.provenance import checkpoint_of

log = logging.getLogger(__name__)
NEW = -1


@dataclass(frozen=True)
class KnownCentres:
    stored: np.ndarray  # the earlier run's, mapped
    rows: np.ndarray  # for each class of the dataset, its row there or NEW

    @property
    def removed(self) -> int:
        return len(self.stored) - int((self.rows != NEW).sum())

    def read(self, kind: str, start: int, stop: int) -> np.ndarray:
        """Zeros for a new person."""
        rows = self.rows[start:stop]
        return self.stored[rows].reshape(len(rows), -1) * (rows != NEW)[:, None]


def _by_name(names: list[str]) -> dict[str, int]:
    """The place of each name that is one person's alone."""
    places: dict[str, int] = {}
    for place, key in enumerate(map(name_key, names)):
        places[key] = NEW if key in places else place
    return {key: place for key, place in places.items() if key and place != NEW}


def _rows(dataset: Dataset, checkpoint: Path) -> np.ndarray:
    if identity.has_same_listing(dataset, store.read_saved(checkpoint, arrays=False).record["identity"]):
        return np.arange(len(dataset.classes))
    earlier = store.read_classes(checkpoint)
    names = earlier.labels if earlier.labels.dtype.kind == "U" else earlier.names  # format 1 has only the first
    known, rows = _by_name(names.tolist()), np.full(len(dataset.classes), NEW)
    for key, place in _by_name(store.Classes.of(dataset).names.tolist()).items():
        rows[place] = known.get(key, NEW)
    return rows


def find_known_centres(settings: Settings, dataset: Dataset, centres: Centres) -> KnownCentres | None:
    """On rank 0. None unless the pretrained model is from one of our runs, and that knew some of these people."""
    if not (checkpoint := checkpoint_of(find_pretrained(str(settings.pretrained), settings))):
        return None
    try:
        store.verify(checkpoint)
    except store.Damaged as error:
        log.warning("The pretrained run's centres are not used: %s", error)
        return None
    stored, rows = np.load(checkpoint / file_name(WEIGHT), mmap_mode="r"), _rows(dataset, checkpoint)
    if stored[0].size != centres.width:
        log.info("The pretrained run's centres are not used, since it had another number of --sub-centres")
        return None
    return KnownCentres(stored, rows) if (rows != NEW).any() else None
