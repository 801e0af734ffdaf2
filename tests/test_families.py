"""Other projects' weight files in, and arcface_torch's out."""

import sys
import types

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from support import assert_same, cli, pictures, train, write_people
from test_backbones import INPUT, assert_published_output, filled, published_shapes

import facemill
from facemill import FacemillError
from facemill.evaluation.hub import choose_file
from facemill.networks import backbones, families
from facemill.networks.checkpoint import save_model
from facemill.networks.pixels import PixelOptions
from facemill.networks.vits import VITS

PIXELS = (127.5 * (INPUT + 1)).astype(np.float32)


def state(data, name, prefix=""):
    shapes = published_shapes(data, name)
    tensors = {key: torch.tensor(filled(key, shapes)).float() for key in shapes}
    tensors |= {key.replace("running_var", "num_batches_tracked"): torch.tensor(0) for key in shapes if "_var" in key}
    return {prefix + key: values for key, values in tensors.items()}


def exported_output(path, pixels=PIXELS, **options):
    said = cli("export", model=path, output=path.with_name("out.onnx"), overwrite=True, **options)
    session = onnxruntime.InferenceSession(path.with_name("out.onnx"))
    return said, session.run(None, {"data": np.ascontiguousarray(pixels)})[0]


def save_as_lightning(tensors, path, monkeypatch):
    """With classes beside the tensors that the reader cannot import."""
    module = types.ModuleType("pytorch_lightning")
    module.Checkpoint, module.Attributes = (
        type(name, (dict,), {"__module__": module.__name__}) for name in ("Checkpoint", "Attributes")
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    extras = {"callbacks": {module.Checkpoint: {"best": 1}}, "hyper_parameters": module.Attributes(lr=0.1)}
    torch.save({"state_dict": tensors | {"head.kernel": torch.ones(512, 7)}, **extras}, path)


def test_adafaces_checkpoint_takes_bgr(data, tmp_path, monkeypatch):
    save_as_lightning(state(data, "ir_18", "model."), tmp_path / "m.ckpt", monkeypatch)
    said, output = exported_output(tmp_path / "m.ckpt", PIXELS[:, ::-1])
    assert "BGR as (x - 127.5) / 127.5 (as AdaFace trains" in said and "head.kernel" in said
    assert_published_output(output, data, "ir_18")


@pytest.mark.parametrize(
    ("name", "prefix", "colours"), [("model.pt", "net.", None), ("model.safetensors", "model.net.", "bgr")]
)
def test_cvlfaces_files_take_rgb_or_what_their_yaml_says(data, tmp_path, name, prefix, colours):
    (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(state(data, "ir_18", prefix), tmp_path / name)
    if colours:
        (tmp_path / "model.yaml").write_bytes(b"\xef\xbb\xbfinput_size: [3, 112, 112]\r\ncolor_space: 'bgr'  # so\r\n")
    assert_published_output(exported_output(tmp_path / name, PIXELS[:, ::-1] if colours else PIXELS)[1], data, "ir_18")


def test_arcface_torchs_mobilefacenet_also_in_half_precision(data, tmp_path):
    tensors = state(data, "mbf", "module.")
    torch.save(tensors, tmp_path / "m.pth")
    assert_published_output(exported_output(tmp_path / "m.pth")[1], data, "mbf")
    safetensors.torch.save_file({key: values.bfloat16() for key, values in tensors.items()}, tmp_path / "m.safetensors")
    assert_published_output(exported_output(tmp_path / "m.safetensors")[1], data, "mbf", tolerance=0.1)


def test_arcface_torchs_vit_is_exported_fed_otherwise_and_fine_tuned(data, tmp_path):
    torch.save(state(data, "vit_t") | {"weight": torch.ones(9, 512)}, tmp_path / "m.pt")  # with a head, as TopoFR has
    module = facemill.load(tmp_path / "m.pt").torch()
    assert_published_output(module(torch.tensor(PIXELS)).detach().numpy(), data, "vit_t", tolerance=1e-2)
    assert_published_output(exported_output(tmp_path / "m.pt")[1], data, "vit_t", tolerance=1e-2)
    mean, std = np.float32([100, 110, 120]).reshape(3, 1, 1), np.float32([50, 60, 70]).reshape(3, 1, 1)
    other = facemill.load(tmp_path / "m.pt", input_mean=mean.ravel(), input_std=std.ravel(), bgr=True).torch()
    fed = torch.tensor(INPUT[:, ::-1] * std + mean).float()
    assert_published_output(other(fed).detach().numpy(), data, "vit_t", tolerance=2e-2)
    people = write_people(tmp_path / "people", ["a", "b"], 1)
    output = train(people, tmp_path / "run", None, pretrained=tmp_path / "m.pt", batch_size=2, max_update=1)
    assert "Engine: torch" in output and "Optimiser: adamw" in output


@pytest.mark.parametrize("name", ["mbf_large", "ir_34", "ir_se_50", "vit_s", "vit_h"])
def test_each_published_layout_is_recognised(data, tmp_path, name):
    tensors = {key: np.broadcast_to(np.float32(1), shape) for key, shape in published_shapes(data, name).items()}
    found = families.find_network(tensors, tmp_path / "m.pt")
    if name in VITS:
        assert families.vit_spec(found, None).name == name
    else:
        model = families.graph_model(found, families.convention_of(found, PixelOptions(bgr=False)), None)
        assert model.network.weight_shapes == backbones.build(name, 512).weight_shapes


def test_what_the_weights_cannot_tell_is_asked_for(data, tmp_path):
    def found(name, prefix="", **changed):
        shapes = published_shapes(data, name) | changed
        return families.find_network({prefix + k: np.broadcast_to(1, v) for k, v in shapes.items()}, tmp_path / "m.pt")

    with pytest.raises(FacemillError, match=r"--bgr if it is AdaFace's"):
        families.convention_of(found("ir_18"), PixelOptions())
    with pytest.raises(FacemillError, match="MagFace's layout"):
        families.convention_of(found("mbf", "features.module."), PixelOptions(bgr=True))
    with pytest.raises(FacemillError, match="how many heads"):
        families.vit_spec(found("vit_t", **{"patch_embed.proj.weight": (256, 3, 8, 8)}), None)
    (tmp_path / "model.yaml").write_text("color_space: YUV")
    with pytest.raises(FacemillError, match=r"model\.yaml: color_space must be"):
        families.convention_of(found("ir_18", "net."), PixelOptions())


def test_a_vit_with_layers_that_it_would_lose_is_refused(data, tmp_path):
    torch.save(state(data, "vit_t") | {"senet.0.weight": torch.ones(144, 8)}, tmp_path / "m.pt")
    with pytest.raises(FacemillError, match=r"m\.pt does not fit.*senet"):
        facemill.load(tmp_path / "m.pt")


@pytest.mark.parametrize("name", ["mbf", "vit_t"])
def test_an_export_to_pth_has_arcface_torchs_keys_and_values(data, tmp_path, name):
    torch.save(tensors := state(data, name), tmp_path / "in.pt")
    cli("export", model=tmp_path / "in.pt", output=tmp_path / "backbone.pth")
    torch.testing.assert_close(torch.load(tmp_path / "backbone.pth"), tensors)


def test_our_iresnet_as_pth_has_its_epsilon_and_scaling_folded_in(tmp_path):
    model = backbones.initialise(backbones.build("r18", 8), 0)
    for name in model.network.statistics[1::2]:
        model.weights[name][::2] = 1e-5  # as small as the epsilons, so they matter
        model.weights[name.replace("moving_var", "gamma")][::2] *= 1 if name.startswith("fc1") else 0.005
    save_model(tmp_path / "m", model)
    cli("export", model=tmp_path / "m", output=tmp_path / "backbone.pth")
    ours, theirs = ({"x": facemill.load(tmp_path / name).embedder(pictures())} for name in ("m", "backbone.pth"))
    assert_same(theirs, ours, 1e-4)
    with pytest.raises(FacemillError, match=r"differs from it.*not written"):
        cli("export", model=tmp_path / "backbone.pth", input_mean=0, output=tmp_path / "shifted.pth")
    assert not (tmp_path / "shifted.pth").exists()


def test_a_network_that_arcface_torch_lacks_is_refused(trained, tmp_path):
    with pytest.raises(FacemillError, match="has no class"):
        cli("export", model=trained, output=tmp_path / "backbone.pth")


def test_a_repositorys_model_is_chosen_only_if_there_is_one():
    assert choose_file(["README.md", "pretrained_model/model.pt", "model.safetensors"], "hf:a/b") == "model.safetensors"
    for names in (["det.onnx", "rec.onnx"], ["aligner.pt", "model.safetensors"]):
        with pytest.raises(FacemillError, match="several models"):
            choose_file(names, "hf:a/b")
