"""People's stable names, and holdouts from one pack to the next."""

import csv
import os
import shutil

import numpy as np
import pytest
from support import cli, write_people

from facemill import FacemillError
from facemill.datasets.images import decode, encode
from facemill.datasets.names import held_out_among, stable_names
from facemill.datasets.pairs import read_pairs, write_pairs
from facemill.datasets.sources import open_dataset
from facemill.datasets.synthetic import draw_face

NAMES = [f"p{number:02d}" for number in range(12)]


def test_stable_names_are_the_folders_and_never_bare_numbers(faces, tmp_path):
    names = ["007", "=1+1", "a\rb", "zoë"]
    people = write_people(tmp_path / "people", names, 1)
    cli("pack", people, output=tmp_path / "packed")
    assert stable_names(open_dataset(people)) == stable_names(open_dataset(tmp_path / "packed")) == names
    assert stable_names(open_dataset(faces)) == []
    for text, expected in [
        ("x/bob/0.jpg 5\nx/ann/0.jpg 9\nx/bob/1.jpg 5", ["bob", "ann"]),
        ("0/a.jpg 0\n1/a.jpg 1", []),
        ("all/a.jpg 0\nall/b.jpg 1", []),
        ("may/a.jpg 0\njune/b.jpg 0\njuly/c.jpg 1", []),
    ]:
        (tmp_path / "a.lst").write_text(text)
        assert stable_names(open_dataset(tmp_path / "a.lst")) == expected


def test_which_held_out_people_a_run_trained_on(faces, tmp_path):
    people = write_people(tmp_path / "people", [os.fsdecode(b"\xe9" + name.encode()) for name in NAMES], 4)
    cli("pack", people, output=tmp_path / "packed", holdout=5)
    holdout, everyone = tmp_path / "packed/holdout.bin", stable_names(open_dataset(people))
    held = held_out_among(holdout, everyone)
    trained = stable_names(open_dataset(tmp_path / "packed"))
    assert sorted(name[-3:] for name in held + trained) == NAMES and len(held) == 5
    assert held_out_among(holdout, trained) == []
    assert held_out_among(holdout, [f"train/{held[0].upper()}", "nobody"]) == held[:1]
    assert held_out_among(faces / "holdout.bin", everyone) == []


@pytest.fixture
def people(tmp_path):
    return write_people(tmp_path / "people", NAMES, 4)


@pytest.fixture
def packed(people, tmp_path):
    cli("pack", people, output=tmp_path / "packed", holdout=5)
    return tmp_path / "packed"


def names(table):
    with table.open(newline="") as file:
        return {row[1] for row in list(csv.reader(file, delimiter="\t"))[1:]}


