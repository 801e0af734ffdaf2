"""A frozen model that says where each training image belongs, and the cache of what it has said.

The cache is looked up by an image's pixels. So it serves exactly the images that no augmentation has changed, and an
image that was mended since cannot get a stale answer.
"""

import hashlib
import logging
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from facemill import files
from facemill.datasets.images import Size, fit
from facemill.datasets.loader import Stream
from facemill.engines.base import Embedder
from facemill.engines.world import World
from facemill.evaluation.embedding import embed_batches, unit
from facemill.networks.base import Weights
from facemill.terminal import progress

log = logging.getLogger(__name__)
BLOCK = 256  # images that one rank embeds between two exchanges
BATCH_STEP = 8  # so that an engine meets few shapes, and a resumed run the same ones
CACHE_SHARE = 0.1  # of a rank's memory


def _keys(images: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(image.data).digest()[:8] for image in images), "<i8")


def _share_unchanged(stream: Stream) -> float:
    """Of the training images, apart from mirroring."""
    return 0.0 if stream.own else float(np.prod([1 - chance for chance in stream.chances.values()]))


class Teacher:
    def __init__(self, embedder: Embedder, image_size: Size, checksum: str) -> None:
        """`checksum` is of the model and of how its input is scaled."""
        self._embedder, self.image_size, self.checksum = embedder, image_size, checksum
        self.embedding_size = self._embed(np.zeros((1, *image_size, 3), np.uint8)).shape[1]
        self._keys, self._rows = np.zeros(0, np.int64), np.zeros((0, self.embedding_size), np.float16)  # sorted by key

    def _embed(self, images: np.ndarray) -> np.ndarray:
        fitted = [fit(image, self.image_size, resize=True) for image in images]
        padding = fitted[:1] * (-len(fitted) % BATCH_STEP)
        return unit(self._embedder(np.stack(fitted + padding))[: len(fitted)])

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Unit embeddings, of images of any size."""
        if not len(self._keys):
            return self._embed(images)
        keys = _keys(images)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        found, missing = self._rows[places].astype(np.float32), self._keys[places] != keys
        if missing.any():
            found[missing] = self._embed(images[missing])
        return found

    def _embed_block(self, stream: Stream, start: int) -> Weights:
        """The same, whichever rank does it. Rows that are left over have the key 0."""
        views = 2 if stream.mirror else 1
        keys, rows = np.zeros(views * BLOCK, np.int64), np.zeros((views * BLOCK, self.embedding_size), np.float16)
        filled = 0

        def embed(images: np.ndarray) -> np.ndarray:
            nonlocal filled
            span = slice(filled, filled := filled + len(images))
            keys[span], rows[span] = _keys(images), self._embed(images)
            return rows[span]

        indexes = range(start, min(start + BLOCK, len(stream.dataset)))
        for _ in embed_batches(embed, stream.image_if_usable, indexes, mirror=views == 2, what=None):
            pass
        return {"keys": keys, "rows": rows}

    def _fill(self, stream: Stream, world: World) -> Weights:
        starts, blocks = range(0, len(stream.dataset), BLOCK * world.size), []
        for start in progress(starts, what="teacher", unit="block"):
            blocks.append(world.gather_arrays(self._embed_block(stream, start + world.rank * BLOCK)))
        keys, firsts = np.unique(np.concatenate([block["keys"].ravel() for block in blocks]), return_index=True)
        rows = np.concatenate([block.pop("rows").reshape(-1, self.embedding_size) for block in blocks])
        return {"keys": keys, "rows": rows[firsts]}

    def _stored(self, path: Path, mark: str) -> Weights | None:
        with suppress(OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
            if stored["mark"] == mark:
                return {"keys": stored["keys"], "rows": stored["rows"]}
        return None

    def cache(self, stream: Stream, total: int, path: Path, world: World, memory: int) -> None:
        """Embed the whole dataset now, if that saves work in a run of `total` images. Rank 0 keeps it in `path`."""
        count = len(stream.dataset) * (2 if stream.mirror else 1)
        fits = count * (8 + 2 * self.embedding_size) <= CACHE_SHARE * memory
        if total * _share_unchanged(stream) <= count or not all(world.gather_data(fits)):
            return
        mark = f"{self.checksum} {stream.dataset.fingerprint} {count}"
        table = world.broadcast_arrays(self._stored(path, mark) if world.rank == 0 else None)
        if not table:
            log.info("Embedding the dataset once, for %s", path.name)
            table = self._fill(stream, world)
            if world.rank == 0:
                with files.atomic(path) as partial, partial.open("wb") as file:
                    np.savez(file, mark=mark, keys=table["keys"], rows=table["rows"])
        self._keys, self._rows = table["keys"], table["rows"]
