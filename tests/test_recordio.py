import itertools
import os
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facemill import FacemillError
from facemill.datasets import recordio, sets
from facemill.datasets.sources import open_dataset

chunks = st.one_of(st.binary(min_size=1, max_size=9), st.just(recordio.MAGIC_BYTES))
blobs = st.lists(st.lists(chunks, min_size=1, max_size=6).map(b"".join), min_size=1, max_size=8)
fresh = itertools.count()


def mxnet_write(mx, folder, records):
    writer = mx.recordio.MXIndexedRecordIO(str(folder / "train.idx"), str(folder / "train.rec"), "w")
    for key, label, image in records:
        writer.write_idx(key, mx.recordio.pack(mx.recordio.IRHeader(0, label, key, 0), image))
    writer.close()
    return folder


@given(images=blobs)
def test_mxnet_reads_what_we_write(mx, tmp_path_factory, images):
    folder = tmp_path_factory.mktemp("set")
    recordio.write_set(folder, [(image, 7 + index // 2) for index, image in enumerate(images)], (112, 112))
    reader = mx.recordio.MXIndexedRecordIO(str(folder / "train.idx"), str(folder / "train.rec"), "r")
    records = [mx.recordio.unpack(reader.read_idx(key)) for key in reader.keys]
    end, people = len(images) + 1, (len(images) + 1) // 2
    assert records[0][0].label.tolist() == [end, end + people]
    assert [(head.label, image) for head, image in records[1:end]] == [(i // 2, x) for i, x in enumerate(images)]
    assert [head.label.tolist() for head, _ in records[end:]] == [[k, min(k + 2, end)] for k in range(1, end, 2)]
    assert (folder / "property").read_text() == f"{people},112,112"


@given(images=blobs, arrays=st.booleans(), first=st.integers(0, 3), indexed=st.booleans())
def test_we_read_what_mxnet_writes(mx, tmp_path_factory, images, arrays, first, indexed):
    records = [(first + i, [3.0 * i, 1.0] if arrays else 3.0 * i, image) for i, image in enumerate(images)]
    folder = mxnet_write(mx, tmp_path_factory.mktemp("set"), records)
    lines = (folder / "train.idx").read_text().splitlines()
    (folder / "train.idx").write_text("\r\n".join(lines[::-1])) if indexed else (folder / "train.idx").unlink()
    dataset = open_dataset(folder)
    assert [dataset.read(index) for index in range(len(dataset))] == images
    assert dataset.labels.tolist() == list(range(len(images)))
    assert dataset.classes.tolist() == [3 * i for i in range(len(images))]


def test_a_magic_number_inside_the_header(mx, tmp_path):
    dataset = open_dataset(mxnet_write(mx, tmp_path, [(recordio.MAGIC, 5.0, b"image"), (1, 6.0, b"other")]))
    assert [dataset.read(0), dataset.read(1), dataset.labels.tolist()] == [b"other", b"image", [1, 0]]


def test_rounded_boundaries_in_the_header_lose_no_image(mx, tmp_path):
    records = [(0, [2.0, 9.0], b""), (1, 0.0, b"a"), (2, 0.0, b"b"), (3, 1.0, b"c"), (4, [1.0, 2.0], b"")]
    assert open_dataset(mxnet_write(mx, tmp_path, records)).labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize("label", [-1.0, 0.5, float("nan"), 2.0**25])
def test_a_label_that_is_no_class_is_refused(mx, tmp_path, label):
    with pytest.raises(FacemillError, match=r"train\.rec: key 2 has the label"):
        open_dataset(mxnet_write(mx, tmp_path, [(1, 0.0, b"a"), (2, label, b"b")]))


@given(cut=st.integers(1, 150), indexed=st.booleans())
def test_every_truncation_is_noticed(tmp_path_factory, cut, indexed):
    folder = tmp_path_factory.mktemp("set")
    frames = [recordio.frame(recordio.pack(key, 0, (b"abcd" + recordio.MAGIC_BYTES) * 20)) for key in range(3)]
    (folder / "train.rec").write_bytes(b"".join(frames)[:-cut])
    if indexed:
        (folder / "train.idx").write_text("".join(f"{key}\t{key * len(frames[0])}\n" for key in range(3)))
    with pytest.raises(FacemillError, match=r"train\.rec is truncated.*" + ("key 2" if indexed else "byte")):
        open_dataset(folder)


def test_an_index_that_was_cut_off_is_refused(mx, tmp_path):
    mxnet_write(mx, tmp_path, [(key * 7 % 9, 0.0, bytes(900)) for key in range(9)])
    lines = (tmp_path / "train.idx").read_text().splitlines(keepends=True)
    (tmp_path / "train.idx").write_text("".join(lines[:6:2]))
    assert len(open_dataset(tmp_path)) == 3
    (tmp_path / "train.idx").write_text("".join(lines[:5]))
    with pytest.raises(FacemillError, match=r"train\.idx is cut off"):
        open_dataset(tmp_path)


def test_the_cached_index_is_used_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(sets, "CACHED_FROM", 0)
    monkeypatch.setattr(recordio, "SCAN_BYTES", 100)
    recordio.write_set(tmp_path, [(struct.pack("q", i), i // 5) for i in range(50)], (112, 112))
    first = open_dataset(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(recordio, "scan")
        again = open_dataset(tmp_path)
    assert again.fingerprint == first.fingerprint and again.read(49) == struct.pack("q", 49)
    recordio.write_set(tmp_path, [(struct.pack("q", i), i // 25) for i in range(50)], (112, 112))
    assert np.bincount(open_dataset(tmp_path).labels).tolist() == [25, 25]


def six_people(folder):
    """Returns the lines of the index: a header, 24 images and 6 identity records."""
    recordio.write_set(folder, [(bytes([image]) * 900, image // 4) for image in range(24)], (112, 112))
    return (folder / "train.idx").read_text().splitlines(keepends=True)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_rec_cut_between_records_is_held_to_its_header(tmp_path, indexed):
    lines = six_people(tmp_path)
    (tmp_path / "property").unlink()
    for key in range(30, 0, -1):
        os.truncate(tmp_path / "train.rec", int(lines[key].split()[1]))
        (tmp_path / "train.idx").write_text("".join(lines[:key]))
        if not indexed:
            (tmp_path / "train.idx").unlink()
        if key > 24:
            assert len(open_dataset(tmp_path)) == 24
        else:
            with pytest.raises(
                FacemillError, match=rf"train\.rec is truncated.*up to key 24, and they end at {key - 1}"
            ):
                open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("stated", "message"), [("6,112,112", "6 classes"), ("3,112,112\n24\nshuffled\n2021-01-01", "24 images")]
)
def test_a_rec_with_no_header_is_held_to_its_property(tmp_path, stated, message):
    frames = [recordio.frame(recordio.pack(key, key // 4, b"image")) for key in range(24)]
    (tmp_path / "property").write_text(stated)
    (tmp_path / "train.rec").write_bytes(b"".join(frames))
    assert len(open_dataset(tmp_path)) == 24
    (tmp_path / "train.rec").write_bytes(b"".join(frames[:12]))
    with pytest.raises(FacemillError, match=rf"train\.rec is truncated.*property has {message}"):
        open_dataset(tmp_path)


def test_an_index_with_a_hole_is_a_selection_unless_it_lost_its_end(tmp_path):
    lines = six_people(tmp_path)
    for kept, images in ((lines[:5] + lines[9:], 20), (lines[:25:2], 12), (lines[1:24:2], 12)):
        (tmp_path / "train.idx").write_text("".join(kept))
        assert len(open_dataset(tmp_path)) == images
    for kept, message in ((lines[:5] + lines[6:23], "header"), (lines[1:5] + lines[6:15], "property")):
        (tmp_path / "train.idx").write_text("".join(kept))
        with pytest.raises(FacemillError, match=rf"train\.idx is cut off.*{message} has"):
            open_dataset(tmp_path)


@pytest.mark.parametrize("damage", ["emptied", "cut", "one bit", "deleted"])
def test_a_damaged_cache_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(sets, "CACHED_FROM", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    six_people(tmp_path)
    open_dataset(tmp_path)
    for path in sorted(tmp_path.glob("cache/facemill/*/*")):
        whole = path.read_bytes()
        path.unlink()
        if damage != "deleted":
            path.write_bytes(
                {"emptied": b"", "cut": whole[:-4], "one bit": whole[:-1] + bytes([whole[-1] ^ 1])}[damage]
            )
        dataset = open_dataset(tmp_path)
        assert dataset.labels.tolist() == [image // 4 for image in range(24)] and dataset.read(23) == bytes([23]) * 900
        assert path.read_bytes() == whole
