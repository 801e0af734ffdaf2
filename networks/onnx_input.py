"""What an ONNX file expects of its pixels: from its metadata, else from the operators that its input passes through."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from facemill.errors import FacemillError
from facemill.networks.onnx_files import parsing
from facemill.networks.pixels import ASSUMED, SCALES_ITSELF, Convention, PixelOptions, triple

LARGEST_CONSTANT = 1 << 20  # in elements: a mean image is smaller
# These move or copy values, so the mean of their output is about that of their first input.
REARRANGING = (
    "Identity",
    "Cast",
    "CastLike",
    "Transpose",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Tile",
    "Gather",
    "Slice",
    "Split",
    "Pad",
    "Resize",
    "Clip",
    "Dropout",
)


class OnnxInput(NamedTuple):
    name: str
    batch: int | None  # if it is fixed
    image_size: tuple[int, int]
    channels_last: bool


class Affine(NamedTuple):
    """A tensor as gain * x + offset of the file's input x, averaged over its channels. A constant has no gain."""

    gain: float
    offset: float

    def plus(self, other: "Affine") -> "Affine":
        return Affine(self.gain + other.gain, self.offset + other.offset)

    def minus(self, other: "Affine") -> "Affine":
        return Affine(self.gain - other.gain, self.offset - other.offset)

    def times(self, other: "Affine") -> "Affine":
        if self.gain and other.gain:
            raise ArithmeticError("not affine")
        return Affine(self.gain * other.offset + other.gain * self.offset, self.offset * other.offset)

    def over(self, other: "Affine") -> "Affine":
        if other.gain:
            raise ArithmeticError("not affine")
        return Affine(self.gain / other.offset, self.offset / other.offset)


ZERO = Affine(0, 0)
ARITHMETIC: dict[str, Callable[[Affine, Affine], Affine]] = {
    "Add": Affine.plus,
    "Sub": Affine.minus,
    "Mul": Affine.times,
    "Div": Affine.over,
}


class _Trace:
    """Follows the input through the graph, up to the first operator that is no scaling or rearranging of it."""

    def __init__(self, graph: onnx.GraphProto, source: str, folder: Path) -> None:
        self.folder = folder
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.values = {source: Affine(1, 0)}
        self.operators: set[str] = set()  # those that the input passed through
        self.result = self.values[source]  # what the first layer receives
        for node in graph.node:
            carrying = [name for name in node.input if self.values.get(name, ZERO).gain]
            try:
                self.values |= dict.fromkeys(node.output, self.output(node))
            except (ArithmeticError, LookupError):
                if carrying and node.op_type not in ("Shape", "Size"):
                    quantised = node.op_type.startswith("QLinear") and carrying[0] == node.input[0]
                    self.result = self.dequantised(*node.input[:3]) if quantised else self.values[carrying[0]]
                    return
            else:
                if carrying:
                    self.operators.add(node.op_type.removeprefix("QLinear"))

    def mean(self, tensor: onnx.TensorProto) -> Affine:
        if not 0 < math.prod(tensor.dims) <= LARGEST_CONSTANT or tensor.data_type == onnx.TensorProto.STRING:
            raise LookupError("no constant of pixel scaling")
        with np.errstate(all="ignore"):
            return Affine(0, float(numpy_helper.to_array(tensor, str(self.folder)).astype(np.float64).mean()))

    def value(self, name: str) -> Affine:
        """An optional input that is left out counts as 0."""
        if not name:
            return ZERO
        return self.values[name] if name in self.values else self.mean(self.constants[name])

    def dequantised(self, name: str, scale: str, zero_point: str = "") -> Affine:
        return self.value(name).minus(self.value(zero_point)).times(self.value(scale))

    def quantised(self, value: Affine, scale: str, zero_point: str = "") -> Affine:
        return value.over(self.value(scale)).plus(self.value(zero_point))

    def output(self, node: onnx.NodeProto) -> Affine:
        """Raises LookupError or ArithmeticError if it is not known to be affine in the input."""
        op, inputs = node.op_type, list(node.input)
        if op in REARRANGING:
            return self.value(inputs[0])
        if op in ARITHMETIC:
            return ARITHMETIC[op](self.value(inputs[0]), self.value(inputs[1]))
        match op:
            case "Constant" if node.attribute[0].name == "value":
                return self.mean(node.attribute[0].t)
            case "Constant" if node.attribute[0].name in ("value_float", "value_floats"):
                return Affine(0, float(np.mean(onnx.helper.get_attribute_value(node.attribute[0]))))
            case "Concat":
                gain, offset = np.mean([self.value(name) for name in inputs], 0).tolist()
                return Affine(gain, offset)
            case "BatchNormalization":  # its statistics tell what it was fed; its scale and shift do not
                deviation = math.sqrt(abs(self.value(inputs[4]).offset))
                return self.value(inputs[0]).minus(self.value(inputs[3])).over(Affine(0, deviation))
            case "QuantizeLinear":
                return self.quantised(self.value(inputs[0]), *inputs[1:3])
            case "DequantizeLinear":
                return self.dequantised(*inputs[:3])
            case "QLinearAdd" | "QLinearMul":
                operands = self.dequantised(*inputs[:3]), self.dequantised(*inputs[3:6])
                return self.quantised(ARITHMETIC[op.removeprefix("QLinear")](*operands), *inputs[6:8])
        raise LookupError(op)


