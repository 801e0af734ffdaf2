"""What is kept of each image, and the cache that saves embedding it again."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from facemill import files
from facemill.datasets.images import BadImage
from facemill.datasets.parallel import ordered_map
from facemill.datasets.people import checksum
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.evaluation.embedding import embed_batches, lengths, unit
from facemill.evaluation.faces import FaceModel
from facemill.terminal import progress

THUMBNAIL = 24  # pixels on each side
BLOCK = 1024  # images that one rank embeds between two exchanges
SHARD = 16_384  # images in a file of the cache, at least; so many are embedded again after an interruption


def print_type(embedding_size: int) -> np.dtype:
    """`key` and `size` are of its bytes. `vector` has unit length, and `length` is 0 if the image is unusable."""
    thumbnail = ("thumbnail", "u1", (THUMBNAIL, THUMBNAIL))
    return np.dtype(
        [("key", "<u8"), ("size", "<i4"), ("length", "<f4"), ("vector", "<f2", (embedding_size,)), thumbnail]
    )


def thumbnail(crop: np.ndarray) -> np.ndarray:
    return cv2.resize(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)


@dataclass(frozen=True)
class Images:
    """Both functions take an image's number, and may raise BadImage."""

    title: str
    count: int
    content: Callable[[int], bytes]  # all that decides its crop
    crop: Callable[[int], np.ndarray]

    def key(self, index: int) -> int:
        try:
            return int(checksum(self.content(index)), 16)
        except BadImage:
            return 0

    def crop_if_usable(self, index: int) -> np.ndarray | None:
        try:
            return self.crop(index)
        except BadImage:
            return None


class Printer:
    """All ranks embed their share. Rank 0 gets the prints, and keeps them in `folder`."""

    def __init__(self, model: FaceModel, folder: Path, world: World) -> None:
        self.model, self.folder, self.world = model, folder, world
        self.type = print_type(model.embedding_size)

    def _keys(self, images: Images) -> np.ndarray:
        mine, keys = self.world.share(images.count), np.zeros(images.count, np.uint64)
        keys[mine] = np.fromiter(
            progress(ordered_map(images.key, mine, 256), what="reading", total=len(mine)), np.uint64
        )
        return self.world.gather_arrays({"keys": keys})["keys"].max(0)

    def _shards(self) -> Iterator[np.ndarray]:
        for path in sorted(self.folder.glob("*.npy")):
            with suppress(ValueError, EOFError):  # a damaged one is made again
                if (shard := np.load(path)).dtype == self.type:
                    yield shard

    def _from_cache(self, keys: np.ndarray) -> np.ndarray:
        """The others are left with the key 0."""
        prints, order = np.zeros(len(keys), self.type), np.argsort(keys)
        in_order = keys[order]
        for shard in self._shards():
            firsts, ends = (np.searchsorted(in_order, shard["key"], side) for side in ("left", "right"))
            rows = np.repeat(np.arange(len(shard)), ends - firsts)  # copies of one file have one key
            prints[order[firsts[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)]] = shard[rows]
        return prints

    def _embed(self, images: Images, indexes: np.ndarray) -> np.ndarray:
        block = np.zeros(BLOCK, self.type)

        def load(place: int) -> np.ndarray | None:
            if (crop := images.crop_if_usable(index := int(indexes[place]))) is not None:
                block["thumbnail"][place], block["size"][place] = thumbnail(crop), len(images.content(index))
            return crop

        embed, batch_size = self.model.embedder, self.model.batch_size
        for places, raw in embed_batches(
            embed, load, range(len(indexes)), mirror=False, batch_size=batch_size, what=None
        ):
            block["vector"][places], block["length"][places] = unit(raw[0]), lengths(raw[0]).clip(1e-20, 1e30)
        return block

    def _embed_together(self, images: Images, indexes: np.ndarray) -> np.ndarray:
        """Each rank takes a part. Whatever goes wrong on one is raised on all."""
        block, failure = np.zeros(BLOCK, self.type), None
        parts = np.array_split(indexes, self.world.size)
        try:
            block = self._embed(images, parts[self.world.rank])
        except FacemillError as error:
            failure = str(error)
        if failure := next(filter(None, self.world.gather_data(failure)), None):
            raise FacemillError(failure)
        blocks = self.world.gather(block.view(np.uint8)).view(self.type)
        return np.concatenate([block[: len(part)] for block, part in zip(blocks, parts, strict=True)])

    def _store(self, prints: np.ndarray) -> None:
        if len(usable := prints[prints["length"] > 0]):
            with files.atomic(self.folder / f"{secrets.token_hex(8)}.npy") as partial:
                np.save(partial, usable)

    def prints(self, images: Images) -> np.ndarray:
        """On the other ranks, there are none."""
        world, keys = self.world, self._keys(images)
        prints = self._from_cache(keys[:0] if world.rank else keys)
        new = np.flatnonzero(prints["length"] == 0)
        new = world.broadcast_arrays(None if world.rank else {"new": new})["new"]
        step, stored = BLOCK * world.size, 0
        with progress(what=images.title, total=len(new)) as bar:
            for start in range(0, len(new), step):
                indexes, end = new[start : start + step], min(start + step, len(new))
                embedded = self._embed_together(images, indexes)
                bar.update(len(indexes))
                if world.rank == 0:
                    embedded["key"] = keys[indexes]
                    prints[indexes] = embedded
                    if end - stored >= SHARD or end == len(new):
                        self._store(prints[new[stored:end]])
                        stored = end
        return prints
