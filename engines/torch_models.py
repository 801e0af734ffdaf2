"""A model of either kind as a plain torch.nn.Module, for users' own code."""

import torch
from torch import Tensor, nn

from facemill.engines import torch_graph
from facemill.networks.base import Model, Network, Weights
from facemill.networks.graph import Graph
from facemill.networks.modules.network import FromPixels, ModuleNetwork


class GraphModule(nn.Module):
    """Its parameters and buffers have the graph's names, with an underscore for each dot."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        super().__init__()
        self.steps, self.names = torch_graph.plan(graph.nodes), {name: name.replace(".", "_") for name in weights}
        trained = set(graph.trained)
        for name, values in weights.items():
            if name in trained:
                self.register_parameter(self.names[name], nn.Parameter(torch.tensor(values)))
            else:
                self.register_buffer(self.names[name], torch.tensor(values))

    def forward(self, images: Tensor) -> Tensor:
        weights = {name: getattr(self, attribute) for name, attribute in self.names.items()}
        mode = torch_graph.Mode.TRAINING if self.training else torch_graph.Mode.INFERENCE
        return torch_graph.run(self.steps, images, weights, mode).flatten(1)


def as_module(model: Model[Network]) -> nn.Module:
    """In eval mode, on the CPU, with weights of its own. It takes float RGB from 0 to 255 as NCHW."""
    if isinstance(model.network, ModuleNetwork):
        return FromPixels(model.network.build(model.weights)).cpu().eval()
    assert isinstance(model.network, Graph)
    return GraphModule(model.network, model.weights).eval()
