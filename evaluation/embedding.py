"""Running many images through a model, with decoding kept ahead of it and memory bounded."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np

from facemill.datasets.images import Size
from facemill.datasets.pairs import PairSet
from facemill.datasets.parallel import ordered_map
from facemill.engines.base import Embedder
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.terminal import progress


def lengths(vectors: np.ndarray) -> np.ndarray:
    """In float64: the squares of a deep, untrained network's embeddings overflow float32."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors, dtype=np.float64))


def unit(vectors: np.ndarray) -> np.ndarray:
    divisors = np.maximum(lengths(vectors), 1e-20).astype(np.result_type(vectors, np.float32))
    return vectors / divisors[..., None]


def relative_difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest among some embeddings."""
    return float((lengths(found - expected) / np.maximum(lengths(expected), 1e-20)).max())


def embed_batches(
    embed: Embedder,
    load: Callable[[int], np.ndarray | None],
    indexes: Sequence[int],
    *,
    mirror: bool = True,
    batch_size: int = 64,
    what: str | None = "embedding",
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields indexes and their raw embeddings, as views x images x size. Those that load as None are passed over."""
    views = 2 if mirror else 1
    step = max(1, batch_size // views)

    def prepare(start: int) -> tuple[list[int], list[np.ndarray]]:
        loaded = {index: image for index in indexes[start : start + step] if (image := load(index)) is not None}
        images = list(loaded.values())
        if mirror:
            images += [cv2.flip(image, 1) for image in images]
        return list(loaded), images

    with progress(what=what, total=len(indexes)) as bar:
        for kept, images in ordered_map(prepare, range(0, len(indexes), step)):
            if kept:
                raw = embed(np.stack(images))
                if not np.isfinite(raw).all():
                    raise FacemillError("the model gives embeddings that are not finite")
                yield kept, raw.reshape(views, len(kept), -1)
            bar.update(min(step, bar.total - bar.n))


def embed_pairs(
    pairs: PairSet,
    embed: Embedder,
    size: Size,
    world: World,
    known: dict[bytes, np.ndarray],
    batch_size: int = 64,
    mirror: bool = True,
) -> np.ndarray:
    """The raw embeddings of each distinct image and perhaps of its mirror: views x images x size, on every rank.

    `known` carries one model's embeddings from set to set, since CFP's two share most of their images.
    Whatever goes wrong on one rank is raised as a FacemillError on all, so they stay in step.
    """
    new = [index for index, image in enumerate(pairs.images) if image not in known]
    mine, parts, failure = [new[place] for place in world.share(len(new))], [], None
    try:
        batches = embed_batches(
            embed,
            lambda index: pairs.decode(index, size),
            mine,
            mirror=mirror,
            batch_size=batch_size,
            what=pairs.title,
        )
        for _, raw in batches:
            parts.append(raw)
            world.beat()
    except Exception as error:
        failure = str(error) if isinstance(error, FacemillError) else repr(error)
    reports = world.gather_data([failure, len(mine), parts[0].shape[2] if parts else 0])
    failures, counts, widths = zip(*reports, strict=True)
    if any(failures):
        raise FacemillError(next(filter(None, failures)))
    if new:
        padding = np.zeros((2 if mirror else 1, max(counts) - len(mine), max(widths)), np.float32)
        gathered = world.gather(np.concatenate([*parts, padding], axis=1))
        rows = (part[:, row] for part, count in zip(gathered, counts, strict=True) for row in range(count))
        known.update(zip((pairs.images[index] for index in new), rows, strict=True))
    return np.stack([known[image] for image in pairs.images], axis=1)
