"""The array operations that the head and the optimisers need, and their NumPy form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

import numpy as np


class Array(Protocol):
    """What the arrays of all engines can do. The other operand is an array or a number, and is broadcast."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> "Array": ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def __neg__(self) -> "Array": ...
    def __add__(self, other: Any, /) -> "Array": ...
    def __radd__(self, other: Any, /) -> "Array": ...
    def __sub__(self, other: Any, /) -> "Array": ...
    def __rsub__(self, other: Any, /) -> "Array": ...
    def __mul__(self, other: Any, /) -> "Array": ...
    def __rmul__(self, other: Any, /) -> "Array": ...
    def __truediv__(self, other: Any, /) -> "Array": ...
    def __rtruediv__(self, other: Any, /) -> "Array": ...
    def __lt__(self, other: Any, /) -> "Array": ...
    def __le__(self, other: Any, /) -> "Array": ...
    def __gt__(self, other: Any, /) -> "Array": ...
    def reshape(self, *shape: int) -> "Array": ...
    @overload
    def sum(self) -> "Array": ...
    @overload
    def sum(self, axis: int, /) -> "Array": ...
    def mean(self, axis: int, /) -> "Array": ...


Unary = Callable[[Array], Array]


class Math(Protocol):
    """The functions that NumPy, PyTorch and MXNet all have. Each works element by element."""

    abs: Unary
    arccos: Unary
    cos: Unary
    exp: Unary
    expm1: Unary
    floor: Unary
    log: Unary
    sign: Unary
    sin: Unary
    sqrt: Unary
    tanh: Unary
    clip: Callable[[Array, float, float], Array]
    maximum: Callable[[Array, Array], Array]
    minimum: Callable[[Array, Array], Array]
    where: Callable[[Array, Array, Array], Array]  # all three of one shape


@dataclass(frozen=True)
class Update:
    """What one step of an optimiser is given. The arrays hold one number each, so the host need not wait for them."""

    rate: float
    decay: float  # the weight decay of this group of parameters
    count: Array  # of the steps that have moved the weights, with this one
    divisor: Array  # of the gradient: the loss scale, and more if it is clipped
    skip: Array  # 1 if nothing may move


Native = TypeVar("Native")  # an engine's own type of array
Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class Arrays(ABC, Generic[Native]):
    math: Math
    tile_elements = 1 << 19  # of the head's logits at a time: on a CPU, what stays in cache
    # Of centres in one array. In one block the tiles have the same shapes at every step, so kernels are reused.
    block_elements = 1 << 60

    @abstractmethod
    def array(self, values: np.ndarray) -> Native:
        """Host values on the device; they may share memory. Integers serve as indexes."""

    @abstractmethod
    def numpy(self, array: Native) -> np.ndarray: ...

    @abstractmethod
    def zeros(self, *shape: int) -> Native: ...

    @abstractmethod
    def copy(self, array: Native) -> Native: ...

    @abstractmethod
    def concat(self, arrays: Sequence[Native], axis: int = 0) -> Native: ...

    @abstractmethod
    def take(self, a: Native, rows: Native) -> Native: ...

    @abstractmethod
    def look_up(self, table: Native, places: Native) -> Native:
        """Like `take`, by whole floating-point numbers. One that is out of range or NaN gets some row."""

    @abstractmethod
    def matmul(self, a: Native, b: Native, transpose_a: bool = False, transpose_b: bool = False) -> Native:
        """The product, at the engine's working precision, as full-precision numbers."""

    @abstractmethod
    def row_dot(self, a: Native, b: Native) -> Native: ...

    @abstractmethod
    def square_sum(self, vector: Native) -> Native:
        """Of shape (1,)."""

    @abstractmethod
    def column_max(self, a: Native) -> Native: ...

    @abstractmethod
    def exp_in_place(self, a: Native) -> Native: ...

    @abstractmethod
    def as_numbers(self, truths: Native) -> Native:
        """1 where true, and else 0."""

    def known(self, flag: Native) -> bool | None:
        """Whether an array's one number is not 0. None where the host would have to wait for a device to know."""
        return bool(self.numpy(flag).item())

    @contextmanager
    def undone_if(self, flag: Native, arrays: Sequence[Any]) -> Iterator[None]:
        """If `flag` is not 0, `arrays` are as they were after the block."""
        before = [self.copy(array) for array in arrays] if self.known(flag) else []
        yield
        for array, kept in zip(arrays, before, strict=False):
            array[:] = kept

    # An engine that has a fused kernel for a built-in optimiser runs it, `divisor` and `skip` included, and says so.

    def sgd(self, weight: Native, gradient: Native, velocity: Native, update: Update, momentum: float) -> bool:
        return False

    def adamw(
        self,
        weight: Native,
        gradient: Native,
        moments: Sequence[Native],
        update: Update,
        betas: Sequence[float],
        eps: float,
    ) -> bool:
        return False

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like the built-in, but an engine whose operations use one thread may spread the items over several."""
        return map(function, items)

    def fuse(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """`function`, compiled if the engine can."""
        return function


class NumpyArrays(Arrays[np.ndarray]):
    """For host memory. On a CPU it is also several times faster than MXNet's element-wise operators."""

    math = cast(Math, np)

    def __init__(self, threads: int = 1, dtype: type = np.float32) -> None:
        self.dtype = dtype
        self._pool = ThreadPoolExecutor(threads, "head") if threads > 1 else None

    def array(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype, copy=False) if values.dtype.kind == "f" else values

    def numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def zeros(self, *shape: int) -> np.ndarray:
        return np.full(shape, 0, self.dtype)  # np.zeros would claim its memory page by page, over thousands of steps

    def copy(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def concat(self, arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
        return np.concatenate(arrays, axis)

    def take(self, a: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return a[rows]

    def look_up(self, table: np.ndarray, places: np.ndarray) -> np.ndarray:
        return table.take(np.nan_to_num(places).astype(int), 0, mode="clip")

    def matmul(self, a: np.ndarray, b: np.ndarray, transpose_a: bool = False, transpose_b: bool = False) -> np.ndarray:
        return (a.T if transpose_a else a) @ (b.T if transpose_b else b)

    def row_dot(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", a, b)

    def square_sum(self, vector: np.ndarray) -> np.ndarray:
        return vector[None] @ vector

    def column_max(self, a: np.ndarray) -> np.ndarray:
        return a.max(0)

    def exp_in_place(self, a: np.ndarray) -> np.ndarray:
        return np.exp(a, out=a)

    def as_numbers(self, truths: np.ndarray) -> np.ndarray:
        return truths.astype(self.dtype)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        def quietly(item: Item) -> Result:
            with np.errstate(all="ignore"):  # a non-finite step is caught and reported as a whole
                return function(item)

        items = list(items)
        return self._pool.map(quietly, items) if self._pool and items[1:] else map(quietly, items)
