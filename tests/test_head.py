"""Partial FC against a dense softmax differentiated by autograd in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from facemill.default import LOSSES
from facemill.engines.arrays import NumpyArrays, Update
from facemill.engines.torch_arrays import TorchArrays
from facemill.engines.world import World, share
from facemill.settings import resolve
from facemill.training.centres import VELOCITY, WEIGHT, Centres
from facemill.training.margins import Margin
from facemill.training.sampling import Sampler, sample
from facemill.training.setup import build_head

CLASSES, SIZE, BATCH = 701, 16, 24


def dense(embeddings, centres, labels, loss, scale):
    x, w = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (embeddings, centres))
    cosines = torch.nn.functional.normalize(x) @ torch.nn.functional.normalize(w).T
    m1, m2, m3 = LOSSES[loss].values()
    if loss == "adaface":
        norms = x.detach().norm(dim=1, keepdim=True)
        z = (0.333 * (norms - norms.mean()) / (norms.std() + 1e-3)).clamp(-1, 1)
        m2, m3 = -0.4 * z, 0.4 * z + 0.4
    angle = m1 * cosines.acos() + m2
    target = torch.where(angle > math.pi, -angle.cos() - 2, torch.where(angle < 0, 2 - angle.cos(), angle.cos())) - m3
    labels = torch.tensor(labels)
    logits = scale * torch.where(torch.nn.functional.one_hot(labels, len(w)).bool(), target, cosines)
    value = torch.nn.functional.cross_entropy(logits, labels)
    value.backward()
    figures = [
        value.item(),
        torch.nn.functional.cross_entropy(scale * cosines, labels).item(),
        (cosines.argmax(1) == labels).double().mean().item(),
        torch.nn.functional.normalize(x).var(0, correction=0).sum().item(),
    ]
    return figures, x.grad.numpy(), w.grad.numpy()


def make_arrays(kind):
    if kind == "mxnet":  # what a GPU runs
        from facemill.engines.mxnet_engine import MxnetArrays, mx

        return MxnetArrays(mx.cpu())
    if kind in ("torch", "host", "bf16"):
        return TorchArrays(torch.device("cpu"), torch.bfloat16 if kind == "bf16" else torch.float32)
    return NumpyArrays(2, np.float64 if kind == "float64" else np.float32)


@pytest.mark.parametrize("ratio", [1, 0.5])
@pytest.mark.parametrize(
    ("kind", "loss", "scale"),
    [(kind, loss, 64) for kind in ("float64", "float32", "torch", "mxnet") for loss in LOSSES]
    + [("host", "arcface", 64), ("bf16", "arcface", 64), ("float32", "arcface", 128), ("float64", "cosface", 8)],
)
def test_loss_gradients_and_update(kind, loss, scale, ratio):
    ops, tolerance = make_arrays(kind), {"float64": 1e-9, "bf16": 0.15}.get(kind, 1e-3)
    home = NumpyArrays() if kind == "host" else ops
    ops.tile_elements, home.block_elements = 1, 600 * SIZE  # so that there are several tiles in a block, and two blocks
    random = np.random.default_rng(0)
    weights, velocity = random.normal(0, 0.01, (2, CLASSES, SIZE))
    labels = random.integers(CLASSES, size=BATCH)
    labels[:4] = [0, CLASSES - 1, 600, 600]
    embeddings = random.normal(size=(BATCH, SIZE))
    embeddings[4:8] += 300 * weights[labels[4:8]]  # near their centre
    embeddings[8:10] -= 500 * weights[labels[8:10]]  # past pi once the margin is added
    centres = Centres(range(CLASSES), SIZE, ops, home)
    centres.write(WEIGHT, 0, weights.copy())
    centres.write(VELOCITY, 0, velocity.copy())
    before = [centres.read(each, 0, CLASSES) for each in (WEIGHT, VELOCITY)]
    head = build_head(resolve({"loss": loss}), scale, centres, World())
    head.begin(labels[None], sample(CLASSES, np.unique(labels), ratio, random))
    rows = np.concatenate([tile.rows for tile in head.tiles])
    assert len(rows) == int(CLASSES * ratio) and len(head.tiles) > 2
    gradient, figures = head.differentiate(ops.array(embeddings), 0)
    head.update(Update(0.1, 0.9, 5e-4, ops.zeros(1) + 1, ops.zeros(1)))

    figures64, of_x, of_w = dense(embeddings, weights[rows], np.searchsorted(rows, labels), loss, scale)
    moved = 0.9 * velocity[rows] + of_w + 5e-4 * weights[rows]
    after = [centres.read(each, 0, CLASSES) for each in (WEIGHT, VELOCITY)]
    pairs = [
        *zip(map(ops.numpy, figures), figures64, strict=True),
        (ops.numpy(gradient), of_x),
        (after[1][rows], moved),
    ]
    for actual, expected in [*pairs, (after[0][rows], weights[rows] - 0.1 * moved)]:
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
    assert all((np.delete(a, rows, 0) == np.delete(b, rows, 0)).all() for a, b in zip(after, before, strict=True))


@given(m1=st.floats(0.5, 4), m2=st.floats(-0.4, 1.5), m3=st.floats(0, 1), strength=st.floats(0, 1))
def test_the_target_logit_falls_with_theta_and_has_a_finite_slope(m1, m2, m3, strength):
    cosines = np.cos(np.linspace(0, math.pi, 500)).astype(np.float32)
    values, slopes = Margin(NumpyArrays(), m1, m2, m3)(cosines, None, strength)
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
