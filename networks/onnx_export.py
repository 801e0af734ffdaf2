"""A model as ONNX."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from facemill.networks.base import Model
from facemill.networks.graph import INPUT, Graph, Node
from facemill.networks.passes import for_inference, scale_and_shift

OPSET, IR_VERSION = 13, 7  # old enough for every runtime in use
OUTPUT = "embedding"
METADATA = {
    "input": "float32 NCHW, RGB, 0-255, an aligned face; the graph does its own scaling",
    "input_mean": "0",
    "input_std": "1",
    "channel_order": "RGB",
    "output": "raw embedding; scale to unit length and compare by cosine",
}
ARITHMETIC = {
    "elemwise_add": "Add",
    "broadcast_add": "Add",
    "broadcast_mul": "Mul",
    "_plus_scalar": "Add",
    "_minus_scalar": "Sub",
    "_mul_scalar": "Mul",
    "_div_scalar": "Div",
}


class _Lowering:
    def __init__(self, model: Model[Graph]) -> None:
        self.model = model
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def emit(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output or name], name, **attributes))
        return output or name

    def pool(self, node: Node, x: str) -> str:
        attrs = node.attrs
        kind = "MaxPool" if attrs["pool_type"] == "max" else "AveragePool"
        if attrs["global_pool"]:
            return self.emit(f"Global{kind}", x)
        counting: dict[str, Any] = (
            {"count_include_pad": int(attrs["count_include_pad"])} if kind == "AveragePool" else {}
        )
        return self.emit(kind, x, ceil_mode=int(attrs["pooling_convention"] == "full"), **_window(node), **counting)

    def lower(self, node: Node, inputs: list[str]) -> str:
        x, attrs, shape = inputs[0], node.attrs, self.model.network.shapes[node.name]
        weights = [self.model.weights[name] for name in node.params]
        by_channel = (-1, *[1] * (len(shape) - 1))
        match node.op:
            case "Convolution":
                window = _window(node) | {"dilations": attrs["dilate"], "group": attrs["num_group"]}
                return self.emit("Conv", x, *map(self.constant, weights), **window)
            case "FullyConnected":
                return self.emit("Gemm", self.emit("Flatten", x), *map(self.constant, weights), transB=1)
            case "BatchNorm":
                scale, shift = (self.constant(v.reshape(by_channel)) for v in scale_and_shift(node, self.model.weights))
                return self.emit("Add", self.emit("Mul", x, scale), shift)
            case "LeakyReLU" if weights:
                return self.emit("PRelu", x, self.constant(weights[0].reshape(by_channel)))
            case "LeakyReLU":
                return self.emit("LeakyRelu", x, alpha=attrs["slope"])
            case "Activation":
                return self.emit(attrs["act_type"].title(), x)
            case "clip":
                bounds = (attrs["a_min"], attrs["a_max"])
                return self.emit("Clip", x, *(self.constant(each) if np.isfinite(each) else "" for each in bounds))
            case "Pooling":
                return self.pool(node, x)
            case "Flatten" | "Reshape":
                return self.emit("Reshape", x, self.constant((-1, *shape), np.int64))
            case "Concat":
                return self.emit("Concat", *inputs, axis=1)
            case "L2Normalization":
                squares = self.emit("ReduceSumSquare", x, axes=list(range(1, len(shape) + 1)))
                return self.emit("Div", x, self.emit("Sqrt", self.emit("Add", squares, self.constant(attrs["eps"]))))
        return self.emit(ARITHMETIC[node.op], x, self.constant(attrs["scalar"]) if "scalar" in attrs else inputs[1])


def _window(node: Node) -> dict[str, Any]:
    return {"kernel_shape": node.attrs["kernel"], "strides": node.attrs["stride"], "pads": node.attrs["pad"] * 2}


def describe(proto: onnx.ModelProto, image_size: tuple[int, int]) -> None:
    """Say in the file what it takes and gives."""
    proto.producer_name = "facemill"
    helper.set_model_props(proto, METADATA | {"image_size": "{},{}".format(*image_size)})


def to_onnx(model: Model[Graph]) -> onnx.ModelProto:
    """With a free batch axis and BatchNorm folded away."""
    model = for_inference(model)
    graph, out = model.network, _Lowering(model)
    values = {INPUT: INPUT}
    # The insightface package feeds raw pixels only to a graph that starts with a Sub and a Mul.
    if [node.op for node in graph.nodes[:2]] != ["_minus_scalar", "_mul_scalar"]:
        values[INPUT] = out.emit("Mul", out.emit("Sub", INPUT, out.constant(0)), out.constant(1))
    for node in graph.nodes:
        values[node.name] = out.lower(node, [values[name] for name in node.inputs])
    out.emit("Flatten", values[graph.output], output=OUTPUT)
    source = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", 3, *graph.image_size])
    result = helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", graph.embedding_size])
    proto = helper.make_model(
        helper.make_graph(out.nodes, "facemill", [source], [result], out.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    describe(proto, graph.image_size)
    onnx.checker.check_model(proto)
    return proto
