"""The built-in networks against their published forms, and how they are cut for training."""

import zlib

import numpy as np
import pytest
import torch
from support import assert_same, mxnet_embeddings, train

from facemill import engines
from facemill.default import MODULES, NETWORKS
from facemill.engines import buckets
from facemill.engines.torch_models import as_module
from facemill.networks import backbones
from facemill.networks.base import Model
from facemill.networks.checkpoint import load_model, save_model
from facemill.networks.module_files import Spec
from facemill.networks.modules.factories import BUILT_IN
from facemill.networks.their_keys import ir_keys, mbf_keys
from facemill.networks.vits import OF_ARCFACE_TORCH

INPUT = np.random.RandomState(0).uniform(-1, 1, (2, 3, 112, 112))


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
    gain = 4 if key.endswith(("qkv.weight", "mlp.fc1.weight")) else 1
    return drawn * (gain * np.sqrt(3 / np.prod(shape[1:])) if len(shape) in (2, 4) else 0.1)


@pytest.mark.parametrize(("name", "count"), [("mbf", 2_059_520), ("mbf_large", 6_314_880)])
def test_mbf_has_the_published_shapes(data, name, count):
    graph = backbones.build(name, NETWORKS[name])
    assert graph.parameter_count == count
    assert list(graph.weight_shapes.values()) == list(published_shapes(data, name).values())


def ours_for_theirs(graph, name):
    return (ir_keys if name.startswith("ir_") else mbf_keys)(graph)


@pytest.mark.parametrize("name", backbones.IR_UNITS)
def test_the_ir_networks_have_the_published_shapes(data, name):
    graph, shapes = backbones.build(name, NETWORKS[name]), published_shapes(data, name)
    expected = {ours: shapes[theirs] for ours, theirs in ours_for_theirs(graph, name).items()}
    assert {name: graph.weight_shapes[name] for name in (*graph.trained, *graph.statistics)} == expected


def assert_published_output(actual, data, name, tolerance=1e-4):
    expected = np.load(data / f"weights/{name}.out.npy")
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["mbf", "ir_18"])
def test_a_graph_gives_the_published_output(data, mx, tmp_path, name):
    graph, shapes = backbones.build(name, 512, dropout=0.4), published_shapes(data, name)
    weights = {ours: filled(key, shapes).astype(np.float32) for ours, key in ours_for_theirs(graph, name).items()}
    model, pixels = Model(graph, backbones.initialise(graph, 0).weights | weights), 127.5 * (INPUT + 1)
    assert_published_output(as_module(model)(torch.tensor(pixels).float()).detach().numpy(), data, name)
    save_model(tmp_path / "m", model)
    assert_published_output(mxnet_embeddings(mx, tmp_path / "m", pixels.transpose(0, 2, 3, 1)), data, name)
    images = pixels.transpose(0, 2, 3, 1).astype(np.uint8)  # the engines take bytes
    expected = {"x": mxnet_embeddings(mx, tmp_path / "m", images)}
    for engine in ("mxnet", "torch"):
        assert_same({"x": engines.start(engine, guest=True).embedder(model)(images.copy())}, expected, 1e-4)


@pytest.mark.parametrize("name", OF_ARCFACE_TORCH)
def test_the_vits_have_the_published_shapes(data, name):
    with torch.device("meta"):
        module = BUILT_IN[name](Spec(name, NETWORKS[name]))
    shapes = {key: tuple(values.shape) for key, values in module.state_dict().items() if values.ndim}
    assert shapes == published_shapes(data, "vit_l_dp005_mask_005" if name == "vit_l" else name)


def test_vit_t_gives_the_published_output(data):
    """These weights magnify rounding: the last bit of the input moves the output by 2e-3, and so does another CPU."""
    module, shapes = BUILT_IN["vit_t"](Spec("vit_t", 512)).eval(), published_shapes(data, "vit_t")
    module.load_state_dict({key: torch.tensor(filled(key, shapes)) for key in shapes})
    images = torch.tensor(INPUT).float()
    output, nudged = (module(each).detach() for each in (images, images.nextafter(images + 1)))
    rounding = float((nudged - output).norm() / output.norm())
    assert rounding < 5e-3
    assert_published_output(output.numpy(), data, "vit_t", tolerance=max(1e-4, 4 * rounding))


@pytest.mark.parametrize("name", ["mbf", "ir_18"])
def test_they_train_on_both_engines(faces, tmp_path, engine, name):
    train(faces, tmp_path, engine, network=name, embedding_size=8, batch_size=2, max_update=1, val_targets="none")
    after, before = load_model(tmp_path / "model"), backbones.initialise(backbones.build(name, 8), 0).weights
    fixed = ["fc1_gamma", "fc1_beta"] if name == "ir_18" else []
    assert [key for key, values in before.items() if (after.weights[key] == values).all()] == fixed


@pytest.mark.parametrize("name", [name for name in NETWORKS if name not in MODULES])
def test_blocks_cover_the_network_and_pass_on_one_value(name):
    graph = backbones.build(name, NETWORKS[name])
    blocks = [block for run in buckets.runs_of_blocks(graph, ranks=2) for block in run]
    assert sum(blocks, ()) == graph.nodes
    assert len(blocks) == 1 + sum(node.op == "elemwise_add" for node in graph.nodes)
    for before, block in zip(["data", *(block[-1].name for block in blocks)], blocks, strict=False):
        assert {name for node in block for name in node.inputs} - {node.name for node in block} == {before}
