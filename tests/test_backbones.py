"""The built-in networks against their published forms, and how they are cut for training."""

import zlib

import numpy as np
import pytest
import torch

from facemill.default import NETWORKS
from facemill.engines import buckets, torch_graph
from facemill.networks import backbones


def published_shapes(data, name):
    rows = (line.split("\t") for line in (data / f"weights/{name}.keys.tsv").read_text().splitlines())
    return {key: tuple(map(int, shape.split("x"))) for key, shape in rows if shape}


def filled(key, shapes):
    """The weights for which the reference outputs were computed."""
    shape = shapes[key]
    drawn = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if key.endswith("running_var"):
        return 1 + 0.25 * drawn
    if key.endswith("weight") and len(shape) == 1:
        return (1 if key.removesuffix("weight") + "bias" in shapes else 0.25) + 0.2 * drawn
    return drawn * (np.sqrt(3 / np.prod(shape[1:])) if len(shape) > 1 else 0.1)


@pytest.mark.parametrize(("name", "count"), [("mbf", 2_059_520), ("mbf_large", 6_314_880)])
def test_mbf_has_the_published_shapes(data, name, count):
    graph = backbones.build(name, NETWORKS[name])
    assert graph.parameter_count == count
    assert list(graph.weight_shapes.values()) == list(published_shapes(data, name).values())


def test_mbf_gives_the_published_output(data):
    graph, shapes = backbones.build("mbf", 512), published_shapes(data, "mbf")
    pairs = zip(graph.weight_shapes, shapes, strict=True)
    weights = {ours: torch.tensor(filled(theirs, shapes)).float() for ours, theirs in pairs}
    pixels = torch.tensor(127.5 * (np.random.RandomState(0).uniform(-1, 1, (2, 3, 112, 112)) + 1)).float()
    actual = torch_graph.run(torch_graph.plan(graph.nodes), pixels, weights).numpy()
    expected = np.load(data / "weights/mbf.out.npy")
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_blocks_cover_the_network_and_pass_on_one_value(name):
    graph = backbones.build(name, NETWORKS[name])
    blocks = [block for run in buckets.runs_of_blocks(graph) for block in run]
    assert sum(blocks, ()) == graph.nodes
    assert len(blocks) == 1 + sum(node.op == "elemwise_add" for node in graph.nodes)
    for before, block in zip(["data", *(block[-1].name for block in blocks)], blocks, strict=False):
        assert {name for node in block for name in node.inputs} - {node.name for node in block} == {before}
