"""`facemill clean`, its page in a real browser, and `pack --fixes`."""

import csv
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import cli, flags, mpirun, run, write_people

from facemill import FacemillError, files
from facemill.cleaning.findings import Checks
from facemill.cleaning.prints import Printer, print_type
from facemill.datasets.fixes import COLUMNS
from facemill.datasets.images import decode, encode
from facemill.datasets.people import class_titles
from facemill.datasets.source_files import source_names
from facemill.datasets.sources import open_dataset
from facemill.evaluation.embedding import unit

ODD = '=1+1 <img src=x onerror="a()">'
QUIET_BROWSER = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def findings(folder, kind=None):
    titles, *rows = files.read_table(folder / "findings.tsv")
    assert tuple(titles) == COLUMNS
    return [row for row in (dict(zip(titles, row, strict=True)) for row in rows) if kind in (None, row["kind"])]


def contents(packed):
    """Each person's files, by folder and name."""
    dataset, found = open_dataset(packed), defaultdict(list)
    titles, path_of = class_titles(dataset), source_names(dataset)
    for index, label in enumerate(dataset.labels):
        assert dataset.read(index) == Path(path_of(index)).read_bytes()
        found[titles[label]].append("/".join(Path(path_of(index)).parts[-2:]))
    return dict(found)


def resized(source, target, side=70):
    small = cv2.resize(decode(source.read_bytes()), (side, side), interpolation=cv2.INTER_AREA)
    target.write_bytes(encode(cv2.resize(small, (112, 112)), 70))


@pytest.mark.parametrize(("size", "noise", "offset"), [(512, 1.0, 0.0), (128, 0.6, 0.0), (256, 0.8, 0.6)])
@pytest.mark.parametrize("seed", range(2))
def test_thresholds_follow_the_model(size, noise, offset, seed):
    """The offset gives all faces something in common, so that strangers' cosines are far above 0."""
    random, people = np.random.default_rng(seed), np.arange(2000) // 10
    prints = np.zeros(len(people), print_type(size))
    centres = random.normal(size=(200, size)) + offset * random.normal(size=size)
    prints["vector"], prints["length"] = unit(centres[people] + noise * random.normal(size=(2000, size))), 1
    prints["thumbnail"] = random.integers(256, size=prints["thumbnail"].shape)
    labels, flipped = people.copy(), random.choice(np.arange(100, 2000), 100, replace=False)
    labels[flipped] = 10 + (people[flipped] - 10 + random.integers(1, 190, 100)) % 190
    labels[:4], labels[10:20], labels[30] = 200, 2, 4
    prints["vector"][50] = unit(random.normal(size=size))
    found = list(Checks(prints, labels, list(map(str, range(201))), unit(random.normal(size=(4, size)))).within())
    moved = {each.images[0]: each.other for each in found if each.kind == "mislabelled"}
    planted = {image: str(people[image]) for image in (*flipped, 30)} | {50: ""}
    assert moved.items() <= planted.items() and len(moved) >= 0.95 * len(planted)
    others = [(each.kind, each.other, len(each.images)) for each in found if each.kind != "mislabelled"]
    assert others == [("split", "0", 1), ("mixed", "2 (2)", 10)]


