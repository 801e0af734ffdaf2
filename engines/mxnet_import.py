"""MXNet, imported with the environment that it needs."""

import warnings

import numpy as np

from facemill.engines.process import environment_defaults
from facemill.errors import FacemillError
from facemill.imports import hiding

# Some are read at import, and others at a bind or when Horovod starts.
DEFAULTS = {
    # oneDNN's fusing pass fails on MobileFaceNet, or gives wrong embeddings after the fast PReLU. This backend
    # fuses nothing and, unlike NONE, does not say so at every bind. Our own folding does most of the work.
    "MXNET_SUBGRAPH_BACKEND": "default",
    "MXNET_SUBGRAPH_VERBOSE": "0",
    "MXNET_CUDNN_AUTOTUNE_DEFAULT": "1",
    "MXNET_USE_FUSION": "0",  # it compiles GPU kernels at run time, and has a record of failing to
    "MXNET_SAFE_ACCUMULATION": "1",
    "MXNET_USE_OPERATOR_TUNING": "0",  # it times operators at each start, so sums would differ from run to run
    # Copying a batch in would start a second OpenMP team. With more threads than cores, OpenMP sleeps between
    # operators instead of spinning, which halves the speed of inference.
    "MXNET_CPU_PARALLEL_SIZE": str(2**31 - 1),
    "HOROVOD_CYCLE_TIME": "2",
    "HOROVOD_FUSION_THRESHOLD": "0",  # gradients come in flat buckets; fusing by arrival would reorder the sums
    "HOROVOD_STALL_CHECK_DISABLE": "1",  # Facemill has its own watchdog
    "OMPI_MCA_mpi_yield_when_idle": "1",  # a waiting rank leaves the core to the others
}

if int(np.__version__.split(".")[0]) >= 2:
    raise FacemillError(f"MXNet needs NumPy below 2, and this is {np.__version__}. Run: pip install 'numpy<2'")
vars(np).setdefault("bool", bool)  # MXNet 1.9.1 uses the alias that NumPy 1.24 removed
try:
    # Those three packages would double its import time.
    with environment_defaults(DEFAULTS), warnings.catch_warnings(action="ignore"), hiding("sklearn", "scipy", "onnx"):
        import mxnet as mx
except OSError as error:
    raise FacemillError(
        f"MXNet is installed but cannot load: {error}. Put that library's folder in LD_LIBRARY_PATH, "
        "or use --engine torch. facemill doctor says more."
    ) from None

__all__ = ["DEFAULTS", "mx"]
