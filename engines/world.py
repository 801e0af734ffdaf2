"""The ranks of a job and the collectives between them. The base class is a job of one process."""

import json
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from facemill.errors import FacemillError
from facemill.networks.base import Weights

Shared = TypeVar("Shared")  # an array of the engine


PIECE_BYTES = 1 << 26
Index = list[tuple[str, str, tuple[int, ...]]]  # each array's name, type and shape


def _index(arrays: Weights) -> Index:
    return [(name, values.dtype.name, values.shape) for name, values in arrays.items()]


def _as_bytes(arrays: Weights) -> np.ndarray:
    """With one spare byte, since Horovod sends nothing that is empty."""
    return np.concatenate([*(values.ravel().view(np.uint8) for values in arrays.values()), np.zeros(1, np.uint8)])


def _from_bytes(data: np.ndarray, index: Index) -> Weights:
    arrays, start = {}, 0
    for name, dtype, shape in index:
        stop = start + math.prod(shape) * np.dtype(dtype).itemsize
        arrays[name], start = np.require(data[start:stop].view(dtype), requirements="A").reshape(shape), stop
    return arrays


class World:
    """Every rank must make the same calls in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.last_progress = time.monotonic()

    def beat(self) -> None:
        """Tell the watchdog that this rank is getting on."""
        self.last_progress = time.monotonic()

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Host arrays of one shape from all ranks, stacked. It does not wait for the device."""
        gathered = self._gather(np.ascontiguousarray(values)) if self.size > 1 else values[None]
        self.beat()
        return gathered

    def barrier(self) -> None:
        self.gather(np.zeros(1, np.int32))

    def broadcast(self, values: np.ndarray, root: int = 0) -> np.ndarray:
        """The root's host array. The others pass one of the same shape and type, which may be overwritten."""
        values = self._broadcast(np.require(values, requirements=("C", "W")), root) if self.size > 1 else values
        self.beat()
        return values

    def gather_data(self, value: Any) -> list[Any]:
        """Each rank's value, which must be plain JSON data."""
        encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = self.gather(np.array([len(encoded)], np.int32))[:, 0]
        rows = self.gather(np.pad(encoded, (0, lengths.max() - len(encoded))))
        return [json.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]

    def gather_arrays(self, arrays: Weights) -> Weights:
        """Each rank's arrays, of the same names, shapes and types: each with a new first axis for the ranks."""
        rows = [_from_bytes(row, _index(arrays)) for row in self.gather(_as_bytes(arrays))]
        return {name: np.stack([row[name] for row in rows]) for name in arrays}

    def broadcast_arrays(self, arrays: Weights | None) -> Weights:
        """Rank 0's arrays, of any types. The others pass None."""
        if self.size == 1:
            return arrays or {}
        index = self.gather_data(_index(arrays) if arrays else [])[0]
        length = sum(math.prod(shape) * np.dtype(dtype).itemsize for _, dtype, shape in index)
        data = np.empty(length + 1, np.uint8) if self.rank else _as_bytes(arrays or {})
        for start in range(0, len(data), PIECE_BYTES):
            data[start : start + PIECE_BYTES] = self.broadcast(data[start : start + PIECE_BYTES])
        return _from_bytes(data, index)

    def share(self, size: int) -> range:
        """This rank's part of `size` things."""
        return share(size, self.rank, self.size)

    def all_gather(self, array: Shared) -> Shared:
        """Device arrays from all ranks, joined along the first axis."""
        return array

    def reduce_scatter(self, array: Shared) -> Shared:
        """This rank's equal part, along the first axis, of the sum of all ranks' device arrays."""
        return array

    def close(self) -> None:
        """Leave the job. The ranks cannot join again."""

    def _gather(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _broadcast(self, values: np.ndarray, root: int) -> np.ndarray:
        raise NotImplementedError


_joined: dict[str, World] = {}  # by the engine's name


def joined(engine: str, join: Callable[[], World]) -> World:
    """MPI starts only once in a process, so all the runs of a process share the World of the first."""
    if others := _joined.keys() - {engine}:
        raise FacemillError(f"the ranks have joined on the {others.pop()} engine, and cannot change to {engine}")
    if engine not in _joined:
        _joined[engine] = join()
    return _joined[engine]


def share(size: int, rank: int, ranks: int) -> range:
    """A rank's part of `size` things. The parts are contiguous, cover all, and differ in length by one at most."""
    return range(size * rank // ranks, size * (rank + 1) // ranks)
