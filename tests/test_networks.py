"""Graphs and their files, with MXNet as the judge."""

import json
import os
import re

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import cli, mxnet_embeddings, pictures, train

import facemill
from facemill import FacemillError, engines
from facemill.datasets.images import fit
from facemill.default import NETWORKS
from facemill.engines import mxnet_engine
from facemill.engines.base import Execution
from facemill.engines.mxnet_graph import lower
from facemill.evaluation.models import find_model, find_models
from facemill.networks import backbones
from facemill.networks.base import Model
from facemill.networks.checkpoint import load_model, save_model
from facemill.networks.params import DTYPES, read_params, write_params
from facemill.networks.symbol import from_json, read_symbol, to_json

COUNTS = {"r18": 24_025_600, "r34": 34_139_328, "r50": 43_590_848, "r100": 65_156_160, "r200": 118_833_920,
          "y1": 1_003_264, "y2": 1_996_288}  # fmt: skip


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts_and_shapes(mx, name):
    graph = backbones.build(name, NETWORKS[name])
    assert graph.parameter_count == COUNTS[name] and from_json(to_json(graph)) == graph
    symbol = mx.sym.load_json(to_json(graph))
    shapes, _, statistics = symbol.infer_shape(data=(1, 3, 112, 112))
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    assert dict(zip(names[1:], shapes[1:] + statistics, strict=True)) == graph.weight_shapes


@pytest.mark.parametrize(("name", "folder"), [("r34", "r34-graph"), ("y1", "mobilefacenet-y1")])
def test_names_and_shapes_are_the_published_ones(data, name, folder):
    published, _ = read_symbol(data / "models" / folder / "model-symbol.json")
    assert backbones.build(name, NETWORKS[name]).weight_shapes == published.weight_shapes


@given(
    st.lists(
        arrays.arrays(st.sampled_from(DTYPES[:-1]), arrays.array_shapes(max_dims=4, max_side=3)), min_size=1, max_size=4
    )
)
def test_params_round_trip_through_mxnet(mx, tmp_path_factory, values):
    folder, named = tmp_path_factory.mktemp("params"), {f"arg:é{i}": each for i, each in enumerate(values)}
    write_params(folder / "ours", named)
    mx.nd.save(str(folder / "theirs"), mx.nd.load(str(folder / "ours")))
    assert (folder / "ours").read_bytes() == (folder / "theirs").read_bytes()
    for name, each in read_params(folder / "theirs").items():
        assert (each.dtype, each.shape, each.tobytes()) == (named[name].dtype, named[name].shape, named[name].tobytes())


def plain_prelu(mx):
    return lambda x, name: mx.sym.LeakyReLU(x, name=name, act_type="prelu")


def zoo(mx, prelu=None):
    """A graph with every operator that published face models use, another input size and no pixel scaling."""
    s = mx.sym
    prelu = prelu or plain_prelu(mx)
    x = s.BatchNorm(s.identity(s.var("input0")), name="bn_data", eps=2e-5)
    x = s.clip(s.Convolution(x, name="c0", num_filter=8, kernel=(3, 3), stride=(2, 2), pad=(1, 1)), 0, 6)
    x = s.Pooling(x, kernel=(3, 3), stride=(2, 2), pool_type="max", pooling_convention="full")
    y = s.Convolution(x, name="c1", num_filter=8, kernel=(3, 3), pad=(2, 2), dilate=(2, 2), num_group=2, no_bias=True)
    y = prelu(s.BatchNorm(y, name="b1", fix_gamma=False), "p1")
    gate = s.FullyConnected(s.Pooling(y, global_pool=True, pool_type="avg", kernel=(7, 7)), name="se1", num_hidden=4)
    gate = s.sigmoid(s.FullyConnected(s.relu(gate), name="se2", num_hidden=8))
    x = s.concat(s.broadcast_mul(y, s.reshape(gate, (0, -1, 1, 1))) + x, s.LeakyReLU(x / 2 + 1, slope=0.1), dim=1)
    x = prelu(s.Convolution(x, name="c2", num_filter=8, kernel=(1, 1)), "p2")
    x = prelu(s.Convolution(x, name="c3", num_filter=8, kernel=(1, 1)), "p3")
    x = s.Convolution(x, name="c4", num_filter=8, kernel=(1, 1))
    x = s.Pooling(s.Activation(x, act_type="tanh"), kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type="avg")
    x = s.Dropout(s.flatten(s.BatchNorm(x, name="b2", fix_gamma=False)), p=0.0)
    return s.BatchNorm(s.FullyConnected(x, name="feature", num_hidden=12), name="embedding")


