"""The head's and the optimisers' array operations in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from facemill.engines.arrays import Arguments, Arrays, Math, Result, Update

KINDS_OF_BLOCK = 256  # one function serves them all, and each is a compilation of it


def compile_function(function: Callable[Arguments, Result], dynamic: bool) -> Callable[Arguments, Result]:
    compiled = torch.compile(function, dynamic=dynamic)
    torch.compiler.config.recompile_limit = max(KINDS_OF_BLOCK, torch.compiler.config.recompile_limit)
    return compiled


def _number(array: object) -> Tensor:
    """The fused kernels read their flags and counts on the device, from tensors without axes."""
    return cast(Tensor, array).view(())


class TorchArrays(Arrays[Tensor]):
    math = cast(Math, torch)

    def __init__(self, device: torch.device, products: torch.dtype = torch.float32, compiled: bool = False) -> None:
        self.device, self.products, self.compiled = device, products, compiled
        self.tile_elements = 1 << 28 if device.type == "cuda" else 1 << 20
        self._copies = torch.cuda.Stream() if device.type == "cuda" else None

    def array(self, values: np.ndarray) -> Tensor:
        dtype = np.dtype({"f": "float32", "i": "int64"}.get(values.dtype.kind, values.dtype.name))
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

    def numpy(self, array: Tensor) -> np.ndarray:
        return array.detach().cpu().numpy()

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def concat(self, arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(list(arrays), axis)

    def take(self, a: Tensor, rows: Tensor) -> Tensor:
        return a.index_select(0, rows)

    def look_up(self, table: Tensor, places: Tensor) -> Tensor:
        return table.index_select(0, places.long().clamp(0, len(table) - 1))

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        a, b = a.to(self.products), b.to(self.products)
        a, b = a.T if transpose_a else a, b.T if transpose_b else b
        if a.is_cuda and self.products != torch.float32:  # on a CPU, PyTorch can only round the sums too
            return torch.mm(a, b, out_dtype=torch.float32)
        return (a @ b).float()

    def row_dot(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.vecdot(a, b)

    def square_sum(self, vector: Tensor) -> Tensor:
        return vector.dot(vector)[None]

    def column_max(self, a: Tensor) -> Tensor:
        return a.amax(0)

    def exp_in_place(self, a: Tensor) -> Tensor:
        return a.exp_()

    def as_numbers(self, truths: Tensor) -> Tensor:
        return truths.float()

    def known(self, flag: Tensor) -> bool | None:
        return bool(flag) if flag.is_cpu else None

    @contextmanager
    def undone_if(self, flag: Tensor, arrays: Sequence[Tensor]) -> Iterator[None]:
        before = [] if self.known(flag) is False else [array.clone() for array in arrays]
        yield
        for array, kept in zip(arrays, before, strict=False):
            torch.where(flag != 0, kept, array, out=array)

    def sgd(self, weight: Tensor, gradient: Tensor, velocity: Tensor, update: Update, momentum: float) -> bool:
        sgd(
            [weight],
            [gradient],
            [velocity],
            fused=True,
            grad_scale=_number(update.divisor),
            found_inf=_number(update.skip),
            lr=update.rate,
            weight_decay=update.decay,
            momentum=max(momentum, 1e-30),  # at 0 the kernel refuses a buffer
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
        return True

    def adamw(
        self,
        weight: Tensor,
        gradient: Tensor,
        moments: Sequence[Tensor],
        update: Update,
        betas: Sequence[float],
        eps: float,
    ) -> bool:
        adamw(
            [weight],
            [gradient],
            exp_avgs=[moments[0]],
            exp_avg_sqs=[moments[1]],
            max_exp_avg_sqs=[],
            state_steps=[_number(update.count - 1)],
            fused=True,
            grad_scale=_number(update.divisor),
            found_inf=_number(update.skip),
            lr=update.rate,
            weight_decay=update.decay,
            beta1=betas[0],
            beta2=betas[1],
            eps=eps,
            amsgrad=False,
            maximize=False,
        )
        return True

    def fuse(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        return compile_function(function, dynamic=True) if self.compiled else function
