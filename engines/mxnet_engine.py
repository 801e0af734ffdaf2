"""The MXNet engine, with Horovod between the ranks."""

from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from facemill.engines.arrays import Array, Arrays, NumpyArrays, Update
from facemill.engines.base import Backbone, Embedder, Engine, check_gpu
from facemill.engines.choice import INSTALL_MXNET
from facemill.engines.launch import Launch
from facemill.engines.mxnet_graph import lower
from facemill.engines.mxnet_import import mx
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.networks.graph import INPUT, Model, Weights


def _number(value: Array) -> float:
    return float(value.item() if isinstance(value, np.ndarray) else value.asscalar())


class MxnetArrays(Arrays):
    math = mx.nd
    tile_elements = block_elements = 1 << 28  # well under the 2^31 that MXNet allows in one array

    def __init__(self, context: Any) -> None:
        self.context = context

    def array(self, values: np.ndarray) -> Array:
        return mx.nd.array(values, self.context, {"f": np.float32, "i": np.int32}.get(values.dtype.kind, values.dtype))

    def numpy(self, array: Array) -> np.ndarray:
        return array.asnumpy()

    def zeros(self, *shape: int) -> Array:
        return mx.nd.zeros(shape, self.context)

    def concat(self, arrays: list[Array]) -> Array:
        return mx.nd.concat(*arrays, dim=0)

    def matmul(self, a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
        return mx.nd.dot(a, b, transpose_a=transpose_a, transpose_b=transpose_b)

    def row_dot(self, a: Array, b: Array) -> Array:
        return (a * b).sum(1)

    def square_sum(self, vector: Array) -> Array:
        return mx.nd.dot(vector, vector)

    def column_max(self, a: Array) -> Array:
        return a.max(0)

    def exp_in_place(self, a: Array) -> Array:
        return mx.nd.exp(a, out=a)

    def take(self, a: Array, rows: Array) -> Array:
        return mx.nd.take(a, rows)

    def sgd(self, weight: Array, velocity: Array, gradient: Array, update: Update) -> None:
        if _number(update.skip):
            return
        # sgd_update(a, b) is a = (1 - lr * wd) * a - lr * rescale_grad * b, in place. MXNet's own momentum rule
        # folds the rate into its buffer, which gives other weights whenever the rate changes.
        factor = -1 / _number(update.divisor)
        mx.nd.sgd_update(velocity, gradient, lr=1, wd=1 - update.momentum, rescale_grad=factor, out=velocity)
        mx.nd.sgd_update(velocity, weight, lr=-update.decay, out=velocity)
        mx.nd.sgd_update(weight, velocity, lr=update.rate, out=weight)


class Horovod(World):
    def __init__(self, launch: Launch) -> None:
        try:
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

    def _joined(self, array: Array, kind: str) -> Array:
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

    def all_gather(self, array: Array) -> Array:
        return self._joined(array, "device")

    def reduce_scatter(self, array: Array) -> Array:
        host = isinstance(array, np.ndarray)
        total = self.sum_in_place(mx.nd.array(array, dtype=array.dtype) if host else array, f"sum{array.shape}")
        rows = self.share(len(array))
        return (total.asnumpy() if host else total)[rows.start : rows.stop]

    def sum_in_place(self, array: Array, name: str) -> Array:
        """Returns at once; MXNet holds back whatever reads `array` next."""
        return self.hvd.allreduce_(array, op=self.hvd.Sum, name=name)

    def close(self) -> None:
        mx.nd.waitall()
        self.hvd.shutdown()


class MxnetBackbone(Backbone):
    def __init__(self, engine: "MxnetEngine", model: Model, velocity: Weights | None, batch: int, half: bool) -> None:
        store = MxnetArrays(engine.context)
        super().__init__(model, velocity, store, engine.world.size)
        self.engine = engine
        self.images = mx.nd.zeros((batch, *model.graph.image_size, 3), engine.context, "uint8")
        arguments = {INPUT: self.images} | {name: store.array(value) for name, value in self.fixed.items()}
        gradients: dict[str, Array] = {}
        for bucket in self.buckets:
            arguments |= bucket.layout.views(bucket.weight)
            gradients |= bucket.layout.views(bucket.gradient)
        self.executor = lower(model.graph, engine.gpu is None, half, training=True).bind(
            engine.context,
            arguments,
            gradients,
            dict.fromkeys(gradients, "write"),
            self.statistics_layout.views(self.statistics),
        )
        self.kept_statistics = self.statistics.copy()
        self.earlier: list[Array] = []  # each bucket's gradient from the step's earlier passes

    def _for_head(self, array: Array) -> Array:
        return array.asnumpy() if isinstance(self.engine.arrays, NumpyArrays) else array

    def forward(self, images: np.ndarray, seed: int) -> Array:
        if self.random:
            mx.random.seed(seed)
        return self._embed(images)

    def _embed(self, images: np.ndarray) -> Array:
        self.images[:] = images
        return self._for_head(self.executor.forward(is_train=True)[0])

    def try_forward(self, images: np.ndarray) -> Array:
        embeddings = self._embed(images)
        mx.nd.waitall()
        self.kept_statistics.copyto(self.statistics)
        return embeddings

    def backward(self, gradient: Array, first: bool, last: bool) -> None:
        self.executor.backward(self.store.array(gradient) if isinstance(gradient, np.ndarray) else gradient)
        for index, bucket in reversed(list(enumerate(self.buckets))):
            if not first:
                bucket.gradient += self.earlier[index]
            if last:
                self._sum_next_bucket()
        self.earlier = [] if last else [bucket.gradient.copy() for bucket in self.buckets]

    def _start_sum(self, index: int) -> None:
        if isinstance(self.engine.world, Horovod):
            self.engine.world.sum_in_place(self.buckets[index].gradient, f"gradient{index}")

    def square_norm(self) -> Array:
        return self._for_head(super().square_norm())

    def _settle_statistics(self, skip: Array) -> None:
        # MXNet writes the statistics during the backward pass without declaring it. Reading `skip` waits for that.
        if _number(skip):
            self.kept_statistics.copyto(self.statistics)
        else:
            self.statistics.copyto(self.kept_statistics)


class MxnetEngine(Engine):
    name = "mxnet"

    def __init__(self, launch: Launch, threads: int, gpu: int | None) -> None:
        super().__init__(launch, threads, gpu if gpu is None else check_gpu(gpu, mx.context.num_gpus()))
        self.context = mx.cpu() if gpu is None else mx.gpu(self.gpu)
        self.arrays = NumpyArrays(threads) if gpu is None else MxnetArrays(self.context)
        self.world = Horovod(launch) if launch.size > 1 else World()
        self._peak = 0

    def head_arrays(self, precision: str, compiled: bool = False) -> Arrays:
        threadpool_limits(1, "blas")  # the head spreads whole tiles over the threads
        return self.arrays

    def precision(self, wanted: str) -> str:
        possible = ("fp32",) if self.gpu is None else ("fp16", "fp32")
        if wanted not in ("auto", *possible):
            raise FacemillError(
                f"MXNet cannot run {wanted} on the {self.device}. Use {possible[0]}, or --engine torch."
            )
        return possible[0] if wanted == "auto" else wanted

    def backbone(
        self,
        model: Model,
        velocity: Weights | None,
        batch_size: int,
        precision: str,
        compiled: bool = False,
        captured: bool = True,
    ) -> Backbone:
        return MxnetBackbone(self, model, velocity, batch_size, precision == "fp16")

    def _embedder(self, model: Model, precision: str) -> Embedder:
        symbol = lower(model.graph, self.gpu is None, precision == "fp16", training=False)
        weights = {name: mx.nd.array(value, self.context) for name, value in model.weights.items()}
        statistics = {name: weights.pop(name) for name in model.graph.statistics}
        executors: dict[int, Any] = {}

        def embed(images: np.ndarray) -> np.ndarray:
            size = min(len(images), 8) if self.gpu is None else len(images)
            size = next((each for each in executors if each >= size), size)
            if size not in executors:
                data = mx.nd.zeros((size, *images.shape[1:]), self.context, "uint8")
                executors[size] = symbol.bind(self.context, weights | {INPUT: data}, None, "null", statistics)
            outputs = []
            for start in range(0, len(images), size):
                part = np.resize(images[start : start + size], (size, *images.shape[1:]))
                outputs.append(executors[size].forward(**{INPUT: part})[0].copy())
            return np.concatenate([output.asnumpy() for output in outputs])[: len(images)]

        return embed

    def memory(self) -> int:
        return super().memory() if self.gpu is None else mx.context.gpu_memory_info(self.gpu)[1]

    def peak_gpu_memory(self) -> int:
        if self.gpu is not None:
            free, total = mx.context.gpu_memory_info(self.gpu)
            self._peak = max(self._peak, total - free)
        return self._peak


start = MxnetEngine