def spelled(mx, prelu=None, channel_axis=True):
    """A graph in Gluon's spellings: ReLU6 from a maximum and a minimum, add_n, expand_dims and differences."""
    s = mx.sym
    prelu = prelu or plain_prelu(mx)
    x = (s.var("input0") - 127.5) / 16
    x = x if channel_axis else s.expand_dims(x, axis=1)
    x = s.Convolution(x, name="c0", num_filter=8, kernel=(3, 3), stride=(4, 4), pad=(1, 1))
    x = s.minimum(s.maximum(x, 0), 6)
    y = prelu(s.BatchNorm(s.Convolution(x, name="c1", num_filter=8, kernel=(1, 1)), name="b1", fix_gamma=False), "p1")
    gate = s.FullyConnected(s.Pooling(y, global_pool=True, pool_type="avg", kernel=(1, 1)), name="se", num_hidden=8)
    gate = s.expand_dims(s.expand_dims(1 - s.sigmoid(gate), axis=2), axis=2)
    shift = s.expand_dims(s.expand_dims(s.FullyConnected(gate, name="shift", num_hidden=8), axis=-1), axis=3)
    x = s.add_n(x, s.broadcast_mul(y, gate), s.maximum(y, -0.5), s.add_n(s.negative(s.minimum(y, 0.25))))
    x = s.Pooling(s.broadcast_sub(x - y, shift), kernel=(4, 4), stride=(4, 4), pool_type="avg")
    return s.BatchNorm(s.FullyConnected(x, name="feature", num_hidden=12), name="embedding")


def as_input(images, form):
    """What MXNet itself is fed."""
    if "grey" not in form:
        return images.transpose(0, 3, 1, 2)
    grey = np.stack([cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY) for image in images])
    return grey if form == "grey without an axis" else grey[:, None]


def build(mx, form, prelu=None):
    if form == "spelled" or "grey" in form:
        return spelled(mx, prelu, channel_axis=form != "grey without an axis")
    return zoo(mx, prelu)


def save_zoo(mx, prefix, symbol, shape=(3, 112, 96)):
    symbol = mx.sym.load_json(symbol.tojson())
    shapes, _, statistics = symbol.infer_shape_partial(input0=(1, *shape))
    random = np.random.default_rng(0)
    named = zip(symbol.list_arguments(), shapes, strict=True)
    arguments = {k: mx.nd.array(random.normal(0, 0.3, s)) for k, s in named if k != "input0" and "label" not in k}
    named = zip(symbol.list_auxiliary_states(), statistics, strict=True)
    auxiliary = {k: mx.nd.array(random.uniform(0.5, 2, s) * (100 if "bn_data" in k else 1)) for k, s in named}
    mx.model.save_checkpoint(str(prefix), 0, symbol, arguments, auxiliary)
    return {name: value.copy() for name, value in arguments.items()}, auxiliary


def close(actual, expected, tolerance=1e-4):
    return np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("runtime", ["mxnet", "torch", "onnx"])
@pytest.mark.parametrize(
    "form", ["plain", "loss head", "attr", "param", "normalised", "spelled", "grey", "grey without an axis"]
)
def test_published_graph_variants(mx, tmp_path, runtime, form):
    symbol = saved = build(mx, form)
    if form == "loss head":
        saved = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.L2Normalization(symbol) * 64, num_hidden=5))
    if form == "normalised":
        symbol = saved = mx.sym.L2Normalization(symbol)
    images = np.stack([fit(image, (112, 96), True) for image in pictures(3)])
    arguments, statistics = save_zoo(mx, tmp_path / "m", saved, as_input(images, form).shape[1:])
    arguments["input0"] = mx.nd.array(as_input(images, form))
    expected = symbol.bind(mx.cpu(), arguments, aux_states=statistics).forward()[0].asnumpy()
    path = tmp_path / "m-symbol.json"
    if form in ("attr", "param"):
        path.write_text(path.read_text().replace('"attrs"', f'"{form}"').replace('"elemwise_add"', '"_Plus"'))
    if runtime == "onnx":
        cli("export", model=tmp_path / "m", output=tmp_path / "m.onnx")
    model = facemill.load(tmp_path / "m.onnx") if runtime == "onnx" else facemill.load(tmp_path / "m", engine=runtime)
    assert model.image_size == (112, 96) and close(model.embedder(images), expected)


