"""`pack`, `pairs` and `inspect`, on drawn faces."""

import csv
import json
import os
import shutil
import subprocess

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, train, write_people

import facemill
from facemill import FacemillError
from facemill.datasets import packing
from facemill.datasets.align import TEMPLATE, as_points, similarity
from facemill.datasets.holdout import choose_pairs
from facemill.datasets.images import BadImage, decode, encode, is_sound_jpeg
from facemill.datasets.pairs import read_pairs
from facemill.datasets.recordio import write_set
from facemill.datasets.sources import open_dataset
from facemill.datasets.synthetic import draw_face


def rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter="\t"))[1:]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def inspect(path, tmp_path, **values):
    cli("inspect", path, json=tmp_path / "out.json", **values)
    return json.loads((tmp_path / "out.json").read_text())


def test_sources_are_merged_without_mixing_labels(mx, tmp_path):
    folder = write_people(tmp_path / "folder", ["=1+1", "0", "empty"], 2)
    for path in (folder / "empty").iterdir():
        path.write_bytes(b"junk")
    listed = write_people(tmp_path / "listed", ["x", "y"], 2, first=10)
    (listed / "a.lst").write_text("1\ty/0.jpg\t900\n1\tx/0.jpg\t0\n1\tgone.jpg\t0\n1\ty/1.jpg\t900\n")
    cli("pack", write_people(tmp_path / "old", ["zoë"], 2, first=20), output=tmp_path / "rec")
    cli("pack", folder, listed / "a.lst", tmp_path / "rec", output=tmp_path / "out")

    expected = [("folder/0", 2), ("folder/=1+1", 2), ("listed/x", 1), ("listed/y", 2), ("old/zoë", 2)]
    reader = mx.recordio.MXIndexedRecordIO(str(tmp_path / "out/train.idx"), str(tmp_path / "out/train.rec"), "r")
    records = [mx.recordio.unpack(reader.read_idx(key)) for key in range(1, 10)]
    assert [(head.label, image) for head, image in records] == [
        (label, (tmp_path / name / f"{image}.jpg").read_bytes())
        for label, (name, count) in enumerate(expected)
        for image in range(count)
    ]
    assert [row[1] for row in rows(tmp_path / "out/labels.tsv")] == ["0", "'=1+1", "0", "900", "zoë"]
    assert [os.path.basename(row[0]) for row in rows(tmp_path / "out/left_out.tsv")] == ["0.jpg", "1.jpg", "gone.jpg"]
    assert decode((tmp_path / "out/contact_sheet.jpg").read_bytes()).shape == (116, 1160, 3)


def test_holdout_is_disjoint_deterministic_and_found_by_train(tmp_path):
    people = write_people(tmp_path / "people", [f"p{number}" for number in range(12)], 4)
    for name in ("a", "b"):
        cli("pack", people, output=tmp_path / name, holdout=5)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    report = inspect(tmp_path / "a", tmp_path)
    assert (report["identities"], report["shared_with_validation"]["holdout"]["count"]) == (7, 0)
    owners = {path.read_bytes(): path.parent.name for path in people.glob("*/*")}
    pairs = read_pairs(tmp_path / "a/holdout.bin")
    assert [owners[pairs.images[a]] == owners[pairs.images[b]] for a, b in pairs.pairs] == pairs.same.tolist()
    assert {owners[image] for image in pairs.images} == {row[1] for row in rows(tmp_path / "a/holdout.tsv")}
    assert "[holdout][1]Accuracy-Flip" in train(tmp_path / "a", tmp_path / "run", "mxnet", max_update=1)
    with pytest.raises(FacemillError, match="Hold out more people"):
        cli("pack", people, output=tmp_path / "c", holdout=1)
    assert not (tmp_path / "c").exists()


