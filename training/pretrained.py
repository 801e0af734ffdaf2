"""Starting from another model: fine-tuning, or going on with a run of InsightFace's original scripts."""

import logging
import re
from pathlib import Path

import numpy as np

from facemill.datasets.loader import Stream
from facemill.default import Settings
from facemill.engines.base import Engine
from facemill.errors import FacemillError, some
from facemill.evaluation.embedding import embed_batches, unit
from facemill.evaluation.models import ModelSource, find_model
from facemill.networks import backbones
from facemill.networks.checkpoint import assemble
from facemill.networks.graph import Model
from facemill.networks.params import read_params
from facemill.networks.pixels import PixelOptions
from facemill.training.centres import WEIGHT, Centres

log = logging.getLogger(__name__)
IMAGES_PER_CENTRE = 16
CLASSES_AT_A_TIME = 4096


def find_pretrained(spec: str, settings: Settings) -> ModelSource:
    pixels = PixelOptions.parse(settings.input_mean, settings.input_std, settings.bgr)
    return find_model(spec, settings.image_size, pixels)


def load_pretrained(settings: Settings) -> Model:
    """The model with its own graph. A --network or --embedding-size beside it must agree with it."""
    source = find_pretrained(str(settings.pretrained), settings)
    model, convention = source.read()
    log.info("Model input: %s", convention)
    size = model.graph.embedding_size
    if settings.embedding_size not in (None, size):
        raise FacemillError(f"{source.path} has embeddings of {size}, not --embedding-size {settings.embedding_size}")
    if settings.network:
        named = backbones.build(settings.network, size)
        try:
            assemble(named, model.weights, source.path)
            for_input = {name for node in model.graph.nodes if node.frozen for name in node.params}
            if extra := model.weights.keys() - named.weight_shapes.keys() - for_input:
                raise FacemillError(f"It also has: {some(sorted(extra), 30)}.")
        except FacemillError as error:
            raise FacemillError(
                f"the pretrained model is no {settings.network}; leave --network out. {error}"
            ) from None
    if broken := model.not_finite():
        raise FacemillError(f"{source.path} has weights that are not finite: {some(broken)}")
    return model


def centres_from_embeddings(centres: Centres, model: Model, stream: Stream, engine: Engine) -> None:
    """Put each centre at the mean direction of some of its images, so the first gradients do not wreck the model."""
    dataset, owned = stream.dataset, centres.owned
    mine = np.flatnonzero((dataset.labels >= owned.start) & (dataset.labels < owned.stop))
    np.random.default_rng(stream.seed).shuffle(mine)
    mine = mine[np.argsort(dataset.labels[mine], kind="stable")]
    labels = dataset.labels[mine]
    mine = mine[np.arange(len(mine)) - np.searchsorted(labels, labels) < IMAGES_PER_CENTRE]
    labels = dataset.labels[mine]

    log.info("Starting the class centres from the pretrained model's mean embeddings")
    embed = engine.embedder(model)
    for start in owned[::CLASSES_AT_A_TIME]:
        stop = min(start + CLASSES_AT_A_TIME, owned.stop)
        sums = 1e-3 * centres.read(WEIGHT, start, stop)  # a class with no usable image keeps its random direction
        chosen = mine[slice(*np.searchsorted(labels, [start, stop]))].tolist()
        for indexes, raw in embed_batches(embed, stream.image_if_usable, chosen, mirror=False, what="centres"):
            np.add.at(sums, dataset.labels[indexes] - start, unit(raw[0]))
            engine.world.beat()
        centres.write(WEIGHT, start, unit(sums))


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

    def read(self, kind: int, start: int, stop: int) -> np.ndarray:
        shards, rows = np.divmod(self.classes[start:stop], self.rows)
        values = np.zeros((stop - start, self.size), np.float32)
        for shard in np.unique(shards) if self.paths[kind] else ():
            values[shards == shard] = self._shard(self.paths[kind][shard])[rows[shards == shard]]
        if kind == WEIGHT:
            return values
        return values / np.float32(-self.rate) if self.rate else 0 * values  # MXNet's buffer is -rate times ours
