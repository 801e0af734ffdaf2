"""The class centres in a checkpoint. They are too large to copy, so they stream between rank 0 and their owners."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from facemill.engines.world import World, share
from facemill.training.centres import WEIGHT, Centres

CHUNK_BYTES = 16 << 20
Reader = Callable[[str, int, int], np.ndarray]  # a kind and a range of classes, to their rows


def file_name(kind: str) -> str:
    return "centres.npy" if kind == WEIGHT else f"centres_{kind}.npy"


def is_centre_file(name: str) -> bool:
    return name.startswith("centres")


def _chunks(classes: int, width: int, ranks: int) -> Iterator[tuple[int, int, int]]:
    """Owner, first class and end of each piece in which the centres travel."""
    rows = max(1, CHUNK_BYTES // (4 * width))
    for owner in range(ranks):
        owned = share(classes, owner, ranks)
        yield from ((owner, start, min(start + rows, owned.stop)) for start in owned[::rows])


def _pass_chunk(world: World, values: np.ndarray, source: int, owner: int) -> np.ndarray:
    """On all ranks but the `source`, `values` only has the shape."""
    if owner == 0:  # nothing has to travel, but the waiting ranks must see progress
        world.barrier()
        return values
    return world.broadcast(values, source)


def save_centres(folder: Path | None, centres: Centres, classes: int, world: World) -> None:
    """Stream all ranks' centres into `folder`, which only rank 0 has."""
    shape = (classes, centres.size) if centres.per_class == 1 else (classes, centres.per_class, centres.size)
    for kind in centres.kinds:
        with open(folder / file_name(kind) if folder else os.devnull, "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for owner, start, stop in _chunks(classes, centres.width, world.size):
                mine = world.rank == owner
                values = (
                    centres.read(kind, start, stop) if mine else np.empty((stop - start, centres.width), np.float32)
                )
                values = _pass_chunk(world, values, owner, owner)
                if folder:
                    file.write(values.data)


def own_chunks(
    read: Reader | None, kind: str, centres: Centres, classes: int, world: World
) -> Iterator[tuple[int, np.ndarray]]:
    """Stream one kind of rows to their owners. Yields the first class and the rows of each chunk of this rank's."""
    for owner, start, stop in _chunks(classes, centres.width, world.size):
        values = read(kind, start, stop) if read else np.empty((stop - start, centres.width), np.float32)
        values = _pass_chunk(world, values, 0, owner)
        if world.rank == owner:
            yield start, values


def load_centres(read: Reader | None, centres: Centres, classes: int, world: World) -> None:
    """Only rank 0 has `read`."""
    for kind in centres.kinds:
        for start, values in own_chunks(read, kind, centres, classes, world):
            centres.write(kind, start, values)


def read_centres(folder: Path, rows: np.ndarray | None, kind: str, start: int, stop: int) -> np.ndarray:
    """Those of a range of classes. `rows` has each class's row in the file, unless that is its number."""
    stored = np.load(folder / file_name(kind), mmap_mode="r")
    return np.array(stored[start:stop] if rows is None else stored[rows[start:stop]]).reshape(stop - start, -1)
