"""How the ranks come to act alike: one comparison before the first step, and one message before each."""

import logging
import platform
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from facemill.datasets.loader import Batch
from facemill.default import DATASETS, Settings
from facemill.engines.base import Engine
from facemill.engines.choice import version
from facemill.engines.world import World
from facemill.errors import FacemillError, some
from facemill.settings import PATHS, as_data, flag
from facemill.training.bad_images import BadImages
from facemill.training.stopping import StopRequests

log = logging.getLogger(__name__)

# These may differ from host to host. The datasets and the validation sets are compared by their content.
OF_THE_HOST = (
    *PATHS,
    "val_targets",
    "workers",
    "centres",
    "compile",
    "cuda_graphs",
    "engine",
    "device",
    "stall_timeout",
)
LIBRARIES = {"mxnet": ("numpy", "mxnet", "mxnet-cu112", "horovod"), "torch": ("numpy", "torch")}


def _source_checksum() -> str:
    """Of the code that decides what a step does. Two checkouts may differ under one version number."""
    root, checksum = Path(__file__).parent.parent, 0
    for folder in ("callbacks", "datasets", "engines", "networks", "training"):
        for path in sorted((root / folder).rglob("*.py")):
            checksum = zlib.crc32(path.read_bytes(), checksum)
    return f"{checksum:08x}"


def _terms(settings: Settings, engine: Engine) -> dict[str, Any]:
    """All that a rank must have in common with the others."""
    return {
        "Facemill's version": version("facemill"),
        "the checksum of Facemill's code": _source_checksum(),
        **{f"the version of {name}": version(name) for name in LIBRARIES[engine.name]},
        "the preset": settings.dataset if settings.dataset in DATASETS else None,
        "whether --pretrained is given": settings.pretrained is not None,
        "whether --pretrained-centres is given": settings.pretrained_centres is not None,
        "whether --teacher is given": settings.teacher is not None,
        "whether a GPU is used": engine.gpu is not None,
        "whether fp16 is used": engine.precision(settings.precision) == "fp16",
        **{flag(name): value for name, value in as_data(settings).items() if name not in OF_THE_HOST},
    }


def refuse_disagreement(settings: Settings, engine: Engine) -> None:
    """Raise on every rank unless all have the same settings and versions."""
    if engine.world.size > 1:
        refuse_differences(_terms(settings, engine), engine.world)


def refuse_differences(terms: dict[str, Any], world: World) -> None:
    """Raise on every rank unless all have the same `terms`."""
    (_, first), *others = world.gather_data([platform.node(), terms])
    differences = [
        f"{name} is {theirs.get(name)} on rank {rank} ({host}) and {value} on rank 0"
        for rank, (host, theirs) in enumerate(others, 1)
        for name, value in first.items()
        if theirs.get(name) != value
    ]
    if differences:
        raise FacemillError(
            f"the ranks disagree: {some(differences, 6)}. Give all hosts the same settings and versions."
        )


@dataclass
class Requests:
    """What a rank wants before the next step or, once they have agreed, what any of them wants."""

    save: bool = False
    stop: str | None = None  # the reason to stop after this step
    failure: str | None = None  # the reason not to take it at all
    bad_images: list[tuple[int, str]] = field(default_factory=list)


def _exchange(world: World, labels: np.ndarray, mine: Requests) -> tuple[np.ndarray, Requests]:
    """The labels of all ranks, as passes x global batch, and their requests. Most steps need only one message."""
    has_news = bool(mine.stop or mine.failure or mine.bad_images)
    messages = world.gather(np.append(labels, [has_news, mine.save]).astype(np.int32))
    all_labels = np.hstack([each.reshape(labels.shape) for each in messages[:, :-2]])
    agreed = Requests(save=bool(messages[:, -1].any()))
    if messages[:, -2].any():
        for stop, failure, bad_images in world.gather_data([mine.stop, mine.failure, mine.bad_images]):
            agreed.stop, agreed.failure = agreed.stop or stop, agreed.failure or failure
            agreed.bad_images += bad_images
    return all_labels, agreed


class Agreement:
    """What all ranks have agreed on, and this rank's requests for the next time."""

    def __init__(self, world: World, stops: StopRequests, bad_images: BadImages) -> None:
        self.world, self.stops, self.bad_images = world, stops, bad_images
        self.stopping: str | None = None  # why they stop after this step
        self.failure: str | None = None  # why they take no further step; it is raised once the run is saved
        self.saving = False
        self._requests = Requests()

    def fail(self, message: str) -> None:
        self._requests.failure = self._requests.failure or message

    def fail_with(self, error: Exception, work: str) -> None:
        if isinstance(error, FacemillError):
            self.fail(str(error))
            return
        expected = isinstance(error, OSError | MemoryError)
        log.error("%s failed: %r", work, error, exc_info=None if expected else error, extra={"everywhere": True})
        self.fail(f"{work} failed on rank {self.world.rank}: {error!r}")

    def request_save(self) -> None:
        self._requests.save = True

    def agree(self, batch: Batch | None = None) -> np.ndarray:
        """Make each rank's requests those of all. Returns the labels of all ranks' batches, which travel with them."""
        mine, self._requests = self._requests, Requests()
        if batch:
            mine.stop, mine.bad_images = self.stops.reason(), self.bad_images.news(batch.bad)
        labels, agreed = _exchange(self.world, batch.labels if batch else np.zeros((1, 1), np.int32), mine)
        self.bad_images.add(dict(agreed.bad_images))
        self.saving, self.stopping = agreed.save, self.stopping or agreed.stop
        self.failure = self.failure or agreed.failure or (self.bad_images.excess() if batch else None)
        return labels
