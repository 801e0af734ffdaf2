"""What the program asks of an engine, and the part of the backbone runner that all engines share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from facemill.engines.arrays import Array, Arrays, Update
from facemill.engines.buckets import Block, Bucket, Layout, blocks, runs_of_blocks
from facemill.engines.launch import Launch, host_memory
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.networks.graph import Graph, Model, Weights
from facemill.networks.passes import for_inference

Embedder = Callable[[np.ndarray], np.ndarray]  # uint8 RGB images, NHWC, to raw float32 embeddings


class Backbone(ABC):
    """A network in training. For each step: `forward` and `backward` once a pass, `square_norm`, then `update`."""

    def __init__(self, model: Model, velocity: Weights | None, store: Arrays, ranks: int) -> None:
        graph = model.graph
        names = [name for node in graph.nodes for name in node.params]
        if len(names) != len(set(names)):
            raise FacemillError("this network shares weights between layers; Facemill can run it but not train it")
        self.graph, self.store = graph, store
        self.buckets = []
        for run in runs_of_blocks(graph) if ranks > 1 else [blocks(graph)]:
            layout = self._layout(run)
            weight = store.array(layout.flatten(model.weights))
            momentum = store.array(layout.flatten(velocity)) if velocity else store.zeros(layout.size)
            self.buckets.append(Bucket(run, layout, weight, momentum, gradient=store.zeros(layout.size)))
        self.statistics_layout = Layout(graph, graph.statistics)
        # One spare number keeps the vector from being empty in a network with no BatchNorm.
        self.statistics = store.array(np.append(self.statistics_layout.flatten(model.weights), np.float32(0)))
        moving = {name for node in graph.nodes for name in node.trained + node.statistics}
        self.fixed = {name: model.weights[name] for name in names if name not in moving}
        self._summed = 0  # buckets whose sum over the ranks has been started in this step
        self.random = any(node.op == "Dropout" for node in graph.nodes)

    def _layout(self, run: list[Block]) -> Layout:
        """Where a bucket keeps its weights."""
        return Layout(self.graph, (name for block in run for node in block for name in node.trained))

    @abstractmethod
    def forward(self, images: Any, seed: int) -> Array:
        """The embeddings of staged images. `seed` decides the dropout."""

    @abstractmethod
    def try_forward(self, images: Any) -> Array:
        """Like `forward`, between two steps, but it leaves no trace."""

    @abstractmethod
    def backward(self, gradient: Array, first: bool, last: bool) -> None:
        """Add this pass to the step's gradient. The last pass also starts summing it across the ranks."""

    @abstractmethod
    def _start_sum(self, index: int) -> None:
        """Start summing a bucket's gradient over the ranks."""

    def _sum_next_bucket(self) -> None:
        """The buckets are summed from the last to the first, on every rank."""
        self._summed += 1
        self._start_sum(len(self.buckets) - self._summed)

    def abstain(self) -> None:
        """After an error: send NaN for the gradients that the other ranks still wait for, so that all skip the step."""
        for bucket in reversed(self.buckets[: len(self.buckets) - self._summed]):
            bucket.gradient[:] = np.nan
            self._sum_next_bucket()

    @abstractmethod
    def _settle_statistics(self, skip: Array) -> None:
        """Keep the step's BatchNorm statistics, or go back to those from before it."""

    def square_norm(self) -> Array:
        """Of the step's gradient, summed over the ranks."""
        return sum(self.store.square_sum(bucket.gradient) for bucket in self.buckets)

    def update(self, update: Update) -> None:
        for bucket in self.buckets:
            self.store.sgd(bucket.weight, bucket.velocity, bucket.gradient, update)
        self._settle_statistics(update.skip)
        self._summed = 0

    def _copy(self, layout: Layout, flat: Array) -> Weights:
        return {name: view.copy() for name, view in layout.views(self.store.numpy(flat)).items()}

    def weights(self) -> Weights:
        """A copy of this rank's weights and statistics."""
        found = self.fixed | self._copy(self.statistics_layout, self.statistics)
        for bucket in self.buckets:
            found |= self._copy(bucket.layout, bucket.weight)
        return {name: found[name] for name in self.graph.weight_shapes}

    def velocity(self) -> Weights:
        return {k: v for bucket in self.buckets for k, v in self._copy(bucket.layout, bucket.velocity).items()}


class Engine(ABC):
    name: str
    arrays: Arrays  # those of embeddings, the head and the collectives
    world: World

    def __init__(self, launch: Launch, threads: int, gpu: int | None) -> None:
        self.launch, self.threads, self.gpu = launch, threads, gpu

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"gpu {self.gpu}"

    @abstractmethod
    def precision(self, wanted: str) -> str:
        """What `auto` means here. Raises if `wanted` cannot run."""

    @abstractmethod
    def backbone(
        self,
        model: Model,
        velocity: Weights | None,
        batch_size: int,
        precision: str,
        compiled: bool = False,
        captured: bool = True,
    ) -> Backbone: ...

    @abstractmethod
    def _embedder(self, model: Model, precision: str) -> Embedder: ...

    def embedder(self, model: Model, precision: str = "fp32", fold: bool = True) -> Embedder:
        return self._embedder(for_inference(model) if fold else model, precision)

    @abstractmethod
    def head_arrays(self, precision: str, compiled: bool = False) -> Arrays: ...

    def stage(self, images: np.ndarray) -> Any:
        """Make a batch ready for `Backbone.forward`. Runs in the loader's threads."""
        return images

    def worth_compiling(self, graph: Graph, multiplications: float) -> bool:
        """Whether a run of so many multiplications on each rank repays compiling the network."""
        return False

    def memory(self) -> int:
        """The bytes that this rank may use on its device."""
        return host_memory(self.launch)

    def peak_gpu_memory(self) -> int:
        return 0


def check_gpu(gpu: int, count: int) -> int:
    """The device number of a rank. A scheduler may show each rank its own GPU alone."""
    if count == 1 and Launch.detect().launcher == "srun":
        return 0
    if gpu >= count:
        raise FacemillError(
            f"GPU {gpu} is wanted, but the engine sees {count} on this host. Start one rank for each GPU, "
            "pass --device cpu, or run facemill doctor."
        )
    return gpu
