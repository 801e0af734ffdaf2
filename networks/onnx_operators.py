"""What each ONNX operator on images adds to a graph. An operand is a View, a Length, a constant or None."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from facemill.networks.onnx_values import NO_PADS, Layers, Length, Unsupported, View

Operand = Any
Rule = Callable[..., View | Length]  # takes the Layers, the operands in order, and the attributes by name
ONE, ZERO = np.ones(1), np.zeros(1)


def _constant(operand: Operand) -> np.ndarray:
    if not isinstance(operand, np.ndarray):
        raise Unsupported(" with weights that depend on the image")
    return operand


def _pads(size: tuple[int, ...], reach: list[int], strides: list[int], attrs: dict[str, Any]) -> list[int]:
    """Top, left, bottom and right. `reach` is the extent of the window."""
    mode = attrs.get("auto_pad", b"NOTSET")
    if not mode.startswith(b"SAME"):
        return list(attrs.get("pads", NO_PADS))
    totals = [max(0, (-(-n // step) - 1) * step + k - n) for n, k, step in zip(size, reach, strides, strict=True)]
    before = [total // 2 if mode == b"SAME_UPPER" else total - total // 2 for total in totals]
    return [*before, *(total - first for total, first in zip(totals, before, strict=True))]


def convolution(layers: Layers, x: View, weight: Operand, bias: Operand = None, **attrs: Any) -> View:
    """A graph pads both sides alike. Where the file pads one side less, the filter grows by zeros on that side."""
    if _constant(weight).ndim != 4:
        raise Unsupported(" in other than two dimensions")
    source = layers.node(replace(x, pads=NO_PADS) if x.pads != NO_PADS else x)
    strides, dilations = attrs.get("strides", [1, 1]), attrs.get("dilations", [1, 1])
    reach = [gap * (k - 1) + 1 for gap, k in zip(dilations, weight.shape[2:], strict=True)]
    pads = np.add(_pads(layers.shapes[source][1:], reach, strides, attrs), x.pads).reshape(2, 2)
    zeros, uneven = np.divmod(pads.max(0) - pads, dilations)
    if uneven.any():
        raise Unsupported(" with dilation and uneven padding")
    weight = np.pad(weight, [(0, 0), (0, 0), *zeros.T.tolist()])
    name = layers.add(
        "Convolution",
        [source],
        weight,
        np.zeros(len(weight)) if bias is None else _constant(bias),
        kernel=weight.shape[2:],
        num_filter=len(weight),
        stride=tuple(strides),
        pad=tuple(pads.max(0).tolist()),
        dilate=tuple(dilations),
        num_group=attrs.get("group", 1),
    )
    return View(name)


def gemm(layers: Layers, x: View, weight: Operand, bias: Operand = None, **attrs: Any) -> View:
    if attrs.get("transA") or _constant(weight).ndim != 2:
        raise Unsupported(" across the images of a batch")
    rows = attrs.get("alpha", 1) * (weight if attrs.get("transB") else weight.T)
    return layers.dense(x, rows, ZERO if bias is None else attrs.get("beta", 1) * _constant(bias))


def batch_norm(layers: Layers, x: View, *arrays: Operand, **attrs: Any) -> View:
    if attrs.get("training_mode"):
        raise Unsupported(" in training mode")
    by_channel = (-1, *[1] * (len(layers.shape(x)) - 1))
    gamma, beta, mean, variance = (_constant(each).astype(np.float64).reshape(by_channel) for each in arrays)
    scale = gamma / np.sqrt(variance + attrs.get("epsilon", 1e-5))
    return layers.affine(x, scale, beta - mean * scale)


def prelu(layers: Layers, x: View, slope: Operand) -> View:
    x, slopes = layers.by_channel(x, _constant(slope))
    return layers.elementwise("LeakyReLU", x, np.broadcast_to(slopes, layers.shapes[x.node][0]), act_type="prelu")


def clip(layers: Layers, x: View | Length, low: Operand = None, high: Operand = None, **attrs: Any) -> View | Length:
    if isinstance(x, Length):  # it only keeps a division from zero
        return x
    least = attrs.get("min", -math.inf) if low is None else float(_constant(low).item())
    most = attrs.get("max", math.inf) if high is None else float(_constant(high).item())
    return layers.elementwise("clip", x, a_min=least, a_max=most)


def hard_sigmoid(layers: Layers, x: View, alpha: float = 0.2, beta: float = 0.5) -> View:
    scaled = layers.elementwise("_mul_scalar", x, scalar=alpha)
    return layers.elementwise("clip", layers.elementwise("_plus_scalar", scaled, scalar=beta), a_min=0.0, a_max=1.0)


def add(layers: Layers, first: Operand, second: Operand) -> View | Length:
    if isinstance(first, np.ndarray):
        first, second = second, first
    if isinstance(first, Length):  # as in `clip`
        return first
    if isinstance(second, np.ndarray):
        return layers.affine(first, ONE, second)
    return layers.combine("broadcast_add", first, second)


def multiply(layers: Layers, first: Operand, second: Operand) -> View | Length:
    if isinstance(first, np.ndarray):
        first, second = second, first
    if isinstance(second, np.ndarray):
        return layers.affine(first, second, ZERO)
    return Length(first, "squares") if first is second else layers.combine("broadcast_mul", first, second)


def subtract(layers: Layers, first: Operand, second: Operand) -> View | Length:
    if isinstance(second, np.ndarray):
        return add(layers, first, np.asarray(-second.astype(np.float64)))
    return add(layers, first, layers.affine(second, -ONE, ZERO))


def normalise(layers: Layers, x: View, p: int = 2, axis: int = -1) -> View:
    if p != 2 or len(layers.shape(x)) != 1 or not axis:
        raise Unsupported(" other than to give an embedding unit length")
    return View(layers.add("L2Normalization", [layers.node(x)]))


def divide(layers: Layers, first: Operand, second: Operand) -> View | Length:
    if isinstance(second, Length) and second.of is first and second.stage == "root":
        return normalise(layers, first)
    if not isinstance(second, np.ndarray):
        raise Unsupported(" by anything but a constant or the embedding's length")
    return multiply(layers, first, np.asarray(1 / second.astype(np.float64)))


def power(layers: Layers, x: View, exponent: Operand) -> Length:
    if _constant(exponent).tolist() not in (2, [2]):
        raise Unsupported(" other than to give an embedding unit length")
    return Length(x, "squares")


def _towards_length(before: str | None, after: str, layers: Layers, x: Operand, *_: Operand, **__: Any) -> Length:
    if (x.stage if isinstance(x, Length) else None) != before:
        raise Unsupported(" other than to give an embedding unit length")
    return Length(x.of if before else x, after)


def global_pool(kind: str, layers: Layers, x: View) -> View:
    return View(layers.add("Pooling", [layers.node(x)], global_pool=True, pool_type=kind))


def reduce_area(kind: str, layers: Layers, x: View, axes: Operand = (), keepdims: int = 1, **_: Any) -> View:
    """Over the height and the width, wherever the file has them."""
    places = layers.places(x)
    over = tuple(int(axis) % (places.ndim + 1) - 1 for axis in axes)
    channels = places // math.prod(layers.shapes[x.node][1:])
    kept = channels.max(over, keepdims=bool(keepdims))
    whole = len(layers.shapes[x.node]) == 3 and kept.size == layers.shapes[x.node][0] and min(over, default=-1) >= 0
    if not (whole and np.array_equal(kept, channels.min(over, keepdims=bool(keepdims)))):
        raise Unsupported(" over other axes than height and width")
    return layers.rearranged(global_pool(kind, layers, View(layers.scaled(x))), kept)


def pool(kind: str, layers: Layers, x: View, **attrs: Any) -> View:
    source = layers.node(x)
    kernel, strides = attrs["kernel_shape"], attrs.get("strides", [1, 1])
    pads = _pads(layers.shapes[source][1:], kernel, strides, attrs)
    if len(kernel) != 2 or pads[:2] != pads[2:] or max(attrs.get("dilations", [1])) > 1:
        raise Unsupported(" with dilation or uneven padding")
    name = layers.add(
        "Pooling",
        [source],
        kernel=tuple(kernel),
        pool_type=kind,
        stride=tuple(strides),
        pad=tuple(pads[:2]),
        pooling_convention="full" if attrs.get("ceil_mode") else "valid",
        count_include_pad=bool(attrs.get("count_include_pad")),
    )
    return View(name)


def pad(layers: Layers, x: View, pads: Operand, value: Operand = None, axes: Operand = None, **attrs: Any) -> View:
    widths = np.reshape(pads, (2, -1))
    if not widths.any():
        return x
    zeros = attrs.get("mode", b"constant") == b"constant" and not np.any(value or 0)
    if not zeros or axes is not None or widths.shape[1] != 4 or widths[:, :2].any() or widths.min() < 0:
        raise Unsupported(" other than with zeros around the image")
    return View(layers.node(x), pads=tuple(widths[:, 2:].ravel().tolist()))


def concat(layers: Layers, *parts: Operand, axis: int) -> View:
    if not all(isinstance(part, View) and axis % (len(layers.shape(part)) + 1) == 1 for part in parts):
        raise Unsupported(" other than of channels")
    return View(layers.add("Concat", [layers.node(part) for part in parts]))


def _activation(kind: str, layers: Layers, x: View) -> View:
    return layers.elementwise("Activation", x, act_type=kind)


def _bound(side: str, layers: Layers, first: Operand, second: Operand) -> View | Length:
    x, bound = (second, first) if isinstance(first, np.ndarray) else (first, second)
    return clip(layers, x, **{side: bound})


RULES: dict[str, Rule] = {
    "Conv": convolution,
    "Gemm": gemm,
    "MatMul": gemm,
    "BatchNormalization": batch_norm,
    "PRelu": prelu,
    "LeakyRelu": lambda layers, x, alpha=0.01: layers.elementwise("LeakyReLU", x, slope=alpha),
    **{name: partial(_activation, name.lower()) for name in ("Relu", "Sigmoid", "Tanh")},
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda layers, x: multiply(layers, x, hard_sigmoid(layers, x, 1 / 6)),
    "Clip": clip,
    "Max": partial(_bound, "low"),
    "Min": partial(_bound, "high"),
    "Add": add,
    "Sum": lambda layers, *terms: reduce(partial(add, layers), terms),
    "Sub": subtract,
    "Neg": lambda layers, x: layers.affine(x, -ONE, ZERO),
    "Mul": multiply,
    "Div": divide,
    "Pow": power,
    "ReduceSum": partial(_towards_length, "squares", "sum"),
    "ReduceSumSquare": partial(_towards_length, None, "sum"),
    "Sqrt": partial(_towards_length, "sum", "root"),
    "ReduceL2": partial(_towards_length, None, "root"),
    "LpNormalization": normalise,
    "GlobalAveragePool": partial(global_pool, "avg"),
    "GlobalMaxPool": partial(global_pool, "max"),
    "ReduceMean": partial(reduce_area, "avg"),
    "ReduceMax": partial(reduce_area, "max"),
    "AveragePool": partial(pool, "avg"),
    "MaxPool": partial(pool, "max"),
    "Pad": pad,
    "Concat": concat,
}
