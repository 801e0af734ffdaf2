"""Networks that are PyTorch modules: the ViTs and the user's own."""

import copy
import json
import os
import shutil
import sys

import numpy as np
import own_code
import pytest
import safetensors.numpy
import torch
from lifecycle import check_lifecycle
from support import arrays, assert_same, checkpoints, cli, losses, pictures, train
from torch import nn

import facemill
from facemill import FacemillError, engines
from facemill.engines import buckets
from facemill.engines.base import Execution
from facemill.engines.torch_backbone import TorchBackbone
from facemill.engines.world import World
from facemill.networks.module_files import Spec, read_weights
from facemill.networks.modules.factories import new_model
from facemill.networks.modules.vit import VisionTransformer
from facemill.networks.vits import VitShape

QUICK = {"batch_size": 4, "max_update": 1, "val_targets": "none", "precision": "fp32", "embedding_size": 16}


def test_a_vit_trains_resumes_verifies_exports_and_is_fine_tuned(faces, tmp_path, monkeypatch):
    folder = check_lifecycle(faces, tmp_path, "vit_t", image_size="27,36", resize=True)
    monkeypatch.chdir(tmp_path)
    options = {
        "pretrained": shutil.copy(folder / "model_best.safetensors", tmp_path),
        "resize": True,
        "betas": "0.9,0.99",
    }
    output = train(faces, None, None, max_update=1, **options)
    os.remove(options["pretrained"])
    assert "pretrained-cosface from step 1" in train(faces, None, None, max_update=2, **options)
    assert "Optimiser: adamw" in output and "rate 0.0001 " in output and "before fine-tuning" in output
    assert "network: vit_t" in cli("inspect", folder / "model_best")
    with pytest.raises(FacemillError, match=r"no tiny.*It is a vit_t"):
        train(faces, tmp_path / "other", "torch", pretrained=folder, network="tiny")


def test_a_module_of_ones_own_trains_resumes_and_works_without_its_code(faces, tmp_path):
    folder = check_lifecycle(
        faces, tmp_path, "own_code:Awkward", ema=0.9, accumulate=2, augment="own_code:global_noise"
    )
    weights = read_weights(folder / "model_best.safetensors")
    assert weights["calls"] == 2**40 + 16 and weights["kept"].dtype == bool and "fixed" not in weights
    assert facemill.load(checkpoints(folder)[-1]).embed(pictures(1)).shape == (1, 16)
    assert b"own_code" not in (folder / "model_best.onnx").read_bytes()
    with pytest.raises(FacemillError, match="not built in"):
        facemill.load(folder).torch()
    with pytest.raises(FacemillError, match=r"does not fit the network.*calls"):
        facemill.load(folder, network=own_code.Smooth)


