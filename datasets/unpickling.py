"""Reading a pickle of (images, flags) without running its code, and without more memory than its size warrants."""

import mmap
import os
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from facemill.errors import FacemillError

Raw = bytes | bytearray | str  # a str is a Python 2 string, or what protocol 2 makes bytes from
NUMBER_TYPES = ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# These hash their items, which takes for ever or overflows the stack if the items are deeply nested.
HASHING = ("EMPTY_DICT", "DICT", "EMPTY_SET", "FROZENSET")


def _check_opcodes(data: mmap.mmap) -> None:
    """The unpickler allocates whatever a length or a memo's index asks for, so those are checked first."""
    frame_end = 0
    while code := data.read(1):
        in_frame = data.tell() <= frame_end
        if (opcode := OPCODES.get(code)) is None:
            raise ValueError(f"byte {data.tell() - 1} is no part of a pickle")
        argument: Any = None
        try:
            if opcode.name == "STRING":  # pickletools takes only ASCII here
                data.readline()
            elif opcode.arg:
                argument = opcode.arg.reader(data)  # type: ignore[arg-type]
        except ValueError:
            if data.tell() < len(data):
                raise
            break
        # The unpickler would skip the rest of the frame, and go on to read other opcodes than those checked here.
        if in_frame and (data.tell() > frame_end or opcode.name == "FRAME"):
            raise ValueError(f"the frame that ends at byte {frame_end:,} does not fit its content")
        if opcode.name == "STOP":
            return
        if opcode.name in HASHING:
            raise ValueError("it holds a dictionary or a set")
        if opcode.name == "FRAME":
            frame_end = data.tell() + argument
            if frame_end > len(data):
                break
        if opcode.name.endswith("PUT") and argument > len(data):
            raise ValueError(f"it numbers an object {argument:,}, in {len(data):,} bytes")
    raise EOFError(f"it ends after {len(data):,} bytes, in the middle of its data")


def _raw(data: object = b"", *_: object) -> Raw:
    """Stands in for all that makes bytes. It copies nothing, since a file can ask for the same data many times."""
    if not isinstance(data, Raw):
        raise TypeError(f"{type(data).__name__} where bytes belong")
    return data


def _as_bytes(data: Raw) -> bytes:
    return data.encode("latin-1") if isinstance(data, str) else bytes(data)


class _Dtype:
    """Stands in for numpy.dtype, and takes only plain numbers."""

    def __init__(self, code: object, *_: object) -> None:
        if not isinstance(code, str):
            raise TypeError(f"{type(code).__name__} where a type's name belongs")
        if code not in NUMBER_TYPES:
            raise FacemillError(f"it holds an array of type {code[:20]!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


class _Array:
    """Stands in for numpy.ndarray, so that no field of the file reaches NumPy's own unpickling."""

    def __init__(self, data: object = b"", dtype: _Dtype | None = None, *_: object) -> None:
        self.data, self.dtype = _raw(data), dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.data, self.dtype = _raw(state[-1]), state[-3]

    def values(self) -> np.ndarray:
        return np.frombuffer(_as_bytes(self.data), self.dtype.dtype if self.dtype else np.uint8)


def _scalar(dtype: _Dtype, data: object) -> float:
    return _Array(_raw(data)[:16], dtype).values().item()


STAND_INS: dict[tuple[str, str], Callable[..., object]] = {
    ("_codecs", "encode"): _raw,
    ("builtins", "bytes"): _raw,
    ("builtins", "bytearray"): _raw,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): lambda *_: _Array(),
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(),
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _Array,
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        found = STAND_INS.get((module.replace("._core", ".core").replace("__builtin__", "builtins"), name))
        if found is None:
            raise FacemillError(f"it asks to run {module}.{name}, and a pair set may hold only images and flags")
        return lambda *arguments: found(*arguments)  # a fresh function: the file cannot alter the stand-in itself


def _flags(value: Any) -> np.ndarray:
    if isinstance(value, _Array):
        return value.values()
    if not all(isinstance(flag, int | float) or flag in ("0", "1") for flag in value):
        raise TypeError("its flags are not numbers")
    return np.array([float(flag) for flag in value])


def load_images_and_flags(file: BinaryIO) -> tuple[list[bytes], np.ndarray]:
    """Raises FacemillError for what is not allowed, EOFError for a cut file, and anything else for a damaged one."""
    if not os.fstat(file.fileno()).st_size:
        raise EOFError("it is empty")
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        _check_opcodes(data)
    images, flags = _DataOnly(file, encoding="latin-1").load()
    if not isinstance(images, list | tuple):
        raise TypeError(f"{type(images).__name__} where a list of images belongs")
    raw = [image.data if isinstance(image, _Array) else _raw(image) for image in images]
    distinct = {id(data): data for data in raw}  # each is converted once, however often it recurs
    converted = {key: _as_bytes(data) for key, data in distinct.items()}
    return [converted[id(data)] for data in raw], _flags(flags)
