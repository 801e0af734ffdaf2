"""The tensors of an ONNX file as views of a graph's nodes, and the graph that grows as they are used.

Exporters spell one layer in many ways, so rearranging a tensor or scaling it by constants adds no node at first. It
only changes the view. A node appears when a layer reads the view, and then it is the same for every spelling.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from facemill.networks.base import Shape, Weights
from facemill.networks.graph import INPUT, LINEAR, Node, output_shape
from facemill.networks.passes import EPS

NO_PADS = (0, 0, 0, 0)  # top, left, bottom, right
NAMES = {"Convolution": "conv", "FullyConnected": "dense", "BatchNorm": "norm", "LeakyReLU": "prelu"}
WEIGHT_NAMES = {"BatchNorm": ("gamma", "beta", "moving_mean", "moving_var"), "LeakyReLU": ("gamma",)}


class Unsupported(Exception):
    """The message completes "the operator X"."""


@dataclass(frozen=True, eq=False)
class View:
    """One image's part of a tensor of the file: (node * scale + shift), rearranged by `places`, then padded."""

    node: str
    places: np.ndarray | None = None  # for each of its elements, the flat index in the node's output
    scale: np.ndarray = field(default_factory=lambda: np.ones(1))  # one number, or one for each channel of the node
    shift: np.ndarray = field(default_factory=lambda: np.zeros(1))
    pads: tuple[int, ...] = NO_PADS


@dataclass(frozen=True, eq=False)
class Mixed:
    """A whole batch of a view, rearranged so that its first axis is no longer the batch. It may become a view again."""

    of: View
    places: np.ndarray  # in the batch of the node's outputs


@dataclass(frozen=True)
class Length:
    """A step on the way to a view's Euclidean length: its squares, their sum, or the root of that."""

    of: View
    stage: str


