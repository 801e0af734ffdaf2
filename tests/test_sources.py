"""Folders, lists and images as people have them."""

import io
import struct
import sys
import unicodedata
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from support import run, write_people

from facemill import FacemillError
from facemill.datasets.images import BadImage, decode, encode, is_portable
from facemill.datasets.sources import open_dataset
from facemill.datasets.synthetic import draw_face

ROWS = [("Zoë Li/0.jpg", 40), ("bob/1.jpg", 7), ("Zoë Li/1.jpg", 40), ("bob/0.jpg", 7)]


def lines(template, end="\n"):
    return "".join(template.format(index=i, path=path, label=label) + end for i, (path, label) in enumerate(ROWS))


CLEAN = lines("1\t{path}\t{label}")
LISTS = {
    "insightface": CLEAN,
    "landmarks": lines("0\t{path}\t{label}\t1\t2\t3\t4" + "\t5.5" * 10),
    "im2rec": lines("{index}\t{label}.000000\t{path}"),
    "path and label": lines("{path} {label}"),
    "magface": lines("{path} 0 {label} 0"),
    "spaces": lines("1  {path}  {label}"),
    "commas and quotes": lines('"1","{path}","{label}",,'),
    "semicolons and decimal commas": lines("{index};{label},0;{path}"),
    "bom and crlf": "\ufeff" + lines("1\t{path}\t{label}", "\r\n"),
    "old mac": lines("1\t{path}\t{label}", "\r"),
    "blank rows": lines("1\t{path}\t{label}", "\n\n\t\t\n"),
    "title": "Our faces, March 2026\n\naligned\tpath\tlabel\n" + CLEAN + "# the end",
    "windows paths": CLEAN.replace("/", "\\"),
    "a windows drive": lines("1\tC:\\Users\\me\\faces\\{path}\t{label}"),
    "another case": CLEAN.upper(),
    "macos accents": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("form", LISTS)
def test_every_form_of_a_list_is_the_same_dataset(tmp_path, form):
    write_people(tmp_path, ["Zoë Li", "bob"], 2)
    (tmp_path / "a.lst").write_bytes(LISTS[form].encode())
    dataset = open_dataset(tmp_path / "a.lst")
    assert dataset.labels.tolist() == [1, 0, 1, 0] and dataset.classes.tolist() == [7, 40]
    assert [dataset.read(index) for index in range(4)] == [(tmp_path / path).read_bytes() for path, _ in ROWS]


def test_huge_labels_stay_apart(tmp_path):
    (tmp_path / "a.lst").write_text("".join(f"1\tx.jpg\t{n}\n" for n in (10**30 + 1, 2**53, 10**30, 2**53 + 1)))
    assert open_dataset(tmp_path / "a.lst").labels.tolist() == [3, 0, 2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1\ta.jpg\t0\n\n1\tb.jpg\n", "line 3: expected"),
        (b"1\ta.jpg\t-1\n", "line 1: the label must be a whole number"),
        (b"1\ta.jpg\t0.5\n", "line 1: the label must be a whole number"),
        (b"1\ta.jpg\t1.23E+11\n", "lost its last digits"),
        (b"1\ta.jpg\t2,000\n", "may be 2 or 2000"),
        (b"0\t1 200\ta.jpg\n", "label in plain digits"),
        (b"label,path,camera\n7,a.jpg,0\n", "title has the label in column 1"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (b"a.jpg " + b"9" * 5000 + b".0", "line 1: the label must be a whole number of at most 100 digits"),
        (b"path,x,y,w,h,id\na.jpg,1,2,30,40,7\n", "title has x in column 2"),
        (b"a.jpg 3 7 0\n", "line 1: expected"),
        (b"a.jpg 3 1e99 0 9 9\n", "line 1: its box or landmarks are not in pixels"),
        (b'"' + b"a," * 100_000, "line 1: it is over the limit"),
        (b"", "holds no images"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_list_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "a.lst").write_bytes(content)
    with pytest.raises(FacemillError, match=rf"a\.lst.*{message}"):
        open_dataset(tmp_path / "a.lst")


def test_a_folder_with_clutter(tmp_path):
    write_people(tmp_path, ["ann", "José María", ".hidden", "__MACOSX"], 2)
    (tmp_path / "empty").mkdir()
    (tmp_path / "ann/0.jpg").rename(tmp_path / "ann/A B.JPEG")
    (tmp_path / "ann/loop").symlink_to(tmp_path)
    for name in ("ann/Thumbs.db", "ann/._1.jpg", ".DS_Store", "ann/clip.mov", "stray.jpg"):
        (tmp_path / name).write_bytes(b"x")
    dataset = open_dataset(tmp_path)
    assert dataset.classes.tolist() == ["José María", "ann"] and dataset.labels.tolist() == [0, 0, 1, 1]
    assert sorted(dataset.left_out) == [str(tmp_path / "ann/clip.mov"), str(tmp_path / "stray.jpg")]


def test_albums_belong_to_their_person(tmp_path):
    write_people(tmp_path, ["ann/front", "ann/side", "bob/front", "bob/side", "cy/trip"], 1)
    assert open_dataset(tmp_path).labels.tolist() == [0, 0, 1, 1, 2]


def test_groups_of_people_are_never_taken_for_one_person(tmp_path):
    write_people(tmp_path, ["staff/ann", "staff/bob", "guests/cy", "guests/di"], 2)
    for group in ("staff", "guests"):
        (tmp_path / group / "folder.jpg").touch()
    with pytest.raises(FacemillError, match="--person-depth"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, 2).classes.tolist() == ["guests/cy", "guests/di", "staff/ann", "staff/bob"]


@pytest.mark.parametrize("parts", [("train", "val"), ("Training", "Test_set"), ("session1", "session2"), ("train",)])
@pytest.mark.parametrize("people", [2, 4])
def test_the_parts_of_a_dataset_are_never_its_people(tmp_path, parts, people):
    write_people(tmp_path, [f"{part}/p{person}" for part in parts for person in range(people)], 1)
    with pytest.raises(FacemillError, match="laid out in parts"):
        open_dataset(tmp_path)
    if len(parts) > 1:
        with pytest.raises(FacemillError, match=r"has both \w+/p0 and \w+/p0"):
            open_dataset(tmp_path, 2)
    assert len(open_dataset(tmp_path / parts[0]).classes) == people


def test_people_may_be_called_val_and_dev(tmp_path):
    write_people(tmp_path, ["Dev/front", "Dev/side", "Val/front", "Val/side"], 1)
    assert open_dataset(tmp_path, 1).classes.tolist() == ["Dev", "Val"]


def test_a_run_begun_before_tiffs_were_read_gets_the_folder_that_it_had(tmp_path):
    write_people(tmp_path, ["ann", "bob"], 2)
    stored = open_dataset(tmp_path).fingerprint
    assert stored == "98ad2caedf39c7b1"  # as version 0.1 has it
    Image.fromarray(draw_face(0, 5)).save(tmp_path / "ann/scan.tif")
    now = open_dataset(tmp_path)
    assert len(now) == 5 and open_dataset(tmp_path, begun_on=stored).fingerprint == stored
    assert len(open_dataset(tmp_path, begun_on=now.fingerprint)) == 5


@pytest.mark.parametrize(
    ("title", "numbers"),
    [
        ("", "10,20,50,80"),
        ("path,label,x1,y1,x2,y2", "10,20,50,80"),
        ("path,label,x0,y0,x1,y1", "10,20,50,80"),
        ("path,label,X,Y,W,H", "10,20,40,60"),
        ("Faces\n# path label x y w h", "10,20,40,60"),
        ("image_id,label,x_1,y_1,width,height", "10,20,40,60"),
        ("path,label,BBox Left,BBox Top,BBox Width,BBox Height", "10,20,40,60"),
        ("path,label,top,right,bottom,left", "20,50,80,10"),
        ("path,label,x_center,y_center,w,h", "30,50,40,60"),
    ],
)
def test_a_title_says_what_the_numbers_of_a_box_are(tmp_path, title, numbers):
    (tmp_path / "a.csv").write_text(f"{title}\na.jpg,0\nb.jpg,1,{numbers}\n")
    assert open_dataset(tmp_path / "a.csv").marks(1).tolist() == [10, 20, 50, 80]


def saved(image, kind, **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return data.getvalue()


FACE = cv2.GaussianBlur(draw_face(1, 1), (5, 5), 0)[:, 10:]
GREY = np.array(Image.fromarray(FACE).convert("L"))


@pytest.mark.parametrize(
    ("mode", "kind", "portable"),
    [("RGB", "JPEG", True), ("L", "JPEG", True), ("CMYK", "JPEG", False), ("RGB", "PNG", True), ("RGBA", "PNG", False),
     ("LA", "PNG", False), ("RGB", "WEBP", False), ("RGB", "BMP", False), ("L", "PPM", False), ("P", "PNG", False)],
)  # fmt: skip
def test_formats_and_colour_modes(mode, kind, portable):
    data = saved(Image.fromarray(FACE).convert(mode, palette=Image.Palette.ADAPTIVE), kind, quality=95)
    expected = GREY[..., None].repeat(3, 2) if mode[0] == "L" else FACE
    assert np.abs(decode(data).astype(int) - expected).mean() < 4
    assert is_portable(data) == portable


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize(("kind", "ending"), [("TIFF", "tif"), ("AVIF", "avif"), ("HEIF", "HEIC")])
def test_photos_from_scanners_and_phones(tmp_path, kind, ending, orientation, turns):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = orientation
    (tmp_path / "ann").mkdir()
    options = {"compression": "tiff_lzw"} if kind == "TIFF" else {"quality": 95}
    Image.fromarray(np.rot90(FACE, turns)).save(tmp_path / f"ann/a.{ending}", kind, exif=exif.tobytes(), **options)
    data = open_dataset(tmp_path).read(0)
    assert np.abs(decode(data).astype(int) - FACE).mean() < 3 and not is_portable(data)
    with pytest.raises(BadImage):
        decode(data[: len(data) // 2])


def test_the_heic_codec_is_loaded_only_for_a_heic_photo(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(FACE)).save(tmp_path / "a.heic")
    Image.fromarray(FACE).save(tmp_path / "a.png")
    script = """
import sys
from facemill.datasets.images import decode, read_file
for path in sys.argv[1:]:
    print(decode(read_file(path)).shape[1], "pillow_heif" in sys.modules)
"""
    output = run([sys.executable, "-c", script, tmp_path / "a.png", tmp_path / "a.heic"])
    assert output.split() == ["102", "False", "102", "True"]


def test_a_tiff_of_floats_is_not_clipped_to_black():
    with pytest.raises(BadImage, match="32 bits"):
        decode(saved(Image.fromarray(GREY / np.float32(255)), "TIFF"))


@pytest.mark.parametrize(
    ("pixels", "extension"), [(GREY, ".tif"), (FACE, ".tif"), (GREY, ".png"), (GREY, ".pgm"), (FACE, ".png")]
)
def test_sixteen_bits(pixels, extension):
    stored = pixels[..., ::-1] if pixels.ndim == 3 else pixels
    data = cv2.imencode(extension, stored.astype(np.uint16) * 257)[1].tobytes()
    assert (decode(data) == pixels.reshape(*GREY.shape, -1)).all()


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation(orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(Image.fromarray(np.rot90(FACE, turns)), "JPEG", exif=exif, quality=95)
    assert np.abs(decode(data).astype(int) - FACE).mean() < 3
    assert is_portable(data) == (orientation == 1)


def test_a_sloppy_exif_block_still_turns_the_photo():
    tags = struct.pack("<HHHII", 2, 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution as text
    data = saved(Image.fromarray(np.rot90(FACE)), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4))
    assert decode(data).shape == FACE.shape


def test_damaged_images_are_never_half_decoded():
    png = saved(Image.fromarray(FACE), "PNG")
    for data in (b"", b"text", encode(FACE)[:2000], encode(FACE)[:100], png[: len(png) // 2]):
        with pytest.raises(BadImage):
            decode(data)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_the_pixel_limit_is_checked_before_decoding(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = saved(Image.fromarray(FACE), "PNG")
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    jpeg = encode(FACE)
    at = jpeg.index(b"\xff\xc0") + 5
    for data in (png, jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :]):
        with pytest.raises(BadImage, match="limit of 67,108,864 pixels"):
            decode(data)
