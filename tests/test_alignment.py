"""Finding faces in real photos, and fetching the detector. They need FACEMILL_TEST_DATA."""

import hashlib
import http.server
import json
import os
import shutil
import sys
import threading

import cv2
import numpy as np
import pytest
from sklearn.datasets import load_sample_image
from support import cli, run

import facemill
from facemill.datasets import yunet
from facemill.datasets.align import Cropper
from facemill.datasets.images import decode, encode
from facemill.datasets.pairs import read_pairs

FACE_HEIGHT = 124  # in LFW's photos, about


@pytest.fixture(scope="module")
def detector(data):
    return data / "models/face_detection_yunet_2026may.onnx"


@pytest.fixture(scope="module")
def cropper(detector):
    return Cropper(align=True, detector=detector)


@pytest.fixture(scope="module")
def model(published):
    return facemill.load(published)


@pytest.fixture(scope="module")
def photos(data):
    return [decode(path.read_bytes()) for path in sorted((data / "lfw-raw/images").glob("*/*.jpg"))[::50]]


def head(photo, face_height):
    """Without the bystanders that many of LFW's photos have."""
    scale = face_height / FACE_HEIGHT
    return cv2.resize(photo[40:210, 55:195], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def scene(width, height, *placed):
    """A landscape with pictures in it, each at shares (x, y) of the room that it has."""
    frame = cv2.resize(load_sample_image("china.jpg"), (width, height))
    for picture, (x, y) in placed:
        left, top = round(x * (width - picture.shape[1])), round(y * (height - picture.shape[0]))
        frame[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return frame


def test_small_faces_in_frames(data, model, detector):
    for frame in (data / "inputs/photos-small-faces").glob("*-in-frame.jpg"):
        plain = frame.with_name(frame.name.replace("in-frame", "plain"))
        assert model.compare(frame, plain, align=True, detector=detector) > 0.85


@pytest.mark.parametrize(
    ("width", "height", "face_height", "place", "turn"),
    [
        (6000, 4000, 40, (1, 1), 0),
        (3000, 2000, 40, (0.5, 0.5), 0),  # where tiles meet
        (1920, 1080, 40, (0, 0), 0),
        (1920, 1080, 40, (0.3, 0.8), 1),
        (1920, 1080, 60, (0.9, 0.2), 2),
        (1920, 1080, 124, (0.7, 0.4), 0),
        (4000, 300, 50, (0.1, 0.5), 3),
    ],
)
def test_a_face_anywhere_aligns_as_it_does_alone(photos, model, cropper, width, height, face_height, place, turn):
    face = head(photos[(width + face_height + turn) % len(photos)], face_height)
    crop = cropper.crop(np.rot90(scene(width, height, (face, place)), turn))
    alone = cropper(cv2.copyMakeBorder(face, 20, 20, 20, 20, cv2.BORDER_REPLICATE))
    assert model.compare(crop.pixels, alone) > 0.9
    assert (crop.turned, crop.contested) == (-90 * turn % 360, False)


def test_photos_on_their_side_or_head_are_turned(data, model, detector):
    for photo in (data / "inputs/photos-turned").glob("*.jpg"):
        assert model.compare(photo, photo.with_name(f"{photo.name[0]}-0.jpg"), align=True, detector=detector) > 0.85


def test_upright_profiles_are_left_upright(data, cropper):
    paths = sorted((data / "cfp/Data/Images").glob("*/profile/*.jpg"))[1::20]
    assert sum(cropper.crop(decode(path.read_bytes())).turned > 0 for path in paths) <= len(paths) // 100


def test_a_portrait_costs_about_one_thumbnail(photos, cropper, monkeypatch):
    seen, detect = [], yunet.YuNet.detect

    def counted(network, image, role):
        seen.append(image.shape[0] * image.shape[1])
        return detect(network, image, role)

    monkeypatch.setattr(yunet.YuNet, "detect", counted)
    for photo in photos:
        assert not cropper.crop(cv2.resize(photo[:, 31:219], (900, 1200))).turned
    assert len(seen) <= 3.5 * len(photos) and sum(seen) <= 240 * 320 * len(photos)


def test_a_picture_with_no_face_keeps_its_pairs_in_the_protocol(photos, detector, tmp_path):
    pictures = {"a": photos[0], "b": np.rot90(photos[1]), "wall": np.full((200, 200, 3), 90, np.uint8)}
    for name, picture in pictures.items():
        (tmp_path / f"{name}.jpg").write_bytes(encode(picture))
    (tmp_path / "pairs.txt").write_text("a.jpg wall.jpg 1\na.jpg b.jpg 0\n")
    output = cli("pairs", tmp_path / "pairs.txt", output=tmp_path / "set.bin", align=True, detector=detector)
    assert "wall.jpg is only scaled" in output and "b.jpg: turned 270 degrees" in output
    assert read_pairs(tmp_path / "set.bin").same.tolist() == [True, False]


def test_turned_and_contested_photos_are_listed(photos, published, model, detector, tmp_path, caplog):
    first, second = (head(photo, 124) for photo in photos[:2])
    pictures = {
        "alone": scene(800, 600, (first, (0.5, 0.5))),
        "bystander": scene(800, 600, (first, (0.5, 0.5)), (head(photos[1], 50), (0.9, 0.3))),
        "couple": scene(800, 600, (first, (0.35, 0.5)), (second, (0.65, 0.5))),
        "sideways": np.rot90(scene(800, 600, (first, (0.5, 0.5)))),
    }
    (person := tmp_path / "people/a").mkdir(parents=True)
    for name, picture in pictures.items():
        (person / f"{name}.jpg").write_bytes(encode(picture))
    options = {"model": published, "align": True, "detector": detector}

    output = cli("embed", person, output=tmp_path / "e.npz", **options)
    saved = np.load(tmp_path / "e.npz")
    assert saved["contested"].tolist() == [False, False, True, False] and saved["turned"].tolist() == [0, 0, 0, 270]
    assert (saved["embeddings"][[1, 3]] @ saved["embeddings"][0] > 0.9).all()
    assert "couple.jpg: another face was nearly as dominant" in output and "sideways.jpg: turned 270" in output

    output = cli("identify", gallery=person.parent, probes=person.parent, json=tmp_path / "out.json", **options)
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (figures["contested"], figures["turned"]) == ([f"{person}/couple.jpg"], {f"{person}/sideways.jpg": 270})
    assert output.count("couple.jpg: another face") == 1

    model.embed(person / "couple.jpg", align=True, detector=detector)
    assert "couple.jpg: another face was nearly as dominant" in caplog.text


class Hub(http.server.BaseHTTPRequestHandler):
    """A stand-in for the hub, which has one file."""

    def do_HEAD(self):
        content = self.server.content
        found = content and self.path == f"/{yunet.REPOSITORY}/resolve/{yunet.REVISION}/{yunet.FILE_NAME}"
        self.send_response(200 if found else 404)
        self.send_header("Content-Length", str(len(content) if found else 0))
        if found:
            self.send_header("X-Repo-Commit", yunet.REVISION)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        return found

    def do_GET(self):
        if self.do_HEAD():
            self.server.downloads += 1
            self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(detector):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.content, server.downloads = detector.read_bytes(), 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def pack_with_download(hub, data, detector, tmp_path, succeed=True):
    """The test data has a later YuNet than the published default, so its checksum is put in that one's place."""
    (tmp_path / "people/a").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(data / "inputs/photos-turned/0-0.jpg", tmp_path / "people/a/0.jpg")
    script = (
        "from facemill.commands.main import main; from facemill.datasets import yunet; "
        f"yunet.SHA256 = {hashlib.sha256(detector.read_bytes()).hexdigest()!r}; main()"
    )
    kept = {name: value for name, value in os.environ.items() if "HF_" not in name and "PROXY" not in name.upper()}
    environment = kept | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
    line = ["pack", tmp_path / "people", "-o", tmp_path / "out", "--align", "--overwrite"]
    return run([sys.executable, "-c", script, *line], succeed, env=environment)


def test_the_detector_is_fetched_once_and_again_if_damaged(hub, data, detector, tmp_path):
    for _ in range(2):
        assert "1 image" in pack_with_download(hub, data, detector, tmp_path)
    assert hub.downloads == 1
    (cached,) = (tmp_path / "cache").rglob(yunet.FILE_NAME)
    cached.resolve().chmod(0o644)
    os.truncate(cached, 1000)
    assert "1 image" in pack_with_download(hub, data, detector, tmp_path) and hub.downloads == 2


@pytest.mark.parametrize("fault", ["altered", "absent"])
def test_a_detector_that_is_not_the_published_one_is_not_used(hub, data, detector, tmp_path, fault):
    hub.content = hub.content.replace(b"pytorch", b"altered") if fault == "altered" else b""
    output = pack_with_download(hub, data, detector, tmp_path, succeed=False)
    assert ("has the SHA-256 checksum" if fault == "altered" else "cannot fetch the face detector") in output
    assert "--detector FILE" in output and "Traceback" not in output and not (tmp_path / "out").exists()