def test_folders_of_several_people_are_sorted_out():
    """Person 20 is in two folders, person 21 is in one of them too, and one of their faces is in a third."""
    random, people = np.random.default_rng(0), np.r_[np.arange(200) // 10, [20] * 10, [21] * 5]
    labels, prints = np.r_[np.arange(200) // 10, [0] * 5, [1] * 5, [0] * 4, 2], np.zeros(215, print_type(256))
    centres = random.normal(size=(22, 256))
    prints["vector"], prints["length"] = unit(centres[people] + random.normal(size=(215, 256))), 1
    checks = Checks(prints, labels, list(map(str, range(20))), unit(random.normal(size=(4, 256))))
    final = labels.astype(str).astype(object)
    for finding in checks.within():
        final[finding.images] = finding.other
    assert all(len(set(people[final == name])) == 1 for name in set(final) - {""})
    assert (final[:200] == labels[:200].astype(str)).all()
    leaked = {image for each in checks.against(None, prints[200:201]) for image in each.images}
    assert leaked == set(range(200, 210))


def test_faults_planted_among_real_faces(data, tmp_path):
    root = tmp_path / "photos"
    for number in range(101, 131):
        (root / str(number)).mkdir(parents=True)
        for path in (data / f"cfp/Data/Images/{number}").glob("*/*.jpg"):
            shutil.copy(path, root / f"{number}/{number}{path.parent.name[0]}{path.name}")
    for number in (102, 103, 104):
        shutil.move(root / f"{number}/{number}f01.jpg", root / str(number + 10))
    shutil.copy(data / "cfp/Data/Images/400/frontal/01.jpg", root / "105/stranger.jpg")
    (root / "twin").mkdir()
    for path in sorted((root / "106").iterdir())[:5]:
        shutil.move(path, root / "twin")
    shutil.copytree(root / "107", root / "108", dirs_exist_ok=True)
    shutil.rmtree(root / "107")
    resized(root / "109/109f02.jpg", root / "109/copy.jpg")
    (root / "110/wall.jpg").write_bytes(encode(np.full((112, 112, 3), 90, np.uint8)))
    (root / "110/broken.jpg").write_bytes(b"no image")
    for number in (111, 301, 302):
        (tmp_path / f"test/{number}").mkdir(parents=True)
        for path in sorted((data / f"cfp/Data/Images/{number}/frontal").iterdir())[:4]:
            resized(path, tmp_path / f"test/{number}/{path.name}", 96)
    cli("clean", root, model=data / "models/mobilefacenet-y1", output=tmp_path / "out", against=tmp_path / "test")

    def found(kind, *columns):
        return {tuple(Path(row[column]).name for column in columns) for row in findings(tmp_path / "out", kind)}

    planted = {(f"{number}f01.jpg", str(number)) for number in (102, 103, 104)} | {("stranger.jpg", "")}
    assert planted <= found("mislabelled", "path", "other") and len(found("mislabelled", "path")) <= 6
    assert found("split", "person", "other") == {("twin", "106")} and found("mixed", "other") == {("108 (2)",)}
    assert ("copy.jpg", "109f02.jpg") in found("duplicate", "path", "other")
    assert found("poor", "path") >= {("wall.jpg",), ("broken.jpg",)} and len(found("poor", "path")) <= 4
    assert found("leak", "person", "action") == {("111", "drop"), ("111", "drop person")}
    assert {(f"111f0{n}.jpg", f"0{n}.jpg") for n in range(1, 5)} <= found("leak", "path", "other")

    cli("pack", root, output=tmp_path / "packed", fixes=tmp_path / "out/findings.tsv")
    packed = contents(tmp_path / "packed")
    owners = [Counter(name[-10:-7] for name in names) for names in packed.values()]
    strays = sum(each.total() - max(each.values()) for each in owners)
    assert len(packed) == 29 and strays <= 2  # this model cannot place every profile


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    root = write_people(tmp_path_factory.mktemp("messy") / "photos", [ODD, *"bcdefghijkl"], 6)
    for person in (ODD, "b"):
        resized(root / person / "0.jpg", root / person / "copy.jpg", 100)
    (root / "c/broken.jpg").write_bytes(b"no image")
    return root


def test_the_page_saves_a_table_without_the_rejected_finding(messy, trained, tmp_path):
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    cli("clean", messy, model=trained, output=tmp_path / "out")
    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER.split())
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto((tmp_path / "out/index.html").as_uri())
        with page.expect_download() as unchanged:
            page.get_by_role("button").click()
        assert unchanged.value.path().read_bytes() == (tmp_path / "out/findings.tsv").read_bytes()
        page.locator("article.duplicate", has_text=ODD).get_by_label("Reject").check()
        assert "1 rejected" in page.inner_text("header") and "not a JPEG" in page.inner_text("article.poor")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth == 96)")
        with page.expect_download() as download:
            page.get_by_role("button").click()
        download.value.save_as(tmp_path / "saved.tsv")
    shutil.copy(tmp_path / "saved.tsv", tmp_path / "out/findings.tsv")
    cli("clean", messy, model=trained, output=tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/findings.tsv").read_bytes() == (tmp_path / "saved.tsv").read_bytes()
    cli("pack", messy, output=tmp_path / "packed", fixes=tmp_path / "saved.tsv")
    packed = contents(tmp_path / "packed")
    assert f"{ODD}/copy.jpg" in packed[ODD] and "b/copy.jpg" not in packed["b"] and not complaints


def test_ranks_share_the_work_and_only_changed_images_are_embedded_again(messy, trained, tmp_path, monkeypatch):
    photos = shutil.copytree(messy, tmp_path / "photos")
    run([*mpirun(3), "facemill", "clean", photos, *flags(model=trained, output=tmp_path / "three")])
    cli("clean", photos, model=trained, output=tmp_path / "one")
    assert findings(tmp_path / "one") == findings(tmp_path / "three")
    with pytest.raises(FacemillError, match=r"findings\.tsv exists"):
        cli("clean", photos, model=trained, output=tmp_path / "one")

    embedded, embed = [], Printer._embed
    monkeypatch.setattr(Printer, "_embed", lambda self, *given: embedded.extend(given[1]) or embed(self, *given))
    shutil.copy(photos / "d/1.jpg", photos / "d/same.jpg")
    (photos / "b/copy.jpg").write_bytes(encode(decode((photos / "b/1.jpg").read_bytes())[:, ::-1]))
    cli("clean", photos, model=trained, output=tmp_path / "three", overwrite=True)
    assert len(embedded) == 2  # with the broken one
    assert {row["person"] for row in findings(tmp_path / "three", "duplicate")} == {ODD, "d"}
    for shard in (tmp_path / "three").glob("embeddings/*/*.npy"):
        shard.write_bytes(shard.read_bytes()[:500])
    cli("clean", photos, model=trained, output=tmp_path / "three", overwrite=True)
    assert len(embedded) == 2 + 76


def test_findings_in_a_packed_set_name_its_source_files(messy, trained, tmp_path):
    cli("pack", messy, output=tmp_path / "packed")
    cli("clean", tmp_path / "packed", model=trained, output=tmp_path / "out")
    assert {row["path"] for row in findings(tmp_path / "out", "duplicate")} == {
        f"{messy}/{n}/copy.jpg" for n in (ODD, "b")
    }
    for name, source in (("a", messy), ("b", tmp_path / "packed")):
        cli("pack", source, output=tmp_path / name, fixes=tmp_path / "out/findings.tsv")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "packed")


