"""Labelled images from a `.rec` file or from image files, behind one interface."""

import hashlib
import logging
import os
import weakref
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from facemill.datasets import recordio
from facemill.datasets.images import Unreadable, encode, read_file
from facemill.datasets.lists import Entry, locate
from facemill.errors import FacemillError
from facemill.files import atomic, cache_folder, remove

log = logging.getLogger(__name__)

Index = dict[str, np.ndarray]
INDEX_VERSION = 2
CHECKSUMS = "checksums"
CACHED_FROM = 1 << 20  # bytes; smaller files are indexed faster than a cache is read


class Dataset(ABC):
    """Images numbered from 0. Classes are numbered from 0 with no gaps, whatever the source calls them."""

    path: Path
    labels: np.ndarray  # the class of each image
    classes: np.ndarray  # what the source calls each class: an integer label, or a folder's name

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int) -> bytes:
        """The encoded image. Raises BadImage, which is Unreadable if the image is not where it was."""

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call the image in a message."""

    @abstractmethod
    def _content(self) -> np.ndarray:
        """Something cheap that tells these images from others with the same labels."""

    def marks(self, index: int) -> np.ndarray:
        """Where the source says that the face is: ten numbers for landmarks, four for a box, or none."""
        return np.zeros(0)

    def aligned(self, index: int) -> bool:
        """Whether the source says that the image is an aligned crop already."""
        return False

    @cached_property
    def fingerprint(self) -> str:
        """The same wherever the set is stored."""
        parts = (self.labels, self._content())
        return "".join(f"{zlib.crc32(np.ascontiguousarray(part).data):08x}" for part in parts)


def _number(labels: np.ndarray) -> Index:
    classes, numbers = np.unique(labels, return_inverse=True)
    return {"labels": numbers.astype(np.int32), "classes": classes}


def _checksums(folder: Path) -> str:
    """A line for each array in a cached index, with the CRC-32 of its file."""
    lines = []
    for path in sorted(folder.glob("*.npy")):
        crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
        lines.append(f"{crc:08x} {path.name}\n")
    return "".join(lines)


def _load_index(folder: Path) -> Index | None:
    """A cached index, or None if there is none or any byte of it has changed."""
    try:
        stored = (folder / CHECKSUMS).read_bytes()
        if not stored or stored != os.fsencode(_checksums(folder)):
            return None
        paths = [folder / name for name in stored.decode().split()[1::2]]
        return {path.stem: np.load(path, mmap_mode="r").view(np.ndarray) for path in paths}
    except OSError:
        return None


def cached(build: Callable[[], Index], *paths: Path) -> Index:
    """The index of some files, built once and then mapped from the cache for as long as they do not change."""
    stats = [path.stat() for path in paths if path.exists()]
    if stats[0].st_size < CACHED_FROM:
        return build()
    stamp = (INDEX_VERSION, [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats])
    place, version = (hashlib.sha256(ascii(key).encode()).hexdigest()[:16] for key in (paths[0].resolve(), stamp))
    folder = cache_folder() / f"index-{place}-{version}"
    if index := _load_index(folder):
        return index
    for outdated in cache_folder().glob(f"index-{place}-*"):
        with suppress(OSError):
            remove(outdated)
    index = build()
    try:
        with atomic(folder) as partial:
            partial.mkdir()
            for name, values in index.items():
                np.save(partial / name, values)
            (partial / CHECKSUMS).write_text(_checksums(partial))
    except FacemillError as error:
        if not folder.is_dir():  # else another process was first
            log.warning("%s will be indexed again next time: %s", paths[0], error)
    return _load_index(folder) or index  # mapped, so that the ranks of a host share its memory


class RecordSet(Dataset):
    def __init__(self, path: Path) -> None:
        self.path = path
        index = cached(self._build, path, path.with_suffix(".idx"), path.with_name("property"))
        self.labels, self.classes = index["labels"], index["classes"]
        self.keys, self._offsets, self._sizes = index["keys"], index["offsets"], index["sizes"]
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def _build(self) -> Index:
        records = recordio.scan(self.path)
        keys, wanted = records["key"], records["size"] > 0
        if wanted.any():  # an empty record among the images is a lost image, not a header
            wanted |= (keys > 0) & (keys < keys[wanted][-1])
        records = records[wanted]
        labels = records["label"]
        wrong = ~((labels >= 0) & (labels <= 2**24) & (labels == np.floor(labels)))
        if wrong.any():
            key, _, _, label = records[wrong.argmax()].tolist()
            raise FacemillError(
                f"{self.path}: key {key} has the label {label:g}, and {wrong.sum():,} labels in all are not whole "
                f"numbers from 0 to {2**24:,}, the range in which RecordIO's float32 keeps classes apart"
            )
        fields = {f"{name}s": np.ascontiguousarray(records[name]) for name in ("key", "offset", "size")}
        return _number(labels.astype(np.int64)) | fields

    def read(self, index: int) -> bytes:
        try:
            payload, _ = recordio.read_payload(
                self._descriptor, self._offsets.item(index), self._sizes.item(index) + 64
            )
            return recordio.unpack(payload)[1]
        except recordio.BrokenRecord as error:
            raise Unreadable(f"the record {error}") from None

    def name(self, index: int) -> str:
        return f"{self.path} key {self.keys[index]}"

    def aligned(self, index: int) -> bool:
        return True

    def _content(self) -> np.ndarray:
        return self._sizes


class FileSet(Dataset):
    """Image files under a root. Their paths are kept in one block of bytes."""

    def __init__(self, path: Path, root: Path, index: Index) -> None:
        self.path, self._root, self._index = path, str(root), index
        self.labels, self.classes = index["labels"], index["classes"]

    def name(self, index: int) -> str:
        start, end = self._index["bounds"][index : index + 2]
        return locate(self._root, os.fsdecode(self._index["paths"][start:end].tobytes()))

    def read(self, index: int) -> bytes:
        return read_file(self.name(index))

    def marks(self, index: int) -> np.ndarray:
        start, end = np.searchsorted(self._index["marked"], [index, index + 1])
        marks = self._index["marks"][start:end].ravel()
        return marks[~np.isnan(marks)]

    @property
    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """The images that have a box and no landmarks, and their boxes."""
        boxed = np.isnan(self._index["marks"][:, 4])
        return self._index["marked"][boxed], self._index["marks"][boxed, :4]

    def aligned(self, index: int) -> bool:
        return bool(self._index["aligned"][index])

    @property
    def folders(self) -> list[str]:
        """The name of each class's folder, if every class has a folder of its own; else nothing."""
        return self._index["folders"].tobytes().decode(errors="surrogateescape").split("/")[:-1]

    def _content(self) -> np.ndarray:
        return self._index["paths"]


