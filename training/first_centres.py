"""The class centres that a job starts with: a checkpoint's, InsightFace's, a pretrained model's, or random ones."""

import logging
import re
from functools import partial
from pathlib import Path

import numpy as np

from facemill.datasets.loader import Stream
from facemill.default import Settings
from facemill.engines.base import Embedder, Engine
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.evaluation.embedding import embed_batches, unit
from facemill.networks.params import read_params
from facemill.training.centre_files import Reader, load_centres, own_chunks, read_centres
from facemill.training.centres import WEIGHT, Centres
from facemill.training.known_centres import find_known_centres
from facemill.training.progress import Progress
from facemill.training.start import Start

log = logging.getLogger(__name__)
IMAGES_PER_CENTRE = 16
IMAGES_TO_CONFIRM = 4
LEAST_AGREEMENT = 0.2  # a cosine, between a known centre and the mean of its images
CLASSES_AT_A_TIME = 4096
SCATTER = 0.5  # of a class's other sub-centres around its first, so that each is the nearest to some images


def _some_images(stream: Stream, owned: range, most: np.ndarray) -> np.ndarray:
    """For each class in `owned`, in order, up to its `most` images."""
    all_labels = stream.dataset.labels
    mine = np.flatnonzero((all_labels >= owned.start) & (all_labels < owned.stop))
    np.random.default_rng(stream.seed).shuffle(mine)
    mine = mine[np.argsort(all_labels[mine], kind="stable")]
    labels = all_labels[mine]
    return mine[np.arange(len(mine)) - np.searchsorted(labels, labels) < most[labels - owned.start]]


def centres_from_embeddings(centres: Centres, known: np.ndarray, embed: Embedder, stream: Stream, world: World) -> int:
    """Put each centre at the mean direction of some of its images, so the first gradients do not wreck the model.

    A `known` one stays, at unit length, unless the images lie elsewhere: the name may be someone else's now.
    Returns how many stayed.
    """
    dataset, owned, stayed = stream.dataset, centres.owned, 0
    mine = _some_images(stream, owned, np.where(known, IMAGES_TO_CONFIRM, IMAGES_PER_CENTRE))
    labels = dataset.labels[mine]
    for start in owned[::CLASSES_AT_A_TIME]:
        stop = min(start + CLASSES_AT_A_TIME, owned.stop)
        present = unit(centres.read(WEIGHT, start, stop).reshape(stop - start, centres.per_class, centres.size))
        sums = 1e-4 * present[:, 0]  # a class with no usable image keeps its direction
        chosen = mine[slice(*np.searchsorted(labels, [start, stop]))].tolist()
        for indexes, raw in embed_batches(embed, stream.image_if_usable, chosen, mirror=False, what="centres"):
            np.add.at(sums, dataset.labels[indexes] - start, unit(raw[0]))
            world.beat()
        means = unit(sums)[:, None]
        confirmed = (present * means).sum(2).max(1) > LEAST_AGREEMENT
        stays = known[start - owned.start : stop - owned.start] & confirmed
        fresh = np.concatenate([means, unit(means + SCATTER * present[:, 1:])], axis=1)
        centres.write(WEIGHT, start, np.where(stays[:, None, None], present, fresh).reshape(stop - start, -1))
        stayed += int(stays.sum())
    return stayed


def _for_fine_tuning(centres: Centres, settings: Settings, embed: Embedder, stream: Stream, world: World) -> None:
    classes, known = len(stream.dataset.classes), np.zeros(len(centres.owned), bool)
    earlier = find_known_centres(settings, stream.dataset, centres) if world.rank == 0 else None
    if world.gather_data(earlier is not None)[0]:
        for start, values in own_chunks(earlier.read if earlier else None, WEIGHT, centres, classes, world):
            taken, place = values.any(1), start - centres.owned.start
            known[place : place + len(values)] = taken
            random = centres.read(WEIGHT, start, start + len(values))
            centres.write(WEIGHT, start, np.where(taken[:, None], values, random))
    else:
        log.info("Starting the class centres from the pretrained model's mean embeddings")
    stayed = centres_from_embeddings(centres, known, embed, stream, world)
    named, kept = np.sum(world.gather_data([int(known.sum()), stayed]), 0).tolist()
    if earlier:
        log.info("Centres: %d kept from the pretrained run, %d new, %d dropped", kept, classes - kept, earlier.removed)
    if kept < named:
        log.warning(
            "%d people have a name that the pretrained run knew, but images that are far from its centre. They count "
            "as new.",
            named - kept,
        )


