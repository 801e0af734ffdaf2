"""Rewrites of a graph that keep what it computes."""

from collections import Counter
from dataclasses import replace

import numpy as np

from facemill.networks.base import Model, Weights
from facemill.networks.graph import LINEAR, Graph, Node

FILTER_LENGTH = 2.0
EPS = 2e-5  # of a BatchNorm that is made here; cuDNN takes none under 1e-5


def scale_and_shift(node: Node, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """A BatchNorm at inference, as `x * scale + shift` in float64."""
    gamma, beta, mean, variance = (weights[name].astype(np.float64) for name in node.params)
    scale = (1.0 if node.attrs["fix_gamma"] else gamma) / np.sqrt(variance + node.attrs["eps"])
    return scale, beta - mean * scale


def _without(graph: Graph, dropped: set[str]) -> Graph:
    """The graph with one-input nodes cut out, and their readers joined to their input."""
    sources: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(sources.get(name, name) for name in node.inputs)
        if node.name in dropped:
            sources[node.name] = inputs[0]
        else:
            nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes))


def for_inference(model: Model[Graph]) -> Model[Graph]:
    """Drop dropout, and fold each BatchNorm into the layer before it or the fully connected layer after it.

    A BatchNorm in front of a padded convolution stays: its shift must not reach the padding.
    """
    idle = {node.name for node in model.network.nodes if node.op in ("Dropout", "_copy")}
    graph, weights = _without(model.network, idle), dict(model.weights)
    nodes = {node.name: node for node in graph.nodes}
    uses = Counter(name for node in graph.nodes for name in node.params)
    folded = set()
    for norm in (node for node in graph.nodes if node.op == "BatchNorm"):
        before, after = nodes.get(norm.inputs[0]), graph.readers[norm.name]
        if before and before.op in LINEAR and len(graph.readers[before.name]) == 1:
            layer = before
        elif [reader.op for reader in after] == ["FullyConnected"]:
            layer = nodes[after[0].name]
        else:
            continue
        if any(uses[name] > 1 for name in layer.params):
            continue
        scale, shift = scale_and_shift(norm, weights)
        weight = weights[layer.params[0]]
        rows = weight.reshape(len(weight), -1)
        bias = weights[layer.params[1]] if layer.params[1:] else np.zeros(len(weight))
        if layer is before:
            rows, bias = rows * scale[:, None].astype(np.float32), bias * scale + shift
        else:
            scale, shift = (np.repeat(each, rows.shape[1] // len(each)) for each in (scale, shift))
            rows, bias = rows * scale.astype(np.float32), bias + rows @ shift
        params = (layer.params[0], f"{layer.name}_folded_bias")
        weights.update(zip(params, (rows.reshape(weight.shape), bias.astype(np.float32)), strict=True))
        nodes[layer.name] = replace(layer, params=params, attrs=layer.attrs | {"no_bias": False})
        folded.add(norm.name)
    graph = _without(replace(graph, nodes=tuple(nodes.values())), folded)
    graph = graph.freezing(frozenset(graph.statistics))
    return Model(graph, {name: weights[name] for name in graph.weight_shapes})


def unfolded(model: Model[Graph]) -> Model[Graph]:
    """Give each layer of a folded graph a BatchNorm with fixed statistics, which takes over its filters' lengths.

    Folding leaves lengths that differ by orders of magnitude, and no one learning rate suits them all.
    """
    nodes, weights = [], dict(model.weights)
    for node in model.network.nodes:
        if node.op not in LINEAR or node.frozen:
            nodes.append(node)
            continue
        filters = weights.pop(node.params[0])
        bias = weights.pop(node.params[1]) if node.params[1:] else np.zeros(len(filters), np.float32)
        lengths = np.linalg.norm(filters.reshape(len(filters), -1).astype(np.float64), axis=1)
        scale = lengths.clip(1e-6, 1e2) / FILTER_LENGTH
        layer = replace(node, name=f"{node.name}_linear", params=node.params[:1], attrs=node.attrs | {"no_bias": True})
        parts = {"gamma": np.ones_like(scale), "beta": bias, "moving_mean": 0 * scale, "moving_var": scale**-2 - EPS}
        params = tuple(f"{node.name}_{part}" for part in parts)
        attrs = {"eps": EPS, "fix_gamma": False, "use_global_stats": True}
        nodes += [layer, Node("BatchNorm", node.name, (layer.name,), params, attrs)]
        weights[node.params[0]] = (filters.T / scale).T.astype(np.float32, order="C")
        weights |= {name: values.astype(np.float32) for name, values in zip(params, parts.values(), strict=True)}
    graph = replace(model.network, nodes=tuple(nodes), frozen=frozenset())
    return Model(graph, {name: weights[name] for name in graph.weight_shapes})


def negatable_prelus(graph: Graph) -> dict[str, Node]:
    """The PReLUs whose input and output can both be negated for free, by negating the weights around them.

    With n = -x, -prelu(x) is n + (a - 1) * relu(n): one per-channel product where the plain form needs two.
    A layer takes part in one such rewrite on each side at most, so the signs never conflict.
    """
    nodes = {node.name: node for node in graph.nodes}

    def negatable(node: Node) -> bool:
        before, after = nodes.get(node.inputs[0]), graph.readers[node.name]
        if not (before and after and len(graph.readers[before.name]) == 1):
            return False
        scaled = before.op in LINEAR or (before.op == "BatchNorm" and not before.attrs["fix_gamma"])
        return scaled and all(reader.op in LINEAR for reader in after)

    return {n.name: n for n in graph.nodes if n.is_prelu and len(graph.shapes[n.name]) == 3 and negatable(n)}


def weight_signs(graph: Graph, prelus: dict[str, Node]) -> dict[str, list[int]]:
    """For each node, the sign that each of its weights takes when `prelus` are negated."""
    signs = {node.name: [1] * len(node.params) for node in graph.nodes}
    for prelu in prelus.values():
        before = signs[prelu.inputs[0]]
        before[:2] = [-sign for sign in before[:2]]
        for reader in graph.readers[prelu.name]:
            signs[reader.name][0] *= -1
    return signs
