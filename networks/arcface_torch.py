"""A model as the state dictionary that `arcface_torch`'s own class loads."""

import numpy as np

from facemill.errors import FacemillError
from facemill.networks import backbones
from facemill.networks.base import Model, Network, Weights
from facemill.networks.graph import Graph
from facemill.networks.saving import module_of
from facemill.networks.their_keys import iresnet_keys, mbf_keys
from facemill.networks.vits import OF_ARCFACE_TORCH

EPS = 1e-5  # of all its BatchNorms
GRAPHS = (*backbones.IRESNET_UNITS, *backbones.WIDE_MOBILE)


def _colour_matrix(model: Model[Graph], stem: str) -> np.ndarray:
    """The factors from RGB of -1 to 1 to the stem's input. A shift is left out, since its padding could not have it."""
    matrix = 127.5 * np.eye(3)
    for node in model.network.nodes:
        if node.name == stem:
            break
        if node.op in ("_mul_scalar", "_div_scalar"):
            matrix = matrix * node.attrs["scalar"] ** (1 if node.op == "_mul_scalar" else -1)
        elif node.op == "Convolution" and node.frozen:
            matrix = model.weights[node.params[0]][:, :, 0, 0] @ matrix
    return matrix


def _of_graph(model: Model[Graph]) -> Weights | None:
    """Its pixel scaling moves into the stem, and its BatchNorms' other epsilon into their variances."""
    graph, weights = model.network, dict(model.weights)
    own = {name: graph.weight_shapes[name] for node in graph.nodes if not node.frozen for name in node.params}
    candidates = {name: backbones.build(name, graph.embedding_size) for name in GRAPHS}
    name = next((name for name, each in candidates.items() if each.weight_shapes == own), None)
    if name is None:
        return None
    stem = candidates[name].nodes[2]
    weights[stem.params[0]] = np.einsum("ochw,ci->oihw", weights[stem.params[0]], _colour_matrix(model, stem.name))
    for node in graph.nodes:
        if node.statistics:
            weights[node.statistics[1]] = weights[node.statistics[1]] + (node.attrs["eps"] - EPS)
    keys = (iresnet_keys if name in backbones.IRESNET_UNITS else mbf_keys)(candidates[name])
    state = {key: weights[ours].astype(np.float32) for ours, key in keys.items()}
    counters = [key.replace("running_var", "num_batches_tracked") for key in state if key.endswith("running_var")]
    return state | {key: np.zeros((), np.int64) for key in counters}


def state_dict(model: Model[Network], name: str) -> Weights:
    state = None
    if isinstance(model.network, Graph):
        state = _of_graph(Model(model.network, model.weights))
    elif module_of(model.network).spec.name in OF_ARCFACE_TORCH and model.network.image_size == (112, 112):
        state = model.weights
    if state is None:
        raise FacemillError(
            f"arcface_torch has no class for the network of {name}. It has {', '.join([*GRAPHS, *OF_ARCFACE_TORCH])}, "
            "at 112x112. Export to ONNX, or use facemill.load(MODEL).torch()."
        )
    return state
