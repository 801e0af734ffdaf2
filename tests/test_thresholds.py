"""Thresholds, groups and comparisons, through the commands."""

import json
import shutil
from itertools import combinations

import cv2
import numpy as np
import onnx
import pytest
from support import cli, train, write_people

import facemill
from facemill import FacemillError, files
from facemill.datasets.align import TEMPLATE
from facemill.datasets.images import decode, encode
from facemill.datasets.origins import people_by_path, with_origins
from facemill.datasets.pairs import read_pairs
from facemill.datasets.protocols import Pair
from facemill.datasets.synthetic import draw_face

NAMES = [f"p{number:02d}" for number in range(30)]


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("strangers") / "people", NAMES, 5, first=200)


def verify(tmp_path, **values):
    output = cli("verify", json=tmp_path / "out.json", **values)
    return output, next(iter(json.loads((tmp_path / "out.json").read_text()).values()))


def naive(model, folder, far):
    paths = sorted(folder.glob("*/*.jpg"))
    vectors = facemill.load(model).embed(paths)
    scored = [
        (vectors[a] @ vectors[b], paths[a].parent == paths[b].parent) for a, b in combinations(range(len(paths)), 2)
    ]
    impostors = sorted((cosine for cosine, same in scored if not same), reverse=True)
    threshold = impostors[int(far * len(impostors))]
    return {"far": far, "threshold_cosine": threshold, "tar": np.mean([c > threshold for c, same in scored if same])}


def test_a_dataset_is_scored_on_all_its_pairs(trained, people, tmp_path):
    output, figures = verify(tmp_path, model=trained, target=people, far=0.002, report=tmp_path)
    expected = naive(trained, people, 0.002)
    assert {key: figures["deploy"][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert figures["deploy"]["false_accepts"]["pairs"] == 150 * 145 // 2
    assert f"{people}/p" in (tmp_path / "index.html").read_text()
    thresholds = [line for line in output.splitlines() if "cosine above" in line]
    assert len(thresholds) > 3 and all("FAR=" in line or " accept" in line for line in thresholds)

    cli("pack", people, output=tmp_path / "packed")
    output, packed = verify(tmp_path, model=trained, target=tmp_path / "packed", far=0.002, report=tmp_path)
    assert packed["deploy"] == figures["deploy"] and f"{people}/p" in (tmp_path / "index.html").read_text()


def test_namesakes_are_strangers(trained, tmp_path):
    sources = [write_people(tmp_path / name, list("xyz"), 5, first=10 * n) for n, name in enumerate("ab")]
    cli("pack", *sources, output=tmp_path / "packed", same_names="apart")
    assert verify(tmp_path, model=trained, target=tmp_path / "packed")[1]["deploy"]["false_accepts"]["pairs"] == 375


def test_a_set_says_which_rate_it_supports(faces, trained, people, tmp_path):
    output, figures = verify(tmp_path, model=trained, target=people)
    assert "support a false accept rate of 3e-4, but not 1e-4" in output
    assert (figures["deploy"]["far"], figures["deploy"]["wanted_far"]) == (3e-4, 1e-4)
    output, figures = verify(tmp_path, model=trained, data_dir=faces)
    assert (figures["deploy"]["pairs"], figures["deploy"]["far"]) == ("listed", 0.2)


def test_a_holdout_knows_its_people_as_it_is_kept_and_grows(trained, people, tmp_path):
    photos, packed = shutil.copytree(people, tmp_path / "photos"), tmp_path / "packed"
    cli("pack", photos, output=packed, holdout=6)
    cli("pack", photos, output=packed, overwrite=True)
    write_people(photos, ["new1", "new2"], 5, first=300)
    cli("pack", photos, output=packed, overwrite=True, holdout=8)
    pairs = with_origins(read_pairs(packed / "holdout.bin"))
    assert len({origin.person for origin in pairs.origins}) == 8
    for image, (person, path, _) in zip(pairs.images, pairs.origins, strict=True):
        assert (photos / person / path.rpartition("/")[2]).read_bytes() == image
    assert verify(tmp_path, model=trained, data_dir=packed)[1]["deploy"]["pairs"] == "all"

    cli("pack", photos, output=tmp_path / "other", holdout=6, seed=5)
    shutil.copy(tmp_path / "other/holdout.bin", packed)
    output, figures = verify(tmp_path, model=trained, data_dir=packed)
    assert "so it is not used" in output and figures["deploy"]["pairs"] == "listed"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["lfw/ann/1.jpg", "lfw/ann/2.jpg", "lfw/bob/1.jpg"], ["ann", "ann", "bob"]),
        (["cfp/001/frontal/1.jpg", "cfp/001/frontal/2.jpg", "cfp/002/profile/1.jpg"], ["001", "001", "002"]),
        (["calfw/Ann_Lee_0001.jpg", "calfw/Ann_Lee_0002.jpg", "calfw/Bob_0001.jpg"], ["Ann_Lee", "Ann_Lee", "Bob"]),
        (["a/1.jpg", "a/2.jpg", "a/3.jpg"], []),
    ],
)
def test_people_are_told_from_the_paths_of_a_pair_list(paths, expected):
    assert list(people_by_path([Pair(*paths[:2], True), Pair(paths[0], paths[2], False)]).values()) == expected


