"""One step's gradient of every parameter: each engine, and compiled code, against autograd in float64."""

import numpy as np
import pytest
import torch
from support import arrays, train

from facemill import engines
from facemill.engines.base import Execution
from facemill.engines.torch_models import as_module
from facemill.networks import backbones
from facemill.networks.base import Model

BATCHES = 3


def assert_gradients_agree(actual, expected):
    """Both have each parameter's gradient for several batches.

    Rounding may put a PReLU's input on the other side of zero, which moves that batch's gradients by up to a few
    percent. A wrong formula is wrong in every batch, so the batch that agrees best is held to rounding's own size.
    """
    assert len(actual) == len(expected) == BATCHES and actual[0].keys() == expected[0].keys()
    floor = 1e-2 * np.median(
        [np.linalg.norm(each) for each in expected[0].values()]
    )  # a bias before BatchNorm has none
    for name in expected[0]:
        pairs = zip(actual, expected, strict=True)
        errors = [np.linalg.norm(a[name] - e[name]) / (np.linalg.norm(e[name]) + floor) for a, e in pairs]
        assert min(errors) < 1e-3 and max(errors) < 0.2, (name, errors)


def every_kind_of_layer(seed):
    """A residual unit with a gate and a pooled shortcut, then a depthwise one, with no weight at a special value."""
    net = backbones.ResidualBuilder(eps=1e-5)
    x = net.prelu(net.norm(net.conv(net.pixels, "conv0", 32, 16, 16), "bn0"), "relu0")
    x = net.add(net.gate(net.branch(x, "a", 32, 2), "a_se", 32), net.node("Pooling", "a_sc", x, stride=(2, 2)))
    x = net.prelu(net.norm(net.conv(x, "b_conv", 32, 3, 2, 32), "b_bn"), "b_relu")
    model, random = backbones.initialise(net.finish(x, 8, 0), seed), np.random.default_rng(seed)
    weights = model.weights | {"a_se_conv1_weight": model.weights["a_se_conv1_weight"] / 4}  # so the gate stays open
    for name in set(model.network.trained) & model.network.undecayed:
        weights[name] = weights[name] + random.uniform(-0.2, 0.2, len(weights[name])).astype(np.float32)
    return Model(model.network, weights)


def by_autograd(model, images, pull):
    module = as_module(model).double().train()
    module(torch.tensor(images).permute(0, 3, 1, 2).double()).backward(torch.tensor(pull).double())
    return {name: parameter.grad.numpy() for name, parameter in module.named_parameters()}


def by_backbone(runner, backbone, images, pull):
    backbone.forward(runner.stage(images), 0)
    backbone.backward(runner.arrays.array(pull), first=True, last=True)
    backbone.square_norm()
    backbone.settle(runner.arrays.zeros(1))
    (bucket,) = backbone.buckets
    return bucket.layout.copies(backbone.store.numpy(bucket.gradient))


@pytest.mark.parametrize(("engine", "compiled"), [("mxnet", False), ("torch", False), ("torch", True)])
def test_a_graphs_gradients_equal_autograds_at_any_seed(engine, compiled):
    runner = engines.start(engine, guest=True)
    for seed in range(2 if compiled else 12):
        model, random = every_kind_of_layer(seed), np.random.default_rng(seed)
        backbone = runner.backbone(model, Execution(6, compiled=compiled))
        images = random.integers(0, 256, (BATCHES, 6, 112, 112, 3), np.uint8)
        batches = list(zip(images, random.standard_normal((BATCHES, 6, 8), np.float32), strict=True))
        actual = [by_backbone(runner, backbone, *batch) for batch in batches]
        assert_gradients_agree(actual, [by_autograd(model, *batch) for batch in batches])


def test_an_error_of_one_percent_in_any_one_parameter_is_seen():
    model, random = every_kind_of_layer(0), np.random.default_rng(0)
    right = by_autograd(model, random.integers(0, 256, (6, 112, 112, 3)), random.normal(size=(6, 8)))
    with_a_gradient = [name for name, values in right.items() if np.linalg.norm(values) > 1e-9]
    assert len(with_a_gradient) == len(right) - 1
    for name in with_a_gradient:
        with pytest.raises(AssertionError, match=name):
            assert_gradients_agree([right | {name: 1.01 * right[name]}] * BATCHES, [right] * BATCHES)


def of_a_run(faces, folder, engine, ranks=None, **options):
    """Without momentum, decay or a rate, the saved slot is the step's gradient at the first weights."""
    still = {"backbone_lr": 0, "momentum": 0, "weight_decay": 0, "clip_norm": 0, "margin_ramp": 0, "batch_size": 12}
    saving = {"max_update": BATCHES, "save_every": 1, "keep_last": BATCHES, "val_targets": "none"}
    train(faces, folder, engine, ranks, **still, **saving, **options)
    saved = [arrays(folder, step) for step in range(1, BATCHES + 1)]
    return [{name: values for name, values in each.items() if "momentum" in name} for each in saved]


@pytest.mark.parametrize(("ranks", "seed"), [(None, 0), (None, 1), (None, 2), (None, 3), (2, 0)])
def test_the_engines_give_the_same_gradients(faces, tmp_path, ranks, seed):
    options = {"loss": "adaface", "sample_ratio": 0.8, "seed": seed}
    assert_gradients_agree(*(of_a_run(faces, tmp_path / each, each, ranks, **options) for each in ("mxnet", "torch")))


def test_a_compiled_module_and_head_give_the_eager_gradients(faces, tmp_path):
    options = {"network": "own_code:Smooth", "loss": "curricularface", "sub_centres": 2, "embedding_size": 16}
    assert_gradients_agree(*(of_a_run(faces, tmp_path / way, "torch", compile=way, **options) for way in ("on", "off")))
