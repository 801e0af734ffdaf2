"""A model as MXNet stores it: `PREFIX-symbol.json` and `PREFIX-EPOCH.params`."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from facemill.errors import FacemillError, some
from facemill.files import atomic, read_text, write_text
from facemill.networks.base import Model, Weights
from facemill.networks.graph import Graph
from facemill.networks.params import read_params, write_params
from facemill.networks.pixels import Convention, PixelOptions, graph_convention, input_layers
from facemill.networks.symbol import parse_symbol, to_json
from facemill.terminal import printable

log = logging.getLogger(__name__)

# Symbol JSON need not state its input size. These are tried in order against the weights' shapes.
USUAL_SIZES = [(112, 112), (112, 96), *((n, n) for n in (128, 96, 64, 160, 224, 144, 192, 80, 256, 56, 48, 32))]
LARGEST_SIDE = 2048


def symbol_path(prefix: Path) -> Path:
    return Path(f"{prefix}-symbol.json")


def params_path(prefix: Path, epoch: int = 0) -> Path:
    return Path(f"{prefix}-{epoch:04d}.params")


def save_model(prefix: Path, model: Model[Graph]) -> None:
    statistics = set(model.network.statistics)
    write_text(symbol_path(prefix), to_json(model.network))
    with atomic(params_path(prefix)) as partial:
        write_params(partial, {f"{'aux' if k in statistics else 'arg'}:{k}": v for k, v in model.weights.items()})


def load_model(prefix: Path, epoch: int = 0, image_size: tuple[int, int] | None = None) -> Model[Graph]:
    return read_model(prefix, epoch, image_size, PixelOptions())[0]


def read_model(
    prefix: Path, epoch: int, image_size: tuple[int, int] | None, pixels: PixelOptions
) -> tuple[Model[Graph], Convention]:
    """A model that takes RGB from 0 to 255, and what the file's own graph gets of that."""
    graph, sized, variables = parse_symbol(read_text(symbol_path(prefix)), str(symbol_path(prefix)))
    path = params_path(prefix, epoch)
    stored = {name.removeprefix("arg:").removeprefix("aux:"): array for name, array in read_params(path).items()}
    convention = pixels.over(graph_convention(graph, _takes_grey(graph, stored)), path)
    model = fit_weights(graph, stored, convention, image_size or (graph.image_size if sized else None), path)
    # A classifier may be stored beside a graph that ends before it: matrices of the embedding's size, and vectors.
    unnamed = sorted(stored.keys() - model.weights.keys() - variables)
    shapes = {name: [size for size in stored[name].shape if size != 1] for name in unnamed}
    size = model.network.embedding_size
    refuse_left_over([name for name, shape in shapes.items() if shape[2:] or (shape[1:] and size not in shape)], path)
    warn_unused(stored.keys() - model.weights.keys(), path)
    return model, convention


def _takes_grey(graph: Graph, stored: Weights) -> bool:
    first = next((node for node in graph.nodes if node.op == "Convolution"), None)
    if first is None or first.params[0] not in stored:
        return False
    return first.attrs["num_group"] == 1 and stored[first.params[0]].shape[1:2] == (1,)


def fit_weights(
    graph: Graph, stored: Weights, convention: Convention, image_size: tuple[int, int] | None, source: Path
) -> Model[Graph]:
    """The model behind its input layers, at `image_size` or else at the first usual size that the weights fit."""
    if image_size and max(image_size) > LARGEST_SIDE:
        raise FacemillError(f"{source}: an input of {image_size[1]}x{image_size[0]} is over {LARGEST_SIDE} a side")
    front = input_layers(graph, convention)
    stored = stored | front.weights
    graphs = [replace(front.network, image_size=size) for size in ([image_size] if image_size else USUAL_SIZES)]
    return assemble(next((each for each in graphs if _fits(each, stored)), graphs[0]), stored, source)


def refuse_left_over(names: Collection[str], source: Path) -> None:
    if names:
        raise FacemillError(
            f"{source} holds weights of layers that its network does not have, so it is another network and would "
            f"embed wrongly: {some(names)}. Give the graph that it was trained with, or export it to ONNX."
        )


def warn_unused(names: Collection[str], source: Path) -> None:
    if names:
        listed = printable(some(sorted(names), 30))
        log.warning("%s: not part of the embedding network, so not used: %s", printable(source), listed)


def _fits(graph: Graph, stored: Weights) -> bool:
    try:
        shapes = graph.weight_shapes.items()  # only those of more than one axis can depend on the image's size
        return all(stored[name].size == math.prod(shape) for name, shape in shapes if shape[1:] and name in stored)
    except FacemillError:
        return False


def assemble(graph: Graph, stored: Weights, source: Path) -> Model[Graph]:
    """Match stored arrays to a graph. Whatever is missing or misshapen is named."""
    try:
        shapes = graph.weight_shapes
    except FacemillError as error:
        raise FacemillError(f"{source}: {error}") from None
    fixed = {node.params[0] for node in graph.nodes if node.op == "BatchNorm" and node.attrs["fix_gamma"]}
    slopes = {node.params[0] for node in graph.nodes if node.is_prelu}
    weights, missing, misshapen = {}, [], []
    for name, shape in shapes.items():
        if name in fixed:
            weights[name] = np.ones(shape, np.float32)
        elif name not in stored:
            missing.append(name)
        elif name in slopes and stored[name].size == 1:  # Gluon's PReLU has one slope for all channels
            weights[name] = np.full(shape, stored[name].item(), np.float32)
        elif stored[name].squeeze().shape != tuple(size for size in shape if size != 1):
            misshapen.append(f"{name} is {stored[name].shape}, not {shape}")
        else:
            weights[name] = np.require(stored[name].reshape(shape), np.float32, ("C", "A", "W"))
    problems = [f"Missing: {some(missing, 30)}."] if missing else []
    if misshapen:
        problems.append(f"Mismatched: {some(misshapen, 30)}. If the model takes another input size, pass --image-size.")
    if problems:
        raise FacemillError(f"{source} does not fit its graph. {' '.join(problems)}")
    return Model(graph, weights)
