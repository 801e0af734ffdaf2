"""A module as ONNX. It is traced once, and after that any weights are put in without PyTorch."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from onnx import numpy_helper
from torch import nn

from facemill.errors import FacemillError
from facemill.networks.base import Weights
from facemill.networks.graph import INPUT
from facemill.networks.modules.network import ModuleNetwork
from facemill.networks.onnx_export import OUTPUT, describe

OPSET = 18  # the oldest that PyTorch's exporter writes
SCALED = "facemill/scaled"


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter speaks of its own internals. What matters to a user, it raises."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@torch.no_grad()
def _refuse_new_memory(module: nn.Module, images: torch.Tensor) -> None:
    """The exporter would crash the process on such a module."""
    before = {name: each.data for name, each in module.named_parameters()}
    module(images)
    for name, parameter in module.named_parameters():
        if parameter.data_ptr() != before[name].data_ptr():
            raise ValueError(f"it assigns to {name}.data outside training")
    module.train().eval()  # the trace must not find what that pass has cached


def _trace(module: nn.Module, network: ModuleNetwork) -> onnx.ModelProto:
    images = torch.zeros(3, 3, *network.image_size, device=network.device)
    try:
        _refuse_new_memory(module.eval(), images)
        with _quietly():
            program = torch.onnx.export(
                module.eval(),
                (images,),
                input_names=[SCALED],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                optimize=False,  # it would fold the weights into one another, and lose their names
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise FacemillError(f"PyTorch cannot export the network {network.spec.name} to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def _take_pixels(graph: onnx.GraphProto) -> None:
    """The insightface package feeds raw pixels only to a graph that starts with nodes named Sub and Mul."""
    constants = {"facemill/mean": 127.5, "facemill/scale": 1 / 127.5}
    graph.initializer.extend(
        onnx.helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [value]) for name, value in constants.items()
    )
    graph.node.insert(0, onnx.helper.make_node("Sub", [INPUT, "facemill/mean"], ["facemill/centred"], "Sub_0"))
    graph.node.insert(1, onnx.helper.make_node("Mul", ["facemill/centred", "facemill/scale"], [SCALED], "Mul_1"))
    graph.input[0].name = INPUT


def _forget_sources(graph: onnx.GraphProto) -> None:
    """The exporter notes the paths and lines of the user's code."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        _forget_sources(attribute.g)


class Template:
    """A network's ONNX graph, with room for its weights."""

    def __init__(self, network: ModuleNetwork) -> None:
        module = network.build()
        self.proto = _trace(module, network)
        _forget_sources(self.proto.graph)
        _take_pixels(self.proto.graph)
        describe(self.proto, network.image_size)
        # A shared weight may be there under any of its names.
        everything = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        first_names = {id(tensor): name for name, tensor in everything if name in network.weight_shapes}
        self.names = {name: first_names[id(tensor)] for name, tensor in everything if id(tensor) in first_names}
        for initializer in self.proto.graph.initializer:
            if initializer.name in self.names:
                initializer.ClearField("raw_data")

    def filled(self, weights: Weights) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        for initializer in proto.graph.initializer:
            if name := self.names.get(initializer.name):
                initializer.CopyFrom(numpy_helper.from_array(weights[name], initializer.name))
        return proto
