"""A float32 ONNX export as fp16 or int8, by ONNX Runtime's tools. Its input and output stay float32."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata
from onnxruntime.transformers.float16 import convert_float_to_float16

from facemill.networks.graph import INPUT

LAYERS = ["Conv", "Gemm", "MatMul"]
HOMOGENEOUS = ("Relu", "PRelu", "LeakyRelu")  # f(a x) = a f(x) for a > 0
LEAST_RANGE = 1e-3  # of a layer's widest channel; one that the faces leave nearly silent may not be so on others


def _in_order_of_need(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Each node just before its first reader. The insightface package looks for the scaling among the first eight."""
    makers = {name: node for node in proto.graph.node for name in node.output if name}
    ordered, waiting = [], [makers[each.name] for each in proto.graph.output]
    while waiting:
        if needed := next((makers[name] for name in waiting[-1].input if name in makers), None):
            waiting.append(needed)
        elif (node := waiting.pop()).output[0] in makers:
            ordered.append(deepcopy(node))
            for name in node.output:
                makers.pop(name, None)
    del proto.graph.node[:]
    proto.graph.node.extend(ordered)
    return proto


def to_fp16(proto: onnx.ModelProto) -> onnx.ModelProto:
    return _in_order_of_need(convert_float_to_float16(deepcopy(proto), keep_io_types=True))


def _feeds(faces: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    return ({INPUT: face.transpose(2, 0, 1)[None].astype(np.float32)} for face in faces)


class _Faces(quantization.CalibrationDataReader):
    def __init__(self, faces: np.ndarray) -> None:
        self.feeds = _feeds(faces)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _depthwise(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    shapes = {each.name: each.dims for each in graph.initializer}
    convolutions = (node for node in graph.node if node.op_type == "Conv" and node.input[1] in shapes)
    grouped = (node for node in convolutions if any(each.name == "group" and each.i > 1 for each in node.attribute))
    return [node for node in grouped if shapes[node.input[1]][1] <= 2]


def _expansions(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Each convolution that feeds a depthwise one alone, through a ReLU of some kind, with that depthwise one."""
    makers, readers = {node.output[0]: node for node in graph.node}, defaultdict[str, int](int)
    for name in (name for node in graph.node for name in node.input):
        readers[name] += 1
    constants, found = {each.name for each in graph.initializer}, []
    for second in _depthwise(graph):
        between = makers.get(second.input[0])
        first = makers.get(between.input[0]) if between and between.op_type in HOMOGENEOUS else None
        if not (first and first.op_type == "Conv" and constants.issuperset(first.input[1:])):
            continue
        if all(readers[name] == 1 for name in (first.output[0], *first.input[1:], *second.input[:2])):
            found.append((first, second))
    return found


def _channel_ranges(proto: onnx.ModelProto, names: list[str], faces: np.ndarray) -> list[np.ndarray]:
    """The largest magnitude in each channel of these tensors."""
    probed = deepcopy(proto)
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(probed.SerializeToString(), providers=["CPUExecutionProvider"])
    each_face = [[np.abs(x).max((0, 2, 3)) for x in session.run(names, feed)] for feed in _feeds(faces)]
    return [np.max(ranges, 0) for ranges in zip(*each_face, strict=True)]


def _equalised(proto: onnx.ModelProto, faces: np.ndarray) -> onnx.ModelProto:
    """The same function, in which all channels of each expansion's output have one range.

    int8 has one scale for a whole tensor, and a MobileFaceNet's channels differ a hundredfold.
    """
    proto = deepcopy(proto)
    constants, expansions = {each.name: each for each in proto.graph.initializer}, _expansions(proto.graph)
    if not expansions:
        return proto

    def multiply(name: str, factors: np.ndarray) -> None:
        values = numpy_helper.to_array(constants[name])
        scaled = values * factors.reshape(*factors.shape, *[1] * (values.ndim - factors.ndim))
        constants[name].CopyFrom(numpy_helper.from_array(scaled, name))

    all_ranges = _channel_ranges(proto, [first.output[0] for first, _ in expansions], faces)
    for (first, second), ranges in zip(expansions, all_ranges, strict=True):
        ranges = np.maximum(ranges / (ranges.max() or 1), LEAST_RANGE)
        for name in first.input[1:]:
            multiply(name, 1 / ranges)
        filters, in_group = constants[second.input[1]].dims[:2]
        multiply(second.input[1], np.repeat(ranges.reshape(-1, in_group), filters * in_group // len(ranges), 0))
    return proto


def to_int8(proto: onnx.ModelProto, faces: np.ndarray) -> onnx.ModelProto:
    """Weights by channel, and activations in the ranges that `faces` give them. Depthwise layers stay in float32."""
    proto = _equalised(proto, faces)
    add_pre_process_metadata(proto)  # an export is folded already, which is what ONNX Runtime would advise
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "int8.onnx"
        quantization.quantize_static(
            proto,
            output,
            _Faces(faces),
            op_types_to_quantize=LAYERS,
            nodes_to_exclude=[node.name for node in _depthwise(proto.graph)],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=True,  # with all 8 bits in the weights, sums saturate on an x86 CPU that lacks VNNI
        )
        return _in_order_of_need(onnx.load(output))