def test_groups_share_one_threshold(trained, people, tmp_path):
    rows = [(name, "first" if number < 10 else "<b>rest") for number, name in enumerate(NAMES[:-1])]
    files.write_table(tmp_path / "groups.tsv", rows)
    options = {"model": trained, "target": people, "far": 0.01, "groups": tmp_path / "groups.tsv"}
    output, figures = verify(tmp_path, report=tmp_path, **options)
    first, threshold = figures["deploy"]["groups"]["first"], figures["deploy"]["threshold_cosine"]
    vectors = facemill.load(trained).embed(sorted(people.glob("p0*/*.jpg")))
    strangers = np.arange(50)[:, None] // 5 < np.arange(50) // 5
    assert first["false_accepts"]["count"] == ((vectors @ vectors.T)[strangers] > threshold + 1e-6).sum()
    assert (first["false_accepts"]["pairs"], first["false_rejects"]["pairs"]) == (1125, 100)
    assert "in no group: p29" in output
    assert "<b>rest" in output and "&lt;b&gt;rest" in (tmp_path / "index.html").read_text()

    saved = "".join(f'"{name.upper()}";{group}\r\n\r\n' for name, group in [("person", "group"), *rows])
    (tmp_path / "groups.tsv").write_text(f"\ufeffOur staff\r\n{saved}")
    assert verify(tmp_path, **options)[1]["deploy"] == figures["deploy"]
    for text, said in (("p01,a\np01,b", "line 2: p01 is in a already"), ("ann,a", "They are called p00")):
        (tmp_path / "groups.tsv").write_text(text)
        with pytest.raises(FacemillError, match=said):
            verify(tmp_path, **options)


def test_runs_are_compared_in_words_and_by_their_settings(faces, trained, people, tmp_path):
    train(faces, tmp_path / "short", "mxnet", max_update=12, batch_size=16, backbone_lr=0.001, log_every=20)
    cli("export", model=trained, output=tmp_path / "same.onnx")
    others = ["--model", tmp_path / "short", "--model", tmp_path / "same.onnx"]
    output = cli(
        "verify", "--model", trained, *others, target=people, far=0.01, json=tmp_path / "o.json", report=tmp_path
    )
    _, short, same = json.loads((tmp_path / "o.json").read_text())["people"]["models"].values()
    assert [each["against_first"]["verdict"] for each in (short, same)] == ["worse", "undecided"]
    differing = [line.split()[0] for line in output.partition("The runs differ in")[2].splitlines()[1:-1]]
    assert {"backbone_lr", "max_update", "step"} <= set(differing) and not {"batch_size", "dataset"} & set(differing)
    page = (tmp_path / "index.html").read_text()
    assert "is worse than" in page and all(
        f"{each['deploy']['threshold_cosine']:.4f}" in page for each in (short, same)
    )


def test_scoring_a_model_on_its_own_people_is_said(people, tmp_path):
    train(people, tmp_path / "run", "mxnet", max_update=20, log_every=20)
    assert "was trained on 30 of the people" in cli("verify", model=tmp_path / "run", target=people)
    assert "was trained on 30" in cli(
        "export", model=tmp_path / "run", output=tmp_path / "m.onnx", threshold_from=people
    )


