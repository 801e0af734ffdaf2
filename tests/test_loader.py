import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_people

from facemill.datasets.augment import CHANGES
from facemill.datasets.images import decode
from facemill.datasets.loader import Loader, Stream, balanced
from facemill.datasets.sources import open_dataset


def take(stream, position, steps, batch, ranks=1, passes=1, workers=1):
    """Images and labels in the order of the stream."""
    loaders = [
        Loader(stream, position, batch, passes=passes, rank=r, ranks=ranks, workers=workers) for r in range(ranks)
    ]
    batches = [[next(loader) for loader in loaders] for _ in range(steps)]
    for loader in loaders:
        loader.close()
    parts = [(each.images[p], each.labels[p]) for step in batches for p in range(passes) for each in step]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def test_each_epoch_covers_the_data_once_with_the_right_labels(faces):
    dataset = open_dataset(faces)
    known = {decode(dataset.read(index)).tobytes(): index for index in range(len(dataset))}
    images, labels = take(Stream(dataset, 0, (112, 112)), 0, 19, 5, ranks=3)
    mirrored = np.array([image.tobytes() not in known for image in images])
    order = [known[(x[:, ::-1] if flipped else x).tobytes()] for x, flipped in zip(images, mirrored, strict=True)]
    assert sorted(order[:138]) == sorted(order[138:276]) == list(range(138))
    assert order[:138] != order[138:276] and 0.4 < mirrored.mean() < 0.6
    assert (labels == dataset.labels[order]).all()


def test_the_stream_depends_only_on_seed_and_position(faces):
    def stream(seed):
        return Stream(open_dataset(faces), seed, (112, 112), chances=dict.fromkeys(CHANGES, 0.3))

    whole = take(stream(1), 0, 15, 12)
    resumed = take(stream(1), 120, 2, 5, ranks=3, passes=2, workers=3)
    assert all((a[120:] == b).all() for a, b in zip(whole, resumed, strict=True))
    assert (take(stream(2), 0, 1, 12)[1] != whole[1][:12]).any()


@pytest.mark.parametrize("name", CHANGES)
def test_each_augmentation_changes_about_its_share_of_images(faces, name):
    plain, labels = take(Stream(open_dataset(faces), 0, (112, 112)), 0, 1, 100)
    changed, same_labels = take(Stream(open_dataset(faces), 0, (112, 112), chances={name: 0.5}), 0, 1, 100)
    assert 0.3 < (plain != changed).any((1, 2, 3)).mean() < 0.7 and (labels == same_labels).all()


def test_a_substitute_brings_its_own_label_and_fills_a_batch_larger_than_the_set(tmp_path):
    write_people(tmp_path, ["a", "b", "c"], 1)
    (tmp_path / "b/0.jpg").write_bytes(b"junk")
    dataset = open_dataset(tmp_path)
    images, labels = take(Stream(dataset, 0, (112, 112), mirror=0), 0, 1, 20)
    assert set(labels) == {0, 2}
    assert all((image == decode(dataset.read(label))).all() for image, label in zip(images, labels, strict=True))


@given(counts=st.lists(st.integers(0, 60), min_size=2, max_size=30), power=st.floats(0.01, 1), seed=st.integers(0, 99))
def test_balancing_draws_each_person_and_image_by_its_weight(counts, power, seed):
    counts, random = np.array([1, *counts, 1]), np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(len(counts)), counts))
    drawn = balanced(random.permutation(len(labels)), labels, power, random)
    weights = counts[labels] ** -power
    expected = weights / weights.sum() * len(labels)
    assert len(drawn) == len(labels) and (np.abs(np.bincount(drawn, minlength=len(labels)) - expected) <= 1).all()
    assert (np.abs(np.bincount(labels[drawn], minlength=len(counts)) - np.bincount(labels, expected)) <= 1).all()


def test_a_balanced_stream_is_even_over_people_and_meets_all_images_in_time(tmp_path):
    write_people(tmp_path, ["many"], 18)
    write_people(tmp_path, ["one", "other"], 1, first=1)
    stream = Stream(open_dataset(tmp_path), 0, (112, 112), balance=1)
    assert np.bincount(stream.labels(0, 6000)) / 6000 == pytest.approx([1 / 3] * 3, abs=0.01)
    assert len({index for epoch in range(40) for index in stream._epoch(epoch)[0]}) == 20