@given(counts=st.lists(st.integers(1, 12), max_size=12), most=st.integers(20, 400))
def test_held_out_pairs_are_balanced_and_never_repeat(counts, most):
    images, same = choose_pairs([4, 4, *counts], most, np.random.default_rng(0))
    pairs = list(zip(images[::2], images[1::2], strict=True))
    assert len({frozenset(pair) for pair in pairs if pair[0] != pair[1]}) == len(pairs) <= most
    assert [a[0] == b[0] for a, b in pairs] == same and (np.reshape(same, (10, -1)).mean(1) == 0.5).all()


def test_nothing_is_overwritten_unasked_or_left_half_written(tmp_path, monkeypatch):
    people, out = write_people(tmp_path / "people", list("abcdefgh"), 4), tmp_path / "out"
    cli("pack", people, output=out, holdout=3)
    (out / "lfw.bin").write_bytes(b"the user's own")
    before = contents(out)
    with pytest.raises(FacemillError, match="--overwrite"):
        cli("pack", people, output=out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(packing, "sheet", lambda *_: 1 / 0)
        cli("pack", people, output=out, overwrite=True)
    for source, output in ((out, out), (people, people), (people, people / "packed")):
        with pytest.raises(FacemillError, match="would change the source"):
            cli("pack", source, output=output, overwrite=True)
    assert contents(out) == before
    cli("pack", people, output=out, overwrite=True, drop_holdout=True)
    assert (
        contents(out).keys() == before.keys() - {"holdout.bin", "holdout.tsv", "holdout.images.tsv"}
        and len(open_dataset(out)) == 32
    )


def test_photos_are_never_squeezed_unasked(tmp_path):
    for name in "ab":
        (tmp_path / "people" / name).mkdir(parents=True)
        (tmp_path / "people" / name / "0.jpg").write_bytes(encode(cv2.resize(draw_face(0, 0), (250, 250))))
    with pytest.raises(FacemillError, match=r"250x250.*--align"):
        cli("pack", tmp_path / "people", output=tmp_path / "out")
    with pytest.raises(FacemillError, match=r"250x250.*pack --align"):
        train(tmp_path / "people", tmp_path / "run", "mxnet")
    cli("pack", tmp_path / "people", output=tmp_path / "out", resize=True)
    assert decode(open_dataset(tmp_path / "out").read(0)).shape == (112, 112, 3)


@given(angle=st.floats(-180, 180), scale=st.floats(0.2, 20), shift=st.floats(-500, 500), by_axis=st.booleans())
def test_the_similarity_transform_undoes_any_pose(angle, scale, shift, by_axis):
    pose = cv2.getRotationMatrix2D((shift, 9), angle, scale)
    points = TEMPLATE @ pose[:, :2].T + pose[:, 2]
    matrix, _ = similarity(as_points((points.T if by_axis else points).ravel()))
    np.testing.assert_allclose(points @ matrix[:, :2].T + matrix[:, 2], TEMPLATE, atol=1e-6)


@pytest.mark.parametrize("scale", [1.5, 7])
def test_landmarks_in_a_list_align_without_a_detector(tmp_path, scale):
    face = cv2.GaussianBlur(draw_face(3, 0), (5, 5), 0)
    pose = cv2.getRotationMatrix2D((0, 0), 20, scale) + np.array([[0, 0, 30], [0, 0, 400]])
    (tmp_path / "photo.jpg").write_bytes(
        encode(cv2.warpAffine(face, pose, (1100, 1200), borderMode=cv2.BORDER_REPLICATE))
    )
    points = "\t".join(map(str, (TEMPLATE @ pose[:, :2].T + pose[:, 2]).T.ravel()))
    (tmp_path / "a.lst").write_text(f"0\tphoto.jpg\t0\t0\t0\t9\t9\t{points}\n")
    cli("pack", tmp_path / "a.lst", output=tmp_path / "out", align=True)
    assert np.abs(decode(open_dataset(tmp_path / "out").read(0)).astype(int) - face).mean() < 3


LFW = "Al_B\t1\t2\nAl_B\t2\tCy\t1\n"
PAIR_LISTS = {
    "two counts": f"1\t1\n{LFW}",
    "one count": f"1\n{LFW}",
    "no header": LFW,
    "title, spaces and crlf": "\ufeffOur pairs\r\n\r\n" + LFW.replace("\t", " ").replace("\n", "\r\n"),
    "csv": "name,imagenum1,imagenum2,\n" + LFW.replace("\t", ",").replace("2\n", "2,\n"),
    "paths": "Al_B/Al_B_0001.jpg Al_B/Al_B_0002.jpg 1\nAl_B/Al_B_0002.jpg Cy/Cy_0001.JPG 0\n",
    "flag first": "1 Al_B/Al_B_0001.jpg Al_B/Al_B_0002.jpg\n0 Al_B/Al_B_0002.jpg Cy/Cy_0001.JPG\n",
    "flag first, title": "same,a,b\nyes,Al_B/Al_B_0001.jpg,Al_B/Al_B_0002.jpg\nno,Al_B/Al_B_0002.jpg,Cy/Cy_0001.JPG",
    "two lines": "Al_B/Al_B_0001.jpg 1\nAl_B/Al_B_0002.jpg 1\nAl_B/Al_B_0002.jpg 0\nCy/Cy_0001.JPG 0\n",
    "windows": "a;b;same\nAl_B\\Al_B_0001.jpg;Al_B\\Al_B_0002.jpg;TRUE\nAl_B\\Al_B_0002.jpg;Cy\\Cy_0001.jpg;FALSE",
}


@pytest.fixture
def lfw_images(tmp_path):
    names = ["Al_B/Al_B_0001.jpg", "Al_B/Al_B_0002.jpg", "Cy/Cy_0001.JPG"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encode(draw_face(number, 0)))
    return [(tmp_path / name).read_bytes() for name in names]


@pytest.mark.parametrize("form", PAIR_LISTS)
def test_every_form_of_a_pair_list(tmp_path, lfw_images, form):
    (tmp_path / "pairs.txt").write_bytes(PAIR_LISTS[form].encode())
    cli("pairs", tmp_path / "pairs.txt", images=tmp_path, output=tmp_path / "a.bin")
    pairs = read_pairs(tmp_path / "a.bin")
    assert (pairs.images, pairs.pairs.tolist(), pairs.same.tolist()) == (lfw_images, [[0, 1], [1, 2]], [True, False])


@pytest.mark.parametrize(
    ("text", "message"),
    [(f"{LFW}\nCy\t1\n", "line 4: expected"), ("Cy\t1\t9\n", "line 1: there is no image .*Cy_0009"),
     ("Cy/Cy_0001.JPG Cy/Cy_0001.JPG maybe", "line 1: expected two image paths"), (f"1\t1\nCy\t1\tx\n{LFW}", "line 2")],
)  # fmt: skip
def test_a_bad_line_is_named(tmp_path, lfw_images, text, message):
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(FacemillError, match=rf"pairs\.txt, {message}"):
        cli("pairs", tmp_path / "pairs.txt", output=tmp_path / "a.bin")


@pytest.mark.parametrize(
    ("header", "folds", "kept"), [("2\t2", 2, 7), ("2\t2", 2, 4), ("2\t2", 2, 1), ("2", 1, 3), ("2", 1, 2)]
)
def test_a_pair_list_shorter_than_its_header_says_is_refused(tmp_path, lfw_images, header, folds, kept):
    same, other = LFW.splitlines()
    lines = [header, *[same, same, other, other] * folds]
    (tmp_path / "pairs.txt").write_text("\n".join(lines[: kept + 1]))
    with pytest.raises(FacemillError, match=f"has {kept} pairs, but its header promises {4 * folds}"):
        cli("pairs", tmp_path / "pairs.txt", output=tmp_path / "a.bin")
    (tmp_path / "pairs.txt").write_text("\n".join(lines))
    assert f"{4 * folds} pairs" in cli("pairs", tmp_path / "pairs.txt", output=tmp_path / "a.bin")


def test_a_cfp_fold_that_is_cut_off_is_refused(tmp_path, lfw_images):
    for kind in "FP":
        (tmp_path / f"Pair_list_{kind}.txt").write_text("1 Al_B/Al_B_0001.jpg\n2 Al_B/Al_B_0002.jpg\n")
    (fold := tmp_path / "Split/FP/01").mkdir(parents=True)
    (fold / "same.txt").write_text("1,1\n2,2\n")
    (fold / "diff.txt").write_text("1,2\n")
    with pytest.raises(FacemillError, match=r"diff\.txt is cut off"):
        cli("pairs", tmp_path, output=tmp_path / "a.bin")


@pytest.mark.parametrize("numbered_folds", [True, False], ids=["calfw", "cplfw"])
def test_two_line_pairs_are_dealt_into_ten_folds(tmp_path, numbered_folds):
    write_people(tmp_path, ["p"], 80)
    names = [f"p/{number}.jpg" for number in range(80)]
    flags = [(line // 4 + 1 if numbered_folds else 1) if line < 40 else 0 for line in range(80)]
    lines = [f"{name} {flag}\n" for name, flag in zip(names, flags, strict=True)]
    (tmp_path / "pairs.txt").write_text("".join(lines))
    cli("pairs", tmp_path / "pairs.txt", output=tmp_path / "a.bin")
    pairs = read_pairs(tmp_path / "a.bin")
    order = [half + 4 * fold + line for fold in range(10) for half in (0, 40) for line in range(4)]
    assert [pairs.images[i] for i in pairs.pairs.ravel()] == [(tmp_path / names[i]).read_bytes() for i in order]
    assert pairs.same.tolist() == [True, True, False, False] * 10
    for damaged, message in [(lines[:-1], "no second"), (lines[:-2], "cut off"), (lines[1:-1], "one flag")]:
        (tmp_path / "pairs.txt").write_text("".join(damaged))
        with pytest.raises(FacemillError, match=message):
            cli("pairs", tmp_path / "pairs.txt", output=tmp_path / "b.bin")


def test_the_published_calfw_list(data, tmp_path):
    text = (data / "inputs/pairs_CALFW.txt").read_text()
    names = text.split()[::2]
    image = encode(np.zeros((8, 8, 3), np.uint8))
    for name in set(names):
        (tmp_path / name).write_bytes(image + name.encode())
    cli("pairs", data / "inputs/pairs_CALFW.txt", images=tmp_path, output=tmp_path / "calfw.bin")
    pairs = read_pairs(tmp_path / "calfw.bin")
    assert (pairs.same.reshape(10, 2, 300).mean(2) == [1, 0]).all()
    found = [pairs.images[index].removeprefix(image).decode() for index in pairs.pairs.ravel()]
    assert found == np.reshape(names, (2, 10, 600)).transpose(1, 0, 2).ravel().tolist()


def test_a_pipe_named_like_a_photo_is_left_out(tmp_path):
    people = write_people(tmp_path / "people", list("ab"))
    os.mkfifo(people / "a/pipe.jpg")
    line = ["facemill", "pack", people, "-o", tmp_path / "out"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=30, check=True)
    assert "pipe.jpg: not a file" in result.stdout and len(open_dataset(tmp_path / "out")) == 6


def test_a_carriage_return_in_a_name_splits_no_row(tmp_path):
    people = write_people(tmp_path / "people", ["a\rb", "c"])
    (people / "c/x\ry.jpg").touch()
    cli("pack", people, output=tmp_path / "first")
    cli("pack", tmp_path / "first", output=tmp_path / "second")
    assert [row[:3] for row in rows(tmp_path / "second/labels.tsv")] == [["0", "a\rb", "3"], ["1", "c", "3"]]
    assert [row[0] for row in rows(tmp_path / "first/left_out.tsv")] == [f"{people}/c/x\ry.jpg"]


def test_sources_that_share_names_need_the_users_word(tmp_path):
    may = write_people(tmp_path / "may", ["Ann", "bob"], 2)
    june = write_people(tmp_path / "june", ["ann", "cy"], 3, first=5)
    (june / "a.lst").write_text("".join(f"{name}/{i}.jpg {len(name)}\n" for name in ("ann", "cy") for i in range(3)))
    cli("pack", may, output=tmp_path / "packed")
    for sources in ((may, june), (tmp_path / "packed", june), (may, june / "a.lst")):
        with pytest.raises(FacemillError, match=r"share 1 people's names \(Ann\).*--same-names"):
            cli("pack", *sources, output=tmp_path / "out", overwrite=True)
        for word, counts in (("merge", [2, 3, 5]), ("apart", [2, 2, 3, 3])):
            cli("pack", *sources, output=tmp_path / "out", same_names=word, overwrite=True)
            assert sorted(np.bincount(open_dataset(tmp_path / "out").labels)) == counts


def test_train_and_val_folders_are_joined_on_request(tmp_path):
    root = write_people(tmp_path / "root", [f"{part}/{name}" for part in ("train", "val") for name in "abcd"], 1)
    with pytest.raises(FacemillError, match="--person-depth 2 --same-names merge"):
        cli("pack", root, output=tmp_path / "out")
    cli("pack", root, output=tmp_path / "out", person_depth=2, same_names="merge")
    packed = open_dataset(tmp_path / "out")
    assert packed.labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert [packed.read(2), packed.read(3)] == [(root / part / "b/0.jpg").read_bytes() for part in ("train", "val")]


def test_pictures_that_resizing_distorts_are_noted(tmp_path):
    people = write_people(tmp_path / "people", list("ab"))
    (people / "b/wide.jpg").write_bytes(encode(cv2.resize(draw_face(0, 0), (200, 100))))
    assert "1 changed shape under --resize" in cli("pack", people, output=tmp_path / "out", resize=True)
    assert rows(tmp_path / "out/notes.tsv") == [[f"{people}/b/wide.jpg", "changed shape under --resize", "200x100"]]


def test_turned_and_contested_photos_are_noted(data, tmp_path):
    photos = sorted((data / "lfw-raw/images").glob("*/*.jpg"))
    first, second = (decode(path.read_bytes()) for path in (photos[0], photos[-1]))
    (folder := tmp_path / "people/a").mkdir(parents=True)
    pictures = {"plain": first, "side": np.rot90(first, -1), "two": np.hstack([first, second])}
    for name, image in pictures.items():
        (folder / f"{name}.jpg").write_bytes(encode(image))
    detector = data / "models/face_detection_yunet_2026may.onnx"
    output = cli("pack", folder.parent, output=tmp_path / "out", align=True, detector=detector)
    assert "1 had to be turned upright" in output and rows(tmp_path / "out/notes.tsv") == [
        [f"{folder}/side.jpg", "had to be turned upright", "90 degrees anticlockwise"],
        [f"{folder}/two.jpg", "had a second face nearly as dominant", ""],
    ]


def cosines(published, folder, photos, detector):
    """Of each crop in a packed set, to its photo aligned on its own."""
    packed, model = open_dataset(folder), facemill.load(published)
    crops = model.embed([packed.read(index) for index in range(len(packed))])
    return (crops * model.embed(photos, align=True, detector=detector)).sum(1)


def test_boxes_of_x_y_width_and_height(data, published, tmp_path):
    folder, detector = data / "inputs/list-boxes-xywh", data / "models/face_detection_yunet_2026may.onnx"
    cli("pack", folder / "list.csv", output=tmp_path / "out", align=True, detector=detector)
    assert (cosines(published, tmp_path / "out", sorted(folder.glob("*/a.jpg")), detector) > 0.8).all()
    untitled = [f"{folder}/{line}" for line in (folder / "list.csv").read_text().splitlines()[1:]]
    (tmp_path / "a.csv").write_text("\n".join(untitled))
    with pytest.raises(FacemillError, match=r"of its 8 boxes have no face's shape.*x y w h"):
        cli("pack", tmp_path / "a.csv", output=tmp_path / "other", align=True, detector=detector)


def test_box_crops_in_a_rec_are_aligned_and_aligned_ones_are_kept(data, published, tmp_path):
    detector = data / "models/face_detection_yunet_2026may.onnx"
    photos = sorted((data / "lfw-raw/images").glob("*/*.jpg"))[::50]
    boxes = [encode(cv2.resize(decode(path.read_bytes())[45:205, 45:205], (112, 112))) for path in photos]
    write_set(tmp_path, [(crop, person) for person, crop in enumerate(boxes)], (112, 112))
    output = cli("pack", tmp_path / "train.rec", output=tmp_path / "out", align=True, detector=detector)
    assert np.median(cosines(published, tmp_path / "out", photos, detector)) > 0.9 and "aligned anew" in output
    profiles = [path.read_bytes() for path in sorted((data / "cfp/Data/Images").glob("00[1-9]/profile/*.jpg"))]
    write_set(tmp_path, [(crop, 0) for crop in profiles], (112, 112))
    output = cli("pack", tmp_path / "train.rec", output=tmp_path / "same", align=True, detector=detector)
    same = open_dataset(tmp_path / "same")
    assert [same.read(index) for index in range(len(same))] == profiles and "kept as they are" in output


def test_inspect_finds_damage_duplicates_and_leaks(faces, tmp_path):
    people = write_people(tmp_path / "people", list("abc"))
    shutil.copy(people / "a/0.jpg", people / "a/copy.jpg")
    cv2.imwrite(str(people / "c/copy.png"), cv2.imread(str(people / "b/1.jpg")))
    (people / "b/leak.jpg").write_bytes(read_pairs(faces / "holdout.bin").images[5])
    (people / "c/bad.jpg").write_bytes(b"")
    report = inspect(people, tmp_path, data_dir=faces)
    assert (report["images"], report["identities"], report["sizes"]) == (12, 3, {"112x112": 12})
    assert report["duplicates_within_people"]["examples"] == [[f"{people}/a/0.jpg", f"{people}/a/copy.jpg"]]
    assert report["duplicates_across_people"]["examples"] == [[f"{people}/b/1.jpg", f"{people}/c/copy.png"]]
    assert report["shared_with_validation"]["holdout"]["examples"] == [f"{people}/b/leak.jpg"]
    assert len(report["damaged"]) == 1 and "c/bad.jpg" in report["damaged"][0]


def test_inspect_describes_the_other_kinds(faces, trained, tmp_path):
    assert inspect(faces / "holdout.bin", tmp_path)["matching_pairs"] == 20
    assert inspect(f"{trained}/model,0", tmp_path)["embedding_size"] == 64
    assert inspect(trained, tmp_path)["checkpoints"]["step-00000060"]["whole"]
    assert inspect(trained / "checkpoints/step-00000060", tmp_path)["images_seen"] == 960


@given(st.booleans(), st.floats(0, 1), st.integers(0, 400), st.binary(max_size=8))
def test_a_jpeg_that_is_copied_unchanged_always_decodes(progressive, place, removed, inserted):
    whole = cv2.imencode(".jpg", draw_face(0, 0), [cv2.IMWRITE_JPEG_PROGRESSIVE, int(progressive)])[1].tobytes()
    assert is_sound_jpeg(whole, (112, 112)) and not is_sound_jpeg(whole, (112, 96))
    at = int(place * (len(whole) - 3))
    for damaged in (whole[:at], whole[:at] + inserted + whole[at + removed :]):
        try:
            sound = is_sound_jpeg(damaged, (112, 112))
        except BadImage:
            sound = False
        assert not sound or (damaged != whole[:at] and decode(damaged).shape == (112, 112, 3))