def _own_folders(folders: list[str]) -> bytes:
    """The name of each class's folder with a slash after it, if those names tell the classes apart."""
    names = [folder.rpartition("/")[2] for folder in folders]
    if len(names) < 2 or len(set(names) - {"", ".", ".."}) < len(names):
        return b""
    return "".join(f"{name}/" for name in names).encode(errors="surrogateescape")


def index_files(entries: Iterable[Entry]) -> Index:
    paths, aligned = bytearray(), bytearray()
    bounds, labels, marked, marks = array("q", [0]), array("q"), array("q"), array("f")
    seen: dict[int, int] = {}  # labels of any size, numbered as they come
    homes: dict[int, str] = {}  # each label's folder, or "" if it has several
    for entry in entries:
        folder = entry.path.rpartition("/")[0]
        if homes.setdefault(entry.label, folder) != folder:
            homes[entry.label] = ""
        if entry.marks:
            marked.append(len(labels))
            marks.extend((*entry.marks, *[np.nan] * 6)[:10])
        paths += os.fsencode(entry.path)
        bounds.append(len(paths))
        labels.append(seen.setdefault(entry.label, len(seen)))
        aligned.append(entry.aligned)
    classes = sorted(seen)
    places = np.argsort([seen[label] for label in classes]).astype(np.int32)
    return {
        "labels": places[np.array(labels)],
        "classes": np.array(classes, np.int64 if max(classes, default=0) < 2**63 else str),
        "paths": np.array(paths, np.uint8),
        "bounds": np.array(bounds),
        "aligned": np.array(aligned, np.uint8),
        "marked": np.array(marked),
        "marks": np.array(marks).reshape(-1, 10),
        "folders": np.frombuffer(_own_folders([homes[label] for label in classes]), np.uint8),
    }


class RandomSet(Dataset):
    """Noise with random labels, for timing the head at any number of classes."""

    def __init__(self, name: str, classes: int, size: tuple[int, int]) -> None:
        random = np.random.default_rng(0)
        self.path, self.classes = Path(name), np.arange(classes, dtype=np.int32)
        self.labels = random.integers(classes, size=1 << 20, dtype=np.int32)
        self._images = [encode(random.integers(96, 160, (*size, 3), np.uint8), 50) for _ in range(61)]

    def read(self, index: int) -> bytes:
        return self._images[index % len(self._images)]

    def name(self, index: int) -> str:
        return f"random image {index}"

    def _content(self) -> np.ndarray:
        return self.classes[-1:]
