"""The hold of a fine-tune and the teacher: their mathematics, their cache, and runs with them."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import arrays, assert_same, cli, losses, metrics, pictures, steps, train, write_people
from torch.nn.functional import normalize

import facemill
from facemill import FacemillError, engines
from facemill.datasets.loader import Stream
from facemill.datasets.sources import open_dataset
from facemill.engines.arrays import Update
from facemill.engines.world import World
from facemill.settings import complete, resolve
from facemill.training.distillation import RECENT_IMAGES, SOFTENING, Hold, Teaching
from facemill.training.objective import Step
from facemill.training.teacher import Teacher

QUIET = {"val_targets": "none"}


def projecting(size, seed=0, seen=None):
    """A teacher of 8x8 images."""
    matrix = np.random.default_rng(seed).normal(size=(192, size)).astype(np.float32)

    def embed(images):
        if seen is not None:
            seen.extend(images)
        return (images.reshape(len(images), -1) / np.float32(128) - 1) @ matrix

    return Teacher(embed, (8, 8), f"{seed}")


def dense_teaching(u, g, earlier):
    """The correlation over a list of all the images so far, each with its weight."""
    decay = math.exp(-len(u) / RECENT_IMAGES)
    weights = torch.cat([torch.full((len(u),), decay**age) for age in reversed(range(len(earlier)))])
    ours, theirs = (now @ torch.cat(past).T for now, past in zip((u, g), zip(*earlier, strict=True), strict=True))
    return 1 - (normalize(ours * weights.sqrt()) * normalize(theirs * weights.sqrt())).sum(1)


@pytest.mark.parametrize("kind", [Hold, Teaching])
@pytest.mark.parametrize("seed", range(3))
def test_losses_and_gradients_match_autograd(engine, kind, seed):
    ops, random = engines.start(engine, guest=True).arrays, np.random.default_rng(seed)
    teacher = projecting(5 if kind is Hold else 9, seed)
    objective, earlier = kind(teacher, 3.0, ops, World(), *([5] if kind is Teaching else [])), []
    for skip in (0, 1, 0, 0):
        images, raw = random.integers(256, size=(50, 8, 8, 3), dtype=np.uint8), random.normal(size=(50, 5))
        objective.begin(Step(np.zeros((1, 50)), [images]))
        found, figures = objective.differentiate(ops.array(raw.astype(np.float32) * (np.nan if skip else 1)), 0)
        objective.update(Update(0, 0, None, None, ops.zeros(1) + skip))
        if skip:
            continue
        raw, g = torch.tensor(raw, requires_grad=True), torch.tensor(teacher(images)).double()
        u = normalize(raw)
        earlier.append((u.detach(), g))
        loss = (
            3
            * (
                ((u - g).square().sum(1) + SOFTENING**2).sqrt() - SOFTENING
                if kind is Hold
                else dense_teaching(u, g, earlier)
            ).mean()
        )
        loss.backward()
        assert ops.numpy(figures["loss"]).item() == pytest.approx(loss.item(), rel=1e-5)
        assert_same({"gradient": ops.numpy(found)}, {"gradient": raw.grad.numpy()}, 1e-4)


def test_the_cache_serves_only_images_that_are_unchanged(faces, tmp_path):
    stream, seen = Stream(open_dataset(faces), 0, (112, 112), chances={"jpeg": 0.3}), []
    projecting(7).cache(stream, 10**4, tmp_path / "c.npz", World(), 10**9)
    cached = projecting(7, seen=seen)
    cached.cache(stream, 10**4, tmp_path / "c.npz", World(), 10**9)
    images, plain = np.empty((2, 96, 112, 112, 3), np.uint8)
    stream.fill(0, images, np.empty(96), {})
    replace(stream, chances={}).fill(0, plain, np.empty(96), {})
    seen.clear()
    np.testing.assert_allclose(cached(images), projecting(7)(images), atol=1e-3)
    changed = (images != plain).any((1, 2, 3)).sum()
    assert 10 < changed <= len(seen) < changed + 8

    other = projecting(7, seed=1)
    other.cache(stream, 10**4, tmp_path / "c.npz", World(), 10**9)
    np.testing.assert_allclose(other(plain), projecting(7, seed=1)(plain), atol=1e-3)


@pytest.mark.parametrize(("total", "memory"), [(200, 10**9), (10**4, 10**4)])
def test_no_cache_is_made_that_saves_nothing_or_does_not_fit(faces, tmp_path, total, memory):
    projecting(7).cache(Stream(open_dataset(faces), 0, (112, 112)), total, tmp_path / "c.npz", World(), memory)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def small_teacher(faces, tmp_path_factory):
    """A module of the user's own, of another input and embedding size."""

    def network(embedding_size):
        layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Flatten(), torch.nn.Linear(8 * 8 * 6, embedding_size)
        return torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(embedding_size))

    options = {"image_size": (64, 48), "resize": True, "embedding_size": 24, "batch_size": 16, "max_update": 20}
    folder = tmp_path_factory.mktemp("teacher")
    return facemill.train(faces, network=network, models_root=folder, val_targets="none", **options).folder