class OriginalCentres:
    """The `RANK_centers.param` files of InsightFace's scripts, whose rows are indexed by raw label."""

    def __init__(self, folder: Path, classes: np.ndarray, size: int, rate: float) -> None:
        names = (re.fullmatch(r"(\d+)_centers\.param", path.name) for path in folder.glob("*_centers.param"))
        ranks = sorted(int(name[1]) for name in names if name)
        if not ranks or ranks != list(range(len(ranks))):
            absent = min(set(range(len(ranks) + 1)) - set(ranks))
            raise FacemillError(f"{folder / f'{absent}_centers.param'} is missing. Gather the files from all hosts.")
        if classes.dtype.kind != "i":
            raise FacemillError("--pretrained-centres needs the numbered labels of a .rec or .lst file")
        self.paths = [[folder / f"{rank}_centers{kind}.param" for rank in ranks] for kind in ("", "_mom")]
        if not any(path.exists() for path in self.paths[1]):
            log.warning("%s has no RANK_centers_mom.param files, so the centres' momentum starts at zero", folder)
            self.paths[1] = []
        self.classes, self.size, self.rate = classes, size, rate
        self.rows = len(self._shard(self.paths[0][0]))
        for path in self.paths[0] + self.paths[1]:
            if (shape := self._shard(path).shape) != (self.rows, size):
                raise FacemillError(f"{path} has the shape {shape}, but {self.rows} rows of {size} are expected")
        if self.rows * len(ranks) <= classes[-1]:
            raise FacemillError(
                f"the {len(ranks)} centre files in {folder} have {self.rows * len(ranks)} rows, but the dataset's "
                f"labels need {classes[-1] + 1}. A rank's file is missing, or this is another dataset."
            )

    @staticmethod
    def _shard(path: Path) -> np.ndarray:
        return next(iter(read_params(path, mapped=True).values()), np.zeros(0))

    def read(self, kind: str, start: int, stop: int) -> np.ndarray:
        """At a `rate` of 0, the slots start from zeros."""
        paths = self.paths[0 if kind == WEIGHT else 1]
        shards, rows = np.divmod(self.classes[start:stop], self.rows)
        values = np.zeros((stop - start, self.size), np.float32)
        for shard in np.unique(shards) if paths else ():
            values[shards == shard] = self._shard(paths[shard])[rows[shards == shard]]
        if kind == WEIGHT:
            return values
        return values / np.float32(-self.rate) if self.rate else 0 * values  # MXNet's buffer is -rate times ours


def fill_centres(
    centres: Centres,
    settings: Settings,
    start: Start,
    *,
    stream: Stream,
    engine: Engine,
    progress: Progress,
    embed: Embedder | None = None,
) -> None:
    """`embed` runs the starting model, if something does already."""
    classes = stream.dataset.classes
    read: Reader | None = None
    if not (start.saved or settings.pretrained_centres):
        centres.randomise(settings.seed, engine.threads)
        if settings.pretrained:
            _for_fine_tuning(centres, settings, embed or engine.embedder(start.model), stream, engine.world)
        return
    if start.checkpoint:
        read = partial(read_centres, start.checkpoint, start.centre_rows)
    elif settings.pretrained_centres and engine.world.rank == 0:
        rate = progress.recipe.memory_bank_lr * progress.recipe.rate_factor(max(0, progress.seen - 1))
        momentum = settings.optimizer == "sgd"
        read = OriginalCentres(Path(settings.pretrained_centres), classes, centres.size, rate if momentum else 0).read
    load_centres(read, centres, len(classes), engine.world)
