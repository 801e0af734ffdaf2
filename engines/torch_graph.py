"""A graph's nodes as PyTorch calls."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from facemill.networks.graph import Node

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
BINARY: dict[str, Callable[[Any, Any], Tensor]] = {
    "elemwise_add": operator.add,
    "broadcast_add": operator.add,
    "broadcast_mul": operator.mul,
    "_plus_scalar": operator.add,
    "_minus_scalar": operator.sub,
    "_mul_scalar": operator.mul,
    "_div_scalar": operator.truediv,
}


class Mode(Enum):
    INFERENCE = auto()
    TRAINING = auto()  # as a plain PyTorch module trains
    MEASURING = auto()  # as Facemill trains: BatchNorm's statistics are overwritten with the batch's


def autocast(device: torch.device, precision: str) -> torch.autocast:
    low = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if low else None, enabled=low, cache_enabled=False)


def _pixels(images: Tensor) -> Tensor:
    """uint8 NHWC as float NCHW. The memory stays channels-last, which is the fast layout."""
    return images.permute(0, 3, 1, 2).float()


def _convolution(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    stride, pad, dilate, groups = (node.attrs[key] for key in ("stride", "pad", "dilate", "num_group"))
    if x.is_cpu and x.requires_grad and groups > 1 and max(stride) > 1:
        # oneDNN has no fast bf16 backward pass for these. Three of them would take 40% of a MobileFaceNet step.
        with torch.autocast("cpu", enabled=False):
            return functional.conv2d(x.float(), weight.float(), bias, stride, pad, dilate, groups).to(x.dtype)
    return functional.conv2d(x, weight, bias, stride, pad, dilate, groups)


def _batch_norm(node: Node, x: Tensor, params: list[Tensor], mode: Mode) -> Tensor:
    gamma, beta, mean, variance = params
    of_batch = mode is not Mode.INFERENCE and not node.attrs["use_global_stats"]
    share = 1.0 if mode is Mode.MEASURING else 1 - node.attrs["momentum"]
    return functional.batch_norm(x, mean, variance, gamma, beta, of_batch, momentum=share, eps=node.attrs["eps"])


class _VectorisedPrelu(torch.autograd.Function):
    """PyTorch's own backward pass for PReLU is scalar code on the CPU, and takes a third of a MobileFaceNet step."""

    @staticmethod
    def forward(context: Any, x: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(x, slope)
        return functional.prelu(x, slope.to(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, slope = context.saved_tensors
        of_slope = x.clamp(max=0).mul_(gradient).sum((0, 2, 3)).float()
        positive = torch.ops.aten.threshold_backward(gradient, x, 0)
        return positive.lerp_(gradient, slope.to(x.dtype).view(-1, 1, 1)), of_slope


def _prelu(x: Tensor, slope: Tensor, mode: Mode) -> Tensor:
    if mode is Mode.MEASURING and x.requires_grad and x.is_cpu and x.ndim == 4 and not torch.compiler.is_compiling():
        return _VectorisedPrelu.apply(x, slope)
    return functional.prelu(x, slope.to(x.dtype))


def _pool(node: Node, x: Tensor) -> Tensor:
    attrs = node.attrs
    if attrs["global_pool"]:
        return x.amax((2, 3), True) if attrs["pool_type"] == "max" else x.mean((2, 3), True)
    window = (attrs["kernel"], attrs["stride"], attrs["pad"])
    full = attrs["pooling_convention"] == "full"
    if attrs["pool_type"] == "max":
        return functional.max_pool2d(x, *window, ceil_mode=full)
    return functional.avg_pool2d(x, *window, ceil_mode=full, count_include_pad=attrs["count_include_pad"])


def apply(node: Node, inputs: list[Tensor], params: list[Tensor], mode: Mode) -> Tensor:
    x, attrs = inputs[0], node.attrs
    op = node.op
    if op in BINARY:
        return BINARY[op](x, attrs["scalar"] if "scalar" in attrs else inputs[1])
    if op == "Convolution":
        return _convolution(node, x, *params)
    if op == "BatchNorm":
        return _batch_norm(node, x, params, mode)
    if op == "LeakyReLU":
        return _prelu(x, params[0], mode) if params else functional.leaky_relu(x, attrs["slope"])
    if op == "Activation":
        return getattr(torch, attrs["act_type"])(x)
    if op == "clip":
        return functional.hardtanh(x, attrs["a_min"], attrs["a_max"])
    if op == "Pooling":
        return _pool(node, x)
    if op == "FullyConnected":
        with torch.autocast(x.device.type, enabled=False):  # the embedding is worth full precision
            return functional.linear(x.flatten(1).to(params[0].dtype), *params)
    if op == "Flatten":
        return x.flatten(1)
    if op == "Reshape":
        return x.reshape(len(x), *(size or x.shape[axis + 1] for axis, size in enumerate(attrs["shape"][1:])))
    if op == "Dropout":
        return functional.dropout(x, attrs["p"], mode is not Mode.INFERENCE)
    if op == "Concat":
        return torch.cat(inputs, 1)
    if op == "L2Normalization":
        return x * (x.float().square().sum(tuple(range(1, x.ndim)), True) + attrs["eps"]).rsqrt()
    assert op == "_copy", op
    return x


class Call(NamedTuple):
    node: Node
    norm: Node | None  # a BatchNorm with fixed statistics after it, which is folded into its weights
    spent: tuple[str, ...]  # the values that nothing needs after it, so that they can be freed

    @property
    def output(self) -> str:
        return (self.norm or self.node).name


def plan(nodes: Sequence[Node]) -> list[Call]:
    readers = Counter(name for node in nodes for name in node.inputs)
    foldable = {node.name for node in nodes if node.op == "Convolution" and readers[node.name] == 1}
    norms = {n.inputs[0]: n for n in nodes if n.attrs.get("use_global_stats") and n.inputs[0] in foldable}
    called = [node for node in nodes if node.inputs[0] not in norms]
    last = {name: node.name for node in called for name in node.inputs}
    return [
        Call(node, norms.get(node.name), tuple({name for name in node.inputs if last[name] == node.name}))
        for node in called
    ]


def _folded(params: list[Tensor], norm: Node, weights: dict[str, Tensor]) -> list[Tensor]:
    gamma, beta, mean, variance = (weights[name] for name in norm.params)
    scale = gamma * (variance + norm.attrs["eps"]).rsqrt()
    offset = params[1] - mean if params[1:] else -mean
    return [params[0] * scale.view(-1, 1, 1, 1), beta + offset * scale]


def run(calls: list[Call], x: Tensor, weights: dict[str, Tensor], mode: Mode = Mode.INFERENCE) -> Tensor:
    """The last node's output, where `x` is the first node's input: a batch of images, or an earlier block's output."""
    values = {calls[0].node.inputs[0]: _pixels(x) if x.dtype == torch.uint8 else x}
    for call in calls:
        inputs, params = [values[name] for name in call.node.inputs], [weights[name] for name in call.node.params]
        if call.norm:
            params = _folded(params, call.norm, weights)
        values[call.output] = apply(call.node, inputs, params, mode)
        for name in call.spent:
            del values[name]
    return values[calls[-1].output]
