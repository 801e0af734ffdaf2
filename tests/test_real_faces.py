"""Known results on real faces and on files that other programs wrote. They need FACEMILL_TEST_DATA."""

import json
import sys
from collections import defaultdict

import cv2
import numpy as np
import pytest
from support import ROOT, SLOW_TOO, arrays, cli, flags, mpirun, run, train

import facemill
from facemill import FacemillError
from facemill.datasets.align import TEMPLATE
from facemill.datasets.detection import Detector
from facemill.datasets.images import decode
from facemill.datasets.origins import with_origins
from facemill.datasets.pairs import read_pairs
from facemill.datasets.sources import open_dataset
from facemill.evaluation.crops import crop_warnings
from facemill.evaluation.pairings import people_of

LAYOUTS = [
    "with-header",
    "array-labels",
    "headerless-keys-from-1",
    "array-label-at-key-0",
    "label-gaps",
    "split-records",
]


def figures(command, tmp_path, *arguments, **values):
    output = cli(command, *arguments, json=tmp_path / "out.json", **values)
    return output, json.loads((tmp_path / "out.json").read_text())


@pytest.fixture(scope="session")
def detector(data):
    return data / "models/face_detection_yunet_2026may.onnx"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_recordio_layout(data, tmp_path, layout):
    folder = data / f"inputs/rec-{layout}"
    _, report = figures("inspect", tmp_path, folder)
    assert (report["images"], report["identities"], report["damaged"]) == (24, 6, [])
    assert open_dataset(folder).labels.tolist() == np.repeat(range(6), 4).tolist()
    output = train(folder, tmp_path / "run", "mxnet", epochs=1)
    assert (
        "24 images of 6 classes" in output
        and "left out" not in output
        and len(arrays(tmp_path / "run")["centres"]) == 6
    )


def test_damaged_recordio(data, tmp_path, engine):
    bad, cut = data / "inputs/rec-two-bad-images", data / "inputs/rec-truncated"
    for output in (cli("inspect", bad), train(bad, tmp_path / "run", engine, 2, epochs=2)):
        assert output.count("key 3: ") == output.count("key 10: ") == 1
    for command in (lambda: cli("inspect", cut), lambda: train(cut, tmp_path / "other", engine)):
        with pytest.raises(FacemillError, match=r"rec-truncated/train\.rec is truncated.*key \d+ is cut off"):
            command()


def test_pair_sets_of_other_programs(data, published, tmp_path, engine):
    options = {"model": published, "data_dir": data / "inputs", "engine": engine}
    output, found = figures("verify", tmp_path, target="pairs-plain,pairs-python2,pairs-arrays,pairs-sorted", **options)
    assert output.count("Accuracy-Flip: 0.95000+-0.15000") == len(found) == 4 and "unaligned" not in output
    with pytest.raises(FacemillError, match="no non-matching pair"):
        cli("verify", target="pairs-all-same", **options)


def test_the_published_model_on_lfw(data, published, tmp_path):
    """Scoring needs FACEMILL_TEST_ALL: on both engines and ONNX it takes a quarter of an hour on two cores."""
    right = {
        "lfw": (0.99333, 0.99450, 11.128),
        "cfp_ff": (0.99429, 0.99543, 11.322),
        "cfp_fp": (0.85443, 0.85757, 9.142),
    }
    cli("pairs", data / "lfw/pairs.txt", images=data / "lfw/images", output=tmp_path / "lfw.bin")
    for name, images in (("cfp_ff", "cfp"), ("cfp_fp", "cfp/Data/Images")):
        cli("pairs", data / "cfp/Protocol", images=data / images, output=tmp_path / f"{name}.bin")
    for name in right:
        pairs = read_pairs(tmp_path / f"{name}.bin")
        assert (pairs.same.reshape(10, 2, -1).mean(2) == [1, 0]).all() and not crop_warnings(pairs)
        assert len(set(people_of(with_origins(pairs)))) == (4281 if name == "lfw" else 500)
    if not SLOW_TOO:
        return
    cli("export", model=published, output=tmp_path / "m.onnx")
    for model, engine in [(published, "mxnet"), (published, "torch"), (tmp_path / "m.onnx", None)]:
        _, found = figures("verify", tmp_path, model=model, engine=engine, data_dir=tmp_path)
        for name, each in found.items():
            assert (each["accuracy"], each["accuracy_flip"]) == pytest.approx(right[name][:2], abs=0.001)
            assert each["xnorm"] == pytest.approx(right[name][2], abs=0.01)


def test_the_published_model_is_the_same_everywhere(data, published, tmp_path):
    cli("export", model=published, output=tmp_path / "m.onnx")
    images = sorted((data / "cfp/Data/Images/001").glob("*/*.jpg"))
    expected = facemill.load(published, engine="mxnet").embed(images)
    for model in (facemill.load(published, engine="torch"), facemill.load(tmp_path / "m.onnx")):
        np.testing.assert_allclose(model.embed(images), expected, atol=1e-4)


def test_raw_photos(data, published, detector, tmp_path):
    line = ["pairs", data / "lfw-raw/pairs.txt", "--images", data / "lfw-raw/images"]
    assert "--align" in cli(*line, output=tmp_path / "raw.bin")
    assert "look unaligned" in crop_warnings(read_pairs(tmp_path / "raw.bin"))[0]
    cli(*line, output=tmp_path / "aligned.bin", align=True, detector=detector)
    output, found = figures("verify", tmp_path, model=published, data_dir=tmp_path, target="aligned", engine="torch")
    assert found["aligned"]["pairs"] == 600 and found["aligned"]["accuracy_flip"] >= 0.992 and "unaligned" not in output


