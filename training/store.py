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
from typing import Any, cast

import numpy as np

from facemill import files
from facemill.datasets.names import class_names
from facemill.datasets.sets import Dataset
from facemill.errors import FacemillError
from facemill.networks import saving
from facemill.networks.base import Model, Network
from facemill.networks.params import read_params, write_params
from facemill.training.averages import BUFFERS, of_rank
from facemill.training.centre_files import is_centre_file
from facemill.training.state import Record, Saved, State
from facemill.training.upgrade import from_format_1

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MODEL = "model_average"


class Damaged(FacemillError):
    pass


@dataclass(frozen=True)
class Classes:
    """Who each row of the centres is."""

    labels: np.ndarray  # what the dataset calls them: numbers, or the names of folders
    names: np.ndarray  # their stable names, with "" for one that has none; empty if none has

    @classmethod
    def of(cls, dataset: Dataset) -> "Classes":
        return cls(dataset.classes, np.array(class_names(dataset), str))

    @property
    def are_named(self) -> bool:
        """Whether each has a name of its own."""
        return len(np.unique(self.names[self.names != ""])) == len(self.labels)


@dataclass(frozen=True)
class Snapshot:
    """Everything in a checkpoint but the class centres, which are too large to copy."""

    model: Model[Network]  # the published one
    saved: Saved

    def model_of_rank_0(self) -> Model[Network]:
        published = self.saved.parts.get("ema") or self.saved.parts["backbone"]
        return Model(self.model.network, self.model.weights | of_rank(published.arrays[BUFFERS], 0))


def checksum(path: Path, advance: Callable[[int], None] = lambda _: None) -> list[int]:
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


def verify(folder: Path, centres: bool = True) -> None:
    """Raise Damaged unless a checkpoint's files all match their checksums."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file():
            raise Damaged(f"{folder / name} is missing")
        if (centres or not is_centre_file(name)) and checksum(folder / name) != expected:
            raise Damaged(f"{folder / name} does not match its checksum")


def _array_file(folder: Path, part: str, name: str) -> Path:
    if not (part.isidentifier() and name.isidentifier()):
        raise Damaged(f"{folder / MANIFEST} names a file outside its folder")
    return folder / f"{part}.{name}.params"


def read_classes(folder: Path) -> Classes:
    names = np.load(folder / "names.npy") if (folder / "names.npy").exists() else np.zeros(0, str)
    return Classes(np.load(folder / "classes.npy"), names)


def read_saved(folder: Path, arrays: bool = True) -> Saved:
    """Of either format. Only the manifest is checked."""
    manifest = read_manifest(folder)
    state = manifest["state"]
    if manifest["format_version"] == 1:
        return from_format_1(folder, state, Store(folder.parent.parent).manifest_states(), arrays)
    parts = {}
    for part, entry in state.pop("parts").items():
        loaded = {name: read_params(_array_file(folder, part, name)) for name in entry["arrays"] if arrays}
        parts[part] = State(entry["data"], loaded, entry["version"])
    return Saved(cast(Record, state), parts)


def read_model(folder: Path, network: Network) -> Model[Network]:
    """The published model of a checkpoint of this run. Raises Damaged."""
    verify(folder, centres=False)
    return saving.load_like(folder / MODEL, network)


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

    def manifest_states(self) -> Iterator[dict[str, Any]]:
        """As they are stored, oldest first."""
        for path in self.steps():
            with suppress(Damaged):
                yield read_manifest(path)["state"]

    def latest(self) -> Saved | None:
        """Without arrays, from the newest checkpoint whose manifest is whole. Its other files are not checked."""
        for path in reversed(self.steps()):
            with suppress(Damaged):
                return read_saved(path, arrays=False)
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

    def complete(self, building: Path, snapshot: Snapshot, classes: Classes, with_onnx: bool) -> None:
        saving.save(building / MODEL, snapshot.model, with_onnx)
        np.save(building / "classes.npy", classes.labels)
        if len(classes.names):
            np.save(building / "names.npy", classes.names)
        parts = {}
        for part, state in snapshot.saved.parts.items():
            parts[part] = {"version": state.version, "data": state.data, "arrays": list(state.arrays)}
            for name, arrays in state.arrays.items():
                write_params(_array_file(building, part, name), arrays)
        sums = {path.name: checksum(path, self._advance) for path in sorted(building.iterdir())}
        manifest = {"format_version": FORMAT_VERSION, "files": sums, "state": {**snapshot.saved.record, "parts": parts}}
        (building / MANIFEST).write_text(json.dumps(manifest | {"checksum": _content_checksum(manifest)}, indent=1))
        files.commit(building, self.path(snapshot.saved.record["step"]))

    def prune(self, keep_last: int, ranked_steps: set[int]) -> None:
        for path in set(self.steps()[:-keep_last]) - set(map(self.path, ranked_steps)):
            files.remove(path.rename(files.partial_name(path)))  # renamed first: a half-deleted one must not count