def pairs_of(folder):
    """Fold by fold."""
    stored = read_pairs(folder / "holdout.bin")
    pairs = [(stored.images[a], stored.images[b], same) for (a, b), same in zip(stored.pairs, stored.same, strict=True)]
    return [pairs[len(pairs) * fold // 10 : len(pairs) * (fold + 1) // 10] for fold in range(10)]


def images_in(folder):
    dataset = open_dataset(folder)
    return {dataset.read(index) for index in range(len(dataset))}


def pictures_of(people, chosen):
    return {path.read_bytes() for name in chosen for path in (people / name).iterdir()}


def as_the_first_release_wrote_it(folder):
    """Its tables had four columns, and so neither stable names nor checksums."""
    for table in (folder / "labels.tsv", folder / "holdout.tsv"):
        table.write_text("".join("\t".join(line.split("\t")[:4]) + "\n" for line in table.read_text().splitlines()))


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("way", ["overwrite", "overwrite, no --holdout", "source", "keep"])
def test_a_holdout_stays_as_it_is_when_photos_arrive(people, packed, tmp_path, way, first_release):
    if first_release:
        as_the_first_release_wrote_it(packed)
    held, before = names(packed / "holdout.tsv"), (packed / "holdout.bin").read_bytes()
    later = tmp_path / "later" if way == "source" else people
    write_people(later, ["a0", "a1", "a2"], 4, first=20)
    (later / min(held)).mkdir(exist_ok=True)
    (later / min(held) / "new.jpg").write_bytes(newer := encode(draw_face(50, 0)))
    out = packed if "overwrite" in way else tmp_path / "out"
    cli(
        "pack",
        *[packed, later] if way == "source" else [people],
        output=out,
        overwrite=True,
        holdout=None if "no --holdout" in way else 5,
        keep_holdout=packed if way == "keep" else None,
    )
    assert (out / "holdout.bin").read_bytes() == before and names(out / "holdout.tsv") == held
    assert names(out / "labels.tsv") == {*NAMES, "a0", "a1", "a2"} - held and newer not in images_in(out)
    assert "new.jpg\tits person is in the holdout" in (out / "left_out.tsv").read_text()


def test_a_holdout_grows_only_by_new_people(people, packed):
    held, trained, before = names(packed / "holdout.tsv"), names(packed / "labels.tsv"), pairs_of(packed)
    write_people(people, ["a0", "a1", "a2"], 4, first=20)
    (people / min(trained)).rename(people / "renamed")
    with pytest.raises(FacemillError, match=r"cannot grow by 4.*there are 3.*--holdout 8"):
        cli("pack", people, output=packed, overwrite=True, holdout=9)
    cli("pack", people, output=packed, overwrite=True, holdout=8)
    assert names(packed / "holdout.tsv") == held | {"a0", "a1", "a2"} and len(names(packed / "labels.tsv")) == 7
    owners = {path.read_bytes(): path.parent.name for path in people.glob("*/*")}
    for old, new in zip(before, pairs_of(packed), strict=True):
        assert new[: len(old)] == old != new and np.mean([same for _, _, same in new]) == 0.5
        assert all((owners[a] == owners[b]) == same for a, b, same in new)


@pytest.mark.parametrize("first_release", [False, True])
def test_a_held_out_person_is_known_under_another_name(people, packed, first_release):
    if first_release:
        as_the_first_release_wrote_it(packed)
    held, trained = names(packed / "holdout.tsv"), names(packed / "labels.tsv")
    (people / min(held)).rename(people / "renamed")
    (people / "renamed/new.jpg").write_bytes(encode(draw_face(50, 0)))
    expected = pictures_of(people, trained)
    shutil.copy(people / max(held) / "0.jpg", people / min(trained) / "stray.jpg")
    cli("pack", people, output=packed, overwrite=True)
    assert images_in(packed) == expected
    assert "stray.jpg\ta copy of a picture in the holdout" in (packed / "left_out.tsv").read_text()


@pytest.mark.parametrize("change", ["labels", "labels of the first release", "photos"])
def test_a_holdout_of_bare_numbers_stays(tmp_path, change):
    def write_list(order):
        lines = (f"{person}-{image}.jpg {label}\n" for label, person in enumerate(order) for image in range(4))
        (tmp_path / "a.lst").write_text("".join(lines))

    for person, image in np.ndindex(13, 4):
        (tmp_path / f"{person}-{image}.jpg").write_bytes(encode(draw_face(person, image)))
    write_list(range(12))
    cli("pack", tmp_path / "a.lst", output=tmp_path / "out", holdout=5)
    held = set(map(int, names(tmp_path / "out/holdout.tsv")))
    if "first release" in change:
        as_the_first_release_wrote_it(tmp_path / "out")
    if change == "photos":
        for path in tmp_path.glob("*.jpg"):
            path.write_bytes(encode(decode(path.read_bytes()), 80))
    write_list(range(13) if change == "photos" else [12, *range(12)])
    cli("pack", tmp_path / "a.lst", output=tmp_path / "out", overwrite=True, holdout=5)
    trained = set(range(13)) - held
    assert images_in(tmp_path / "out") == {p.read_bytes() for each in trained for p in tmp_path.glob(f"{each}-*")}


def test_somebody_with_one_picture_in_an_untabled_holdout_is_kept_out(people, tmp_path):
    def picture(person, image):
        return (people / f"p{person:02d}/{image}.jpg").read_bytes()

    (tmp_path / "out").mkdir()
    write_pairs(tmp_path / "out/holdout.bin", [picture(0, 0), picture(0, 1), picture(0, 0), picture(1, 0)], [1, 0])
    cli("pack", people, output=tmp_path / "out", overwrite=True)
    assert names(tmp_path / "out/labels.tsv") == set(NAMES[2:])


def test_the_holdouts_of_two_packed_sources_are_joined(packed, tmp_path):
    others = write_people(tmp_path / "others", list("abcdefgh"), 4, first=20)
    cli("pack", others, output=tmp_path / "second", holdout=3)
    cli("pack", packed, tmp_path / "second", output=tmp_path / "out")
    for first, second, joined in zip(*map(pairs_of, (packed, tmp_path / "second", tmp_path / "out")), strict=True):
        assert joined == first + second
    before = (tmp_path / "out/holdout.bin").read_bytes()
    cli("pack", packed, tmp_path / "second", output=tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/holdout.bin").read_bytes() == before and len(names(tmp_path / "out/holdout.tsv")) == 8


def test_a_dropped_holdout_is_drawn_again_from_the_untrained(people, packed):
    held = names(packed / "holdout.tsv")
    (people / min(held) / "0.jpg").unlink()
    cli("pack", people, output=packed, overwrite=True, drop_holdout=True, holdout=5, seed=9)
    assert names(packed / "holdout.tsv") == held
    assert set(read_pairs(packed / "holdout.bin").images) <= pictures_of(people, held)
    output = cli("pack", people, output=packed, overwrite=True, drop_holdout=True, holdout=7)
    assert "2 of the held-out people were in an earlier training set" in output


def test_a_holdout_that_cannot_be_kept_stops_the_pack(people, packed, tmp_path):
    with pytest.raises(FacemillError, match=r"no holdout\.bin"):
        cli("pack", people, output=tmp_path / "out", keep_holdout=people)
    table = (packed / "holdout.tsv").read_text()
    for text, message in ((table.replace("\t", ";"), "is not as pack wrote it"), ("", "does not say who")):
        (packed / "holdout.tsv").write_text(text)
        with pytest.raises(FacemillError, match=rf"holdout\.tsv {message}"):
            cli("pack", people, output=packed, overwrite=True)
    os.truncate(packed / "holdout.bin", 1000)
    with pytest.raises(FacemillError, match=r"holdout\.bin is truncated.*--drop-holdout"):
        cli("pack", people, output=packed, overwrite=True, holdout=5)


def test_namesakes_are_never_drawn(people, tmp_path):
    others = write_people(tmp_path / "others", NAMES[:9], 4, first=20)
    cli("pack", people, others, output=tmp_path / "out", holdout=3, same_names="apart")
    assert names(tmp_path / "out/holdout.tsv") == set(NAMES[9:])


def test_a_renumbered_list_keeps_the_aligned_holdout_of_the_first_release(data, tmp_path):
    """Nothing ties its crops to the photos but their look, and they were cut by another detector."""
    folders = [each for each in sorted((data / "lfw-raw/images").iterdir()) if len(list(each.iterdir())) > 1][:16]

    def pack_list(images, order, **options):
        photos = [(label, path) for label, folder in enumerate(order) for path in sorted(folder.iterdir())]
        for _, path in photos:
            shutil.copyfile(data / images / path.parent.name / path.name, tmp_path / path.name)
        (tmp_path / "a.lst").write_text("".join(f"{path.name} {label}\n" for label, path in photos))
        cli("pack", tmp_path / "a.lst", output=tmp_path / "out", overwrite=True, **options)

    pack_list("lfw/images", folders, holdout=10)
    as_the_first_release_wrote_it(tmp_path / "out")
    trained = {int(label) for label in names(tmp_path / "out/labels.tsv")}
    pack_list("lfw-raw/images", folders[::-1], align=True, detector=data / "models/face_detection_yunet_2026may.onnx")
    assert {15 - int(label) for label in names(tmp_path / "out/labels.tsv")} == trained
