"""What the program asks of an engine, and the part of the backbone runner that all engines share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from facemill.engines.arrays import Array, Arrays, Native
from facemill.engines.buckets import Bucket, Layout, grouped, runs_of_parameters
from facemill.engines.launch import Launch, host_memory
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.networks.base import Model, Network, Weights
from facemill.networks.graph import Graph
from facemill.networks.passes import for_inference

Embedder = Callable[[np.ndarray], np.ndarray]  # uint8 RGB images, NHWC, to raw float32 embeddings
Staged = Any  # a batch of images, as `Engine.stage` leaves it for that engine's backbone


@dataclass(frozen=True)
class Execution:
    """How a backbone runs. Only the precision changes what it computes."""

    batch_size: int
    precision: str = "fp32"
    compiled: bool = False
    captured: bool = False  # as CUDA graphs


class Backbone(ABC, Generic[Native]):
    """A network in training.

    For each step: `forward` and `backward` once a pass, then `square_norm`, the optimiser's update, and `settle`.
    """

    def __init__(
        self,
        model: Model[Network],
        store: Arrays[Native],
        ranks: int,
        channels_last: bool = False,
        tallied: bool = False,
    ) -> None:
        """With `tallied`, a bucket's sum has one more number for each parameter, after the gradient."""
        network = model.network
        if isinstance(network, Graph) and sum(len(node.params) for node in network.nodes) > len(network.weight_shapes):
            raise FacemillError("this network shares weights between layers; Facemill can run it but not train it")
        self.network, self.store = network, store
        self.buckets: list[Bucket[Native]] = []
        for names in runs_of_parameters(network, ranks):
            layout = grouped(network, names, channels_last)
            summed: Any = store.zeros(layout.size + (len(names) if tallied else 0))
            weight = store.array(layout.flatten(model.weights))
            self.buckets.append(Bucket(layout, weight, gradient=summed[: layout.size], summed=summed))
        self.statistics_layout = Layout(network, network.statistics)
        self.statistics = store.array(self.flat_statistics(model.weights))  # as of the latest step that counted
        moving = {*network.trained, *network.statistics, *network.counters}
        self.fixed = {name: values for name, values in model.weights.items() if name not in moving}
        self._summed = 0  # buckets whose sum over the ranks has been started in this step

    def flat_statistics(self, weights: Weights) -> np.ndarray:
        """One spare number keeps the vector from being empty in a network with no BatchNorm."""
        return np.append(self.statistics_layout.flatten(weights), np.float32(0))

    @abstractmethod
    def forward(self, images: Staged, seed: int) -> Array:
        """The embeddings. `seed` decides the dropout."""

    @abstractmethod
    def try_forward(self, images: Staged) -> Array:
        """Like `forward`, between two steps, but it leaves no trace."""

    @abstractmethod
    def backward(self, gradient: Any, first: bool, last: bool) -> None:
        """Add this pass to the step's gradient. The last pass also starts summing it across the ranks."""

    @abstractmethod
    def _start_sum(self, index: int) -> None:
        """Start summing a bucket over the ranks."""

    def _sum_next_bucket(self) -> None:
        """The buckets are summed from the last to the first, on every rank."""
        self._summed += 1
        self._start_sum(len(self.buckets) - self._summed)

    def abstain(self) -> None:
        """After an error: send NaN for the gradients that the other ranks still wait for, so that all skip the step."""
        waiting: list[Bucket[Any]] = self.buckets[: len(self.buckets) - self._summed]
        for bucket in reversed(waiting):
            bucket.gradient[:] = np.nan
            self._sum_next_bucket()

    def square_norm(self) -> Array:
        """Of the step's gradient, summed over the ranks."""
        first, *others = (self.store.square_sum(bucket.gradient) for bucket in self.buckets)
        return sum(others, first)  # type: ignore[call-overload]

    def unused(self, bucket: Bucket[Native]) -> dict[str, Native]:
        """The parameters that may have taken no part in this step, each with a flag: 1 if no rank used it."""
        return {}

    @abstractmethod
    def _settle_buffers(self, skip: Any) -> None: ...

    def settle(self, skip: Array) -> None:
        """End a step. Keep what it did to the buffers or, if `skip`, go back to those from before it."""
        self._settle_buffers(skip)
        self._summed = 0

    @abstractmethod
    def set_buffers(self, buffers: Weights) -> None:
        """Between two steps."""

    def counters(self) -> Weights:
        return {}

    def native(self, array: Any) -> Native:
        """One of the head's arrays as one of `store`."""
        return array

    def buffers(self, statistics: Native) -> Weights:
        """A copy, with the statistics taken from this vector, which is laid out like its own."""
        return self.counters() | self.statistics_layout.copies(self.store.numpy(statistics))

    def named(self, buckets: list[Native], statistics: Native) -> Weights:
        """A copy of all weights, with the moving ones taken from these vectors, which are laid out like its own."""
        found = self.fixed | self.buffers(statistics)
        for bucket, flat in zip(self.buckets, buckets, strict=True):
            found |= bucket.layout.copies(self.store.numpy(flat))
        return {name: found[name] for name in self.network.weight_shapes}

    def weights(self) -> Weights:
        """A copy of this rank's parameters and buffers."""
        return self.named([bucket.weight for bucket in self.buckets], self.statistics)


class Engine(ABC):
    name: str
    arrays: Arrays  # those of embeddings, the head and the collectives
    world: World

    def __init__(self, launch: Launch, threads: int, gpu: int | None) -> None:
        self.launch, self.threads, self.gpu = launch, threads, gpu
        self._undo = ExitStack()

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"gpu {self.gpu}"

    @abstractmethod
    def precision(self, wanted: str) -> str:
        """What `auto` means here. Raises if `wanted` cannot run."""

    @abstractmethod
    def backbone(self, model: Model[Network], execution: Execution) -> Backbone: ...

    @abstractmethod
    def _embedder(self, model: Model[Network], precision: str) -> Embedder: ...

    def embedder(self, model: Model[Network], precision: str = "fp32", fold: bool = True) -> Embedder:
        if fold and isinstance(model.network, Graph):
            model = for_inference(Model(model.network, model.weights))
        return self._embedder(model, precision)

    @abstractmethod
    def head_arrays(self, precision: str, compiled: bool = False) -> Arrays: ...

    def stage(self, images: np.ndarray) -> Staged:
        """Make a batch ready for `Backbone.forward`. Runs in the loader's threads."""
        return images

    def worth_compiling(self, network: Network, multiplications: float) -> bool:
        """Whether a run of so many multiplications on each rank repays compiling the network."""
        return False

    def memory(self) -> int:
        """The bytes that this rank may use on its device."""
        return host_memory(self.launch)

    def peak_gpu_memory(self) -> int:
        return 0

    def close(self) -> None:
        """Put back what this engine changed in its framework's settings. The ranks stay joined."""
        self._undo.close()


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
