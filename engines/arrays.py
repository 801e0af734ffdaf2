"""The array operations that the head and the optimiser need, and their NumPy form.

Arrays of every engine share Python's arithmetic operators, slicing and indexing by integer arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any  # of the engine


@dataclass(frozen=True)
class Update:
    """One step of SGD: v = momentum * v + g / divisor + decay * w, then w -= rate * v. Nothing moves if `skip`."""

    rate: float
    momentum: float
    decay: float
    divisor: Array  # one number, like `skip`: they stay on the device, so the host need not wait for them
    skip: Array


class Arrays(ABC):
    math: Any  # a namespace with arccos, clip, cos, exp, floor, log, maximum, sin, sqrt and where
    tile_elements = 1 << 19  # of the head's logits at a time: on a CPU, what stays in cache
    # Of centres in one array. In one block the tiles have the same shapes at every step, so kernels are reused.
    block_elements = 1 << 60

    @abstractmethod
    def array(self, values: np.ndarray) -> Array:
        """Host values on the device; they may share memory. Integers serve as indexes."""

    @abstractmethod
    def numpy(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def zeros(self, *shape: int) -> Array: ...

    @abstractmethod
    def concat(self, arrays: list[Array]) -> Array: ...

    @abstractmethod
    def matmul(self, a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
        """The product, at the engine's working precision, as full-precision numbers."""

    @abstractmethod
    def row_dot(self, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def square_sum(self, vector: Array) -> Array:
        """Of shape (1,)."""

    @abstractmethod
    def column_max(self, a: Array) -> Array: ...

    @abstractmethod
    def exp_in_place(self, a: Array) -> Array: ...

    @abstractmethod
    def sgd(self, weight: Array, velocity: Array, gradient: Array, update: Update) -> None:
        """Apply `update` in place. The gradient may be overwritten."""

    def as_numbers(self, truths: Array) -> Array:
        """1 where true, and else 0."""
        return truths + self.zeros(1)

    def take(self, a: Array, rows: Array) -> Array:
        return a[rows]

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Like the built-in, but an engine whose operations use one thread may spread the items over several."""
        return map(function, items)

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, compiled if the engine can."""
        return function


class NumpyArrays(Arrays):
    """For host memory. On a CPU it is also several times faster than MXNet's element-wise operators."""

    math = np

    def __init__(self, threads: int = 1, dtype: type = np.float32) -> None:
        self.dtype = dtype
        self._pool = ThreadPoolExecutor(threads, "head") if threads > 1 else None

    def array(self, values: np.ndarray) -> Array:
        return values.astype(self.dtype, copy=False) if values.dtype.kind == "f" else values

    def numpy(self, array: Array) -> np.ndarray:
        return array

    def zeros(self, *shape: int) -> Array:
        return np.full(shape, 0, self.dtype)  # np.zeros would claim its memory page by page, over thousands of steps

    def concat(self, arrays: list[Array]) -> Array:
        return np.concatenate(arrays)

    def matmul(self, a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
        return (a.T if transpose_a else a) @ (b.T if transpose_b else b)

    def row_dot(self, a: Array, b: Array) -> Array:
        return np.einsum("ij,ij->i", a, b)

    def square_sum(self, vector: Array) -> Array:
        return vector[None] @ vector

    def column_max(self, a: Array) -> Array:
        return a.max(0)

    def exp_in_place(self, a: Array) -> Array:
        return np.exp(a, out=a)

    def sgd(self, weight: Array, velocity: Array, gradient: Array, update: Update) -> None:
        if update.skip.item():
            return
        if update.divisor.item() != 1:
            gradient /= update.divisor
        velocity *= update.momentum
        velocity += gradient
        velocity += np.multiply(weight, update.decay, out=gradient)
        weight -= np.multiply(velocity, update.rate, out=gradient)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        def quietly(item: Any) -> Any:
            with np.errstate(all="ignore"):  # a non-finite step is caught and reported as a whole
                return function(item)

        items = list(items)
        return self._pool.map(quietly, items) if self._pool and items[1:] else map(quietly, items)
