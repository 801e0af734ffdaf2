"""The stream of training images, and the threads that decode it ahead of the device."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from facemill.datasets.augment import augment
from facemill.datasets.images import BadImage, Size, decode, fit
from facemill.datasets.own_augmentation import OwnAugmentation
from facemill.datasets.sets import Dataset
from facemill.datasets.spot_checks import Spot, missing_spots
from facemill.errors import FacemillError

SUBSTITUTE_TRIES = 100
_ORDER, _AUGMENT, _SUBSTITUTE, _OWN = 0, 1, 2, 5  # keep the random streams apart, also from those of training


def balanced(order: np.ndarray, labels: np.ndarray, power: float, random: np.random.Generator) -> np.ndarray:
    """As many images as in the shuffled `order`, each drawn as often as its weight says, to within one.

    The weights lie end to end, person by person, and evenly spaced marks draw from them. So a person's count is
    within one too, and nobody with a weight of one image is missed in an epoch.
    """
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    ends = np.cumsum(np.repeat(np.maximum(counts, 1.0) ** -power, counts))
    marks = np.floor(ends * (len(order) / ends[-1]) + random.random()).astype(np.int64)
    marks[-1] = len(order)  # whatever the rounding
    drawn = np.repeat(order, np.diff(np.minimum(marks, len(order)), prepend=0))
    random.shuffle(drawn)
    return drawn


@dataclass
class Stream:
    """Epoch after epoch of shuffled images. What stands at a position depends on the seed and nothing else."""

    dataset: Dataset
    seed: int
    size: Size
    resize: bool = False
    mirror: float = 0.5
    chances: dict[str, float] = field(default_factory=dict)  # of the changes in `augment`
    spots: list[Spot] = field(default_factory=list)  # images that were sound when the job began
    balance: float = 0.0  # an image's chance goes by its person's count of images to minus this power
    own: OwnAugmentation | None = None

    def __post_init__(self) -> None:
        self._epochs: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._lock = threading.Lock()
        self._unusable: set[int] = set()

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of an epoch's images, and which of them are mirrored."""
        with self._lock:
            if epoch not in self._epochs:
                random = np.random.default_rng([self.seed, _ORDER, epoch])
                order = np.arange(len(self.dataset), dtype=np.int32)
                random.shuffle(order)
                if self.balance:
                    order = balanced(order, self.dataset.labels, self.balance, random)
                self._epochs = dict(list(self._epochs.items())[-1:])
                self._epochs[epoch] = order, random.random(len(order), np.float32) < self.mirror
            return self._epochs[epoch]

    def _image(self, index: int) -> np.ndarray:
        """The dataset's image as it is, at the stream's size. Raises BadImage."""
        return fit(decode(self.dataset.read(index)), self.size, self.resize)

    def image_if_usable(self, index: int) -> np.ndarray | None:
        try:
            return self._image(index)
        except BadImage:
            return None

    def _check_dataset(self) -> None:
        if missing := missing_spots(self.dataset, self.spots):
            raise FacemillError(
                f"{self.dataset.path} was moved, cut short or changed during the run: {len(missing)} of "
                f"{len(self.spots)} images tried are gone or differ, such as {self.dataset.name(missing[0].place)}"
            )

    def _read(self, index: int) -> np.ndarray:
        """An image counts as bad only if it fails again while the rest of the dataset is there."""
        try:
            return self._image(index)
        except BadImage:
            if index in self._unusable:
                raise
        self._check_dataset()
        try:
            return self._image(index)
        except BadImage:
            self._check_dataset()
            self._unusable.add(index)
            raise

    def labels(self, start: int, count: int) -> np.ndarray:
        """Those of the positions from `start` on, unless an image there turns out to be unusable."""
        epochs, places = np.divmod(np.arange(start, start + count), len(self.dataset))
        indexes = [self._epoch(epoch)[0][places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        return self.dataset.labels[np.concatenate(indexes)]

    def _decode(self, index: int, position: int, bad: dict[int, str]) -> tuple[int, np.ndarray]:
        """An image or, if it is unusable, another one with its own label, so that the batch stays full."""
        for attempt in range(SUBSTITUTE_TRIES):
            try:
                return index, self._read(index)
            except BadImage as error:
                bad[index] = str(error)
            random = np.random.default_rng([self.seed, _SUBSTITUTE, position, attempt])
            index = int(random.integers(len(self.dataset)))
        index, cause = next(iter(bad.items()))
        raise FacemillError(f"hardly any image of {self.dataset.path} is usable. {self.dataset.name(index)}: {cause}")

    def fill(self, start: int, images: np.ndarray, labels: np.ndarray, bad: dict[int, str]) -> None:
        """Decode the positions from `start` on into `images` and `labels`."""
        augmenting = any(self.chances.values())
        order, mirrored = self._epoch(start // len(self.dataset))
        for row, position in enumerate(range(start, start + len(images))):
            epoch, place = divmod(position, len(order))
            if not place:
                order, mirrored = self._epoch(epoch)
            index, image = self._decode(order.item(place), position, bad)
            if augmenting:
                image = augment(image, self.chances, np.random.default_rng([self.seed, _AUGMENT, position]))
            if self.own:
                image = self.own(image, np.random.default_rng([self.seed, _OWN, position]))
            if mirrored[place]:
                cv2.flip(image, 1, images[row])
            else:
                images[row] = image
            labels[row] = self.dataset.labels[index]


@dataclass
class Batch:
    """One rank's share of a step."""

    images: list[Any]  # for each accumulation pass, uint8 NHWC as the engine staged it
    labels: np.ndarray  # passes x batch size
    bad: dict[int, str]  # unusable images met on the way, with the cause


class Loader:
    """Yields a rank's batches from `position` on. A step covers passes x ranks x batch size positions in a row."""

    def __init__(
        self,
        stream: Stream,
        position: int,
        batch_size: int,
        *,
        passes: int = 1,
        rank: int = 0,
        ranks: int = 1,
        workers: int = 1,
        stage: Callable[[np.ndarray], Any] = lambda images: images,
        patience: float | None = None,
    ) -> None:
        self.stream, self._stage, self._batch_size = stream, stage, batch_size
        self._patience = patience  # the seconds that a batch may take
        self._offsets = [(each * ranks + rank) * batch_size for each in range(passes)]
        self._position, self._stride = position, passes * ranks * batch_size
        self._pool = ThreadPoolExecutor(workers, "loader")
        self._queue: deque[Future[Batch]] = deque()
        self._hung = False
        self.waited = 0.0  # seconds in all
        for _ in range(workers + 2):
            self._submit()

    def _submit(self) -> None:
        self._queue.append(self._pool.submit(self._load, self._position))
        self._position += self._stride

    def empty_batch(self) -> Batch:
        return Batch([], np.zeros((len(self._offsets), self._batch_size), np.int32), {})

    def _load(self, position: int) -> Batch:
        batch = self.empty_batch()
        for offset, labels in zip(self._offsets, batch.labels, strict=True):
            images = np.empty((self._batch_size, *self.stream.size, 3), np.uint8)
            self.stream.fill(position + offset, images, labels, batch.bad)
            batch.images.append(self._stage(images))
        return batch

    @property
    def depth(self) -> int:
        """How many batches are ready."""
        return sum(future.done() for future in self._queue)

    def __next__(self) -> Batch:
        started = time.perf_counter()
        if wait([self._queue[0]], self._patience).not_done:
            self._hung = True
            raise FacemillError(f"reading {self.stream.dataset.path} has hung for {self._patience:g} s")
        batch = self._queue.popleft().result()
        self.waited += time.perf_counter() - started
        self._submit()
        return batch

    def close(self) -> None:
        self._pool.shutdown(wait=not self._hung, cancel_futures=True)
