"""Checkpoints on rank 0's disk. docs/formats.md describes the format.

A checkpoint is built under a hidden name and renamed when every byte is on the disk, so a folder called
`step-NNNNNNNN` is complete. Its checksums catch what happens to it afterwards.
"""

import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from facemill import files
from facemill.engines.buckets import Layout
from facemill.engines.world import World, share
from facemill.errors import FacemillError
from facemill.networks.checkpoint import load_model, save_model
from facemill.networks.graph import Model, Weights
from facemill.networks.params import read_params, write_params
from facemill.training.centres import VELOCITY, WEIGHT, Centres

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
CENTRE_FILES = {WEIGHT: "centres.npy", VELOCITY: "centres_momentum.npy"}
CHUNK_BYTES = 16 << 20


class Damaged(FacemillError):
    pass


@dataclass(frozen=True)
class Snapshot:
    """Everything in a checkpoint but the class centres, which are too large to copy."""

    model: Model  # averaged over the ranks
    statistics: np.ndarray  # ranks x BatchNorm statistics
    velocity: Weights
    state: dict[str, Any]

    def model_of(self, rank: int) -> Model:
        graph = self.model.graph
        return Model(graph, self.model.weights | Layout(graph, graph.statistics).views(self.statistics[rank]))


def _checksum(path: Path, advance: Callable[[int], None] = lambda _: None) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            size, crc = size + len(block), zlib.crc32(block, crc)
            advance(len(block))
    return [size, crc]


def _content_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([manifest["files"], manifest["state"]], sort_keys=True).encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise FacemillError(
                f"{folder} has format version {manifest['format_version']}, and this Facemill reads up to "
                f"{FORMAT_VERSION}. Upgrade Facemill."
            )
        if manifest["checksum"] == _content_checksum(manifest):
            return manifest
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Damaged(f"{folder / MANIFEST} is missing or damaged")


def verify(folder: Path, centres: bool = True) -> dict[str, Any]:
    """The state in a checkpoint whose files all match their checksums. Raises Damaged."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file():
            raise Damaged(f"{folder / name} is missing")
        if (centres or name not in CENTRE_FILES.values()) and _checksum(folder / name) != expected:
            raise Damaged(f"{folder / name} does not match its checksum")
    return manifest["state"]


def read_snapshot(folder: Path, centres: bool = True) -> Snapshot:
    state = verify(folder, centres)
    velocity = read_params(folder / "momentum.params")
    return Snapshot(load_model(folder / "model_average"), np.load(folder / "statistics.npy"), velocity, state)


def _chunks(classes: int, size: int, ranks: int) -> Iterator[tuple[int, int, int]]:
    """Owner, first class and end of each piece in which the centres travel."""
    rows = max(1, CHUNK_BYTES // (4 * size))
    for owner in range(ranks):
        owned = share(classes, owner, ranks)
        yield from ((owner, start, min(start + rows, owned.stop)) for start in owned[::rows])


def _pass_chunk(world: World, values: np.ndarray | None, shape: tuple[int, int], source: int, owner: int) -> Any:
    if owner == 0:  # nothing has to travel, but the waiting ranks must see progress
        world.barrier()
        return values
    return world.broadcast(np.empty(shape, np.float32) if values is None else values, source)


def save_centres(folder: Path | None, centres: Centres, classes: int, world: World) -> None:
    """Stream all ranks' centres into `folder`, which only rank 0 has."""
    for kind, name in CENTRE_FILES.items():
        with open(folder / name if folder else "/dev/null", "wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (classes, centres.size)}
            np.lib.format.write_array_header_1_0(file, header)
            for owner, start, stop in _chunks(classes, centres.size, world.size):
                values = centres.read(kind, start, stop) if world.rank == owner else None
                values = _pass_chunk(world, values, (stop - start, centres.size), owner, owner)
                if folder:
                    file.write(values.data)


def load_centres(read: Any, centres: Centres, classes: int, world: World) -> None:
    """Stream centres to their owners. Rank 0 has `read(kind, start, stop)`, which gives them by class."""
    for kind in CENTRE_FILES:
        for owner, start, stop in _chunks(classes, centres.size, world.size):
            values = read(kind, start, stop) if world.rank == 0 else None
            values = _pass_chunk(world, values, (stop - start, centres.size), 0, owner)
            if world.rank == owner:
                centres.write(kind, start, values)


def read_centres(folder: Path, rows: np.ndarray | None, kind: int, start: int, stop: int) -> np.ndarray:
    """Those of a range of classes. `rows` has each class's row in the file, unless that is its number."""
    stored = np.load(folder / CENTRE_FILES[kind], mmap_mode="r")
    return np.array(stored[start:stop] if rows is None else stored[rows[start:stop]])


class Store:
    """The `checkpoints` folder of a run. Every decision is made from what is on the disk."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self.bytes_checked = 0

    def _advance(self, size: int) -> None:
        self.bytes_checked += size

    def steps(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def latest_state(self) -> dict[str, Any] | None:
        """That of the newest checkpoint whose manifest is whole. Its other files are not checked."""
        for path in reversed(self.steps()):
            with suppress(Damaged):
                return read_manifest(path)["state"]
        return None

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def newest(self) -> tuple[Path | None, dict[Path, Damaged]]:
        """The newest whole checkpoint, if there is any checkpoint, and the damaged ones after it."""
        damaged: dict[Path, Damaged] = {}
        for path in reversed(self.steps()):
            try:
                verify(path)
                return path, damaged
            except Damaged as error:
                damaged[path] = error
        if damaged:
            causes = "; ".join(map(str, damaged.values()))
            raise FacemillError(f"every checkpoint is damaged: {causes}. Restore one, or use another --models-root.")
        return None, {}

    def set_aside(self, damaged: dict[Path, Damaged], used: Path) -> None:
        for path, cause in damaged.items():
            log.warning("Checkpoint %s is damaged (%s). It is set aside, and %s is used.", path, cause, used.name)
            files.remove(aside := path.with_name(f"damaged-{path.name}"))
            path.rename(aside)

    def begin(self, step: int) -> Path:
        """The hidden folder in which a checkpoint is built."""
        building = files.partial_name(self.path(step))
        building.mkdir(parents=True)
        return building

    def complete(self, building: Path, snapshot: Snapshot, classes: np.ndarray) -> None:
        save_model(building / "model_average", snapshot.model)
        write_params(building / "momentum.params", snapshot.velocity)
        np.save(building / "statistics.npy", snapshot.statistics)
        np.save(building / "classes.npy", classes)
        sums = {path.name: _checksum(path, self._advance) for path in sorted(building.iterdir())}
        manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "files": sums, "state": snapshot.state}
        (building / MANIFEST).write_text(json.dumps(manifest | {"checksum": _content_checksum(manifest)}, indent=1))
        files.commit(building, self.path(snapshot.state["step"]))

    def prune(self, keep_last: int, ranked_steps: set[int]) -> None:
        for path in set(self.steps()[:-keep_last]) - set(map(self.path, ranked_steps)):
            files.remove(path.rename(files.partial_name(path)))  # renamed first: a half-deleted one must not count