def test_a_held_and_taught_run_resumes_bit_for_bit(faces, trained, small_teacher, tmp_path, engine):
    start = shutil.copytree(trained, tmp_path / "start")
    options = {"pretrained": start, "teacher": small_teacher, "augment_cutout": 0.2, "accumulate": 2, **QUIET}
    options |= {"max_update": 16}
    output = train(faces, tmp_path / "whole", engine, 2, **options)
    assert "48x64, 24-d" in output and output.count("Embedding the dataset once") == 2
    train(faces, tmp_path / "parts", engine, 2, callbacks="plugins:StopAt4", **options)
    shutil.rmtree(start)
    (tmp_path / "parts/teacher_cache.npz").write_bytes(b"PK\3\4 cut short")
    assert train(faces, tmp_path / "parts", engine, 2, **options).count("Embedding the dataset once") == 1
    assert_same(arrays(tmp_path / "parts"), arrays(tmp_path / "whole"))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")


def test_ranks_and_engines_agree(faces, trained, small_teacher, tmp_path):
    options = {"pretrained": trained, "teacher": small_teacher, "max_update": 3, **QUIET}
    train(faces, tmp_path / "one", "mxnet", batch_size=12, **options)
    train(faces, tmp_path / "three", "torch", 3, batch_size=4, **options)
    for one, three in zip(metrics(tmp_path / "one"), metrics(tmp_path / "three"), strict=True):
        for name in ("loss", "teacher_loss", "hold_loss", "gradient_norm"):
            assert three[name] == pytest.approx(one[name], rel=5e-3, abs=1e-5)


@pytest.mark.parametrize("method", ["head.differentiate", "backbone.backward"])
def test_an_error_on_one_rank_still_saves(faces, trained, tmp_path, monkeypatch, method):
    monkeypatch.setenv("METHOD", method)
    options = {"pretrained": trained, "teacher": trained, "callbacks": "plugins:BreakStep", "save_every": 3, **QUIET}
    output = train(faces, tmp_path, "mxnet", 2, succeed=False, accumulate=2, max_update=6, **options)
    assert "step 4 failed on rank 1: MemoryError" in output and steps(tmp_path) == [3, 4]
    assert_same(arrays(tmp_path, 4), arrays(tmp_path, 3))


def test_a_student_comes_to_agree_with_its_teacher(faces, small_teacher, tmp_path):
    def cosines(folder):
        vectors = facemill.load(folder).embed(list(pictures(23)), resize=True)
        return (vectors @ vectors.T)[np.triu_indices(23, 1)]

    options = {"max_update": 40, "batch_size": 16, **QUIET}
    train(faces, tmp_path / "alone", "torch", **options)
    train(faces, tmp_path / "taught", "torch", teacher=small_teacher, **options)
    alone, taught = (
        np.corrcoef(cosines(tmp_path / name), cosines(small_teacher))[0, 1] for name in ("alone", "taught")
    )
    assert taught > alone + 0.1
    with pytest.raises(FacemillError, match="would train nothing: --teacher was None"):
        train(faces, tmp_path / "alone", "torch", teacher=small_teacher, **options)


def test_a_vit_teaches_on_mxnet_and_a_teacher_may_change(faces, trained, tmp_path):
    train(faces, tmp_path / "vit", "torch", network="vit_t", batch_size=4, max_update=1, **QUIET)
    assert "512-d; input" in train(faces, tmp_path / "run", "mxnet", teacher=tmp_path / "vit", max_update=1, **QUIET)
    output = train(faces, tmp_path / "run", "mxnet", teacher=trained, max_update=2, **QUIET)
    assert "the teacher's checksum" in output and steps(tmp_path / "run") == [1, 2]


def test_the_input_flags_describe_the_teacher_of_a_new_network(faces, trained, tmp_path):
    assert "input BGR" in train(faces, tmp_path, "mxnet", teacher=trained, bgr=True, max_update=1, **QUIET)


def test_a_fine_tune_is_held_near_its_start_by_default(trained, tmp_path, engine):
    people, before = write_people(tmp_path / "people", list("abcdefgh"), 4, first=100), facemill.load(trained)
    moved = {}
    for name, hold in (("held", None), ("free", 0)):
        train(people, tmp_path / name, engine, pretrained=trained, hold=hold, batch_size=16, max_update=30)
        after = facemill.load(tmp_path / name)
        moved[name] = 1 - (after.embed(list(pictures(23))) * before.embed(list(pictures(23)))).sum(1).mean()
    assert moved["held"] < moved["free"] / 2
    with pytest.raises(FacemillError, match="began without --hold"):
        train(people, tmp_path / "free", engine, pretrained=trained, batch_size=16, max_update=31)


def test_which_runs_are_held():
    def held(settings):
        return settings.hold > 0, settings.freeze_bn

    tuning = resolve({"dataset": "d", "pretrained": "m", "batch_size": 1})
    assert held(tuning) == (True, True) and held(complete(tuning.typed, edition=1)) == (False, False)
    assert held(resolve({"dataset": "d", "pretrained": "m", "start_step": 9})) == (False, False)
    assert held(resolve({"dataset": "d", "pretrained": "m", "freeze_bn": False})) == (True, False)
    for flag, needed in (("hold", "pretrained"), ("teacher_weight", "teacher")):
        with pytest.raises(FacemillError, match=f"needs --{needed}"):
            cli("train", **{flag: 1})
