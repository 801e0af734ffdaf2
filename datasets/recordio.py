"""MXNet's RecordIO, read and written without MXNet."""

import os
import re
import struct
import warnings
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from facemill.errors import FacemillError

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
WHOLE, FIRST, MIDDLE, LAST = range(4)
FRAME = struct.Struct("<II")
HEADER = struct.Struct("<IfQQ")  # count of extra labels, label, id, id2
LARGE = 1 << 20  # bytes; a record that claims more is held against the size of its file
SCAN_BYTES = 64 << 20  # of the file mapped at a time while it is indexed

# `size` is the length of the image: 0 in the header and identity records of InsightFace's layout.
RECORD = np.dtype([("key", "<i8"), ("offset", "<i8"), ("size", "<i4"), ("label", "<f4")])


class BrokenRecord(FacemillError):
    pass


def read_payload(descriptor: int, offset: int, expected: int = 0) -> tuple[bytes, int]:
    """The record at `offset` and where it ends. With `expected` at its length or more, one read is enough."""
    parts: list[bytes] = []
    while True:
        data = os.pread(descriptor, FRAME.size + expected, offset)
        if len(data) < FRAME.size:
            raise BrokenRecord("is cut off")
        magic, word = FRAME.unpack_from(data)
        flag, length = word >> LENGTH_BITS, word & LENGTH_MASK
        if magic != MAGIC or flag not in ((MIDDLE, LAST) if parts else (WHOLE, FIRST)):
            raise BrokenRecord("does not start where a record should")
        body = data[FRAME.size : FRAME.size + length]
        if length > expected:
            if length > LARGE and offset + length > os.fstat(descriptor).st_size:  # pread would claim it all first
                raise BrokenRecord("is cut off")
            body = os.pread(descriptor, length, offset + FRAME.size)
        if len(body) < length:
            raise BrokenRecord("is cut off")
        parts.append(body)
        offset += FRAME.size + length + -length % 4
        if flag in (WHOLE, LAST):
            return MAGIC_BYTES.join(parts), offset


def unpack(payload: bytes) -> tuple[float, bytes]:
    """A record's class label and its image."""
    if len(payload) >= HEADER.size:
        extra, label, _, _ = HEADER.unpack_from(payload)
        if len(payload) >= (start := HEADER.size + 4 * extra):
            return struct.unpack_from("<f", payload, HEADER.size)[0] if extra else label, payload[start:]
    raise BrokenRecord("is too short to hold its labels")


def pack(key: int, label: float | Sequence[float], image: bytes = b"") -> bytes:
    if isinstance(label, Sequence):
        return HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label) + image
    return HEADER.pack(0, label, key, 0) + image


def frame(payload: bytes) -> bytes:
    """A payload as it stands in the file: split wherever the magic number occurs at a multiple of 4."""
    parts, start = [], 0
    at = payload.find(MAGIC_BYTES)
    while at >= 0:
        if at % 4 == 0:
            parts.append(payload[start:at])
            start = at + 4
        at = payload.find(MAGIC_BYTES, at + 1)
    parts.append(payload[start:])
    flags = [FIRST, *[MIDDLE] * (len(parts) - 2), LAST] if parts[1:] else [WHOLE]
    frames = (
        FRAME.pack(MAGIC, flag << LENGTH_BITS | len(part)) + part for flag, part in zip(flags, parts, strict=True)
    )
    return b"".join(frames) + bytes(-len(payload) % 4)


def write_set(folder: Path, images: Iterable[tuple[bytes, int]], size: tuple[int, int]) -> dict[int, int]:
    """Write `train.rec`, `train.idx` and `property` in InsightFace's layout, from images that come person by person.

    The people become the classes 0, 1, 2 and so on. Returns each one's number of images, in that order.
    """
    counts: dict[int, int] = {}
    keys = offset = 0
    with (folder / "train.rec").open("wb", 1 << 20) as records, (folder / "train.idx").open("wb") as index:

        def write(label: float | Sequence[float], image: bytes = b"") -> None:
            nonlocal keys, offset
            index.write(b"%d\t%d\n" % (keys, offset))
            offset += records.write(frame(pack(keys, label, image)))
            keys += 1

        write([0, 0])  # stands in for the header until the counts are known
        for image, person in images:
            counts[person] = counts.get(person, 0) + 1
            write(len(counts) - 1, image)
        end = keys
        for bounds in pairwise(accumulate(counts.values(), initial=1)):
            write(bounds)
        records.seek(0)
        records.write(frame(pack(0, [end, keys])))
    (folder / "property").write_text(f"{len(counts)},{size[0]},{size[1]}")
    return counts


