"""PyTorch and ONNX files as people have them, what they are fed, and models that are of no use."""

import argparse
import json
import os
import warnings

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from support import cli, mxnet_embeddings, pictures, train, write_people
from torch import nn

import facemill
from facemill import FacemillError
from facemill.networks import backbones
from facemill.networks.checkpoint import load_model, save_model
from facemill.networks.onnx_export import to_onnx

IMAGENET = {"input_mean": (123.675, 116.28, 103.53), "input_std": (58.395, 57.12, 57.375)}
MEAN, STD = (torch.tensor(values).view(1, 3, 1, 1) for values in IMAGENET.values())
PIXELS = torch.tensor(pictures(3)).permute(0, 3, 1, 2).float()


def assert_close(actual, expected, tolerance=1e-4):
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def embeddings(path, **options):
    return facemill.load(path, **options).embedder(pictures(3))


class Unit(nn.Module):
    """With the parameter names of arcface_torch's files."""

    def __init__(self, before, width):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), nn.Conv2d(before, width, 3, 1, 1, bias=False)
        self.bn2, self.prelu = nn.BatchNorm2d(width), nn.PReLU(width)
        self.conv2, self.bn3 = nn.Conv2d(width, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(nn.Conv2d(before, width, 1, 2, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        return nn.Sequential(*list(self.children())[:-1])(x) + self.downsample(x)


@pytest.fixture(scope="module")
def iresnet():
    torch.manual_seed(0)
    layers = {"conv1": nn.Conv2d(3, 64, 3, 1, 1, bias=False), "bn1": nn.BatchNorm2d(64), "prelu": nn.PReLU(64)}
    layers |= {f"layer{i + 1}": nn.Sequential(Unit(max(64, 32 << i), 64 << i)) for i in range(4)}
    layers |= {"bn2": nn.BatchNorm2d(512), "flat": nn.Flatten(), "fc": nn.Linear(25088, 16)}
    net = nn.Sequential()
    for name, layer in (layers | {"features": nn.BatchNorm1d(16)}).items():
        net.add_module(name, layer)
    for name, values in net.state_dict().items():
        if values.ndim == 1 and name != "features.weight":
            values.uniform_(*((0.5, 1.5) if "var" in name or "weight" in name else (-0.1, 0.1)))
    return net.eval().requires_grad_(False)


def prefixed(net, prefix):
    return {prefix + name: values for name, values in net.state_dict().items()}


def test_arcface_torch_weights(iresnet, tmp_path, engine):
    torch.save(prefixed(iresnet, "module."), tmp_path / "backbone.pth")
    assert_close(embeddings(tmp_path / "backbone.pth", engine=engine), iresnet(PIXELS / 127.5 - 1).numpy())
    if engine == "mxnet":  # where Horovod is loaded first
        people, options = write_people(tmp_path / "people", ["a", "b"], 1), {"batch_size": 2, "max_update": 1}
        train(people, tmp_path / "run", engine, 2, pretrained=tmp_path / "backbone.pth", **options)


@pytest.mark.parametrize(("name", "prefix"), [("last.pth", ""), ("last.ckpt", "model.")])
def test_weights_inside_a_training_checkpoint(iresnet, tmp_path, name, prefix):
    state = prefixed(iresnet, prefix) | {"head.kernel": torch.ones(16, 5)}
    torch.save({"epoch": 3, "state_dict": state, "args": argparse.Namespace(lr=0.1)}, tmp_path / name)
    assert_close(embeddings(tmp_path / name), iresnet(PIXELS / 127.5 - 1).numpy())


def test_options_replace_the_convention_of_pytorch_weights(iresnet, tmp_path):
    torch.save(iresnet.state_dict(), tmp_path / "m.pth")
    found = embeddings(tmp_path / "m.pth", input_mean=0, input_std=255, bgr=True)
    assert_close(found, iresnet(PIXELS.flip(1) / 255).numpy())


@pytest.mark.parametrize("key", ["layer2.0.se.fc1.weight", "senet.0.weight"])
def test_weights_left_over_inside_a_network_are_refused(iresnet, tmp_path, key):
    torch.save(iresnet.state_dict() | {key: torch.ones(8, 128)}, tmp_path / "m.pth")
    with pytest.raises(FacemillError, match=rf"m\.pth holds weights of layers that its network does not have.*{key}"):
        facemill.load(tmp_path / "m.pth")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ckpt", {"state_dict": {"model.input_layer.0.weight": torch.ones(2)}}, "another network.*input_layer"),
        ("a.pth", [1, 2], "holds no state dictionary"),
        ("a.pth", {"weight": torch.ones(1).expand(1 << 16, 1 << 16)}, "far larger than the file"),
        ("a.pth", b"<html>Not found</html>", "is truncated or is not a PyTorch file"),
        ("a.safetensors", b"", "is truncated or is not a safetensors file"),
        ("a.h5", b"", "is not a kind of model file that Facemill reads"),
        ("a-0001.params", b"", r"without its graph, .*a-symbol\.json"),
    ],
)
def test_an_unusable_file_gets_a_true_message(tmp_path, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        torch.save(content, tmp_path / name)
    with pytest.raises(FacemillError, match=f"{name} .*{message}"):
        facemill.load(tmp_path / name)


def test_a_torch_file_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "model.pt")
    with pytest.raises(FacemillError, match="could run code"):
        facemill.load(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


class Wrapped(nn.Module):
    """A small network behind the pixel scaling `front`."""

    def __init__(self, front, channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.front = front
        self.body = nn.Sequential(nn.Conv2d(channels, 8, 8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 14 * 14, 16))

    def forward(self, x):
        return self.body(self.front(x))


def export(net, path, example):
    """By PyTorch's own exporter. Returns the network's output for the example."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), example, path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    return net(example).detach().numpy()


def data_norm():
    norm = nn.BatchNorm2d(3)
    norm.running_mean.fill_(110)
    norm.running_var.fill_(3600)
    return norm


# What a file does to its input, and the input that this is made for.
FRONTS = {
    "nothing": (lambda x: x, PIXELS / 127.5 - 1),
    "mean and deviation": (lambda x: (x - 127.5) / 128, PIXELS),
    "in three steps": (lambda x: (x / 255 - 0.5) / 0.5, PIXELS),
    "a product and a sum": (lambda x: x * (2 / 255) + -1, PIXELS),
    "by channel": (lambda x: (x - MEAN) / STD, PIXELS),
    "the mean alone": (lambda x: x - MEAN, PIXELS),
    "swapped first": (lambda x: x[:, [2, 1, 0]] / 255, PIXELS),
    "channel by channel": (lambda x: torch.cat([(x[:, c : c + 1] - 100 - c) / 60 for c in range(3)], 1), PIXELS),
    "channels last": (lambda x: x.permute(0, 3, 1, 2) / 127.5 - 1, PIXELS.permute(0, 2, 3, 1)),
    "bytes": (lambda x: x.float() / 255, PIXELS.byte()),
    "a BatchNorm": (data_norm(), PIXELS),
    "for 0 to 1": (lambda x: (x - MEAN / 255) / (STD / 255), PIXELS / 255),
}


@pytest.mark.parametrize("name", FRONTS)
def test_scaling_inside_a_pytorch_export_is_followed(tmp_path, name):
    front, fed = FRONTS[name]
    expected = export(Wrapped(front), tmp_path / "m.onnx", fed)
    assert_close(embeddings(tmp_path / "m.onnx"), expected)


def test_the_names_of_nodes_do_not_matter(tmp_path):
    expected = export(Wrapped(lambda x: x), tmp_path / "m.onnx", PIXELS / 127.5 - 1)
    proto = onnx.load(tmp_path / "m.onnx")
    proto.graph.node[0].name, proto.graph.node[1].name = "Subnet/conv", "Multi/tanh"
    onnx.save(proto, tmp_path / "m.onnx")
    assert_close(embeddings(tmp_path / "m.onnx"), expected)


def test_a_grey_onnx_model(tmp_path):
    grey = (PIXELS * torch.tensor([0.299, 0.587, 0.114]).view(1, 3, 1, 1)).sum(1, keepdim=True)
    expected = export(Wrapped(lambda x: x, channels=1), tmp_path / "m.onnx", grey / 255)
    assert_close(embeddings(tmp_path / "m.onnx", input_mean=0, input_std=255), expected)
    with pytest.raises(FacemillError, match="takes grey images"):
        facemill.load(tmp_path / "m.onnx", bgr=True)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, name, batch):
        self.batches = iter([{name: batch.numpy()}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("kind", ["ours", "ours without metadata", "nothing", "in three steps"])
def test_a_quantised_file_keeps_its_convention(trained, tmp_path, kind, form):
    source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    if kind in FRONTS:
        front, fed = FRONTS[kind]
        expected, calibration = export(Wrapped(front), source, fed), Calibration("x", fed)
    else:
        proto = to_onnx(load_model(trained / "model"))
        if kind != "ours":
            del proto.metadata_props[:]
        onnx.save(proto, source)
        expected, calibration = embeddings(trained / "model"), Calibration("data", PIXELS)
    unsigned = {"weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, **unsigned)
    else:
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(
            source, target, calibration, layout, activation_type=unsigned["weight_type"], **unsigned
        )
    assert_close(embeddings(target), expected, 0.15)


def test_metadata_comes_before_operators_and_options_before_both(tmp_path):
    expected = export(Wrapped(lambda x: x), tmp_path / "m.onnx", ((PIXELS - MEAN) / STD).flip(1))
    proto = onnx.load(tmp_path / "m.onnx")
    stated = {name: str(list(values)) for name, values in IMAGENET.items()} | {"channel_order": "BGR"}
    onnx.helper.set_model_props(proto, stated)
    onnx.save(proto, tmp_path / "m.onnx")
    assert_close(embeddings(tmp_path / "m.onnx"), expected)
    onnx.helper.set_model_props(proto, {"input_mean": "see the paper", "input_std": "1", "channel_order": "RGB"})
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(FacemillError, match=r"m\.onnx: its input_mean must be one number"):
        facemill.load(tmp_path / "m.onnx")
    assert_close(embeddings(tmp_path / "m.onnx", bgr=True, **IMAGENET), expected)


def test_options_are_built_into_a_graph_and_its_export(mx, tmp_path, engine):
    data = mx.sym.var("data")
    symbol = mx.sym.FullyConnected(
        mx.sym.Convolution(data, kernel=(9, 9), stride=(8, 8), pad=(4, 4), num_filter=4), num_hidden=8
    )
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(data=(1, 3, 112, 112))[0], strict=True))
    random = np.random.default_rng(0)
    weights = {name: mx.nd.array(random.normal(0, 0.1, shape)) for name, shape in shapes.items() if name != "data"}
    mx.model.save_checkpoint(str(tmp_path / "m"), 0, symbol, weights, {})
    fed = ((pictures(3) - IMAGENET["input_mean"]) / IMAGENET["input_std"])[..., ::-1]
    expected = mxnet_embeddings(mx, tmp_path / "m", fed)
    assert_close(embeddings(tmp_path / "m", engine=engine, bgr=True, **IMAGENET), expected)
    options = {name: ",".join(map(str, values)) for name, values in IMAGENET.items()}
    output = cli("export", model=tmp_path / "m", output=tmp_path / "m.onnx", engine=engine, bgr=True, **options)
    assert "Model input: BGR as (x - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]" in output
    assert_close(embeddings(tmp_path / "m.onnx"), expected)


def test_commands_take_the_options_and_print_the_convention(faces, tmp_path):
    people = write_people(tmp_path / "people", ["a", "b", "c"], 1)
    bgr = np.stack([cv2.imread(str(people / name / "0.jpg")) for name in "abc"])
    expected = export(Wrapped(lambda x: x), tmp_path / "m.onnx", torch.tensor(bgr).permute(0, 3, 1, 2) / 255)
    lines = [
        ["verify", "--data-dir", faces],
        ["identify", "--gallery", people, "--probes", people],
        ["embed", people, "-o", tmp_path / "e.npz", "--overwrite"],
    ]
    for line in lines:
        assert "Model input: RGB as (x - 127.5) / 127.5 (assumed" in cli(*line, model=tmp_path / "m.onnx")
        output = cli(*line, model=tmp_path / "m.onnx", input_mean=0, input_std=255, bgr=True)
        assert "Model input: BGR as (x - 0) / 255 (mean, deviation, colour order as given)" in output
        with pytest.raises(FacemillError, match="--precision fp16 cannot apply"):
            cli(*line, model=tmp_path / "m.onnx", precision="fp16")
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert_close(np.load(tmp_path / "e.npz")["embeddings"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_std": 0}, "--input-std must be one number above 0"),
        ({"input_mean": "1,2"}, "--input-mean must be one number"),
        ({"input_mean": "nan"}, "--input-mean must be one number"),
        ({"input_mean": 0.5, "input_std": 0.5}, "Multiply them by 255"),
    ],
)
def test_impossible_options_are_refused(trained, options, message):
    with pytest.raises(FacemillError, match=message):
        facemill.load(trained, **options)


def collapsed(trained, kind):
    model = load_model(trained / "model")
    if kind == "dead":
        model.weights["conv3_weight"][:] = 0
    elif kind == "zero":
        for name in ("pre_fc1_weight", "pre_fc1_bias", "fc1_beta", "fc1_moving_mean"):
            model.weights[name][:] = 0
    else:  # what too high a rate leaves: a huge shift, under which the faces still differ a little
        model.weights["fc1_beta"][:] = np.random.default_rng(0).normal(0, 500, 64)
    return model


@pytest.mark.parametrize("kind", ["dead", "zero", "blown up"])
def test_a_collapsed_model_is_refused_everywhere(faces, trained, tmp_path, kind):
    model = collapsed(trained, kind)
    save_model(tmp_path / "m", model)
    onnx.save(to_onnx(model), tmp_path / "m.onnx")
    people = write_people(tmp_path / "people", ["a", "b"], 1)
    attempts = [
        lambda path: cli("verify", model=path, data_dir=faces, json=tmp_path / "out.json"),
        lambda path: cli("embed", people, model=path, output=tmp_path / "out.npz"),
        lambda path: cli("identify", model=path, gallery=people, probes=people),
        lambda path: cli("export", model=tmp_path / "m", output=tmp_path / "out.onnx"),
        lambda path: facemill.load(path, engine="torch"),
    ]
    for attempt in attempts:
        for path in (tmp_path / "m", tmp_path / "m.onnx"):
            with pytest.raises(FacemillError, match=r"gives all faces the same embedding.*training has collapsed"):
                attempt(path)
    assert not list(tmp_path.glob("out*"))


def test_a_model_whose_weights_withered_is_refused(trained, tmp_path):
    model = load_model(trained / "model")
    for name, factor in (
        ("pre_fc1_weight", 1e-8),
        ("fc1_moving_var", 1e-16),
        ("fc1_moving_mean", 0),
        ("pre_fc1_bias", 0),
    ):
        model.weights[name] *= np.float32(factor)
    model.weights["fc1_beta"][:] = 0.05
    save_model(tmp_path / "m", model)
    with pytest.raises(FacemillError, match="gives all faces the same embedding"):
        facemill.load(tmp_path / "m")


def test_collapsed_pytorch_weights_are_refused(iresnet, tmp_path):
    torch.save(iresnet.state_dict() | {"fc.weight": torch.zeros(16, 25088)}, tmp_path / "m.pth")
    with pytest.raises(FacemillError, match=r"m\.pth gives all faces the same embedding"):
        facemill.load(tmp_path / "m.pth")


def test_one_collapsed_model_does_not_cost_the_scores_of_the_others(faces, trained, tmp_path):
    save_model(tmp_path / "m", collapsed(trained, "dead"))
    with pytest.raises(FacemillError, match="m,0 gives all faces the same embedding"):
        cli("verify", "--model", tmp_path / "m", model=trained, data_dir=faces, json=tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["holdout"]["model"] == f"{trained}/model_best,0"


def test_a_new_or_barely_trained_network_is_not_collapsed(faces, tmp_path):
    save_model(tmp_path / "new", backbones.initialise(backbones.build("y1", 128), 0))
    assert "same embedding" not in cli("export", model=tmp_path / "new", output=tmp_path / "new.onnx")
    train(faces, tmp_path / "run", "mxnet", network="y1", max_update=2, val_targets="none")
    assert "only a few steps of training" in cli("export", model=tmp_path / "run", output=tmp_path / "run.onnx")
    assert "[holdout]Accuracy-Flip" in cli("verify", model=tmp_path / "run.onnx", data_dir=faces)
