"""Weights in flat vectors, and cutting a network into buckets, whose gradients are reduced together."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np

from facemill.engines.arrays import Native
from facemill.networks.base import Network, Weights
from facemill.networks.graph import LINEAR, Graph, Node

BUCKET_ELEMENTS = 6_000_000  # of gradient, reduced in one call while the backward pass goes on
Block = tuple[Node, ...]  # reads one value from the nodes before it, and only its last node is read after it
Piece = TypeVar("Piece")


class Layout:
    """Where named arrays lie in one flat vector. With `channels_last`, a filter's input channel varies fastest."""

    def __init__(self, network: Network, names: Iterable[str], channels_last: bool = False) -> None:
        self.shapes = {name: network.weight_shapes[name] for name in names}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        ends = accumulate(self.sizes)
        self.spans = {
            name: slice(end - size, end) for name, size, end in zip(self.shapes, self.sizes, ends, strict=True)
        }
        self.turned = {name for name, shape in self.shapes.items() if channels_last and len(shape) == 4}

    def flatten(self, weights: Weights) -> np.ndarray:
        parts = (weights[name].transpose(0, 2, 3, 1) if name in self.turned else weights[name] for name in self.shapes)
        return np.concatenate([np.zeros(0, np.float32), *(part.ravel() for part in parts)])

    def shaped(self, parts: Sequence[Any]) -> dict[str, Any]:
        """Views in the arrays' own shapes, of the flat vector's part for each. Any engine's arrays will do."""
        views = {}
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            if name in self.turned:
                filters, channels, height, width = shape
                views[name] = part.reshape(filters, height, width, channels).swapaxes(1, 3).swapaxes(2, 3)
            else:
                views[name] = part.reshape(shape)
        return views

    def views(self, flat: Any) -> dict[str, Any]:
        return self.shaped([flat[span] for span in self.spans.values()])

    def copies(self, flat: np.ndarray) -> Weights:
        return {name: view.copy() for name, view in self.views(flat).items()}


@dataclass
class Bucket(Generic[Native]):
    """Some trained parameters, with their values and their gradient each in one flat vector."""

    layout: Layout
    weight: Native
    gradient: Native
    summed: Native  # what is summed over the ranks: the gradient, and perhaps more after it


def grouped(network: Network, names: Iterable[str], channels_last: bool) -> Layout:
    """A bucket's layout, with each parameter group in one stretch. Filters come first, to be cast at once."""
    undecayed, shapes = network.undecayed, network.weight_shapes
    ordered = sorted(names, key=lambda name: (name in undecayed, len(shapes[name]) != 4))
    return Layout(network, ordered, channels_last)


def runs(pieces: Iterable[Piece], weights_in: Callable[[Piece], int]) -> list[list[Piece]]:
    """Runs of about BUCKET_ELEMENTS weights. The first is small: nothing is left to hide its reduction."""
    found: list[list[Piece]] = [[]]
    size = BUCKET_ELEMENTS * 3 // 4
    for piece in pieces:
        weights = weights_in(piece)
        if size >= BUCKET_ELEMENTS and weights:
            found.append([])
            size = 0
        found[-1].append(piece)
        size += weights
    return found


def trained_in(graph: Graph, nodes: Iterable[Node]) -> list[str]:
    return [name for node in nodes for name in node.trained if name not in graph.frozen]


def _weights_in(graph: Graph, nodes: Iterable[Node]) -> int:
    return sum(math.prod(graph.weight_shapes[name]) for name in trained_in(graph, nodes))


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


def runs_of_blocks(graph: Graph, ranks: int) -> list[list[Block]]:
    """The blocks of each bucket. A job of one rank reduces nothing, so it has one bucket."""
    return runs(blocks(graph), lambda block: _weights_in(graph, block)) if ranks > 1 else [blocks(graph)]


def runs_of_parameters(network: Network, ranks: int) -> list[list[str]]:
    """The names in each bucket. A graph's are cut between its blocks."""
    if isinstance(network, Graph):
        return [trained_in(network, sum(run, ())) for run in runs_of_blocks(network, ranks)]
    if ranks == 1:
        return [list(network.trained)]
    return runs(network.trained, lambda name: math.prod(network.weight_shapes[name]))
