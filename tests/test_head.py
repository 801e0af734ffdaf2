"""Partial FC against a dense softmax differentiated by autograd in float64."""

import math
import sys

import numpy as np
import pytest
import torch
from head_check import NEW_LOSSES, check
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS, mpirun, run

from facemill.default import LOSSES
from facemill.engines.arrays import NumpyArrays
from facemill.engines.torch_arrays import TorchArrays
from facemill.engines.world import World, share
from facemill.training.centres import WEIGHT, Centres
from facemill.training.margins import Margin
from facemill.training.own_margin import OwnMargin, tabulate
from facemill.training.sampling import Sampler, sample

EACH_LOSS = [*({"loss": loss} for loss in LOSSES if loss != "curricularface"), *NEW_LOSSES]


def make_arrays(kind):
    if kind == "mxnet":  # what a GPU runs
        from facemill.engines.mxnet_engine import MxnetArrays, mx

        return MxnetArrays(mx.cpu())
    if kind in ("torch", "host", "bf16"):
        return TorchArrays(torch.device("cpu"), torch.bfloat16 if kind == "bf16" else torch.float32)
    return NumpyArrays(2, np.float64 if kind == "float64" else np.float32)


@pytest.mark.parametrize("ratio", [1, 0.5])
@pytest.mark.parametrize(
    ("kind", "flags", "scale"),
    [(kind, flags, 64) for kind in ("float64", "float32", "torch", "mxnet") for flags in EACH_LOSS]
    + [("host", NEW_LOSSES[-1], 64), ("bf16", {}, 64), ("float32", {}, 128), ("float64", {"loss": "cosface"}, 8)],
    ids=str,
)
def test_loss_gradients_and_update(kind, flags, scale, ratio):
    ops, tolerance = make_arrays(kind), {"float64": 1e-9, "bf16": 0.15}.get(kind, 1e-3)
    if "own_code" in flags.get("loss", ""):
        tolerance = max(tolerance, 1e-5)  # its table's
    check(ops, NumpyArrays() if kind == "host" else ops, World(), flags, scale, ratio, tolerance)


@pytest.mark.parametrize("ranks", [2, 3])
def test_uneven_shards_give_the_dense_result(engine, ranks):
    assert run([*mpirun(ranks), sys.executable, TESTS / "head_check.py", engine]).count("checked") == ranks


@given(m1=st.floats(0.5, 1), m2=st.floats(0, 1), m3=st.floats(0, 1), strength=st.floats(0, 1))
def test_a_users_margin_gets_its_derivative(m1, m2, m3, strength):
    def function(cosines):
        return torch.cos(m1 * cosines.acos() + m2) - m3 - 0.3 * (cosines < 0.2)

    cosines = torch.linspace(-0.995, 0.995, 399, dtype=torch.float64).add(0.002).requires_grad_()
    expected = cosines + strength * (function(cosines) - cosines)
    expected.sum().backward()
    margin = OwnMargin(NumpyArrays(dtype=np.float64), tabulate(function, "it"))
    values, slopes = margin.targets(cosines.detach().numpy(), None, strength)
    np.testing.assert_allclose(values, expected.detach(), atol=1e-7)
    np.testing.assert_allclose(slopes, cosines.grad, atol=1e-4)


@given(m1=st.floats(0.5, 4), m2=st.floats(-0.4, 1.5), m3=st.floats(0, 1), strength=st.floats(0, 1))
def test_the_target_logit_falls_with_theta_and_has_a_finite_slope(m1, m2, m3, strength):
    cosines = np.cos(np.linspace(0, math.pi, 500)).astype(np.float32)
    values, slopes = Margin(NumpyArrays(), m1, m2, m3).targets(cosines, None, strength)
    assert (np.diff(values) < 1e-6).all() and np.abs(np.diff(values)).max() < 0.05
    assert np.isfinite(slopes).all() and (slopes > -1e-3).all()


@given(owned=st.integers(1, 300), ratio=st.floats(0.001, 1), seed=st.integers(0, 99))
def test_sampling_keeps_every_positive(owned, ratio, seed):
    random = np.random.default_rng(seed)
    positives = np.unique(random.integers(owned, size=random.integers(40)))
    rows = sample(owned, positives, ratio, random)
    rows = np.arange(owned) if rows is None else rows
    assert set(positives) <= set(rows) <= set(range(owned)) and (np.diff(rows) > 0).all()
    assert len(rows) == max(int(owned * ratio), len(positives), 1)


def test_a_draw_made_ahead_is_the_same_draw_also_if_the_labels_turn_out_otherwise():
    sampler, labels = Sampler(range(100, 900), 0.1, seed=1, rank=2), np.int32([[5, 150, 899]])
    plain = sampler.draw(labels, 6)
    dropout_seed = plain.random.integers(2**31)
    for expected, seen in ((labels.ravel(), 6), (np.int32([5, 6, 7]), 6), (labels.ravel(), 9)):
        sampler.expect(expected, seen)
        rows, random = sampler.draw(labels, 6)
        assert {50, 799} < set(rows) and (rows == plain.rows).all() and random.integers(2**31) == dropout_seed


def test_negatives_are_drawn_uniformly():
    random, positives = np.random.default_rng(0), np.array([0, 5, 6, 19])
    counts = np.bincount(np.concatenate([sample(20, positives, 0.4, random) for _ in range(4000)]))
    assert (counts[positives] == 4000).all() and np.abs(np.delete(counts, positives) - 1000).max() < 100


def test_shards_cover_the_classes_and_start_from_the_same_centres():
    def drawn(owned):
        centres = Centres(owned, 4, NumpyArrays())
        centres.randomise(3, threads=2)
        return centres.read(WEIGHT, owned.start, owned.stop)

    whole = drawn(range(5003))
    assert (np.concatenate([drawn(share(5003, rank, 7)) for rank in range(7)]) == whole).all()
    assert whole.std() == pytest.approx(0.01, rel=0.05)