@pytest.mark.parametrize(("engine", "as_on_gpu"), [("mxnet", False), ("mxnet", True), ("torch", False)])
@pytest.mark.parametrize("form", ["plain", "spelled", "grey"])
def test_training_a_published_graph_matches_plain_mxnet(mx, tmp_path, monkeypatch, engine, as_on_gpu, form):
    def prelu(x, name):  # by its definition: MXNet's operator gets the slope's gradient wrong
        return mx.sym.where(x > 0, x, mx.sym.broadcast_mul(x, mx.sym.var(f"{name}_gamma").reshape((1, -1, 1, 1))))

    if as_on_gpu:
        monkeypatch.setattr(mxnet_engine, "lower", lambda graph, _, *rest, **more: lower(graph, False, *rest, **more))
    symbol = build(mx, form, prelu)
    images = np.stack([fit(image, (112, 96), True) for image in pictures(6)])
    arguments, statistics = save_zoo(mx, tmp_path / "m", build(mx, form), as_input(images, form).shape[1:])
    pull = np.random.default_rng(1).normal(size=(6, 12)).astype(np.float32)
    gradients = {name: mx.nd.zeros(value.shape) for name, value in arguments.items()}
    arguments["input0"] = mx.nd.array(as_input(images, form))
    executor = symbol.bind(mx.cpu(), arguments, gradients, aux_states=statistics)
    expected = executor.forward(is_train=True)[0].asnumpy()
    executor.backward(mx.nd.array(pull))
    mx.nd.waitall()

    runner = engines.start(engine, guest=True)
    backbone, ops = runner.backbone(load_model(tmp_path / "m"), Execution(6)), runner.arrays
    assert close(ops.numpy(backbone.forward(runner.stage(images), 0)), expected, 1e-3)
    backbone.backward(ops.array(pull), True, True)
    backbone.square_norm()
    backbone.settle(ops.zeros(1))
    (bucket,) = backbone.buckets
    for name, ours in bucket.layout.copies(backbone.store.numpy(bucket.gradient)).items():
        assert np.abs(ours - gradients[name].asnumpy()).max() < 2e-3 * (1 + np.abs(ours).max()), name
    assert all(close(backbone.weights()[name], value.asnumpy(), 1e-3) for name, value in statistics.items())


def test_a_grey_model_is_fine_tuned_and_saved_as_plain_mxnet(mx, faces, tmp_path, engine):
    save_zoo(mx, tmp_path / "m", spelled(mx), (1, 112, 112))
    train(faces, tmp_path / "run", engine, pretrained=tmp_path / "m", max_update=3, val_targets="none")
    before, after = load_model(tmp_path / "m"), load_model(tmp_path / "run/model")
    assert after.network == before.network and (after.weights["c0_weight"] != before.weights["c0_weight"]).any()
    np.testing.assert_allclose(after.weights["input_colours_weight"].ravel(), [0.299, 0.587, 0.114], rtol=1e-6)
    expected = mxnet_embeddings(mx, tmp_path / "run/model", pictures(3))
    assert close(facemill.load(tmp_path / "run/model", engine=engine).embedder(pictures(3)), expected)


def test_the_weights_of_a_deeper_network_are_refused(tmp_path, caplog):
    shallow, deep = (backbones.initialise(backbones.mobilefacenet((1, n, 1, 1), 8), 0) for n in (1, 2))
    save_model(tmp_path / "m", Model(shallow.network, deep.weights))
    with pytest.raises(FacemillError, match=r"m-0000\.params holds weights of layers.*res_3_block1_conv_dw"):
        load_model(tmp_path / "m")
    save_model(tmp_path / "m", Model(shallow.network, shallow.weights | {"fc7_weight": np.ones((5, 8), np.float32)}))
    assert load_model(tmp_path / "m").weights.keys() == shallow.weights.keys() and "fc7_weight" in caplog.text


def test_the_gpu_lowering_runs_convolutions_in_fp16_and_keeps_weights_in_fp32(mx):
    graph = backbones.build("r18", 64)
    inner = lower(graph, on_cpu=False, half=True, training=True).get_internals()
    given_types = dict.fromkeys(graph.weight_shapes.keys() - set(graph.statistics), "float32")
    types = dict(zip(inner.list_outputs(), inner.infer_type(data="uint8", **given_types)[1], strict=True))
    assert {types[f"{node.name}_output"] for node in graph.nodes[2:-2] if not node.is_prelu} == {np.float16}
    assert types["pre_fc1_output"] == types["fc1_output"] == np.float32


