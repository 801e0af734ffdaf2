"""A graph's forward and backward pass in PyTorch, with no state of a run. Each touches only the device."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from facemill.engines import torch_graph
from facemill.engines.buckets import Block, Bucket
from facemill.engines.torch_arrays import compile_function
from facemill.networks.graph import INPUT, Graph, Node

# A block's input and weights, to its output and the batch's statistics in its BatchNorms.
BlockFunction = Callable[[Tensor, list[Tensor]], tuple[Tensor, Tensor]]


class Gradient(NamedTuple):
    """Of one bucket, in the order of its layout."""

    filters: Tensor  # at the working precision
    others: Tensor


class Blocks(Protocol):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, and the batch's mean and unbiased variance in each BatchNorm that is not frozen."""

    def backward(self, gradient: Tensor) -> Iterator[Gradient]:
        """Each bucket's gradient as soon as it is computed, from the last bucket to the first."""

    def forget(self) -> None:
        """Let go of what the latest forward pass kept, since no backward pass will follow."""


def measures(node: Node) -> bool:
    return bool(node.statistics) and not node.attrs["use_global_stats"]


def _given(node: Node) -> tuple[str, ...]:
    """The weights that a node reads in training."""
    return node.params[:2] if measures(node) else node.params


def _anonymous(block: Block) -> Block:
    """The block with its nodes and weights named by their place, so that blocks of one kind are equal."""
    names = {block[0].inputs[0]: INPUT} | {node.name: str(place) for place, node in enumerate(block)}
    return tuple(
        replace(
            node,
            name=names[node.name],
            inputs=tuple(names[name] for name in node.inputs),
            params=tuple(f"{names[node.name]}.{place}" for place in range(len(node.params))),
        )
        for node in block
    )


def _block_function(block: Block, channels: list[int]) -> BlockFunction:
    """`channels` has the length of each statistic that the block measures."""
    steps = torch_graph.plan(block)
    names = [name for node in block for name in _given(node)]
    names += [name for node in block if measures(node) for name in node.statistics]

    def run(x: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        measured = torch.zeros(sum(channels), device=x.device)
        named = dict(zip(names, [*weights, *measured.split(channels)], strict=True))
        return torch_graph.run(steps, x, named, torch_graph.Mode.MEASURING), measured

    return run


class _Record(NamedTuple):
    """The ends of one bucket's autograd graph."""

    leaves: list[Tensor]  # the filters, the other weights and, after the first bucket, the input
    output: Tensor


class DirectBlocks:
    """Calls PyTorch block by block. Blocks of one kind share their compiled code, so depth adds no time to compile.

    Each bucket is an autograd graph of its own, so its gradient can be on the wire while the next is computed.
    """

    def __init__(
        self,
        graph: Graph,
        runs: list[tuple[list[Block], Bucket[Tensor]]],
        constants: dict[str, Tensor],
        precision: str,
        compiled: bool,
    ) -> None:
        self.runs, self.constants, self.precision = runs, constants, precision
        self.records: list[_Record] = []
        self.functions: dict[str, BlockFunction] = {}  # by the name of the block's last node
        kinds: dict[str, BlockFunction] = {}
        for block in (block for blocks, _ in runs for block in blocks):
            channels = [graph.weight_shapes[name][0] for node in block if measures(node) for name in node.statistics]
            kind = repr((_anonymous(block), channels))
            if kind not in kinds:
                function = _block_function(_anonymous(block), channels)
                kinds[kind] = compile_function(function, dynamic=False) if compiled else function
            self.functions[block[-1].name] = kinds[kind]

    def _weights(self, bucket: Bucket[Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Two leaves, and each weight as a view of one. All of a bucket's filters are cast in one call."""
        sizes, count = bucket.layout.sizes, len(bucket.layout.turned)
        filters, others = bucket.weight.split([sum(sizes[:count]), sum(sizes[count:])])
        filters = filters.to(torch_graph.DTYPES[self.precision]).detach().requires_grad_()
        others = others.detach().requires_grad_()
        return [filters, others], bucket.layout.shaped([*filters.split(sizes[:count]), *others.split(sizes[count:])])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x, measured, self.records = images, [], []
        for blocks, bucket in self.runs:
            leaves, weights = self._weights(bucket)
            weights |= self.constants
            if self.records:
                leaves.append(x := x.detach().requires_grad_())
            for block in blocks:
                given = [weights[name] for node in block for name in _given(node)]
                with torch_graph.autocast(x.device, self.precision):
                    x, statistics = self.functions[block[-1].name](x, given)
                measured.append(statistics)
            self.records.append(_Record(leaves, x))
        return x.detach().flatten(1).float(), torch.cat(measured)

    def backward(self, gradient: Tensor) -> Iterator[Gradient]:
        flowing = [gradient.reshape(self.records[-1].output.shape).to(self.records[-1].output.dtype)]
        while self.records:
            leaves, output = self.records.pop()
            filters, others, *flowing = torch.autograd.grad([output], leaves, flowing, materialize_grads=True)
            yield Gradient(filters, others)

    def forget(self) -> None:
        self.records = []
