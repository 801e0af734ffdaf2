"""The optimisers' rules and kernels, parameter groups, frozen weights and the moving average."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from support import arrays, assert_same, checkpoints, cli, metrics, saved_part, train
from test_head import make_arrays

import facemill
from facemill import FacemillError
from facemill.engines.arrays import Update
from facemill.networks.checkpoint import load_model
from facemill.settings import resolve
from facemill.training.optimizers import BUILT_IN, SGD

EVERY_STEP = {"save_every": 1, "keep_last": 9, "val_targets": "none", "warmup": 0, "lr_steps": 99}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["float32", "torch", "mxnet"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_each_rule_and_kernel_equals_pytorchs(name, kind, fused):
    ops, random = make_arrays(kind), np.random.default_rng(0)
    own = BUILT_IN[name] if fused else type("Unfused", (BUILT_IN[name],), {"rule": BUILT_IN[name].rule})
    optimizer = own(resolve({"optimizer": name} | ({"betas": "0.8,0.99"} if name == "adamw" else {})))
    start = random.normal(size=50)
    theirs = torch.tensor(start, requires_grad=True)
    options = {"betas": (0.8, 0.99)} if name == "adamw" else {"momentum": 0.9}
    reference = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[name]([theirs], lr=1, weight_decay=0.1, **options)
    weight, slots, count = ops.array(start), {slot: ops.zeros(50) for slot in optimizer.slots}, 0
    for step in range(12):
        gradient, rate, skip = random.normal(size=50) * np.logspace(-9, 1, 50), 0.1 / (1 + step), step in (0, 5)
        numbers = (ops.zeros(1) + each for each in (count + 1, 8, int(skip)))
        optimizer.apply(
            ops, weight, ops.array(8 * gradient + (np.nan if skip else 0)), slots, Update(rate, 0.1, *numbers)
        )
        if not skip:
            count, theirs.grad, reference.param_groups[0]["lr"] = count + 1, torch.tensor(gradient), rate
            reference.step()
        np.testing.assert_allclose(ops.numpy(weight), theirs.detach().numpy(), atol=2e-6)


def test_a_rule_on_a_device_is_undone_without_asking_whether_to(monkeypatch):
    ops = make_arrays("torch")
    monkeypatch.setattr(ops, "known", lambda _: None)
    optimizer = type("Unfused", (SGD,), {"rule": SGD.rule})(resolve({}))
    for skip, expected in ((1.0, 1.0), (0.0, 0.5)):
        weight, slots, one = torch.ones(3), {"momentum": torch.zeros(3)}, torch.ones(1)
        optimizer.apply(
            ops, weight, torch.full([3], np.nan if skip else 2.0), slots, Update(1, 0, one, 4 * one, skip * one)
        )
        assert weight.tolist() == [expected] * 3 and slots["momentum"].tolist() == [1 - expected] * 3


@pytest.mark.parametrize(("ranks", "decay_norms"), [(None, None), (2, True), (3, None)])
def test_a_run_with_adamw_moves_as_pytorchs_does(faces, tmp_path, engine, ranks, decay_norms):
    """Each step's gradient is read back from the first moment."""
    train(faces, tmp_path, engine, ranks, optimizer="adamw", decay_norms=decay_norms, max_update=3, **EVERY_STEP)
    saved = [arrays(tmp_path, step) for step in (1, 2, 3)]
    names = {f"arg:{name[13:]}": (name, f"second{name[5:]}") for name in saved[0] if name.startswith("first_moment:")}
    assert len(names) == 19
    for name, (first, second) in (names | {"centres": ("centres_first_moment", "centres_second_moment")}).items():
        weight = torch.tensor(saved[0][name], requires_grad=True)
        reference = torch.optim.AdamW([weight], 1e-3, weight_decay=0.1 if weight.ndim > 1 or decay_norms else 0)
        moments = {"exp_avg": torch.tensor(saved[0][first]), "exp_avg_sq": torch.tensor(saved[0][second])}
        reference.state[weight] = moments | {"step": torch.tensor(1.0)}
        for before, after in pairwise(saved):
            weight.grad = torch.tensor((after[first] - 0.9 * before[first]) / 0.1)
            reference.step()
            np.testing.assert_allclose(after[name], weight.detach().numpy(), atol=1e-6, err_msg=name)


def test_a_users_optimizer_trains_as_the_built_in_one_with_its_rule(faces, tmp_path, engine):
    for name, optimizer in (("sgd", "sgd"), ("own", "own_code:PlainMomentum")):
        train(
            faces,
            tmp_path / name,
            engine,
            optimizer=optimizer,
            backbone_lr=0.1,
            loss_scale=8,
            max_update=1,
            sample_ratio=0.5,
        )
    own = {name.replace("velocity", "momentum"): values for name, values in arrays(tmp_path / "own").items()}
    assert_same(own, arrays(tmp_path / "sgd"), 1e-5)


