"""Graphs to and from MXNet's symbol JSON."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from facemill.errors import FacemillError
from facemill.files import read_text
from facemill.networks.graph import INPUT, LINEAR, Graph, Node
from facemill.networks.spellings import Translator, whole_numbers

SIZE_ATTRIBUTE = "__image_size__"  # on the input; MXNet keeps such attributes and ignores them
FROZEN_ATTRIBUTE = "__frozen__"  # on a node whose weights are not trained
EMBEDDING = "fc1"
LOSSES = ("SoftmaxOutput", "Softmax", "softmax", "log_softmax", "SoftmaxActivation", "MakeLoss", "make_loss")


class Symbol(NamedTuple):
    graph: Graph  # up to the embedding
    sized: bool  # the file states its image size
    variables: frozenset[str]  # all that the file names, those of a loss head too


def to_json(graph: Graph) -> str:
    size = {SIZE_ATTRIBUTE: str(graph.image_size)}
    entries: list[dict[str, Any]] = [{"op": "null", "name": INPUT, "attrs": size, "inputs": []}]
    outputs, variables = {INPUT: 0}, {}
    for node in graph.nodes:
        for name in node.params:
            if name not in variables:
                variables[name] = len(entries)
                entries.append({"op": "null", "name": name, "inputs": []})
        inputs = [[outputs[name], 0, 0] for name in node.inputs]
        inputs += [[variables[name], 0, int(name in node.statistics)] for name in node.params]
        attrs = {key: str(value) for key, value in mxnet_attributes(node).items()}
        if node.frozen:
            attrs[FROZEN_ATTRIBUTE] = "True"
        outputs[node.name] = len(entries)
        entries.append({"op": node.op, "name": node.name, "attrs": attrs, "inputs": inputs})
    document = {
        "nodes": entries,
        "arg_nodes": [0, *variables.values()],
        "heads": [[len(entries) - 1, 0, 0]],
        "attrs": {"mxnet_version": ["int", 10901]},
    }
    return json.dumps(document, indent=1)


def mxnet_attributes(node: Node) -> dict[str, Any]:
    return {"num_args": len(node.inputs), "dim": 1} if node.op == "Concat" else node.attrs


def read_symbol(path: Path) -> tuple[Graph, bool]:
    """The graph up to the embedding, and whether the file states its image size."""
    return parse_symbol(read_text(path), str(path))[:2]


def from_json(text: str) -> Graph:
    """The inverse of `to_json`."""
    return parse_symbol(text, "the graph").graph


def parse_symbol(text: str, name: str) -> Symbol:
    try:
        return _parse(json.loads(text))
    except json.JSONDecodeError as error:
        raise FacemillError(f"{name} is truncated or is not symbol JSON: {error}") from None
    except RecursionError:
        raise FacemillError(f"{name} is not symbol JSON: it is nested too deeply") from None
    except FacemillError as error:
        raise FacemillError(f"{name}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FacemillError(f"{name} is not a valid MXNet symbol file ({error!r:.200})") from None


def _attributes(entry: dict[str, Any]) -> dict[str, str]:
    found = entry.get("param", {}) | entry.get("attr", {}) | entry.get("attrs", {})
    return {key: str(value) for key, value in found.items() if str(value) not in ("None", "()", "[]")}


def _check_order(entries: list[dict[str, Any]], head: int) -> None:
    """Each node may read only earlier ones, so that every walk through the graph ends."""
    for index, entry in enumerate(entries):
        if not (entry["name"].isprintable() and entry["name"] and entry["op"].isprintable()):
            raise FacemillError(f"node {index} has no usable name")
        if not all(source[0] in range(index) for source in entry["inputs"]):
            raise FacemillError(f"node {entry['name']!r} reads a node that does not come before it")
    if head not in range(len(entries)):
        raise FacemillError("its output is none of its nodes")


def _ancestors(entries: list[dict[str, Any]], last: int) -> list[int]:
    needed = {last}
    for index in range(last, -1, -1):
        if index in needed:
            needed.update(source[0] for source in entries[index]["inputs"])
    return sorted(needed)


def _embedding(entries: list[dict[str, Any]], head: int) -> int:
    """`fc1`; else what feeds the classifier, in a graph saved with its loss; else the first output."""
    for index, entry in enumerate(entries):
        if entry["name"] == EMBEDDING and entry["op"] != "null":
            return index
    used = [entries[index] for index in _ancestors(entries, head)]
    layers = [entry for entry in used if entry["op"] == "FullyConnected"]
    if layers and any(entry["op"] in LOSSES or entry["name"].endswith("label") for entry in used):
        head = layers[-1]["inputs"][0][0]
        while entries[head]["op"] in ("L2Normalization", "_mul_scalar", "Dropout"):
            head = entries[head]["inputs"][0][0]
    return head


def _parse(document: dict[str, Any]) -> Symbol:
    entries, head = document["nodes"], document["heads"][0][0]
    _check_order(entries, head)
    names: dict[int, str] = {}  # of the input and the operators, by their place in the file
    translator = Translator()
    size = None
    for index in _ancestors(entries, _embedding(entries, head)):
        entry = entries[index]
        if entry["op"] == "null":
            continue
        sources = [source[0] for source in entry["inputs"]]
        if not names and sources:
            names[sources[0]] = INPUT
            size = _attributes(entries[sources[0]]).get(SIZE_ATTRIBUTE)
        attrs = _attributes(entry)
        names[index] = translator.add(
            spelling=entry["op"],
            name=translator.unused(entry["name"], index),  # Gluon gives many nodes one name
            inputs=tuple(names[source] for source in sources if source in names),
            params=tuple(entries[source]["name"] for source in sources if source not in names),
            attrs=attrs,
            frozen=FROZEN_ATTRIBUTE in attrs,
        )
    if not any(node.op in LINEAR for node in translator.nodes):
        raise FacemillError("the graph has no convolution or fully connected layer before its embedding")
    variables = frozenset(entry["name"] for entry in entries if entry["op"] == "null")
    if not size:
        return Symbol(Graph(tuple(translator.nodes)), False, variables)
    height, width = whole_numbers(size)
    return Symbol(Graph(tuple(translator.nodes), (height, width)), True, variables)