def test_an_operator_that_cannot_run_is_named(mx, tmp_path):
    save_zoo(mx, tmp_path / "m", mx.sym.LRN(mx.sym.var("input0"), nsize=3, name="norm1"))
    with pytest.raises(FacemillError, match=r"m-symbol\.json.*operator LRN \(node 'norm1'\)"):
        load_model(tmp_path / "m")


@pytest.mark.parametrize("name", ["m-symbol.json", "m-0000.params"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9999])
def test_a_truncated_file_is_named(tmp_path, name, share):
    save_model(tmp_path / "m", backbones.initialise(backbones.tiny(8), 0))
    os.truncate(tmp_path / name, int((tmp_path / name).stat().st_size * share))
    with pytest.raises(FacemillError, match=f"{name} is truncated"):
        load_model(tmp_path / "m")


def test_missing_and_mismatched_weights_are_listed(tmp_path):
    model = backbones.initialise(backbones.tiny(8), 0)
    del model.weights["bn1_beta"]
    model.weights["conv2_weight"] = np.zeros((3, 3), np.float32)
    save_model(tmp_path / "m", model)
    with pytest.raises(FacemillError, match=r"Missing: bn1_beta.*conv2_weight is \(3, 3\), not \(64, 32, 3, 3\)"):
        load_model(tmp_path / "m")


def test_one_slope_for_all_channels(tmp_path):
    model = backbones.initialise(backbones.tiny(8), 0)
    model.weights["relu1_gamma"] = np.float32([0.5])
    save_model(tmp_path / "m", model)
    assert load_model(tmp_path / "m").weights["relu1_gamma"].tolist() == [0.5] * 32


def test_what_a_model_argument_means(tmp_path):
    for name in ("model-0001", "model-0012", "model_average-0000", "model_best-0000"):
        (tmp_path / f"{name}.params").touch()
        (tmp_path / f"{name[:-5]}-symbol.json").touch()
    assert [each.epoch for each in find_models(f"{tmp_path}/model")] == [12, 1]
    assert [each.epoch for each in find_models(f"{tmp_path}/model,1|12")] == [1, 12]
    assert find_model(str(tmp_path)).path.name == "model_best"
    (tmp_path / "model_best-0000.params").unlink()
    assert find_model(str(tmp_path)).path.name == "model_average"
    with pytest.raises(FacemillError, match=r"model-0002\.params does not exist \(epochs there: 12, 1\)"):
        find_model(f"{tmp_path}/model,2")


def test_export(mx, trained, tmp_path):
    before = {path: path.read_bytes() for path in trained.glob("model*")}
    cli("export", model=trained, output=tmp_path / "m.onnx")
    assert before == {path: path.read_bytes() for path in trained.glob("model*")}
    proto = onnx.load(tmp_path / "m.onnx")
    assert "BatchNormalization" not in {node.op_type for node in proto.graph.node}
    assert [node.name[:3] for node in proto.graph.node[:2]] == ["Sub", "Mul"]
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert "0-255" in {entry.key: entry.value for entry in proto.metadata_props}["input"]
    expected = unit(mxnet_embeddings(mx, trained / "model_best", pictures(5)))
    assert close(facemill.load(tmp_path / "m.onnx").embed(pictures(5)), expected)
    with pytest.raises(FacemillError, match="--overwrite"):
        cli("export", model=trained, output=tmp_path / "m.onnx")

    # With no metadata or scaling, a third party's model gets (x - 127.5) / 127.5; and its batch may be fixed.
    del proto.metadata_props[:]
    proto.graph.node[2].input[0] = "data"
    del proto.graph.node[:2]
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(proto, tmp_path / "other.onnx")
    assert close(facemill.load(tmp_path / "other.onnx").embed(pictures(5)), expected, 0.02)


def test_a_wrong_export_never_appears(trained, tmp_path, monkeypatch):
    from facemill.networks import onnx_export

    monkeypatch.setitem(onnx_export.ARITHMETIC, "_minus_scalar", "Add")
    with pytest.raises(FacemillError, match="differs"):
        cli("export", model=trained, output=tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_saved_graphs_keep_the_plain_prelu(trained):
    nodes = json.loads((trained / "model-symbol.json").read_text())["nodes"]
    assert [node["op"] for node in nodes if re.fullmatch(r"relu\d", node["name"])] == ["LeakyReLU"] * 4