def test_no_file_gets_a_module_imported(faces, tmp_path, monkeypatch):
    facemill.train(faces, network=own_code.Smooth, models_root=tmp_path / "run", **QUICK)
    (tmp_path / "planted.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = {"embedding_size": 16, "image_size": [112, 112], "dropout": 0, "drop_path": 0, "seed": 0}
    for name, own in (("planted:x", True), ("planted:x", False), ("timm:local-dir:planted", False), ("vit_t", False)):
        metadata = {"facemill": json.dumps(spec | {"name": name, "own": own})}
        weights = read_weights(tmp_path / "run/model.safetensors")
        safetensors.numpy.save_file(weights, tmp_path / "other.safetensors", metadata)
        with pytest.raises(FacemillError, match=r"other\.safetensors"):
            facemill.load(tmp_path / "other.safetensors")
        with pytest.raises(FacemillError, match=r"other\.safetensors"):
            train(faces, tmp_path / "tuned", "torch", pretrained=tmp_path / "other.safetensors")
    assert "planted" not in sys.modules


def test_a_damaged_module_file_is_named(tmp_path):
    spec = {
        "name": "vit_t",
        "embedding_size": 4,
        "image_size": [9, 9],
        "dropout": 0,
        "drop_path": 0,
        "seed": 0,
        "own": 0,
    }
    changes = [{"embedding_size": 10**9}, {"image_size": [10**5, 9]}, {"image_size": [1, 1]}, {"name": 5}, {"seed": -1}]
    for text in [None, "[", "[]", "[" * 10**5, *(json.dumps(spec | change) for change in changes)]:
        safetensors.numpy.save_file({"w": np.zeros(4)}, tmp_path / "m.safetensors", text and {"facemill": text})
        with pytest.raises(FacemillError, match=r"m\.safetensors"):
            facemill.load(tmp_path / "m.safetensors")
    (tmp_path / "m.safetensors").write_bytes(b"\xff" * 20)
    with pytest.raises(FacemillError, match=r"m\.safetensors is truncated"):
        facemill.load(tmp_path / "m.safetensors")


@pytest.mark.parametrize("network", ["Wide", "Recomputed"])
def test_a_module_trains_alike_on_one_rank_and_on_two(faces, tmp_path, network):
    options = {"network": f"own_code:{network}", "embedding_size": 16, "max_update": 2, "val_targets": "none"}
    options |= {"backbone_lr": 0.001, "weight_decay": 0.5, "warmup": 0}
    train(faces, tmp_path / "1", "torch", batch_size=8, **options | {"network": "own_code:Wide"})
    train(faces, tmp_path / "2", "torch", 2, batch_size=2, accumulate=2, **options)
    assert_same(arrays(tmp_path / "2"), arrays(tmp_path / "1"), 1e-4)


class Records(facemill.Callback):
    """What the backbone is given."""

    def start(self, run):
        backbone, self.passes = run.trainer.backbone, []
        forward, backward = backbone.forward, backbone.backward
        backbone.forward = lambda images, seed: self.passes.append([images]) or forward(images, seed)
        backbone.backward = lambda pull, **order: self.passes[-1].append(pull) or backward(pull, **order)


def test_a_module_trains_as_in_plain_pytorch_and_is_left_unchanged(faces, tmp_path):
    module, records = own_code.Smooth(16), Records()
    plain, options = copy.deepcopy(module), QUICK | {"max_update": 3, "warmup": 0, "lr_steps": 99, "clip_norm": 0}
    result = facemill.train(
        faces, network=module, optimizer="adamw", callbacks=[records], models_root=tmp_path, **options
    )
    assert all(torch.equal(*pair) for pair in zip(module.parameters(), plain.parameters(), strict=True))
    groups = [[each for each in plain.parameters() if (each.ndim > 1) == decayed] for decayed in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1e-3, weight_decay=0.1
    )
    for images, pull in records.passes[:3]:
        optimizer.zero_grad()
        plain(images.permute(0, 3, 1, 2) / 127.5 - 1).backward(pull)
        optimizer.step()
    trained = dict(result.model.torch().network.named_parameters())
    for name, start in module.named_parameters():
        ours, theirs = trained[name] - start, plain.get_parameter(name) - start
        assert (ours - theirs).norm() <= 0.01 * theirs.norm() + (1e-2 if name == "gain" else 0), (
            name
        )  # it has no gradient
    assert torch.equal(trained["unused.weight"], module.unused.weight)


def test_a_bucket_is_sent_while_the_backward_pass_goes_on(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 2000)
    runner, events = engines.start("torch", guest=True), []
    model = new_model(Spec("own", 16, own=True), own_code.Smooth)
    backbone = TorchBackbone(model, runner.arrays, World(0, 2), Execution(2))
    backbone._start_sum = events.append
    backbone.passes.module.stem[0].weight.register_hook(lambda _: events.append("the first layer"))
    backbone.backward(backbone.forward(torch.tensor(pictures(2)), 0), first=True, last=True)
    count = len(backbone.buckets)
    assert count > 2 and events == [*range(count - 1, 0, -1), "the first layer", 0]


def test_a_skipped_step_leaves_a_modules_buffers(faces, tmp_path, monkeypatch):
    monkeypatch.setenv("POISON", "2")
    options = {
        "save_every": 1,
        "keep_last": 9,
        "val_targets": "none",
        "max_update": 3,
        "ema": 0.5,
        "embedding_size": 16,
    }
    train(faces, tmp_path, "torch", network="own_code:Awkward", callbacks="plugins:Poison", precision="bf16", **options)
    assert_same(arrays(tmp_path, 2), arrays(tmp_path, 1))
    assert arrays(tmp_path, 3)["calls"] == 2**40 + 2


def test_freezing_a_module(faces, tmp_path):
    options = QUICK | {"freeze": ["stem.*", "norms.0.*"], "max_update": 2, "network": own_code.Awkward(16)}
    after = facemill.train(faces, models_root=tmp_path, **options).model.torch().network.state_dict()
    same = {name for name, values in options["network"].state_dict().items() if torch.equal(values, after[name])}
    assert {name for name in same if not name.startswith(("unused", "sometimes", "gain", "kept"))} == {
        name for name in after if name.startswith(("stem.", "norms.0."))
    }


def test_a_module_that_cannot_be_exported_still_trains(faces, tmp_path, capsys):
    facemill.train(faces, network=own_code.Unexportable, models_root=tmp_path, **QUICK)
    assert "will have no ONNX files" in capsys.readouterr().out and len(losses(tmp_path)) == 1
    with pytest.raises(FacemillError, match=r"no model_average\.onnx.*network="):
        cli("verify", model=tmp_path, data_dir=faces)
    assert facemill.load(tmp_path, network=own_code.Unexportable).embedding_size == 16
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(FacemillError, match="would be overwritten"):
        facemill.train(faces, network=own_code.Unexportable, models_root=tmp_path, **QUICK)


class Pair(own_code.Smooth):
    def forward(self, images):
        return super().forward(images), 1


class Unregistered(own_code.Smooth):
    def __init__(self, embedding_size):
        super().__init__(embedding_size)
        self.more = [nn.Linear(embedding_size, embedding_size)]

    def forward(self, images):
        return self.more[0](super().forward(images))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": Pair}, "one tensor.*returns a tuple"),
        ({"network": Unregistered}, r"shape \(16.*ModuleList"),
        ({"network": lambda size: own_code.Smooth(8)}, "embeddings of 8.*--embedding-size 8"),
        ({"network": own_code.Smooth(8)}, "embeddings of 8, not --embedding-size 16"),
        ({"network": lambda size: nn.Linear(3, size)}, "fails on images of 112x112"),
        ({"network": lambda size: "resnet"}, "must be or return a torch.nn.Module"),
        ({"network": "own_code:Absent"}, "cannot import the network"),
        ({"network": "vit_t", "engine": "mxnet"}, "MXNet cannot run"),
        ({"network": "vit_t", "batch_size": 10**4}, "does not fit.*--accumulate"),
    ],
)
def test_a_module_that_cannot_work_is_refused_before_the_first_step(faces, tmp_path, options, message):
    with pytest.raises(FacemillError, match=message):
        facemill.train(faces, models_root=tmp_path, **QUICK | options)
    assert not (tmp_path / "config.json").exists()