@pytest.mark.parametrize("quantise", [None, "int8"])
def test_an_export_carries_the_threshold_of_its_own_file(faces, trained, people, tmp_path, quantise):
    path, options = tmp_path / "m.onnx", {"quantise": quantise, "calibrate": faces, "max_loss": 1} if quantise else {}
    cli("export", model=trained, output=path, threshold_from=people, far=0.002, **options)
    threshold, expected = facemill.load(path).threshold, naive(path, people, 0.002)
    assert (threshold.far, threshold.cosine, threshold.tar) == pytest.approx(list(expected.values()), abs=1e-5)
    assert threshold.measured_on == "people" and facemill.load(path, bgr=True).threshold is None
    cli("export", model=path, output=tmp_path / "again.onnx")
    assert facemill.load(tmp_path / "again.onnx").threshold is facemill.load(trained).threshold is None


def test_a_rate_that_was_asked_for_is_not_replaced(trained, people, tmp_path):
    with pytest.raises(FacemillError, match="support a false accept rate of 3e-4, but not 1e-5"):
        cli("export", model=trained, output=tmp_path / "m.onnx", threshold_from=people, far=1e-5)
    assert "but not 1e-4" in cli("export", model=trained, output=tmp_path / "m.onnx", threshold_from=people)
    assert facemill.load(tmp_path / "m.onnx").threshold.far == 3e-4
    proto = onnx.load(tmp_path / "m.onnx")
    next(entry for entry in proto.metadata_props if entry.key == "threshold").value = "0.5"
    onnx.save(proto, tmp_path / "m.onnx")
    assert facemill.load(tmp_path / "m.onnx").threshold is None


def test_rfw_as_it_is_distributed(trained, tmp_path):
    for number, group in enumerate(("African", "Indian")):
        ids, marks = [f"m.{person:03d}" for person in range(9 * number, 9 * number + 10)], ""  # m.009 is in both
        for name, image in ((name, image) for name in ids for image in (1, 2)):
            (tmp_path / f"test/data/{group}/{name}").mkdir(parents=True, exist_ok=True)
            photo = cv2.copyMakeBorder(draw_face(int(name[2:]), image + 2 * number), 40, 9, 70, 9, cv2.BORDER_REFLECT)
            (tmp_path / f"test/data/{group}/{name}/{name}_{image:04d}.jpg").write_bytes(encode(photo))
            points = "\t".join(map(str, (TEMPLATE + np.array([70, 40])).ravel()))
            marks += f"/{group}/{name}/{name}_{image:04d}.jpg\t0\t{points}\n"
        (folder := tmp_path / f"test/txts/{group}").mkdir(parents=True)
        (folder / f"{group}_lmk.txt").write_text(marks)
        lines = (f"{name}\t1\t2\n{name}\t1\t{ids[place - 1]}\t2\n" for place, name in enumerate(ids))
        (folder / f"{group}_pairs.txt").write_text("".join(lines))
    cli("pairs", tmp_path / "test", output=tmp_path / "rfw.bin")
    assert np.abs(decode(read_pairs(tmp_path / "rfw.bin").images[0]) - draw_face(0, 1).astype(int)).mean() < 4
    output, figures = verify(tmp_path, model=trained, target=tmp_path / "rfw.bin")
    assert figures["deploy"]["false_rejects"]["pairs"] == 18 + 6
    assert [each["false_accepts"]["pairs"] for each in figures["deploy"]["groups"].values()] == [180, 180]
    assert figures["group_accuracy"]["mean"] > 0.7 and "Accuracy-Flip of Indian" in output


def test_tinyface_as_it_is_distributed_with_candidates(trained, tmp_path):
    layout = {
        "Probe": [(1, 0), (2, 0)],
        "Gallery_Match": [(1, 1), (1, 0), (2, 0), (3, 1)],
        "Gallery_Distractor": [(9, 0)],
    }
    for folder, images in layout.items():
        (tmp_path / folder).mkdir()
        for person, image in images:
            (tmp_path / f"{folder}/{person}_{image}.jpg").write_bytes(encode(draw_face(person, image)[::4, ::4]))
    shutil.copy(tmp_path / "Probe/2_0.jpg", tmp_path / "Gallery_Distractor/twin.jpg")
    folders = dict(zip(("probes", "gallery", "distractors"), (tmp_path / name for name in layout), strict=True))
    output = cli("identify", model=trained, resize=True, flip=True, candidates=tmp_path / "c.tsv", **folders)
    assert "3 people and 2 distractors" in output and "Rank-1: 0.50000" in output and "Rank-5: 1.00000" in output
    _, *rows = files.read_table(tmp_path / "c.tsv")
    assert len(rows) == 12 and rows[0][1:] == ["1", "1", "1", f"{tmp_path}/Gallery_Match/1_0.jpg", "1.0", "1"]
    assert rows[6][2] == "2"
