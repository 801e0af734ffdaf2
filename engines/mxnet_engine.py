"""The MXNet engine."""

from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from facemill.engines.arrays import Array, Arrays, NumpyArrays
from facemill.engines.base import Backbone, Embedder, Engine, Execution, check_gpu
from facemill.engines.launch import Launch
from facemill.engines.mxnet_arrays import MxnetArrays, NDArray, number
from facemill.engines.mxnet_graph import lower
from facemill.engines.mxnet_import import DEFAULTS, mx
from facemill.engines.mxnet_world import Horovod
from facemill.engines.process import environment_defaults
from facemill.engines.world import World, joined
from facemill.errors import FacemillError
from facemill.networks.base import Model, Network, Weights
from facemill.networks.graph import INPUT, Graph


def _graph(network: Network) -> Graph:
    if not isinstance(network, Graph):
        raise FacemillError("this network is a PyTorch module, which MXNet cannot run. Use --engine torch.")
    return network


class MxnetBackbone(Backbone[NDArray]):
    def __init__(self, engine: "MxnetEngine", model: Model[Network], execution: Execution) -> None:
        graph, store = _graph(model.network), MxnetArrays(engine.context)
        super().__init__(model, store, engine.world.size)
        self.engine, self.random = engine, any(node.op == "Dropout" for node in graph.nodes)
        self.images = mx.nd.zeros((execution.batch_size, *graph.image_size, 3), engine.context, "uint8")
        arguments = {INPUT: self.images} | {name: store.array(value) for name, value in self.fixed.items()}
        gradients: dict[str, NDArray] = {}
        for bucket in self.buckets:
            arguments |= bucket.layout.views(bucket.weight)
            gradients |= bucket.layout.views(bucket.gradient)
        self.working_statistics = self.statistics.copy()
        self.executor = lower(graph, engine.gpu is None, execution.precision == "fp16", training=True).bind(
            engine.context,
            arguments,
            gradients,
            dict.fromkeys(gradients, "write"),
            self.statistics_layout.views(self.working_statistics),
        )
        self.earlier: list[NDArray] = []  # each bucket's gradient from the step's earlier passes

    def native(self, array: NDArray) -> NDArray:
        return self.store.array(array) if isinstance(array, np.ndarray) else array

    def _for_head(self, array: NDArray) -> Array:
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
        self.statistics.copyto(self.working_statistics)
        return embeddings

    def backward(self, gradient: NDArray, first: bool, last: bool) -> None:
        self.executor.backward(self.native(gradient))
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

    def _settle_buffers(self, skip: NDArray) -> None:
        # MXNet writes the statistics during the backward pass without declaring it. Reading `skip` waits for that.
        if number(skip):
            self.statistics.copyto(self.working_statistics)
        else:
            self.working_statistics.copyto(self.statistics)

    def set_buffers(self, buffers: Weights) -> None:
        self.statistics[:] = self.working_statistics[:] = self.flat_statistics(buffers)


class MxnetEngine(Engine):
    name = "mxnet"

    def __init__(self, launch: Launch, threads: int, gpu: int | None) -> None:
        super().__init__(launch, threads, gpu if gpu is None else check_gpu(gpu, mx.context.num_gpus()))
        self.context = mx.cpu() if gpu is None else mx.gpu(self.gpu)
        self.arrays = NumpyArrays(threads) if gpu is None else MxnetArrays(self.context)
        if threads:  # it is no guest, so its job may set the environment
            self._undo.enter_context(environment_defaults(DEFAULTS))
        self.world = joined(self.name, lambda: Horovod(launch)) if launch.size > 1 else World()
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

    def backbone(self, model: Model[Network], execution: Execution) -> Backbone[NDArray]:
        return MxnetBackbone(self, model, execution)

    @environment_defaults(DEFAULTS)
    def _embedder(self, model: Model[Network], precision: str) -> Embedder:
        graph = _graph(model.network)
        symbol = lower(graph, self.gpu is None, precision == "fp16", training=False)
        weights = {name: mx.nd.array(value, self.context) for name, value in model.weights.items()}
        statistics = {name: weights.pop(name) for name in graph.statistics}
        executors: dict[int, Any] = {}

        @environment_defaults(DEFAULTS)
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