def test_masking_drop_path_and_recomputing():
    spec, images = Spec("vit", 8, drop_path=0.5), torch.randn(200, 3, 112, 112)
    plain, seen = VisionTransformer(spec, VitShape(width=8, depth=3)), []
    recomputing = copy.deepcopy(plain)
    recomputing.recompute = True
    for block in plain.blocks:
        block.register_forward_pre_hook(lambda _, given: seen.append(given))
    plain.feature.register_forward_pre_hook(lambda _, given: seen.append(given[0].view(200, 144, 8)))
    for module in (plain, recomputing):
        torch.manual_seed(0)
        module(images).pow(3).sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain.parameters(), recomputing.parameters(), strict=True))
    *blocks, tokens = seen
    masked = (tokens == plain.mask_token).all(2)
    assert blocks[0][0].shape == (200, 129, 8) and (masked.sum(1) == 15).all() and masked.any(0).all()
    for (_, factors), chance in zip(blocks, (0, 0.25, 0.5), strict=True):
        assert (factors == 0).float().mean() == pytest.approx(chance, abs=0.1)
        assert factors.max() == pytest.approx(1 / (1 - chance))


def test_any_graph_is_a_module_that_embeds_and_trains(trained):
    model, images = facemill.load(trained), torch.tensor(pictures()).permute(0, 3, 1, 2).float()
    module = model.torch()
    assert_same({"x": module(images).detach().numpy()}, {"x": model.embedder(pictures())}, 1e-4)
    before = module.bn0_moving_mean.clone()
    module.train()(images).pow(3).sum().backward()
    assert all(each.grad is not None for each in module.parameters()) and (module.bn0_moving_mean != before).all()
    assert torch.equal(model.torch().bn0_moving_mean, before)


