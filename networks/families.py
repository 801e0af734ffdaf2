"""Other projects' PyTorch weights: which network they are for, and what it is fed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import yaml

from facemill.errors import FacemillError, some
from facemill.files import read_text
from facemill.networks import backbones
from facemill.networks.base import Model, Weights
from facemill.networks.checkpoint import fit_weights, refuse_left_over, warn_unused
from facemill.networks.graph import INPUT, Graph
from facemill.networks.module_files import LARGEST_SIDE, Spec
from facemill.networks.pixels import FLAGS, Convention, PixelOptions
from facemill.networks.their_keys import Keys, ir_keys, iresnet_keys, mbf_keys
from facemill.networks.vits import VITS

# A key that only one family has, and what wrapping a network puts before its keys.
MARKS = {
    "layer1.0.prelu.weight": "iresnet",
    "input_layer.0.weight": "ir",
    "conv_sep.layers.0.weight": "mbf",
    "patch_embed.proj.weight": "vit",
}
PREFIX = r"(?:(?:module|_orig_mod|backbone|model|net|features\.module)\.)*"
MARKED = re.compile(f"({PREFIX})({'|'.join(map(re.escape, MARKS))})")
CLASSIFIER = re.compile(r"(weight|kernel|head|header|classifier|logits|margin|loss|arcface|fc7|\w*partial_fc)(\.|$)")
MOST_UNITS = 200


@dataclass(frozen=True)
class Found:
    """The one network in a file."""

    path: Path
    family: str
    prefix: str
    weights: Weights  # by their keys, without the prefix
    unused: list[str]  # the file's other keys


def _another_network(path: Path, keys: Weights) -> FacemillError:
    return FacemillError(
        f"{path} holds another network than the IResNets, MobileFaceNets and ViTs of arcface_torch, AdaFace and "
        f"CVLface (its keys are {some(keys, 3)}). Export it to ONNX, or load it in a --network of your own."
    )


def find_network(tensors: Weights, path: Path) -> Found:
    marked = [found for key in tensors if (found := MARKED.fullmatch(key))]
    if not marked:
        raise _another_network(path, tensors)
    if marked[1:]:
        prefixes = some(each[1] or "the top" for each in marked)
        raise FacemillError(f"{path} holds several networks, under {prefixes}. Save one of them alone.")
    prefix, mark = marked[0].groups()
    inside = {key.removeprefix(prefix): values for key, values in tensors.items() if key.startswith(prefix)}
    weights = {key: values for key, values in inside.items() if not CLASSIFIER.match(key)}
    unused = [key for key in tensors if not key.startswith(prefix) or key.removeprefix(prefix) not in weights]
    return Found(path, MARKS[mark], prefix, weights, unused)


def _colours_beside(path: Path) -> str | None:
    """`color_space` in CVLface's model.yaml, which its hub repositories keep one folder down."""
    places = (path.with_name("model.yaml"), path.parent / "pretrained_model/model.yaml")
    if not (config := next(filter(Path.is_file, places), None)):
        return None
    try:
        colours = str(yaml.safe_load(read_text(config)).get("color_space", "RGB"))[:20].strip().upper()
    except (yaml.YAMLError, AttributeError, RecursionError):
        raise FacemillError(f"{config} is no YAML mapping, so it cannot say what colours {path.name} takes") from None
    if colours not in ("RGB", "BGR"):
        raise FacemillError(f"{config}: color_space must be RGB or BGR, not {colours!r}")
    return colours


def convention_of(found: Found, pixels: PixelOptions) -> Convention:
    """The family's, under what the user gave. What a family does not tell, the user must."""
    path, basis, bgr = found.path, "as arcface_torch trains", False
    if found.prefix.endswith("features.module."):
        if None in (pixels.mean, pixels.std, pixels.bgr):
            raise FacemillError(
                f"{path} has MagFace's layout, and does not say what it is fed. Give {FLAGS} or --rgb; MagFace's own "
                "models are said to take --input-mean 0 --input-std 255 --bgr."
            )
    elif found.prefix.endswith("net."):
        colours = _colours_beside(path) if pixels.bgr is None else None
        basis, bgr = "as its model.yaml says" if colours else "as CVLface trains", colours == "BGR"
    elif found.family == "ir":
        if pixels.bgr is None and found.prefix != "model.":
            raise FacemillError(
                f"{path} holds an IR network, and does not say whose. Give --bgr if it is AdaFace's, or --rgb if it "
                "is CVLface's."
            )
        basis, bgr = "as AdaFace trains", True
    return pixels.over(replace(Convention.uniform(f"{basis}; see {FLAGS}", 127.5, 127.5), bgr=bgr), path)


def _count(found: Found, pattern: str) -> int:
    """How many entries a numbered sequence has."""
    count = len({number[1] for key in found.weights if (number := re.match(pattern, key))})
    if not 0 < count <= MOST_UNITS:
        raise _another_network(found.path, found.weights)
    return count


def _shape(found: Found, key: str, axes: int) -> tuple[int, ...]:
    if key not in found.weights or found.weights[key].ndim != axes or not found.weights[key].size:
        raise _another_network(found.path, found.weights)
    return found.weights[key].shape


