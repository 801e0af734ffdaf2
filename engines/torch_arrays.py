"""The head's and the optimiser's array operations in PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from facemill.engines.arrays import Array, Arrays, Update


def compile_function(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=dynamic)
    torch._dynamo.config.recompile_limit = 256  # one function serves every kind of block
    return compiled


class TorchArrays(Arrays):
    math = torch

    def __init__(self, device: torch.device, products: torch.dtype = torch.float32, compiled: bool = False) -> None:
        self.device, self.products, self.compiled = device, products, compiled
        self.tile_elements = 1 << 28 if device.type == "cuda" else 1 << 20
        self._copies = torch.cuda.Stream() if device.type == "cuda" else None

    def array(self, values: np.ndarray) -> Array:
        dtype: Any = {"f": np.float32, "i": np.int64}.get(values.dtype.kind, values.dtype)
        host = torch.from_numpy(np.require(values, dtype, ("C", "W")))
        if self.device.type == "cuda" and values.nbytes < 1 << 26:  # a copy from pageable memory would block
            return host.pin_memory().to(self.device, non_blocking=True)
        return host.to(self.device)

    def upload(self, batch: Tensor) -> Tensor:
        """Copy a staged batch on a stream of its own, beside whatever the device is still computing."""
        if self._copies is None:
            return batch
        with torch.cuda.stream(self._copies):
            copy = batch.to(self.device, non_blocking=True)
        computing = torch.cuda.current_stream()
        computing.wait_stream(self._copies)
        copy.record_stream(computing)
        return copy

    def numpy(self, array: Array) -> np.ndarray:
        return array.detach().cpu().numpy()

    def zeros(self, *shape: int) -> Array:
        return torch.zeros(shape, device=self.device)

    def concat(self, arrays: list[Array]) -> Array:
        return torch.cat(arrays)

    def matmul(self, a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
        a, b = a.to(self.products), b.to(self.products)
        a, b = a.T if transpose_a else a, b.T if transpose_b else b
        if a.is_cuda and self.products != torch.float32:  # on a CPU, PyTorch can only round the sums too
            return torch.mm(a, b, out_dtype=torch.float32)
        return (a @ b).float()

    def row_dot(self, a: Array, b: Array) -> Array:
        return torch.linalg.vecdot(a, b)

    def square_sum(self, vector: Array) -> Array:
        return vector.dot(vector)[None]

    def column_max(self, a: Array) -> Array:
        return a.amax(0)

    def exp_in_place(self, a: Array) -> Array:
        return a.exp_()

    def take(self, a: Array, rows: Array) -> Array:
        return a.index_select(0, rows)

    def sgd(self, weight: Array, velocity: Array, gradient: Array, update: Update) -> None:
        # The kernel of torch.optim.SGD(fused=True). It reads `found_inf` on the device.
        torch._fused_sgd_(
            [weight], [gradient], [velocity], weight_decay=update.decay, momentum=max(update.momentum, 1e-30),
            lr=update.rate, dampening=0.0, nesterov=False, maximize=False, is_first_step=False,
            grad_scale=update.divisor, found_inf=update.skip,
        )  # fmt: skip

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compile_function(function, dynamic=True) if self.compiled else function