def test_a_module_that_starts_with_one_embedding_for_all_is_saved_and_told_so(faces, tmp_path, capsys):
    def build(size):
        module = nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(147, size))
        module[2].bias.data.fill_(100)
        return module

    result = facemill.train(faces, network=build, models_root=tmp_path, **QUICK | {"max_update": 25})
    assert result.finished and checkpoints(tmp_path) and "as it did from the start" in capsys.readouterr().out


class Unusual(nn.Module):
    """It clamps a weight by assignment, updates a frozen parameter, masks with -inf and caches for inference."""

    def __init__(self, size):
        super().__init__()
        self.conv, self.linear, self.cached = nn.Conv2d(3, 4, 28, 28), nn.Linear(64, size), None
        self.centre = nn.Parameter(torch.zeros(64), requires_grad=False)
        self.register_buffer("pixel_mean", torch.tensor(0.1))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0] * 32))
        self.eval()(torch.zeros(1, 3, 112, 112))

    def train(self, mode=True):
        self.cached = None if mode else self.cached
        return super().train(mode)

    def forward(self, images):
        x = self.conv(images - self.pixel_mean)
        x = x.flatten(1) if self.training else x.view(x.shape[0], -1)
        if self.training:
            self.linear.weight.data = self.linear.weight.data.clamp(-0.05, 0.05)
            self.centre.data.lerp_(x.detach().mean(0), 0.5)
        elif self.cached is None:
            self.cached = self.linear.bias.detach().exp()
        bias = self.linear.bias.exp() if self.training else self.cached
        return ((x - self.centre) * self.mask.exp()) @ self.linear.weight.T + bias


def test_what_is_published_is_what_an_unusual_module_has_become(faces, tmp_path):
    class Live(facemill.Callback):
        def finish(self, run):
            self.module = run.trainer.backbone.passes.module

    options = QUICK | {"network": Unusual, "max_update": 4, "backbone_lr": 0.05}
    result = facemill.train(faces, models_root=tmp_path / "run", callbacks=[live := Live()], **options)
    assert live.module.centre.any() and (live.module.linear.weight.abs() > 0.05).any()  # moved by the last update
    images = torch.tensor(pictures()).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    expected = {"x": live.module.eval()(images).detach().numpy()}
    with torch.inference_mode():
        for model in (result.model, facemill.load(result.folder), facemill.load(result.folder, network=Unusual)):
            assert_same({"x": model.embedder(pictures())}, expected, 1e-4)
    tuned = facemill.train(faces, models_root=tmp_path / "tuned", pretrained=result.folder, ema=0.5, **options)
    assert np.isfinite(tuned.model.embedder(pictures())).all()


def test_a_module_that_would_crash_the_exporter_is_not_given_to_it(faces, tmp_path, capsys):
    class Clamping(own_code.Smooth):
        def forward(self, images):
            self.out.weight.data = self.out.weight.data.clamp(-1, 1)
            return super().forward(images)

    facemill.train(faces, network=Clamping, models_root=tmp_path, **QUICK)
    assert "assigns to out.weight.data" in capsys.readouterr().out


def test_another_module_of_the_same_class_and_shapes_is_not_the_finished_run(faces, tmp_path):
    def made(activation):
        return nn.Sequential(nn.AvgPool2d(28), nn.Flatten(), activation, nn.Linear(48, 16))

    facemill.train(faces, network=made(nn.ReLU()), models_root=tmp_path, **QUICK)
    with pytest.raises(FacemillError, match="the object of --network was"):
        facemill.train(faces, network=made(nn.Tanh()), models_root=tmp_path, **QUICK)
