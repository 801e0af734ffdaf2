"""The operators of an int8 ONNX file, as float ones on dequantised weights. A view always holds the real values."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from facemill.networks.onnx_operators import ONE, RULES, Operand, Rule, convolution, gemm
from facemill.networks.onnx_values import NO_PADS, Layers, View


def dequantised(values: Operand, scale: Operand, zero: Operand = None, axis: int = 0) -> Operand:
    """`scale` and `zero` are one number each, or one for each place along `axis`."""
    if not isinstance(values, np.ndarray):
        return values

    def along(each: np.ndarray) -> np.ndarray:
        axes_after = 0 if each.size == 1 else values.ndim - 1 - axis % values.ndim
        return each.astype(np.float32).squeeze()[(..., *[None] * axes_after)]

    return np.asarray((values.astype(np.float32) - (0 if zero is None else along(zero))) * along(scale))


def quantise(layers: Layers, x: View, scale: Operand = None, zero: Operand = None, **_: Any) -> View:
    """A quantiser drops a ReLU or ReLU6 where the range of the integers does its work. That range starts at 0."""
    if scale is None or scale.size > 1:
        return x
    limits = np.iinfo(np.uint8 if zero is None else zero.dtype)
    if zero is not None and zero.item() != limits.min:
        return x
    largest = scale.item() * (limits.max - limits.min)
    return replace(layers.elementwise("clip", replace(x, pads=NO_PADS), a_min=0.0, a_max=largest), pads=x.pads)


def _integer(rule: Rule, axis: int, layers: Layers, x: View, weight: Operand, *zeros: Operand, **attrs: Any) -> Any:
    """Its scale follows as a Mul."""
    return rule(layers, x, dequantised(weight, ONE, zeros[1] if zeros[1:] else None, axis), **attrs)


def _linear_conv(layers: Layers, x: View, x_scale: Operand, _: Operand, *others: Operand, **attrs: Any) -> View:
    weight, scale, zero, *output = others
    bias = dequantised(output.pop(), x_scale * scale) if len(output) == 3 else None
    return quantise(layers, convolution(layers, x, dequantised(weight, scale, zero), bias, **attrs), *output)


def _linear_gemm(layers: Layers, x: View, x_scale: Operand, _: Operand, *others: Operand, **attrs: Any) -> View:
    weight, scale, zero, bias, *output = others
    weight = dequantised(weight, scale, zero, 0 if attrs.get("transB") else 1)
    return quantise(layers, gemm(layers, x, weight, dequantised(bias, x_scale * scale), **attrs), *output)


def _linear(op: str, count: int, layers: Layers, *operands: Operand, channels_last: int = 0, **attrs: Any) -> View:
    """Each of `count` inputs has its scale and zero point after it, and those of the output come last."""
    inputs = (dequantised(*operands[start : start + 3], axis=1) for start in range(0, 3 * count, 3))  # type: ignore
    result = RULES[op](layers, *inputs, **attrs)
    assert isinstance(result, View)
    return quantise(layers, result, *operands[3 * count :])


QUANTISED_RULES: dict[str, Rule] = {
    "QuantizeLinear": quantise,
    "DequantizeLinear": lambda layers, x, *_, **__: x,
    "ConvInteger": partial(_integer, convolution, 0),
    "MatMulInteger": partial(_integer, gemm, 1),
    "QLinearConv": _linear_conv,
    "QGemm": _linear_gemm,
    **{f"QLinear{op}": partial(_linear, op, 2) for op in ("Add", "Mul", "MatMul")},
    **{f"QLinear{op}": partial(_linear, op, 1) for op in ("Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool")},
}