def test_the_dominant_face_is_found_at_any_size(data, published, detector, tmp_path):
    photos = sorted((data / "lfw-raw/images").glob("*/*.jpg"))
    photo, other = (cv2.imread(str(path)) for path in (photos[0], photos[-1]))
    crowd = np.zeros((500, 700, 3), np.uint8)
    crowd[100:350, 250:500], crowd[:150, :150] = photo, cv2.resize(other, (150, 150))
    far = cv2.copyMakeBorder(photo, 700, 700, 900, 900, cv2.BORDER_CONSTANT)
    (tmp_path / "people/a").mkdir(parents=True)
    variants = [
        photo,
        cv2.resize(photo, (3000, 3000)),
        crowd,
        far,
        photo[70:185, 75:175],
        np.zeros((40, 300, 3), np.uint8),
    ]
    for number, image in enumerate(variants):
        cv2.imwrite(str(tmp_path / f"people/a/{number}.jpg"), image)
    assert "5.jpg: no face was found" in cli(
        "pack", tmp_path / "people", output=tmp_path / "out", align=True, detector=detector
    )
    packed, model = open_dataset(tmp_path / "out"), facemill.load(published)
    embeddings = model.embed([packed.read(index) for index in range(5)])
    assert (embeddings @ model.embed(photos[0], align=True, detector=detector) > 0.8).all()


def test_ijb_matches_a_naive_implementation(data, published, detector, tmp_path):
    people = [each for each in sorted((data / "lfw-raw/images").iterdir()) if len(list(each.iterdir())) >= 2][:6]
    (tmp_path / "meta").mkdir()
    (tmp_path / "loose_crop").mkdir()
    random, model, find = np.random.default_rng(0), facemill.load(published), Detector(detector)
    faces, members, pooled = [], [], defaultdict(lambda: defaultdict(list))
    for person, folder in enumerate(people):
        for path, (half, media) in zip(sorted(folder.iterdir()) * 2, [(0, 1), (1, 1), (0, 2), (0, 1)], strict=False):
            name, template, score = f"{len(faces) + 1}.jpg", 100 * person + 7 * half, round(random.uniform(0.3, 1), 3)
            loose = cv2.imread(str(path))
            if person % 2:  # a large, grainy face: smoothing it before the warp would change the scores
                loose = cv2.resize(loose, (1000, 1000))
                loose = (loose + random.normal(0, 25, loose.shape)).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(tmp_path / "loose_crop" / name), loose)
            image = decode((tmp_path / "loose_crop" / name).read_bytes())
            points = find.find(image).face.landmarks.round(3)
            faces.append(f"{name} {' '.join(map(str, points.ravel()))} {score}")
            members.append(f"{name} {template} {media}")
            system = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
            a, b, x, y = np.linalg.lstsq(system, TEMPLATE.ravel(), rcond=None)[0]
            crop = cv2.warpAffine(image, np.array([[a, -b, x], [b, a, y]]), (112, 112))
            pooled[template][media].append(model.embedder(np.stack([crop, crop[:, ::-1]])).sum(0) * score)
    sums = {template: sum(np.mean(each, 0) for each in media.values()) for template, media in pooled.items()}
    pairs = [(a, b) for a in sums for b in sums if a > b]
    expected = [sums[a] @ sums[b] / np.linalg.norm(sums[a]) / np.linalg.norm(sums[b]) for a, b in pairs]
    labelled = [f"{a} {b} {int(a // 100 == b // 100)}" for a, b in pairs]
    for name, lines in (("name_5pts_score", faces), ("face_tid_mid", members), ("template_pair_label", labelled)):
        (tmp_path / f"meta/ijbc_{name}.txt").write_text("\n".join(lines))
    options = flags(
        model_prefix=published[:-2], model_epoch=0, image_path=tmp_path, result_dir=tmp_path, job="j", emb_size=128
    )
    output = run([*mpirun(2), sys.executable, ROOT / "evaluation/ijb.py", *options])
    np.testing.assert_allclose(np.load(tmp_path / "j/ijbc.npy"), expected, atol=2e-3)
    assert "1e-1  1.00000" in output


def test_a_box_in_a_list_chooses_the_face(data, published, detector, tmp_path):
    photos = sorted((data / "lfw-raw/images").glob("*/*.jpg"))
    large, small = cv2.resize(cv2.imread(str(photos[0])), (500, 500)), cv2.imread(str(photos[-1]))
    large[:250, :150] = small[:, 50:200]
    cv2.imwrite(str(tmp_path / "both.jpg"), large)
    (tmp_path / "a.lst").write_text("0\tboth.jpg\t0\t25\t65\t125\t185\n")
    cli("pack", tmp_path / "a.lst", output=tmp_path / "out", align=True, detector=detector)
    model = facemill.load(published)
    assert (
        model.embed(open_dataset(tmp_path / "out").read(0)) @ model.embed(photos[-1], align=True, detector=detector)
        > 0.8
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("inputs/y1-int8.onnx", {}),
        ("models/w600k_mbf_int8.onnx", {}),
        (
            "models/foamliu_mobilefacenet.onnx",
            {"input_mean": "123.675,116.28,103.53", "input_std": "58.395,57.12,57.375"},
        ),
    ],
)
def test_onnx_files_of_other_programs(data, tmp_path, name, options):
    _, found = figures("verify", tmp_path, model=data / name, data_dir=data / "inputs", target="pairs-plain", **options)
    assert found["pairs-plain"]["accuracy_flip"] >= 0.9
