"""Loading an ONNX file, and mending the two spellings of old MXNet exports that ONNX Runtime refuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from facemill.errors import FacemillError


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError) as error:
        raise FacemillError(f"{path} is truncated or is not an ONNX model: {error}") from None


def load_onnx(path: Path, external_data: bool = False) -> onnx.ModelProto:
    with parsing(path):
        return onnx.load(path, format="protobuf", load_external_data=external_data)


def _mend_batch_norms(graph: onnx.GraphProto) -> bool:
    """They say spatial=0, and yet have one number for each channel."""
    vectors, mended = {each.name for each in graph.initializer if len(each.dims) == 1}, False
    for node in graph.node:
        for attribute in node.attribute if node.op_type == "BatchNormalization" else ():
            if attribute.name == "spatial" and not attribute.i and vectors.issuperset(node.input[1:]):
                attribute.i, mended = 1, True
    return mended


def _mend_slopes(proto: onnx.ModelProto) -> bool:
    """A PRelu on images has a plain vector of slopes for the channels, which ONNX would lay along the width."""
    graph = proto.graph
    vectors = {each.name: each for each in graph.initializer if len(each.dims) == 1 and each.dims[0] > 1}
    prelus = [node for node in graph.node if node.op_type == "PRelu" and vectors.keys() & node.input[1:]]
    if not prelus:
        return False
    inferred = onnx.shape_inference.infer_shapes(proto).graph.value_info
    shapes = {each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in inferred}
    mended = set()
    for node in prelus:
        shape, slopes = shapes.get(node.input[0], []), vectors[node.input[1]]
        if len(shape) == 4 and slopes.dims == [shape[1]] != [shape[3]]:
            slopes.dims.extend([1, 1])
            mended.add(slopes.name)
    for each in graph.input:  # old files list their weights as inputs too
        if each.name in mended:
            each.type.tensor_type.ClearField("shape")
    return bool(mended)


def mend(proto: onnx.ModelProto) -> bool:
    """Returns whether it changed anything."""
    return _mend_batch_norms(proto.graph) | _mend_slopes(proto)