class NotInPlace(facemill.Optimizer):
    def rule(self, math, weight, gradient, slots, update):
        weight = weight - update.rate * gradient


class Forgetful(facemill.Optimizer):
    slots = ("momentum",)

    def rule(self, math, weight, gradient, slots, update):
        momentum = 0.9 * slots["momentum"] + gradient
        weight -= update.rate * momentum


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (NotInPlace, "does not change the weights"),
        (Forgetful, "does not change its slot momentum"),
        (facemill.Optimizer, "has no method rule"),
        (torch.optim.Adam, "not a subclass of facemill.Optimizer"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(faces, tmp_path, engine, optimizer, message):
    with pytest.raises(FacemillError, match=message):
        facemill.train(faces, network="tiny", engine=engine, optimizer=optimizer, models_root=tmp_path)


def test_frozen_weights_stay_and_may_be_thawed(faces, trained, tmp_path, engine):
    before, options = (
        load_model(trained / "model_best").weights,
        {"pretrained": trained, "val_targets": "none", "hold": 0},
    )
    assert "Frozen: 5 of 19" in train(faces, tmp_path, engine, 2, freeze="*0_*,conv1_*", max_update=2, **options)
    after = load_model(tmp_path / "model_average").weights
    same = {name for name in before if (before[name] == after[name]).all()}
    assert same == {name for name in before if "0_" in name} | {"conv1_weight", "fc1_gamma"}
    train(faces, tmp_path, engine, max_update=4, **options)
    after = load_model(tmp_path / "model_average").weights
    assert [name for name in before if (before[name] == after[name]).all()] == ["fc1_gamma"]


@pytest.mark.parametrize(("freeze", "message"), [("stage1*", "matches no weight.*conv0"), ("*", "is left to train")])
def test_a_pattern_that_freezes_nothing_or_all_is_refused(faces, tmp_path, freeze, message):
    with pytest.raises(FacemillError, match=message):
        train(faces, tmp_path, "mxnet", freeze=freeze)


def test_the_moving_average_is_what_is_verified_and_published(faces, tmp_path, engine):
    options = EVERY_STEP | {"max_update": 8, "val_targets": "holdout", "backbone_lr": 0.02}
    train(faces, tmp_path / "plain", engine, **options)
    train(faces, tmp_path / "ema", engine, ema=0.4, **options)
    expected = arrays(tmp_path / "ema", 1)
    for step in range(2, 9):
        plain, saved = arrays(tmp_path / "plain", step), arrays(tmp_path / "ema", step)
        decay, weights = min(0.4, (1 + step) / (10 + step)), [name for name in plain if name[:4] in ("arg:", "aux:")]
        expected = {name: decay * expected[name] + (1 - decay) * plain[name] for name in weights}
        assert_same({name: saved[name] for name in weights}, expected, 1e-5)
        assert (saved["centres"] == plain["centres"]).all()  # so training itself is the same
    for name in ("model", "model_average", "model_best"):
        published = load_model(tmp_path / "ema" / name).weights
        assert_same(published, {name[4:]: values for name, values in expected.items()}, 1e-5)
    verified = metrics(tmp_path / "ema")[-1]["holdout/xnorm"]
    assert verified != pytest.approx(metrics(tmp_path / "plain")[-1]["holdout/xnorm"], rel=1e-3)
    said = cli("verify", model=tmp_path / "ema", data_dir=faces, engine=engine)
    assert float(said.split("XNorm: ")[1].split()[0]) == pytest.approx(verified, rel=1e-4)
    for name in ("plain", "ema"):  # without --ema, the run goes on from the weights that it trained
        train(faces, tmp_path / name, engine, **options | {"max_update": 9})
    assert_same(arrays(tmp_path / "ema"), arrays(tmp_path / "plain"))


def test_a_thawed_weight_takes_adamws_first_step(faces, tmp_path, engine):
    options = EVERY_STEP | {"optimizer": "adamw", "weight_decay": 0}
    train(faces, tmp_path, engine, freeze="conv1_*", max_update=5, **options)
    train(faces, tmp_path, engine, max_update=6, **options)
    change = arrays(tmp_path, 6)["arg:conv1_weight"] - arrays(tmp_path, 5)["arg:conv1_weight"]
    assert np.median(np.abs(change)) == pytest.approx(1e-3, rel=1e-2)
    assert saved_part(checkpoints(tmp_path)[-1], "optimizer") == {"count": 6, "since": {"conv1_weight": 5}}
