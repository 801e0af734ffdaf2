"""ONNX files as models that train, in the spellings of real exporters."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from support import SLOW_TOO, cli, metrics, pictures, train
from torch import nn
from torch.nn import functional

import facemill
from facemill import FacemillError, engines
from facemill.default import NETWORKS
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.engines.torch_models import as_module
from facemill.evaluation.embedding import relative_difference
from facemill.evaluation.models import find_model
from facemill.networks import backbones
from facemill.networks.base import Model
from facemill.networks.checkpoint import load_model, save_model
from facemill.networks.onnx_export import to_onnx
from facemill.networks.onnx_quantise import to_fp16
from facemill.networks.pixels import PixelOptions

IMAGENET = {"input_mean": "123.675,116.28,103.53", "input_std": "58.395,57.12,57.375"}
EXPORTERS = [(dynamo, free) for dynamo in (False, True) for free in (False, True)]


def export(module, path, dynamo=False, free=True, shape=(3, 112, 112), **options):
    if free:
        options |= {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    with warnings.catch_warnings(action="ignore"):
        images = torch.zeros(2, *shape)
        torch.onnx.export(module.eval(), (images,), path, input_names=["x"], dynamo=dynamo, verbose=False, **options)
    return path


def assert_reads(path, tolerance=1e-4, pixels=None):
    """On both engines, and after saving, which is how a run keeps it."""
    model, runtime = find_model(str(path), None, pixels).load(), OnnxEmbedder(path, None, pixels)
    height, width = runtime.image_size
    images = np.ascontiguousarray(pictures(2)[:, :height, :width])
    save_model(path.with_name("saved"), model)
    saved = load_model(path.with_name("saved"))
    assert saved.network == model.network
    for name in ("mxnet", "torch"):
        found = engines.start(name, guest=True).embedder(saved, fold=False)(images)
        assert relative_difference(found, runtime(images)) < tolerance
    return model


def settled(name):
    """A built-in network whose BatchNorms are no identities, and keep its activations in range."""
    model, random = backbones.initialise(backbones.build(name, NETWORKS[name]), 0), np.random.default_rng(0)
    weights = {
        key: each + np.float32(0.1) * random.random(each.shape, np.float32) * (each.ndim == 1)
        for key, each in model.weights.items()
    }
    for key in weights:
        if key.endswith("_bn3_gamma"):
            weights[key] *= 0.2
    return Model(model.network, weights)


@pytest.mark.parametrize(("dynamo", "free"), EXPORTERS if SLOW_TOO else EXPORTERS[1:3])
@pytest.mark.parametrize("network", ["y1", "r50", "ir_se_50"] if SLOW_TOO else ["y1"])
def test_our_networks_as_pytorch_exports_them(tmp_path, network, dynamo, free):
    assert_reads(export(as_module(settled(network)), tmp_path / "m.onnx", dynamo, free))


@pytest.mark.parametrize("network", ["y1", "tiny"])
def test_our_own_exports(tmp_path, network):
    onnx.save(to_onnx(settled(network)), tmp_path / "m.onnx")
    assert_reads(tmp_path / "m.onnx")


class Spelled(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        torch.manual_seed(0)
        self.spelling = spelling
        self.a, self.b = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, groups=2, bias=False)
        self.norm, self.slopes, self.gate = nn.BatchNorm2d(8), nn.PReLU(8, 0.3), nn.Linear(8, 8)
        self.dense, self.last = nn.Linear(8 * 8 * 8, 16), nn.BatchNorm1d(16)
        for each in (self.norm, self.last):
            each.running_mean.normal_(0, 0.1)
            each.running_var.uniform_(0.5, 2)
        self.slopes.weight.data.uniform_(-0.5, 0.5)

    def forward(self, x):
        return self.spelling(self, x)


def body(m, x):
    return m.b(functional.pad(m.norm(m.slopes(m.a(x))), (0, 1, 0, 1)))


def gated(m, x):
    y = body(m, x)
    gate = torch.sigmoid(m.gate(y.mean((2, 3)))).view(y.size(0), -1, 1, 1)
    return m.dense((y * gate.expand_as(y)).flatten(1))


def like_adaface(m, x):
    y = m.last(m.dense((body(m, x) + functional.max_pool2d(m.a(x), 1, 2)).view(x.size(0), -1)))
    length = torch.norm(y, 2, 1, True)
    return y / length, length


def like_tensorflow(m, x):
    y = functional.hardswish(body(m, x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) * m.slopes.weight + 0.1)
    return m.dense(y.reshape(-1, 512))


def shuffled(m, x):
    y = body(m, x[:, [2, 1, 0]])
    first, second = y.view(-1, 2, 4, 8, 8).transpose(1, 2).reshape(-1, 8, 8, 8).chunk(2, 1)
    return m.dense(torch.cat([second, functional.relu6(first * 9)], 1).flatten(1))


SPELLINGS = {
    "gated": gated,
    "like_adaface": like_adaface,
    "like_tensorflow": like_tensorflow,
    "shuffled": shuffled,
    "normalised": lambda m, x: functional.normalize(m.dense(functional.leaky_relu(body(m, x), 0.2).flatten(1))),
    "own scaling": lambda m, x: m.dense(body(m, (x / 255 - m.norm.running_mean[:3, None, None]) / 0.2).flatten(1)),
    "strided": lambda m, x: (
        (1 - functional.avg_pool2d(m.a(x)[:, :, ::2, ::2].tanh(), 3, 2, 1)).flatten(1) @ m.dense.weight[:, :128].T
    ),
    "pooled": lambda m, x: functional.adaptive_avg_pool2d(body(m, x).relu(), 1).squeeze(3).squeeze(2),
}


@pytest.mark.parametrize(("dynamo", "free"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(tmp_path, name, dynamo, free):
    shape = (32, 32, 3) if name == "like_tensorflow" else (3, 32, 32)
    assert_reads(export(Spelled(SPELLINGS[name]), tmp_path / "m.onnx", dynamo, free, shape))


def test_an_old_opset_and_half_precision(tmp_path):
    assert_reads(export(Spelled(like_adaface), tmp_path / "m.onnx", shape=(3, 32, 32), opset_version=9))
    onnx.save(to_fp16(onnx.load(tmp_path / "m.onnx")), tmp_path / "half.onnx")
    assert_reads(tmp_path / "half.onnx", 1e-2)


def old_mxnet_export(path, mended):
    random = np.random.default_rng(0)
    shapes = {"w": (4, 3, 8, 8), "gamma": (4,), "beta": (4,), "mean": (4,), "var": (4,), "fc": (6, 784), "b": (6,)}
    arrays = {
        name: random.uniform(0.1, 1, shape) * (1 if name == "var" else random.choice([-1, 1], shape))
        for name, shape in shapes.items()
    }
    arrays |= {
        "slope": random.random((4, 1, 1) if mended else 4),
        "half": np.array([127.5]),
        "step": np.array([1 / 128]),
    }
    nodes = [
        helper.make_node("Identity", ["data"], ["a"]),
        helper.make_node("Sub", ["a", "half"], ["c"]),
        helper.make_node("Mul", ["c", "step"], ["d"]),
        helper.make_node("Conv", ["d", "w"], ["e"], strides=[8, 8]),
        helper.make_node("BatchNormalization", ["e", "gamma", "beta", "mean", "var"], ["f"], spatial=int(mended)),
        helper.make_node("PRelu", ["f", "slope"], ["g"]),
        helper.make_node("Dropout", ["g"], ["h"], ratio=0.4),
        helper.make_node("Flatten", ["h"], ["i"]),
        helper.make_node("Gemm", ["i", "fc", "b"], ["fc1"], transB=1),
    ]
    inputs = {"data": (1, 3, 112, 112)} | {name: values.shape for name, values in arrays.items()}
    graph = helper.make_graph(
        nodes,
        "mxnet_converted_model",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info("fc1", onnx.TensorProto.FLOAT, (1, 6))],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in arrays.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 8)], ir_version=3), path)
    return path


def test_old_mxnet_exports_that_onnx_runtime_refuses(tmp_path):
    old, right = old_mxnet_export(tmp_path / "old.onnx", False), old_mxnet_export(tmp_path / "right.onnx", True)
    np.testing.assert_array_equal(facemill.load(old).embed(pictures()), facemill.load(right).embed(pictures()))
    assert_reads(old)


class Faces(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter(
            {"x": (face[None, :32, :32].transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)} for face in pictures(8)
        )

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_int8_files_train_from_their_dequantised_weights(tmp_path, form):
    module = Spelled(lambda m, x: m.dense((m.b(functional.pad(m.a(x).relu(), (1, 1, 1, 1))).relu() * 2).flatten(1)))
    source, path = export(module, tmp_path / "m.onnx", shape=(3, 32, 32)), tmp_path / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
        quantization.quantize_static(source, path, Faces(), quantization.QuantFormat[form], **options)
    assert_reads(path, 0.05)


@pytest.mark.parametrize(
    ("spelling", "named"),
    [
        (
            lambda m, x: functional.layer_norm(functional.gelu(body(m, x)).flatten(1), [512]),
            "(Erf|Gelu), LayerNormalization",
        ),
        (
            lambda m, x: m.dense(functional.pad(m.a(x), (0, 0, 1, 1), "reflect")[:, :, :8, :8].flatten(1)),
            "Pad other than with zeros",
        ),
        (lambda m, x: (body(m, x) + m.dense.weight[0].view(8, 8, 8)).flatten(1), "Add with a constant that differs"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_operator_and_still_teaches(faces, tmp_path, spelling, named):
    path = export(Spelled(spelling), tmp_path / "m.onnx", shape=(3, 32, 32))
    with pytest.raises(FacemillError, match=rf"m\.onnx cannot be trained.*no operator {named}"):
        train(faces, tmp_path / "run", "torch", pretrained=path)
    assert "Accuracy-Flip" in cli("verify", model=path, data_dir=faces)
    train(faces, tmp_path / "run", "torch", teacher=path, max_update=2)
    assert metrics(tmp_path / "run")[0]["teacher_loss"] > 0


def test_a_misreading_is_caught(tmp_path, monkeypatch):
    from facemill.networks.onnx_import import ALL_RULES

    path = export(Spelled(gated), tmp_path / "m.onnx", shape=(3, 32, 32))
    monkeypatch.setitem(ALL_RULES, "Sigmoid", ALL_RULES["Tanh"])
    with pytest.raises(FacemillError, match=r"differs by .* from what ONNX Runtime gives"):
        find_model(str(path)).load()


class Before(facemill.Callback):
    def start(self, run):
        self.embeddings = run.model().embedder(pictures())


@pytest.mark.parametrize(
    ("name", "pixels", "tolerance"),
    [("w600k_mbf", {}, 1e-4), ("w600k_mbf_int8", {}, 0.2), ("foamliu_mobilefacenet", IMAGENET, 1e-4)],
)
def test_published_files_train(data, tmp_path, engine, name, pixels, tolerance):
    path, before, listed = (
        data / f"models/{name}.onnx",
        Before(),
        (data / "cfp/not-in-lfw.lst").read_text().splitlines(),
    )
    (tmp_path / "a.lst").write_text("\n".join(listed[5:112:7]).replace("Data/", f"{data}/cfp/Data/"))
    options = {
        "models_root": tmp_path / "run",
        "batch_size": 4,
        "max_update": 2,
        "scale": 8,
        "log_every": 1,
        "precision": "fp32",
    }
    result = facemill.train(tmp_path / "a.lst", pretrained=path, engine=engine, callbacks=[before], **options, **pixels)
    expected = OnnxEmbedder(path, None, PixelOptions.parse(*pixels.values()))(pictures())
    assert relative_difference(before.embeddings, expected) < tolerance
    assert 1e-4 < relative_difference(result.model.embedder(pictures()), before.embeddings) < 1