def _read_index(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise FacemillError(f"{path} is not a file. Delete it to have the .rec indexed anew.")
    try:
        with warnings.catch_warnings(action="ignore"):  # an empty file is reported as a set with no images
            table = np.loadtxt(path, np.int64, ndmin=2, usecols=(0, 1), encoding="utf-8-sig")
    except ValueError as error:
        raise FacemillError(
            f"{path}: each line must be a key and an offset ({error}). Delete the file to have the .rec indexed anew."
        ) from None
    return table[:, 0], table[:, 1]


def _walk(path: Path, descriptor: int, offset: int, size: int) -> np.ndarray:
    """The offset of every record from `offset` on, found by following the frames."""
    offsets = array("q")
    while offset < size:
        offsets.append(offset)
        try:
            _, offset = read_payload(descriptor, offset)
        except BrokenRecord as error:
            raise FacemillError(f"{path} is truncated or damaged: the record at byte {offset:,} {error}") from None
    return np.array(offsets, np.int64)


def _scan_window(path: Path, size: int, records: np.ndarray) -> np.ndarray:
    """Fill in the ordinary records among `records`, all at once. Returns which ones need a closer look."""
    offsets = records["offset"]
    words = 9  # the frame, the header and a first extra label
    plain = (offsets % 4 == 0) & (offsets >= 0) & (offsets <= size - 4 * words)
    if plain.any():
        first, last = offsets[plain][[0, -1]].tolist()
        window = np.memmap(path, "<u4", "r", first, ((last - first) // 4 + words,))
        at = np.where(plain, offsets - first, 0) // 4
        length, extra = window[at + 1].astype(np.int64), window[at + 2].astype(np.int64)
        image = length - HEADER.size - 4 * extra
        plain &= (window[at] == MAGIC) & (length <= LENGTH_MASK) & (offsets <= size - FRAME.size - length)
        plain &= image >= 0
        records["size"] = image
        records["label"] = window[np.where(extra > 0, at + 8, at + 3)].view("<f4")
    return ~plain


def _promised_by_header(descriptor: int, records: np.ndarray) -> int | None:
    """The key of the last image, if there is a header as in InsightFace's layout. `records` are in order of key."""
    if records["key"][0] != 0 or records["size"][0]:
        return None
    payload, _ = read_payload(descriptor, int(records["offset"][0]))
    end = float(records["label"][0])
    if not HEADER.unpack_from(payload)[0] or not 1 <= end < 2**40:
        return None
    return int(end - np.spacing(np.float32(end)) // 2) - 1  # float32 rounds the larger counts


def _promised_by_property(path: Path) -> tuple[int, int]:
    """The numbers of classes and of images in a `property` file, each 0 if it is not stated."""
    if not path.is_file():
        return 0, 0
    with path.open("rb") as file:
        found = re.match(rb"\D*(\d+)(?:.*\n(\d+)\s+shuffled)?", file.read(200))  # rec2shufrec adds the images
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def _broken_promise(path: Path, descriptor: int, records: np.ndarray, use_property: bool) -> str | None:
    """How the records fall short of what the header or `property` says. They are in order of key."""
    images = records[records["size"] > 0]
    last = int(images["key"][-1]) if len(images) else 0
    if records["key"][-1] > last and len(images):  # identity records follow, so the end of the images is there
        return None
    if (promised := _promised_by_header(descriptor, records)) is not None:
        return f"the header has images up to key {promised:,}, and they end at {last:,}" if last < promised else None
    stated = path.with_name("property")
    if not use_property or not len(images) or (path.name != "train.rec" and path.with_name("train.rec").exists()):
        return None
    classes, count = _promised_by_property(stated)
    if count > len(images):
        return f"{stated} has {count:,} images, and there are {len(images):,}"
    if classes - 1 > (highest := float(images["label"].max())):
        return f"{stated} has {classes:,} classes, and the labels end at {highest:,.0f}"
    return None


def _check_complete(path: Path, descriptor: int, records: np.ndarray, size: int) -> None:
    """Refuse a `.rec` or an `.idx` that has lost its end. `records` are in the order of the file.

    An index with holes is a selection that somebody made, unless it stops short of what the set says of itself.
    """
    index = path.with_suffix(".idx")
    _, end = read_payload(descriptor, int(records["offset"][-1]))
    more = end < size and os.pread(descriptor, 4, end) == MAGIC_BYTES  # records past the last that the index has
    holes = records["offset"][0] or (np.diff(records["offset"]) > records["size"][:-1] + 512).any()
    if more and not holes:
        raise FacemillError(
            f"{index} is cut off: it ends at key {records['key'][-1]}, and the .rec has {size - end:,} bytes "
            "after that. Delete it to have the .rec indexed anew."
        )
    # An index that ends where the .rec does bears it out, and `property` is often copied from another set.
    use_property = more or not index.exists()
    shortfall = _broken_promise(path, descriptor, records[np.argsort(records["key"], kind="stable")], use_property)
    if shortfall and more:
        raise FacemillError(
            f"{index} is cut off: {shortfall}. Delete it to have the .rec indexed anew. If it is a selection of yours, "
            "leave key 0 out of it and correct the count in `property`."
        )
    if shortfall:
        raise FacemillError(f"{path} is truncated: {shortfall}. Copy it again.")


def scan(path: Path) -> np.ndarray:
    """A RECORD for each record of a `.rec` file, by key. A file with no `.idx` is numbered in file order."""
    index = path.with_suffix(".idx")
    size = path.stat().st_size
    with path.open("rb") as file:
        if index.exists():
            keys, offsets = _read_index(index)
        else:
            offsets = _walk(path, file.fileno(), 0, size)
            keys = np.arange(len(offsets))
        records = np.zeros(len(keys), RECORD)
        order = np.argsort(offsets, kind="stable")
        records["key"], records["offset"] = keys[order], offsets[order]
        for window in np.split(records, np.flatnonzero(np.diff(offsets[order] // SCAN_BYTES)) + 1):
            for row in np.flatnonzero(_scan_window(path, size, window)):
                key, offset, _, _ = window[row].tolist()
                try:
                    label, image = unpack(read_payload(file.fileno(), offset if 0 <= offset < size else size)[0])
                except BrokenRecord as error:
                    raise FacemillError(
                        f"{path} is truncated, damaged or does not match its index: key {key} {error}"
                    ) from None
                window[row] = key, offset, len(image), label
        if (np.diff(records["offset"]) == 0).any():
            raise FacemillError(f"{index} lists a record twice. Delete it to have the .rec indexed anew.")
        if len(records):
            _check_complete(path, file.fileno(), records, size)
    return records[np.argsort(records["key"], kind="stable")]
