"""The built-in backbones, with the parameter names of InsightFace's published graphs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from facemill.networks.base import Model, Weights
from facemill.networks.graph import INPUT, LINEAR, Graph, Node

IRESNET_UNITS = {
    "r18": (2, 2, 2, 2),
    "r34": (3, 4, 6, 3),
    "r50": (3, 4, 14, 3),
    "r100": (3, 13, 30, 3),
    "r200": (6, 26, 60, 6),
}
IR_UNITS = {"ir_18": "r18", "ir_34": "r34", "ir_50": "r50", "ir_101": "r100", "ir_se_50": "r50"}  # as in that IResNet
MOBILE_BLOCKS = {"y1": (1, 4, 6, 2), "y2": (2, 8, 16, 4)}
WIDE_MOBILE = {"mbf": ((1, 4, 6, 2), 2), "mbf_large": ((2, 8, 12, 4), 4)}  # blocks, and the widening
BATCH_NORM_PARAMS = ("gamma", "beta", "moving_mean", "moving_var")


class Builder:
    """Collects nodes. Each method takes the name of its input and returns the name of its output."""

    def __init__(self, eps: float, pixel_scale: float = 1 / 128) -> None:
        self.nodes: list[Node] = []
        self.eps = eps
        centred = self.node("_minus_scalar", "_minusscalar0", INPUT, scalar=127.5)
        self.pixels = self.node("_mul_scalar", "_mulscalar0", centred, scalar=pixel_scale)

    def node(self, op: str, name: str, *inputs: str, params: Sequence[str] = (), **attrs: Any) -> str:
        self.nodes.append(Node(op, name, inputs, tuple(f"{name}_{param}" for param in params), attrs))
        return name

    def conv(self, x: str, name: str, width: int, kernel: int, stride: int = 1, groups: int = 1) -> str:
        pad = 1 if kernel == 3 else 0
        return self.node(
            "Convolution",
            name,
            x,
            params=["weight"],
            num_filter=width,
            kernel=(kernel, kernel),
            stride=(stride, stride),
            pad=(pad, pad),
            num_group=groups,
            no_bias=True,
        )

    def norm(self, x: str, name: str) -> str:
        return self.node("BatchNorm", name, x, params=BATCH_NORM_PARAMS, eps=self.eps, fix_gamma=False)

    def prelu(self, x: str, name: str) -> str:
        return self.node("LeakyReLU", name, x, params=["gamma"], act_type="prelu")

    def add(self, x: str, shortcut: str) -> str:
        return self.node("elemwise_add", f"_plus{sum(node.op == 'elemwise_add' for node in self.nodes)}", x, shortcut)

    def dropout(self, x: str, chance: float) -> str:
        return self.node("Dropout", "dropout0", x, p=chance) if chance else x

    def finish(self, x: str, size: int, dropout: float, weight: str = "pre_fc1_weight", eps: float = 2e-5) -> Graph:
        x = self.dropout(x, dropout)
        self.nodes.append(Node("FullyConnected", "pre_fc1", (x,), (weight, "pre_fc1_bias"), {"num_hidden": size}))
        self.node("BatchNorm", "fc1", "pre_fc1", params=BATCH_NORM_PARAMS, eps=eps, fix_gamma=True)
        return Graph(tuple(self.nodes))


class ResidualBuilder(Builder):
    """IResNet's layers."""

    def gate(self, x: str, name: str, width: int) -> str:
        """Squeeze and excitation."""
        y = self.node("Pooling", f"{name}_pool", x, pool_type="avg", global_pool=True)
        y = self.node("Activation", f"{name}_relu", self.conv(y, f"{name}_conv1", width // 16, 1), act_type="relu")
        y = self.node("Activation", f"{name}_sigmoid", self.conv(y, f"{name}_conv2", width, 1), act_type="sigmoid")
        return self.node("broadcast_mul", f"{name}_mul", x, y)

    def branch(self, x: str, name: str, width: int, stride: int) -> str:
        x = self.conv(self.norm(x, f"{name}_bn1"), f"{name}_conv1", width, 3)
        x = self.prelu(self.norm(x, f"{name}_bn2"), f"{name}_relu1")
        return self.norm(self.conv(x, f"{name}_conv2", width, 3, stride), f"{name}_bn3")

    def body(self, units: Sequence[int], plain_first_shortcut: bool = False, gated: bool = False) -> str:
        x = self.prelu(self.norm(self.conv(self.pixels, "conv0", 64, 3), "bn0"), "relu0")
        for stage, count in enumerate(units):
            width = 64 << stage
            for unit in range(count):
                name = f"stage{stage + 1}_unit{unit + 1}"
                y = self.branch(x, name, width, stride=1 if unit else 2)
                if gated:
                    y = self.gate(y, f"{name}_se", width)
                if unit == 0 and stage == 0 and plain_first_shortcut:
                    x = self.node("Pooling", f"{name}_sc", x, stride=(2, 2))
                elif unit == 0:
                    x = self.norm(self.conv(x, f"{name}_conv1sc", width, 1, stride=2), f"{name}_sc")
                x = self.add(y, x)
        return self.norm(x, "bn1")


def iresnet(units: Sequence[int], embedding_size: int, dropout: float = 0.0, eps: float = 2e-5) -> Graph:
    net = ResidualBuilder(eps)
    return net.finish(net.body(units), embedding_size, dropout, eps=eps)


def ir(units: Sequence[int], embedding_size: int, dropout: float, gated: bool) -> Graph:
    """As in AdaFace and CVLface: the first shortcut has no weights, and the last BatchNorm no scale or shift."""
    net = ResidualBuilder(eps=1e-5, pixel_scale=1 / 127.5)
    x = net.body(units, plain_first_shortcut=True, gated=gated)
    *nodes, last = net.finish(x, embedding_size, dropout, eps=net.eps).nodes
    return Graph((*nodes, replace(last, frozen=True)))


class MobileBuilder(Builder):
    """MobileFaceNet's layers. A `shape` is the arguments of `conv` after the name."""

    def linear(self, x: str, name: str, *shape: int) -> str:
        return self.norm(self.conv(x, f"{name}_conv2d", *shape), f"{name}_batchnorm")

    def layer(self, x: str, name: str, *shape: int) -> str:
        return self.prelu(self.linear(x, name, *shape), f"{name}_relu")

    def bottleneck(self, x: str, name: str, inner: int, width: int, stride: int) -> str:
        x = self.layer(x, f"{name}_conv_sep", inner, 1)
        x = self.layer(x, f"{name}_conv_dw", inner, 3, stride, inner)
        return self.linear(x, f"{name}_conv_proj", width, 1)

    def residuals(self, x: str, stage: int, count: int, inner: int, width: int) -> str:
        for block in range(count):
            x = self.add(self.bottleneck(x, f"res_{stage}_block{block}", inner, width, 1), x)
        return x

    def body(self, x: str, blocks: Sequence[int], widening: int = 1) -> str:
        """Stages 3 to 5, and the depthwise layer that leaves one pixel of 512 channels."""
        stages = ((3, 128, 128, 64), (4, 256, 256, 128), (5, 512, 256, 128))
        for count, (stage, down, inner, width) in zip(blocks, stages, strict=True):
            x = self.bottleneck(x, f"dconv_{stage - 1}{stage}", down, width * widening, 2)
            x = self.residuals(x, stage, count, inner, width * widening)
        return self.linear(self.layer(x, "conv_6sep", 512, 1), "conv_6dw7_7", 512, 7, 1, 512)


def mobilefacenet(blocks: Sequence[int], embedding_size: int, dropout: float = 0.0) -> Graph:
    """As in InsightFace's MXNet code."""
    net = MobileBuilder(eps=1e-3)
    x = net.layer(net.pixels, "conv_1", 64, 3, 2)
    x = net.layer(x, "conv_2_dw", 64, 3, 1, 64) if blocks[0] == 1 else net.residuals(x, 2, blocks[0], 64, 64)
    return net.finish(net.body(x, blocks[1:]), embedding_size, dropout, weight="fc1_weight")


def wide_mobilefacenet(blocks: Sequence[int], widening: int, embedding_size: int, dropout: float = 0.0) -> Graph:
    """As in `arcface_torch`: wider between the units, with no bias in its last layer and a trained last scale."""
    net = MobileBuilder(eps=1e-5, pixel_scale=1 / 127.5)
    width = 64 * widening
    x = net.layer(net.pixels, "conv_1", width, 3, 2)
    x = net.layer(x, "conv_2_dw", width, 3, 1, 64) if blocks[0] == 1 else net.residuals(x, 2, blocks[0], 128, width)
    x = net.dropout(net.body(x, blocks[1:], widening), dropout)
    net.norm(
        net.node("FullyConnected", "pre_fc1", x, params=["weight"], num_hidden=embedding_size, no_bias=True), "fc1"
    )
    return Graph(tuple(net.nodes))


def tiny(embedding_size: int, dropout: float = 0.0) -> Graph:
    """Four convolutions: enough for drawn faces, and fast on any CPU."""
    net = Builder(eps=2e-5)
    x = net.pixels
    for index, shape in enumerate(((16, 4, 4), (32, 3, 2), (64, 3, 2), (64, 3, 2))):
        x = net.prelu(net.norm(net.conv(x, f"conv{index}", *shape), f"bn{index}"), f"relu{index}")
    return net.finish(x, embedding_size, dropout)


def build(name: str, embedding_size: int, dropout: float = 0.0) -> Graph:
    if name in IRESNET_UNITS:
        return iresnet(IRESNET_UNITS[name], embedding_size, dropout)
    if name in IR_UNITS:
        return ir(IRESNET_UNITS[IR_UNITS[name]], embedding_size, dropout, gated="_se_" in name)
    if name in MOBILE_BLOCKS:
        return mobilefacenet(MOBILE_BLOCKS[name], embedding_size, dropout)
    if name in WIDE_MOBILE:
        return wide_mobilefacenet(*WIDE_MOBILE[name], embedding_size, dropout)
    return {"tiny": tiny}[name](embedding_size, dropout)


def initialise(graph: Graph, seed: int, deviations: dict[str, float] | None = None) -> Model[Graph]:
    """He initialisation by fan-out, unless `deviations` has one for the operator.

    NumPy draws the weights, so that every rank and engine starts from the same ones.
    """
    random = np.random.default_rng(seed)
    weights: Weights = {}
    for node in graph.nodes:
        fills = (1.0, 0.0, 0.0, 1.0) if node.op == "BatchNorm" else (0.25, 0.0)
        for name, fill in zip(node.params, fills, strict=False):
            shape = graph.weight_shapes[name]
            if node.op in LINEAR and name == node.params[0]:
                deviation = (deviations or {}).get(node.op, math.sqrt(2 / (math.prod(shape) / shape[1])))
                weights[name] = random.standard_normal(shape, dtype=np.float32) * np.float32(deviation)
            else:
                weights[name] = np.full(shape, fill, np.float32)
    return Model(graph, weights)