def _with_trained_last_scale(graph: Graph) -> Graph:
    *nodes, last = graph.nodes
    return Graph((*nodes, replace(last, attrs=last.attrs | {"fix_gamma": False}, frozen=False)))


def _iresnet(found: Found) -> Graph:
    units = [_count(found, rf"layer{stage}\.(\d+)\.") for stage in (1, 2, 3, 4)]
    graph = backbones.iresnet(units, _shape(found, "fc.weight", 2)[0], eps=1e-5)
    found.weights.setdefault("features.weight", np.ones(1, np.float32))
    return _with_trained_last_scale(graph) if (found.weights["features.weight"] != 1).any() else graph


def _ir(found: Found) -> Graph:
    count = _count(found, r"body\.(\d+)\.")
    firsts = [unit for unit in range(1, count) if f"body.{unit}.shortcut_layer.0.weight" in found.weights]
    if len(firsts) != 3:
        raise _another_network(found.path, found.weights)
    units, size = np.diff([0, *firsts, count]).tolist(), _shape(found, "output_layer.3.weight", 2)[0]
    graph = backbones.ir(units, size, dropout=0.4, gated="body.0.res_layer.se_block.fc1.weight" in found.weights)
    return _with_trained_last_scale(graph) if "output_layer.4.weight" in found.weights else graph


def _mbf(found: Found) -> Graph:
    plain_second = "layers.1.layers.0.weight" in found.weights
    blocks = [1 if n == 1 and plain_second else _count(found, rf"layers\.{n}\.layers\.(\d+)\.") for n in (1, 3, 5, 7)]
    widening = max(1, _shape(found, "layers.0.layers.0.weight", 4)[0] // 64)
    return backbones.wide_mobilefacenet(blocks, widening, _shape(found, "features.layers.2.weight", 2)[0])


GRAPHS: dict[str, tuple[Callable[[Found], Graph], Callable[[Graph], Keys]]] = {
    "iresnet": (_iresnet, iresnet_keys),
    "ir": (_ir, ir_keys),
    "mbf": (_mbf, mbf_keys),
}


def graph_model(found: Found, convention: Convention, image_size: tuple[int, int] | None) -> Model[Graph]:
    """It takes RGB from 0 to 255."""
    build, keys_of = GRAPHS[found.family]
    _, _, stem, *others = build(found).nodes  # without the two nodes that scale the pixels
    graph = Graph((replace(stem, inputs=(INPUT,)), *others))
    keys = keys_of(graph)
    stored = {name: found.weights[key] for name, key in keys.items() if key in found.weights}
    if others[-1].frozen:  # it has no shift
        stored["fc1_beta"] = np.zeros(len(stored["pre_fc1_weight"]), np.float32)
    refuse_left_over([found.prefix + key for key in sorted(found.weights.keys() - keys.values())], found.path)
    model = fit_weights(graph, stored, convention, image_size, found.path)
    warn_unused(found.unused, found.path)
    return model


def vit_spec(found: Found, image_size: tuple[int, int] | None) -> Spec:
    """The count of attention heads is not in the weights, so only a published shape is taken."""
    width, _, patch, _ = _shape(found, "patch_embed.proj.weight", 4)
    depth, inner = _count(found, r"blocks\.(\d+)\."), _shape(found, "blocks.0.mlp.fc1.weight", 2)[0]
    size, given = _shape(found, "feature.2.weight", 2)[0], (width, depth, patch, inner)
    if max(image_size or (0,)) > LARGEST_SIDE:
        raise FacemillError(f"{found.path}: a ViT's input may be at most {LARGEST_SIDE} a side")
    for name, shape in VITS.items():
        if given == (shape.width, shape.depth, shape.patch, shape.widening * shape.width):
            return Spec(name, size, image_size or Spec.image_size, drop_path=0.05)
    raise FacemillError(
        f"{found.path} holds a ViT of width {width}, depth {depth} and patch {patch}, which is no published one, and "
        "weights do not tell how many heads it has. Export it to ONNX and give that, or load it in a --network of "
        "your own."
    )


def vit_weights(found: Found, spec: Spec, convention: Convention) -> Weights:
    """For RGB from -1 to 1. The patch convolution has no padding, so it can take over any other convention."""
    weights, width = dict(found.weights), VITS[spec.name].width
    filters = weights["patch_embed.proj.weight"]
    if filters.shape[1] != 3 or _shape(found, "patch_embed.proj.bias", 1) != (width,):
        raise _another_network(found.path, found.weights)
    filters = filters[:, ::-1] if convention.bgr else filters
    mean, std = (np.array(each, np.float32).reshape(3, 1, 1) for each in (convention.mean, convention.std))
    weights["patch_embed.proj.weight"] = filters * (127.5 / std)
    weights["patch_embed.proj.bias"] = weights["patch_embed.proj.bias"] + (filters * (127.5 - mean) / std).sum(
        (1, 2, 3)
    )
    if VITS[spec.name].masked:  # a file that was trained without masking has none
        weights.setdefault("mask_token", np.zeros((1, 1, width), np.float32))
    else:
        weights.pop("mask_token", None)
    warn_unused(found.unused, found.path)
    return weights | {f"feature.{layer}.num_batches_tracked": np.zeros((), np.int64) for layer in (1, 3)}
