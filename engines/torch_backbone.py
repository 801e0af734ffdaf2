"""A network in training on PyTorch. Graphs and modules differ only in their Passes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from facemill import randomness
from facemill.engines.base import Backbone, Execution
from facemill.engines.buckets import Bucket
from facemill.engines.torch_arrays import TorchArrays
from facemill.engines.torch_graph_passes import GraphPasses
from facemill.engines.torch_module_passes import ModulePasses
from facemill.engines.torch_passes import Passes
from facemill.engines.torch_world import Distributed
from facemill.engines.world import World
from facemill.networks.base import Model, Network, Weights
from facemill.networks.graph import Graph
from facemill.networks.modules.network import ModuleNetwork


class TorchBackbone(Backbone[Tensor]):
    """Gradients are summed in the same order on every step and after every resume."""

    store: TorchArrays
    passes: Passes

    def __init__(self, model: Model[Network], arrays: TorchArrays, world: World, execution: Execution) -> None:
        network = model.network
        if isinstance(network, ModuleNetwork):
            super().__init__(model, arrays, world.size, network.survey.channels_last, tallied=True)
            self.passes = ModulePasses(self, network, model.weights, arrays, execution)
        else:
            assert isinstance(network, Graph)
            super().__init__(model, arrays, world.size, channels_last=True)
            self.passes = GraphPasses(self, network, arrays, world.size, execution)
        self.world, self.reductions = world, list[torch.distributed.Work]()
        self._always = arrays.zeros(1) + 1

    @contextmanager
    def _drawing_from(self, seed: int) -> Iterator[None]:
        if self.passes.random and self.store.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with randomness.seeded(seed) if self.passes.random else nullcontext():
            yield

    def _embed(self, images: Tensor, seed: int) -> Tensor:
        with self._drawing_from(seed), torch.enable_grad():
            return self.passes.forward(self.store.upload(images))

    def forward(self, images: Tensor, seed: int) -> Tensor:
        return self._embed(images, seed)

    def try_forward(self, images: Tensor) -> Tensor:
        changeable = [bucket.weight for bucket in self.buckets] if isinstance(self.passes, ModulePasses) else []
        with self.store.undone_if(self._always, changeable):
            try:
                return self._embed(images, 0)
            finally:
                self.passes.forget()
                self.passes.settle(skip=self._always)

    def backward(self, gradient: Tensor, first: bool, last: bool) -> None:
        with randomness.LOCK if self.passes.random else nullcontext():  # a recomputed block draws again
            self.passes.backward(gradient, add=not first, done=self._sum_next_bucket if last else lambda: None)

    def _start_sum(self, index: int) -> None:
        if isinstance(self.world, Distributed):
            self.reductions.append(self.world.start_sum(self.buckets[index].summed))

    def abstain(self) -> None:
        self.passes.forget()
        super().abstain()

    def square_norm(self) -> Tensor:
        while self.reductions:
            self.reductions.pop().wait()
        return super().square_norm()  # type: ignore[return-value]

    def unused(self, bucket: Bucket[Tensor]) -> dict[str, Tensor]:
        places = {name: bucket.layout.size + place for place, name in enumerate(bucket.layout.shapes)}
        return {name: bucket.summed[at : at + 1] == 0 for name, at in places.items() if name in self.passes.unused}

    def _settle_buffers(self, skip: Tensor) -> None:
        self.passes.settle(skip)

    def set_buffers(self, buffers: Weights) -> None:
        self.statistics.copy_(self.store.array(self.flat_statistics(buffers)))
        self.passes.set_counters(buffers)
        self.passes.settle(skip=self._always)

    def counters(self) -> Weights:
        return self.passes.counters()