def _from_operators(trace: _Trace) -> Convention:
    """The input range, of 0 to 255, 0 to 1 and -1 to 1, that the file's own scaling is made for."""
    gain, offset = trace.result
    centre = -offset / gain if gain else 0.0  # the input that the first layer receives as 0
    unchanged = math.isclose(gain, 1, rel_tol=1e-3) and abs(centre) < 1e-3
    # Taking away 0 and multiplying by 1 is how a file asks the insightface package for raw pixels.
    marked = unchanged and "Mul" in trace.operators and not trace.operators.isdisjoint(("Sub", "Add"))
    if abs(gain) < 1 / 16 or centre > 16 or marked:
        return SCALES_ITSELF
    if 0.3 < centre < 0.7 or math.isclose(gain, 255, rel_tol=0.02):
        return Convention.uniform("as the file's own scaling is made for 0 to 1", 0, 255)
    return Convention.uniform(ASSUMED, 127.5, 127.5)


def _with_metadata(found: Convention, metadata: dict[str, str], given: PixelOptions, path: Path) -> Convention:
    """An entry that the user overrides is not read, so a file with a wrong one can still be used."""
    stated = replace(found, basis="from the file's metadata")
    if given.mean is None and "input_mean" in metadata:
        stated = replace(stated, mean=triple(metadata["input_mean"], f"{path}: its input_mean"))
    if given.std is None and "input_std" in metadata:
        stated = replace(stated, std=triple(metadata["input_std"], f"{path}: its input_std", positive=True))
        if max(stated.std) < 1:
            raise FacemillError(f"{path}: its input_std is not in pixel units. Pass --input-mean and --input-std.")
    if given.bgr is None and "channel_order" in metadata:
        order = metadata["channel_order"].strip().upper()
        if order not in ("RGB", "BGR"):
            raise FacemillError(f"{path}: its channel_order is {order[:80]!r}. Pass --rgb or --bgr.")
        stated = replace(stated, bgr=order == "BGR")
    if "input_mean" in metadata and "input_std" in metadata:
        return stated
    return replace(stated, basis=found.basis)


def read_convention(proto: onnx.ModelProto, path: Path, source: str, given: PixelOptions) -> Convention:
    """For the input called `source`, of a file that ONNX Runtime has loaded. `given` is not yet applied."""
    with parsing(path):
        trace = _Trace(proto.graph, source, path.parent)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return _with_metadata(_from_operators(trace), metadata, given, path)