class Layers:
    def __init__(self, input_shape: Shape) -> None:
        self.nodes: list[Node] = []
        self.weights: Weights = {}
        self.shapes = {INPUT: input_shape}
        self._counts: Counter[str] = Counter()
        self._pixels = {INPUT}  # the nodes in front of the first trained layer
        self._scaled: dict[View, str] = {}

    def add(self, op: str, inputs: list[str], *arrays: np.ndarray, frozen: bool = False, **attrs: Any) -> str:
        kind = "input" if frozen else NAMES.get(op, op.strip("_").lower())
        self._counts[kind] += 1
        name = f"{kind}{self._counts[kind]}"
        params = tuple(f"{name}_{part}" for part in WEIGHT_NAMES.get(op, ("weight", "bias"))[: len(arrays)])
        node = Node(op, name, tuple(inputs), params, attrs, frozen)
        try:
            self.shapes[name] = output_shape(node, [self.shapes[each] for each in inputs])
        except (ValueError, IndexError):
            raise Unsupported(" on inputs of these shapes") from None
        if self._pixels.issuperset(inputs) and (frozen or op not in LINEAR):
            self._pixels.add(name)
        self.nodes.append(node)
        self.weights |= {param: np.array(values, np.float32) for param, values in zip(params, arrays, strict=True)}
        return name

    def shape(self, view: View) -> Shape:
        """As the file sees it."""
        return self.shapes[view.node] if view.places is None else view.places.shape

    def places(self, view: View) -> np.ndarray:
        shape = self.shapes[view.node]
        return np.arange(math.prod(shape), dtype=np.int32).reshape(shape) if view.places is None else view.places

    def rearranged(self, view: View, places: np.ndarray) -> View:
        unchanged = np.array_equal(places, self.places(View(view.node)))
        return replace(view, places=None if unchanged else places)

    def scaled(self, view: View) -> str:
        """A node with the view's values, in the layout of the view's own node."""
        if (view.scale == 1).all() and not view.shift.any():
            return view.node
        if view not in self._scaled:
            self._scaled[view] = self._scale(view)
        return self._scaled[view]

    def _scale(self, view: View) -> str:
        of_pixels, channels = view.node in self._pixels, self.shapes[view.node][0]
        if of_pixels and view.scale.size == view.shift.size == 1 and view.scale.any():
            centred = self.add("_minus_scalar", [view.node], scalar=-view.shift.item() / view.scale.item())
            return self.add("_mul_scalar", [centred], scalar=view.scale.item())
        arrays = (np.broadcast_to(each, channels) for each in (view.scale, view.shift, 0, 1 - EPS))
        attrs: dict[str, Any] = {"eps": EPS, "fix_gamma": False, "use_global_stats": True}
        return self.add("BatchNorm", [view.node], *arrays, frozen=of_pixels, **attrs)

    def node(self, view: View) -> str:
        """A node whose output is the view."""
        if view.pads != NO_PADS:
            raise Unsupported(" after a Pad")
        name, places = self.scaled(view), view.places
        if places is None:
            return name
        plain = self.places(View(name))
        if np.array_equal(places.ravel(), plain.ravel()) and 1 <= places.ndim <= 3:
            return self.add("Reshape", [name], shape=(0, *places.shape))
        if places.ndim == plain.ndim == 3:
            channels = places[:, 0, 0] // plain[0].size
            if np.array_equal(places, plain[channels]):
                choice = np.eye(len(plain))[channels, :, None, None]
                return self.add("Convolution", [name], choice, frozen=True, num_filter=len(choice), no_bias=True)
            stride = tuple(-(-whole // part) for whole, part in zip(plain.shape[1:], places.shape[1:], strict=True))
            if np.array_equal(places, plain[:, :: stride[0], :: stride[1]]):
                return self.add("Pooling", [name], stride=stride)
        raise Unsupported(" on a tensor that was rearranged like this one")

    def by_channel(self, view: View, constant: np.ndarray) -> tuple[View, np.ndarray]:
        """A constant that is broadcast against the view, as one number or one for each channel of the view's node."""
        constant = constant.astype(np.float64)
        if view.pads != NO_PADS:
            raise Unsupported(" after a Pad")
        if constant.size == 1:
            return view, constant.reshape(1)
        try:
            spread = np.broadcast_to(constant, (1, *self.shape(view)))[0]
        except ValueError:
            raise Unsupported(" with a constant that is larger than its input") from None
        shape = self.shapes[view.node]
        channel_of, values = self.places(view) // math.prod(shape[1:]), np.zeros(shape[0])
        values[channel_of] = spread
        if np.array_equal(values[channel_of], spread, equal_nan=True):
            return view, values
        if view.places is None:
            raise Unsupported(" with a constant that differs from pixel to pixel")
        return self.by_channel(View(self.node(view)), constant)

    def affine(self, view: View, scale: np.ndarray, shift: np.ndarray) -> View:
        """view * scale + shift."""
        view, factor = self.by_channel(view, scale)
        view = replace(view, scale=view.scale * factor, shift=view.shift * factor)
        view, term = self.by_channel(view, shift)
        return replace(view, shift=view.shift + term)

    def elementwise(self, op: str, view: View, *arrays: np.ndarray, **attrs: Any) -> View:
        if view.pads != NO_PADS:
            raise Unsupported(" after a Pad")
        return View(self.add(op, [self.scaled(view)], *arrays, **attrs), view.places)

    def combine(self, op: str, first: View, second: View) -> View:
        """`op` is broadcast_add or broadcast_mul."""
        alike = self.shapes[first.node] == self.shapes[second.node] and first.pads == second.pads == NO_PADS
        if alike and np.array_equal(self.places(first), self.places(second)):
            op = "elemwise_add" if op == "broadcast_add" else op
            return View(self.add(op, [self.scaled(first), self.scaled(second)]), first.places)
        return View(self.add(op, [self.node(first), self.node(second)]))

    def dense(self, view: View, weight: np.ndarray, bias: np.ndarray) -> View:
        """`weight` has a row for each output. The order of the view's elements goes into it."""
        if len(self.shape(view)) != 1:
            raise Unsupported(" on tokens, and not on one vector for each image")
        columns = np.zeros((len(weight), math.prod(self.shapes[view.node])), np.float32)
        columns[:, self.places(view)] = weight
        bias = np.broadcast_to(bias.ravel(), len(weight))
        return View(self.add("FullyConnected", [self.scaled(view)], columns, bias, num_hidden=len(weight)))
