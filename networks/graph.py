"""A network as plain data: typed nodes that map one to one onto MXNet's symbol JSON."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from facemill.errors import FacemillError
from facemill.networks.base import Cost, Shape

INPUT = "data"

# Every operator that the engines and the ONNX export take, with its attributes at MXNet's defaults.
OPERATORS: dict[str, dict[str, Any]] = {
    "Convolution": {
        "kernel": (1, 1), "num_filter": 0, "stride": (1, 1), "pad": (0, 0), "dilate": (1, 1), "num_group": 1,
        "no_bias": False,
    },
    "BatchNorm": {"eps": 1e-3, "momentum": 0.9, "fix_gamma": True, "use_global_stats": False},
    "LeakyReLU": {"act_type": "leaky", "slope": 0.25},
    "Activation": {"act_type": "relu"},
    "clip": {"a_min": 0.0, "a_max": 0.0},
    "Pooling": {
        "kernel": (1, 1), "pool_type": "max", "global_pool": False, "stride": (1, 1), "pad": (0, 0),
        "pooling_convention": "valid", "count_include_pad": True,
    },
    "FullyConnected": {"num_hidden": 0, "no_bias": False},
    "Flatten": {},
    "Reshape": {"shape": ()},
    "Dropout": {"p": 0.5},
    "Concat": {},
    "L2Normalization": {"eps": 1e-10},
    "elemwise_add": {},
    "broadcast_add": {},
    "broadcast_mul": {},
    "_plus_scalar": {"scalar": 0.0},
    "_minus_scalar": {"scalar": 0.0},
    "_mul_scalar": {"scalar": 1.0},
    "_div_scalar": {"scalar": 1.0},
    "_copy": {},
}  # fmt: skip
LINEAR = ("Convolution", "FullyConnected")
BINARY = ("elemwise_add", "broadcast_add", "broadcast_mul")
LARGEST_VALUE = 1 << 27  # in elements, of one node's output for one image


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    inputs: tuple[str, ...]  # names of earlier nodes, or INPUT
    params: tuple[str, ...] = ()  # names of weights, in MXNet's order; BatchNorm ends with its two statistics
    attrs: dict[str, Any] = field(default_factory=dict)
    frozen: bool = False  # training leaves its weights alone

    def __post_init__(self) -> None:
        object.__setattr__(self, "attrs", OPERATORS[self.op] | self.attrs)

    @property
    def is_prelu(self) -> bool:
        return self.op == "LeakyReLU" and self.attrs["act_type"] == "prelu"

    @property
    def statistics(self) -> tuple[str, ...]:
        return self.params[2:] if self.op == "BatchNorm" else ()

    @property
    def trained(self) -> tuple[str, ...]:
        """The weights that an optimiser moves: no running statistics, and no fixed scale."""
        if self.frozen:
            return ()
        return self.params[int(self.attrs["fix_gamma"]) : 2] if self.op == "BatchNorm" else self.params


@dataclass(frozen=True)
class Graph:
    """A Network of nodes in running order. The input is RGB 0-255 in NCHW; the last node is the embedding."""

    nodes: tuple[Node, ...]
    image_size: tuple[int, int] = (112, 112)
    frozen: frozenset[str] = frozenset()  # weights that this job leaves alone; no file keeps that

    @property
    def output(self) -> str:
        return self.nodes[-1].name

    @property
    def embedding_size(self) -> int:
        return math.prod(self.shapes[self.output])

    @property
    def statistics(self) -> list[str]:
        return [name for node in self.nodes for name in node.statistics]

    @property
    def counters(self) -> list[str]:
        return []

    @property
    def trained(self) -> list[str]:
        return [name for node in self.nodes for name in node.trained if name not in self.frozen]

    @property
    def undecayed(self) -> frozenset[str]:
        return frozenset(name for name, shape in self.weight_shapes.items() if len(shape) == 1)

    def freezing(self, names: frozenset[str]) -> "Graph":
        def still(node: Node) -> Node:
            is_frozen = node.statistics and names.issuperset(node.statistics)
            return replace(node, attrs=node.attrs | {"use_global_stats": True}) if is_frozen else node

        return replace(self, nodes=tuple(map(still, self.nodes)), frozen=self.frozen | names)

    @property
    def parameter_count(self) -> int:
        """With any fixed scale, and without running statistics."""
        statistics = set(self.statistics)
        return sum(math.prod(shape) for name, shape in self.weight_shapes.items() if name not in statistics)

    @property
    def cost(self) -> Cost:
        layers = [node for node in self.nodes if node.op in LINEAR]
        products = (math.prod(self.weight_shapes[n.params[0]]) * math.prod(self.shapes[n.name][1:]) for n in layers)
        return Cost(
            multiplications=sum(products),
            activations=sum(math.prod(self.shapes[node.inputs[0]]) for node in self.nodes if node.params),
            depthwise=any(node.attrs.get("num_group", 1) > 1 for node in layers),
        )

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        """The nodes that read each node's output."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                readers[name].append(node)
        return readers

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Each node's output shape for one image."""
        shapes: dict[str, Shape] = {INPUT: (3, *self.image_size)}
        for node in self.nodes:
            try:
                shapes[node.name] = output_shape(node, [shapes[name] for name in node.inputs])
                fits = min(shapes[node.name]) > 0 and math.prod(shapes[node.name]) <= LARGEST_VALUE
            except (ValueError, IndexError, ArithmeticError):
                fits = False
            if not fits:
                height, width = self.image_size
                raise FacemillError(f"node {node.name!r} ({node.op}) does not fit its input at {height}x{width}")
        return shapes

    @cached_property
    def weight_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        statistics = set(self.statistics)
        for node in self.nodes:
            before, after = self.shapes[node.inputs[0]], self.shapes[node.name]
            own = [after[:1]] * len(node.params)
            if node.op == "Convolution":
                own[0] = (after[0], before[0] // node.attrs["num_group"], *node.attrs["kernel"])
            elif node.op == "FullyConnected":
                own[0] = (after[0], math.prod(before))
            for place, (name, shape) in enumerate(zip(node.params, own, strict=True)):
                # Only a BatchNorm has more than two, and those are its statistics.
                if shapes.setdefault(name, shape) != shape or name == INPUT or (name in statistics) != (place >= 2):
                    raise FacemillError(f"node {node.name!r} and another use {name!r} for different things")
        return shapes


def _window(node: Node, size: Shape) -> Shape:
    attrs = node.attrs
    rounded = math.ceil if attrs.get("pooling_convention") == "full" else math.floor
    axes = zip(size, attrs["kernel"], attrs["stride"], attrs["pad"], attrs.get("dilate", (1, 1)), strict=True)
    return tuple(rounded((n + 2 * pad - gap * (kernel - 1) - 1) / stride) + 1 for n, kernel, stride, pad, gap in axes)


def _reshaped(shape: Shape, wanted: Shape) -> Shape:
    """In `wanted`, 0 keeps an axis and -1 takes what is left."""
    sizes = [shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
    if math.prod(sizes) != math.prod(shape):
        raise ValueError("another number of elements")
    return tuple(sizes)


def output_shape(node: Node, inputs: list[Shape]) -> Shape:
    """Raises ValueError if the inputs do not suit the node."""
    first = inputs[0]
    if any(len(shape) != len(first) for shape in inputs):
        raise ValueError("inputs with different numbers of axes")
    match node.op:
        case "Convolution":
            if first[0] % node.attrs["num_group"] or node.attrs["num_filter"] % node.attrs["num_group"]:
                raise ValueError("channels that the groups do not divide")
            return (node.attrs["num_filter"], *_window(node, first[1:]))
        case "Pooling":
            channels, height, width = first
            return (channels, *((1, 1) if node.attrs["global_pool"] else _window(node, (height, width))))
        case "FullyConnected":
            return (node.attrs["num_hidden"],)
        case "Flatten":
            return (math.prod(first),)
        case "Reshape":  # the batch axis stays as it is
            return _reshaped(first, node.attrs["shape"][1:])
        case "Concat":
            if any(shape[1:] != first[1:] for shape in inputs):
                raise ValueError("inputs of different sizes")
            return (sum(shape[0] for shape in inputs), *first[1:])
        case "elemwise_add" if inputs[1] != first:
            raise ValueError("inputs of different sizes")
    return np.broadcast_shapes(*inputs)