def test_what_clean_refuses(messy, trained, tmp_path):
    with pytest.raises(FacemillError, match="would change the dataset"):
        cli("clean", messy, model=trained, output=messy / "out")
    with pytest.raises(FacemillError, match="few cannot be checked: it takes 3 people"):
        cli("clean", write_people(tmp_path / "few", list("abcd"), 1), model=trained, output=tmp_path / "out")


FIXES = [
    ("mislabelled", "photos/001/0.jpg", "001", "002", 0.9, "move"),
    ("split", "photos/002/0.jpg", "002", "Zoë, Jr", 0.8, "merge"),
    ("split", "photos/Zoë, Jr/0.jpg", "Zoë, Jr", "002", 0.8, "merge"),
    ("mixed", "photos/-x/0.jpg", "-x", "-x (2)", 1.0, "move"),
    ("poor", "photos/-x/1.jpg", "-x", "", 0.5, "drop"),
    ("poor", "photos/001/1.jpg", "001", "", 0.5, "keep"),
    ("leak", "photos/e/1.jpg", "e", "lfw/1.jpg", 0.5, "drop person"),
]
FIXED = {
    "-x": ["-x/2.jpg"],
    "-x (2)": ["-x/0.jpg"],
    "001": ["001/1.jpg", "001/2.jpg"],
    "Zoë, Jr": ["001/0.jpg", *(f"{name}/{image}.jpg" for name in ("002", "Zoë, Jr") for image in range(3))],
}


