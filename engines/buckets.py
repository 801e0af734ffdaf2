"""Cutting a network into blocks, which compile one by one, and buckets, whose gradients are reduced together."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from facemill.engines.arrays import Array
from facemill.networks.graph import LINEAR, Graph, Node, Weights

BUCKET_ELEMENTS = 6_000_000  # of gradient, reduced in one call while the backward pass goes on
Block = tuple[Node, ...]  # reads one value from the nodes before it, and only its last node is read after it


class Layout:
    """Where named arrays lie in one flat vector. With `channels_last`, a filter's input channel varies fastest."""

    def __init__(self, graph: Graph, names: Iterable[str], channels_last: bool = False) -> None:
        self.shapes = {name: graph.weight_shapes[name] for name in names}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self.turned = {name for name, shape in self.shapes.items() if channels_last and len(shape) == 4}

    def flatten(self, weights: Weights) -> np.ndarray:
        parts = (weights[name].transpose(0, 2, 3, 1) if name in self.turned else weights[name] for name in self.shapes)
        return np.concatenate([np.zeros(0, np.float32), *(part.ravel() for part in parts)])

    def shaped(self, parts: Sequence[Array]) -> dict[str, Array]:
        """Views in the arrays' own shapes, of the flat vector's part for each."""
        views = {}
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            if name in self.turned:
                filters, channels, height, width = shape
                views[name] = part.reshape(filters, height, width, channels).swapaxes(1, 3).swapaxes(2, 3)
            else:
                views[name] = part.reshape(shape)
        return views

    def views(self, flat: Array) -> dict[str, Array]:
        ends = accumulate(self.sizes)
        return self.shaped([flat[end - size : end] for size, end in zip(self.sizes, ends, strict=True)])


@dataclass
class Bucket:
    """A run of blocks, with their weights, momentum and gradient each in one flat vector."""

    blocks: list[Block]
    layout: Layout
    weight: Array
    velocity: Array
    gradient: Array


def _weights_in(graph: Graph, nodes: Iterable[Node]) -> int:
    return sum(math.prod(graph.weight_shapes[name]) for node in nodes for name in node.trained)


def blocks(graph: Graph) -> list[Block]:
    """Cut after each residual unit, and in a plain chain of layers after every BUCKET_ELEMENTS weights."""
    last_read = {name: place for place, node in enumerate(graph.nodes) for name in node.inputs}
    found, start, reach = [], 0, 0
    for place, node in enumerate(graph.nodes[:-1]):
        reach = max(reach, *(last_read[name] for name in node.inputs))
        if reach > place:  # a shortcut passes by
            continue
        block = graph.nodes[start : place + 1]
        heavy = graph.nodes[place + 1].op in LINEAR and _weights_in(graph, block) >= BUCKET_ELEMENTS
        if len(node.inputs) > 1 or heavy:
            found.append(block)
            start = place + 1
    return [*found, graph.nodes[start:]]


def runs_of_blocks(graph: Graph) -> list[list[Block]]:
    """Runs of about BUCKET_ELEMENTS weights. The first is small: nothing is left to hide its reduction."""
    runs: list[list[Block]] = [[]]
    size = BUCKET_ELEMENTS * 3 // 4
    for block in blocks(graph):
        weights = _weights_in(graph, block)
        if size >= BUCKET_ELEMENTS and weights:
            runs.append([])
            size = 0
        runs[-1].append(block)
        size += weights
    return runs
