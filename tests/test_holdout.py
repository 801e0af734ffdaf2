"""People's stable names, and holdouts from one pack to the next."""

import os

from support import cli, write_people

from facemill.datasets.names import held_out_among, stable_names
from facemill.datasets.sources import open_dataset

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
