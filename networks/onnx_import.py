"""A convolutional ONNX model as a graph."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from facemill.errors import Untrainable, some
from facemill.networks.base import Model
from facemill.networks.checkpoint import assemble
from facemill.networks.graph import INPUT, LINEAR, Graph, Node
from facemill.networks.onnx_input import OnnxInput
from facemill.networks.onnx_operators import ONE, RULES, ZERO, Operand
from facemill.networks.onnx_quantised import QUANTISED_RULES, dequantised
from facemill.networks.onnx_values import Layers, Length, Mixed, Unsupported, View
from facemill.networks.passes import for_inference
from facemill.networks.pixels import Convention, input_layers
from facemill.terminal import printable

COPYING = ("Identity", "Cast", "CastLike", "Dropout")
REARRANGING = (
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Gather",
    "GatherND",
    "Slice",
    "Split",
    "Expand",
)
OTHERS = ("Shape", "DynamicQuantizeLinear")
ALL_RULES = RULES | QUANTISED_RULES


def _needed(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes behind the first output."""
    wanted, nodes = {graph.output[0].name}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def _unknown_operators(nodes: list[onnx.NodeProto], source: str) -> list[str]:
    """Those that the images pass through. ONNX's reference code works out all the others."""
    carrying, known = {source}, {*ALL_RULES, *COPYING, *REARRANGING, *OTHERS}
    unknown = {}
    for node in nodes:
        if carrying.intersection(node.input) and node.op_type != "Shape":
            carrying.update(node.output[:1] if node.op_type == "DynamicQuantizeLinear" else node.output)
            if node.op_type not in known:
                unknown[printable(node.op_type)] = True
    return list(unknown)


class _Reader:
    def __init__(self, proto: onnx.ModelProto, source: OnnxInput, channels: int) -> None:
        self.batch, self.layers = source.batch or 1, Layers((channels, *source.image_size))
        self.opsets = {entry.domain: entry.version for entry in proto.opset_import}
        self.values: dict[str, Operand] = {each.name: numpy_helper.to_array(each) for each in proto.graph.initializer}
        image = View(INPUT)
        if source.channels_last:
            image = View(INPUT, self.layers.places(image).transpose(1, 2, 0))
        self.values |= {"": None, source.name: image}

    def _evaluate(self, node: onnx.NodeProto, operands: list[Operand]) -> list[np.ndarray]:
        given = {name: operand for name, operand in zip(node.input, operands, strict=True) if name}
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(name) for name in each] for each in (given, node.output)
        )
        evaluator = ReferenceEvaluator(helper.make_graph([node], "", inputs, outputs), opsets=self.opsets)
        return [np.asarray(each) for each in evaluator.run(None, given)]

    def _rearrange(self, node: onnx.NodeProto, x: View | Mixed, others: list[Operand]) -> list[View | Mixed]:
        """The operator runs on the places of the view's elements, and so tells where each goes."""
        view = x.of if isinstance(x, Mixed) else x
        if any(view.pads) or not all(each is None or isinstance(each, np.ndarray) for each in others):
            raise Unsupported(" on these inputs")
        if node.op_type == "Expand":  # what reads it broadcasts
            return [x]
        starts = np.arange(self.batch) * math.prod(self.layers.shapes[view.node])
        places = x.places if isinstance(x, Mixed) else np.add.outer(starts, self.layers.places(view))

        def result(moved: np.ndarray) -> View | Mixed:
            if moved.ndim > 1 and len(moved) == self.batch and np.array_equal(moved, np.add.outer(starts, moved[0])):
                return self.layers.rearranged(view, moved[0])
            return Mixed(view, moved)

        return list(map(result, self._evaluate(node, [places, *others])))

    def _outputs(self, node: onnx.NodeProto, operands: list[Operand]) -> list[Operand]:
        op = node.op_type
        if not any(isinstance(each, View | Length | Mixed) for each in operands):
            if op == "DequantizeLinear":  # the reference code has only its later versions
                return [dequantised(*operands, **{"axis": 1} | _attributes(node))]
            return self._evaluate(node, operands)
        first, *others = operands
        if op in COPYING or (op in REARRANGING and isinstance(first, Length)):
            return [first]
        if op in REARRANGING:
            return self._rearrange(node, first, others)
        if any(isinstance(each, Mixed) for each in operands):
            raise Unsupported(" across the images of a batch")
        if op == "Shape":
            return self._evaluate(node, [np.broadcast_to(np.float32(0), (self.batch, *self.layers.shape(first)))])
        if op == "DynamicQuantizeLinear":
            return [first, ONE.astype(np.float32), ZERO]
        return [ALL_RULES[op](self.layers, *operands, **_attributes(node))]

    def read(self, node: onnx.NodeProto) -> None:
        outputs = self._outputs(node, [self.values[name] for name in node.input])
        self.values |= dict(zip(node.output, outputs, strict=False))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _up_to(last: str, nodes: list[Node]) -> tuple[Node, ...]:
    wanted = {last}
    for node in reversed(nodes):
        if node.name in wanted:
            wanted.update(node.inputs)
    return tuple(node for node in nodes if node.name in wanted)


def untrainable(path: Path, cause: str) -> Untrainable:
    return Untrainable(
        f"{path} cannot be trained or converted: {cause}. It still serves to verify and embed, and as a --teacher."
    )


def read_graph(proto: onnx.ModelProto, source: OnnxInput, convention: Convention, path: Path) -> Model[Graph]:
    """With BatchNorm folded away wherever it can be. It takes RGB from 0 to 255, where the file takes `convention`."""
    nodes = _needed(proto.graph)
    if unknown := _unknown_operators(nodes, source.name):
        raise untrainable(path, f"Facemill's graphs have no operator {some(unknown, 8)}")
    reader = _Reader(proto, source, 1 if convention.grey else 3)
    for node in nodes:
        try:
            reader.read(node)
            if node is nodes[-1]:
                last = reader.layers.node(reader.values[proto.graph.output[0].name])
        except Exception as error:  # the reference code's errors share no base class
            how = str(error) if isinstance(error, Unsupported) else " on these inputs"
            where = f" (node {node.name!r:.80})" if node.name else ""
            raise untrainable(path, f"Facemill's graphs have no operator {node.op_type}{how}{where}") from error
    graph = Graph(_up_to(last, reader.layers.nodes) if nodes else (), source.image_size)
    if not any(node.op in LINEAR and not node.frozen for node in graph.nodes):
        raise untrainable(path, "it has no convolution or fully connected layer")
    front = input_layers(graph, convention)
    return for_inference(assemble(front.network, reader.layers.weights | front.weights, path))
