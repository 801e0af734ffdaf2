"""MXNet's `.params` files, read and written without MXNet."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from facemill.errors import FacemillError

LIST_MAGIC = 0x112
ARRAY_V1, ARRAY_V2, ARRAY_V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
DTYPES = [
    np.dtype(code) for code in ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?", "<i2")
]  # the last is MXNet 2's


class _Cursor:
    def __init__(self, path: Path, data: np.ndarray) -> None:
        self.path, self.data, self.at = path, data, 0

    def take(self, size: int) -> np.ndarray:
        if not 0 <= size <= len(self.data) - self.at:
            raise FacemillError(f"{self.path} is truncated: it ends after {len(self.data):,} bytes, inside an entry")
        self.at += size
        return self.data[self.at - size : self.at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")).tobytes())

    def array(self) -> np.ndarray:
        (magic,) = self.unpack("I")
        if magic in (ARRAY_V2, ARRAY_V3) and self.unpack("i") != (0,):
            raise FacemillError(f"{self.path} holds a sparse array, which Facemill does not read")
        if magic in (ARRAY_V1, ARRAY_V2, ARRAY_V3):
            shape = self.take(8 * self.unpack("I")[0]).view("<i8").tolist()
        else:  # before MXNet 0.11 an array began with its rank, and its sizes had 32 bits
            shape = self.take(4 * magic).view("<u4").tolist()
        _, _, code = self.unpack("iii")
        if not 0 <= code < len(DTYPES) or len(shape) > 8 or not all(0 <= size < 1 << 32 for size in shape):
            raise FacemillError(f"{self.path} is damaged near byte {self.at:,}")
        if math.prod(size or 1 for size in shape) >= 1 << 48:  # even if empty, NumPy could not shape it
            raise FacemillError(f"{self.path} is damaged near byte {self.at:,}")
        return self.take(math.prod(shape) * DTYPES[code].itemsize).view(DTYPES[code]).reshape(shape)


def read_params(path: Path, mapped: bool = False) -> dict[str, np.ndarray]:
    """The arrays by name, or by position if they have none. `mapped` leaves the data on disk until it is used."""
    large = mapped and path.stat().st_size
    cursor = _Cursor(path, np.memmap(path, np.uint8, "r") if large else np.fromfile(path, np.uint8))
    magic, _, count = cursor.unpack("QQQ")
    if magic != LIST_MAGIC:
        raise FacemillError(f"{path} is not an MXNet .params file")
    arrays = [cursor.array() for _ in range(count)]
    (named,) = cursor.unpack("Q")
    names = [cursor.take(*cursor.unpack("Q")).tobytes().decode(errors="replace") for _ in range(named)]
    if named not in (0, count):
        raise FacemillError(f"{path} is damaged: it has {count} arrays and {named} names")
    return dict(zip(names or map(str, range(count)), arrays, strict=True))


def write_params(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with path.open("wb") as file:
        file.write(struct.pack("<QQQ", LIST_MAGIC, 0, len(arrays)))
        for array in arrays.values():
            code = DTYPES.index(array.dtype)
            file.write(struct.pack(f"<IiI{array.ndim}qiii", ARRAY_V2, 0, array.ndim, *array.shape, 1, 0, code))
            file.write(np.ascontiguousarray(array).data)
        file.write(struct.pack("<Q", len(arrays)))
        for name in map(str.encode, arrays):
            file.write(struct.pack("<Q", len(name)) + name)
