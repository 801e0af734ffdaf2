"""Horovod between the ranks of the MXNet engine. Its arrays are MXNet's or NumPy's."""

import ctypes
from typing import Any
from unittest import mock

import numpy as np

from facemill.engines.choice import INSTALL_MXNET
from facemill.engines.launch import Launch
from facemill.engines.mxnet_import import mx
from facemill.engines.world import World
from facemill.errors import FacemillError


class Horovod(World):
    def __init__(self, launch: Launch) -> None:
        try:
            # Horovod would make its own and MXNet's C++ symbols global. PyTorch, if loaded later, would call them in
            # place of its own, and crash.
            with mock.patch.object(ctypes, "RTLD_GLOBAL", ctypes.RTLD_LOCAL):
                import horovod.mxnet as hvd
        except (ImportError, OSError) as error:
            raise FacemillError(f"Horovod cannot load for MXNet ({error}). Run {INSTALL_MXNET}.") from None
        hvd.init()
        if hvd.size() != launch.size:
            raise FacemillError(
                f"{launch.launcher} started {launch.size} processes, but Horovod sees {hvd.size()}. "
                "Start them with the mpirun that Horovod was built against, or use --engine torch."
            )
        super().__init__(hvd.rank(), hvd.size())
        self.hvd = hvd

    def _joined(self, array: Any, kind: str) -> Any:
        """Named by shape, so that Horovod's cache spares the ranks a negotiation at each step."""
        host = isinstance(array, np.ndarray)
        source = mx.nd.array(array, dtype=array.dtype) if host else array
        joined = self.hvd.allgather(source, f"{kind}{array.shape}{array.dtype}")
        return joined.asnumpy() if host else joined

    def _gather(self, values: np.ndarray) -> np.ndarray:
        return self._joined(values.reshape(1, -1), "host").reshape(self.size, *values.shape)

    def _broadcast(self, values: np.ndarray, root: int) -> np.ndarray:
        array = mx.nd.array(values, dtype=values.dtype)
        return self.hvd.broadcast_(array, root, f"from{root}{values.shape}{values.dtype}").asnumpy()

    def all_gather(self, array: Any) -> Any:
        return self._joined(array, "device")

    def reduce_scatter(self, array: Any) -> Any:
        host = isinstance(array, np.ndarray)
        total = self.sum_in_place(mx.nd.array(array, dtype=array.dtype) if host else array, f"sum{array.shape}")
        rows = self.share(len(array))
        return (total.asnumpy() if host else total)[rows.start : rows.stop]

    def sum_in_place(self, array: Any, name: str) -> Any:
        """Returns at once; MXNet holds back whatever reads `array` next."""
        return self.hvd.allreduce_(array, op=self.hvd.Sum, name=name)

    def close(self) -> None:
        mx.nd.waitall()
        self.hvd.shutdown()
