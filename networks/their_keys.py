"""What other projects' PyTorch classes call the weights of our graphs."""

import re
from collections.abc import Callable

from facemill.networks.graph import Graph, Node

Keys = dict[str, str]  # their key for each of our names
BATCH_NORM = ("weight", "bias", "running_mean", "running_var")
UNIT = re.compile(r"stage(\d)_unit(\d+)_(.+)")


def _keys(graph: Graph, layer: Callable[[Node], str]) -> Keys:
    return {
        name: f"{layer(node)}.{part}"
        for node in graph.nodes
        for name, part in zip(node.params, BATCH_NORM, strict=False)  # the other layers have the first one or two
        if not (node.frozen and part in ("weight", "bias"))
    }


def iresnet_keys(graph: Graph) -> Keys:
    """In `arcface_torch`, and so in MagFace and in CVLface's copy."""
    around = {"conv0": "conv1", "bn0": "bn1", "relu0": "prelu", "bn1": "bn2", "pre_fc1": "fc", "fc1": "features"}
    inside = {"relu1": "prelu", "conv1sc": "downsample.0", "sc": "downsample.1"}

    def layer(node: Node) -> str:
        if unit := UNIT.fullmatch(node.name):
            return f"layer{unit[1]}.{int(unit[2]) - 1}.{inside.get(unit[3], unit[3])}"
        return around[node.name]

    return _keys(graph, layer)


def ir_keys(graph: Graph) -> Keys:
    """In AdaFace and CVLface."""
    around = {name: f"input_layer.{place}" for place, name in enumerate(("conv0", "bn0", "relu0"))}
    around |= {"bn1": "output_layer.0", "pre_fc1": "output_layer.3", "fc1": "output_layer.4"}
    inside = {name: f"res_layer.{place}" for place, name in enumerate(("bn1", "conv1", "bn2", "relu1", "conv2", "bn3"))}
    inside |= {"conv1sc": "shortcut_layer.0", "sc": "shortcut_layer.1"}
    inside |= {"se_conv1": "res_layer.se_block.fc1", "se_conv2": "res_layer.se_block.fc2"}
    units = list(dict.fromkeys(found.group(1, 2) for node in graph.nodes if (found := UNIT.fullmatch(node.name))))

    def layer(node: Node) -> str:
        if unit := UNIT.fullmatch(node.name):
            return f"body.{units.index(unit.group(1, 2))}.{inside[unit[3]]}"
        return around[node.name]

    return _keys(graph, layer)


def mbf_keys(graph: Graph) -> Keys:
    """In `arcface_torch`, where every part is a numbered entry of a sequence called `layers`."""
    alone = {"pre_fc1": "features.layers.2", "fc1": "features.layers.3"}
    blocks = {
        "conv_1": "layers.0",
        "conv_2_dw": "layers.1",
        "conv_6sep": "conv_sep",
        "conv_6dw7_7": "features.layers.0",
    }

    def block(name: str) -> str:
        if name in blocks:
            return blocks[name]
        unit, _, kind = name.rpartition("_conv_")
        place = ("sep", "dw", "proj").index(kind)
        if residual := re.fullmatch(r"res_(\d)_block(\d+)", unit):
            return f"layers.{2 * int(residual[1]) - 3}.layers.{residual[2]}.layers.{place}"
        return f"layers.{2 * int(unit[-1]) - 4}.layers.{place}"

    def layer(node: Node) -> str:
        if node.name in alone:
            return alone[node.name]
        name, _, kind = node.name.rpartition("_")
        return f"{block(name)}.layers.{('conv2d', 'batchnorm', 'relu').index(kind)}"

    return _keys(graph, layer)