def as_a_spreadsheet_saves_it(path, separator):
    def mangled(cell):
        return (
            str(cell).lstrip("0").replace("/", "\\").upper() if isinstance(cell, str) else str(cell).replace(".", ",")
        )

    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Checked on Monday"], [], *([*map(mangled, row[::-1]), "", ""] for row in (COLUMNS, *FIXES)), [""] * 8]
        csv.writer(file, delimiter=separator).writerows(rows)


@pytest.mark.parametrize("separator", [None, "\t", ";", ","])
def test_fixes_apply_however_they_were_saved_and_wherever_the_photos_are_now(tmp_path, separator):
    photos = write_people(tmp_path / "moved", ["001", "002", "Zoë, Jr", "-x", "e"])
    files.write_table(tmp_path / "f.tsv", [COLUMNS, *FIXES])
    if separator:
        as_a_spreadsheet_saves_it(tmp_path / "f.tsv", separator)
    output = cli("pack", photos, output=tmp_path / "packed", fixes=tmp_path / "f.tsv")
    assert {name.lower(): paths for name, paths in contents(tmp_path / "packed").items()} == {
        name.lower(): paths for name, paths in FIXED.items()
    }
    assert "move 2, merge 2, drop 1, drop person 1" in output and "Left out 4" in output


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (("poor", "photos/a/0.jpg", "a", "", 1, "dorp"), "line 2: unknown action 'dorp'. Did you mean 'drop'"),
        (("mislabelled", "photos/a/0.jpg", "a", "1-Mar", 1, "move"), "line 2: the sources have nobody called 1-Mar"),
        (("mislabelled", "photos/a/0.jpg", "a", "", 1, "move"), "move needs a person"),
        (("poor", "elsewhere/z/0.jpg", "z", "", 1, "drop"), "Is the table that of another dataset"),
        (("poor", "0.jpg", "z", "", 1, "drop"), r"0\.jpg may be .*a/0\.jpg or .*b/0\.jpg"),
    ],
)
def test_a_fix_that_is_unclear_stops_the_pack(tmp_path, row, said):
    files.write_table(tmp_path / "f.tsv", [COLUMNS, row])
    with pytest.raises(FacemillError, match=said):
        cli("pack", write_people(tmp_path / "photos", ["a", "b"]), output=tmp_path / "packed", fixes=tmp_path / "f.tsv")
    assert not (tmp_path / "packed").exists()


def test_a_fix_touches_only_what_it_names(tmp_path):
    first, second = (write_people(tmp_path / name, ["ann", "cy"], first=10 * n) for n, name in enumerate("ab"))
    (first / "cy/0.jpg").unlink()
    rows = [
        ("leak", first / "ann/2.jpg", "ann (2)", "", 1, "drop person"),
        ("mixed", first / "ann/2.jpg", "ann", "ann (2)", 1, "move"),
        ("poor", first / "cy/0.jpg", "cy", "", 1, "drop"),
    ]
    files.write_table(tmp_path / "f.tsv", [COLUMNS, *rows])
    output = cli("pack", first, second, output=tmp_path / "packed", same_names="merge", fixes=tmp_path / "f.tsv")
    assert "no longer have the pictures of 1 rows" in output
    assert {name: len(paths) for name, paths in contents(tmp_path / "packed").items()} == {"ann": 5, "cy": 5}


def test_a_file_that_a_list_names_twice(tmp_path):
    write_people(tmp_path, ["a", "b"], 2)
    (tmp_path / "x.lst").write_text("a/0.jpg 0\na/0.jpg 0\na/1.jpg 0\na/1.jpg 0\nb/0.jpg 1\n")
    rows = [("leak", "a/0.jpg", 0, "", 1, "drop"), ("duplicate", "a/1.jpg", 0, "a/1.jpg", 1, "drop")]
    files.write_table(tmp_path / "f.tsv", [COLUMNS, *rows])
    cli("pack", tmp_path / "x.lst", output=tmp_path / "packed", fixes=tmp_path / "f.tsv")
    assert contents(tmp_path / "packed") == {"0": ["a/1.jpg"], "1": ["b/0.jpg"]}
