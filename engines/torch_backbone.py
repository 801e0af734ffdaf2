"""A network in training on PyTorch: its passes, the sums of their gradients, and BatchNorm's running statistics."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from facemill.engines.arrays import Array
from facemill.engines.base import Backbone
from facemill.engines.buckets import Block, Layout
from facemill.engines.torch_arrays import TorchArrays
from facemill.engines.torch_capture import captured_if_sound
from facemill.engines.torch_passes import DirectPasses, Passes, measures
from facemill.networks.graph import Graph, Model, Weights


class RunningStatistics:
    """Blends each batch's statistics into the running ones, which change only when the step turns out to count."""

    def __init__(self, kept: Tensor, graph: Graph, batch_size: int, arrays: TorchArrays) -> None:
        place_of = Layout(graph, graph.statistics).views(np.arange(len(kept)))
        places, old, new = [], [], []
        for node in filter(measures, graph.nodes):
            channels, *area = graph.shapes[node.name]
            momentum = node.attrs["momentum"]
            biased = 1 - 1 / (batch_size * math.prod(area))  # MXNet keeps the biased variance, so both engines do
            places += [place for name in node.statistics for place in place_of[name]]
            old += [momentum] * 2 * channels
            new += [1 - momentum] * channels + [(1 - momentum) * biased] * channels
        self.places = arrays.array(np.array(places, int))
        self.old_share, self.new_share = arrays.array(np.array(old, float)), arrays.array(np.array(new, float))
        self.kept, self.pending = kept, kept[self.places]

    def add(self, measured: Tensor) -> None:
        self.pending = self.pending * self.old_share + measured * self.new_share

    def settle(self, skip: Tensor) -> None:
        self.pending = torch.where(skip > 0, self.kept[self.places], self.pending)
        self.kept.index_copy_(0, self.places, self.pending)


class TorchBackbone(Backbone):
    """Gradients are summed in the same order on every step and after every resume."""

    store: TorchArrays

    def __init__(
        self,
        model: Model,
        velocity: Weights | None,
        arrays: TorchArrays,
        ranks: int,
        *,
        batch_size: int,
        precision: str,
        compiled: bool = False,
        captured: bool = True,
    ) -> None:
        super().__init__(model, velocity, arrays, ranks)
        self.ranks, self.reductions = ranks, list[dist.Work]()
        self.running = RunningStatistics(self.statistics, self.graph, batch_size, arrays)
        constants = {name: arrays.array(value) for name, value in self.fixed.items()}
        constants |= self.statistics_layout.views(self.statistics)
        self.passes: Passes = DirectPasses(self.graph, self.buckets, constants, precision, compiled)
        if captured and arrays.device.type == "cuda":
            batch = torch.zeros((batch_size, *self.graph.image_size, 3), dtype=torch.uint8, device=arrays.device)
            self.passes = captured_if_sound(self.passes, batch, self.graph.embedding_size, len(self.buckets))

    def _layout(self, run: list[Block]) -> Layout:
        """The filters come first, and are channels-last like the activations, so that no gradient needs a copy."""
        shapes = super()._layout(run).shapes
        return Layout(self.graph, sorted(shapes, key=lambda name: len(shapes[name]) != 4), channels_last=True)

    def forward(self, images: Tensor, seed: int) -> Array:
        if self.random:
            torch.manual_seed(seed)
        embeddings, measured = self.passes.forward(self.store.upload(images))
        self.running.add(measured)
        return embeddings

    def try_forward(self, images: Tensor) -> Array:
        embeddings, _ = self.passes.forward(self.store.upload(images))
        self.passes.forget()
        return embeddings

    def backward(self, gradient: Array, first: bool, last: bool) -> None:
        for bucket, parts in zip(reversed(self.buckets), self.passes.backward(gradient), strict=True):
            for total, part in zip(bucket.gradient.split([len(part) for part in parts]), parts, strict=True):
                if first:
                    total.copy_(part)
                else:
                    total.add_(part)
            if last:
                self._sum_next_bucket()

    def _start_sum(self, index: int) -> None:
        if self.ranks > 1:
            self.reductions.append(dist.all_reduce(self.buckets[index].gradient, async_op=True))

    def square_norm(self) -> Array:
        while self.reductions:
            self.reductions.pop().wait()
        return super().square_norm()

    def _settle_statistics(self, skip: Array) -> None:
        self.running.settle(skip)
