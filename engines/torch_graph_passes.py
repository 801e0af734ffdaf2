"""A graph's Passes: its blocks, perhaps as CUDA graphs, and BatchNorm's running statistics as MXNet keeps them."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from facemill import randomness
from facemill.engines.base import Backbone, Execution
from facemill.engines.buckets import Layout, runs_of_blocks
from facemill.engines.torch_arrays import TorchArrays
from facemill.engines.torch_blocks import Blocks, DirectBlocks, measures
from facemill.engines.torch_capture import captured_if_sound
from facemill.networks.base import Weights
from facemill.networks.graph import Graph
from facemill.networks.modules.survey import laid_out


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


class GraphPasses:
    def __init__(
        self, backbone: Backbone[Tensor], graph: Graph, arrays: TorchArrays, ranks: int, execution: Execution
    ) -> None:
        self.buckets, self.unused = backbone.buckets, set[str]()
        self.random = any(node.op == "Dropout" for node in graph.nodes)
        self.running = RunningStatistics(backbone.statistics, graph, execution.batch_size, arrays)
        constants = {name: laid_out(arrays.array(values), True) for name, values in backbone.fixed.items()}
        constants |= backbone.statistics_layout.views(backbone.statistics)
        runs = list(zip(runs_of_blocks(graph, ranks), self.buckets, strict=True))
        self.blocks: Blocks = DirectBlocks(graph, runs, constants, execution.precision, execution.compiled)
        if execution.captured and arrays.device.type == "cuda":
            batch = torch.zeros((execution.batch_size, *graph.image_size, 3), dtype=torch.uint8, device=arrays.device)
            with randomness.seeded(0):  # the trial seeds them
                self.blocks = captured_if_sound(self.blocks, batch, graph.embedding_size, len(self.buckets))

    def forward(self, images: Tensor) -> Tensor:
        embeddings, measured = self.blocks.forward(images)
        self.running.add(measured)
        return embeddings

    def backward(self, gradient: Tensor, add: bool, done: Callable[[], None]) -> None:
        for bucket, parts in zip(reversed(self.buckets), self.blocks.backward(gradient), strict=True):
            for total, part in zip(bucket.gradient.split([len(part) for part in parts]), parts, strict=True):
                if add:
                    total.add_(part)
                else:
                    total.copy_(part)
            done()

    def forget(self) -> None:
        self.blocks.forget()

    def settle(self, skip: Tensor) -> None:
        self.running.settle(skip)

    def set_counters(self, buffers: Weights) -> None:
        """A graph has none."""

    def counters(self) -> Weights:
        return {}
