"""The head's and the optimisers' array operations in MXNet."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from facemill.engines.arrays import Arrays, Update
from facemill.engines.mxnet_import import mx

NDArray = Any  # MXNet has no type annotations


def number(value: NDArray) -> float:
    """The one number of an MXNet or NumPy array. It waits for the device."""
    return float(value.item() if isinstance(value, np.ndarray) else value.asscalar())


class MxnetArrays(Arrays[NDArray]):
    math = mx.nd
    tile_elements = block_elements = 1 << 28  # well under the 2^31 that MXNet allows in one array

    def __init__(self, context: Any) -> None:
        self.context = context

    def array(self, values: np.ndarray) -> NDArray:
        return mx.nd.array(values, self.context, {"f": np.float32, "i": np.int32}.get(values.dtype.kind, values.dtype))

    def numpy(self, array: NDArray) -> np.ndarray:
        return array.asnumpy()

    def zeros(self, *shape: int) -> NDArray:
        return mx.nd.zeros(shape, self.context)

    def concat(self, arrays: Sequence[NDArray], axis: int = 0) -> NDArray:
        return mx.nd.concat(*arrays, dim=axis)

    def matmul(self, a: NDArray, b: NDArray, transpose_a: bool = False, transpose_b: bool = False) -> NDArray:
        return mx.nd.dot(a, b, transpose_a=transpose_a, transpose_b=transpose_b)

    def row_dot(self, a: NDArray, b: NDArray) -> NDArray:
        return (a * b).sum(1)

    def square_sum(self, vector: NDArray) -> NDArray:
        return mx.nd.dot(vector, vector)

    def column_max(self, a: NDArray) -> NDArray:
        return a.max(0)

    def exp_in_place(self, a: NDArray) -> NDArray:
        return mx.nd.exp(a, out=a)

    def take(self, a: NDArray, rows: NDArray) -> NDArray:
        return mx.nd.take(a, rows)

    def look_up(self, table: NDArray, places: NDArray) -> NDArray:
        return mx.nd.take(table, places, mode="clip")

    def copy(self, array: NDArray) -> NDArray:
        return array.copy()

    def as_numbers(self, truths: NDArray) -> NDArray:
        return truths

    def known(self, flag: NDArray) -> bool:
        return bool(number(flag))

    def sgd(self, weight: NDArray, gradient: NDArray, velocity: NDArray, update: Update, momentum: float) -> bool:
        if number(update.skip):
            return True
        # sgd_update(a, b) is a = (1 - lr * wd) * a - lr * rescale_grad * b, in place. MXNet's own momentum rule
        # folds the rate into its buffer, which gives other weights whenever the rate changes.
        factor = -1 / number(update.divisor)
        mx.nd.sgd_update(velocity, gradient, lr=1, wd=1 - momentum, rescale_grad=factor, out=velocity)
        mx.nd.sgd_update(velocity, weight, lr=-update.decay, out=velocity)
        mx.nd.sgd_update(weight, velocity, lr=update.rate, out=weight)
        return True

    def adamw(
        self,
        weight: NDArray,
        gradient: NDArray,
        moments: Sequence[NDArray],
        update: Update,
        betas: Sequence[float],
        eps: float,
    ) -> bool:
        if number(update.skip):
            return True
        # The kernel is w -= eta * (lr * m / (sqrt(v) + epsilon) + wd * w), so the bias corrections go into two terms.
        first, second = (1 - beta ** number(update.count) for beta in betas)
        mx.nd.contrib.adamw_update(
            weight,
            gradient,
            *moments,
            rescale_grad=1 / number(update.divisor),
            eta=update.rate,
            lr=second**0.5 / first,
            epsilon=eps * second**0.5,
            wd=update.decay,
            beta1=betas[0],
            beta2=betas[1],
            out=weight,
        )
        return True
