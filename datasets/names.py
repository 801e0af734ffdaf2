"""Who a dataset's people are, by names that stay the same from one pack to the next.

A class's number changes whenever people come or go. Its stable name is that of its folder, which `pack` passes on in
`labels.tsv` and `holdout.tsv`. A `.rec` file from elsewhere has only numbers, and so has no stable names.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from facemill import files
from facemill.datasets.folders import FolderSet
from facemill.datasets.lists import LIST_SUFFIXES, name_key
from facemill.datasets.sets import Dataset, FileSet, RecordSet
from facemill.datasets.staging import finish_swap
from facemill.errors import FacemillError

LABELS = "labels.tsv"
COLUMNS = ("label", "name", "images", "source", "person", "checksums")


@dataclass(frozen=True)
class Listed:
    """A person's row in `labels.tsv` or `holdout.tsv`."""

    name: str  # what the source calls them: a folder's name or a label
    images: int
    source: str
    person: str  # the stable name, or "" if none is known
    checksums: tuple[str, ...] = ()  # of pictures of theirs, as the source has them


def write_people(path: Path, people: Iterable[Listed]) -> None:
    rows = (
        (label, each.name, each.images, each.source, each.person, " ".join(each.checksums))
        for label, each in enumerate(people)
    )
    files.write_table(path, [COLUMNS, *rows])


def _is_people_table(path: Path) -> bool:
    """Whether the top of the file has the titles that `pack` writes, in whatever form it has been saved since."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        top = file.read(1000).lower().replace(b"\0", b"")
    return all(title.encode() in top for title in COLUMNS[:4])


def read_people(path: Path) -> dict[int, Listed]:
    """The people in one of `pack`'s tables, by label. Nobody, if there is no such file or another program wrote it."""
    if not _is_people_table(path):
        return {}
    titles, *rows = files.read_table(path)
    named = tuple(title.strip().lower() for title in titles[:5])
    if named not in (COLUMNS[:4], COLUMNS[:5]) or "\r" in "".join(titles):
        raise FacemillError(
            f"{path} is not as pack wrote it: its first row must be {', '.join(COLUMNS)}, with tabs between them"
        )
    people = {}
    for number, row in enumerate(rows, 2):
        if len(row) < 4 or not all(cell.isdecimal() and len(cell) < 20 for cell in (row[0], row[2])):
            raise FacemillError(f"{path}, row {number}: expected a label, a name, a count of images and a source")
        label, name, images, source = row[:4]
        if row[4:]:
            person = row[4]
        else:  # a table of four columns: only the kind of source tells a label from a folder's name
            numbered = name.isdecimal() and source.lower().endswith((".rec", *LIST_SUFFIXES))
            person = "" if numbered else name
        people[int(label)] = Listed(name, int(images), source, person, tuple(" ".join(row[5:6]).split()))
    return people


def packed_people(dataset: Dataset) -> dict[int, Listed]:
    """The table that `pack` wrote for this set, if it did."""
    if not isinstance(dataset, RecordSet):
        return {}
    if dataset.path.name != "train.rec" and dataset.path.with_name("train.rec").exists():
        return {}  # the table is that other file's
    return read_people(dataset.path.with_name(LABELS))


def class_names(dataset: Dataset) -> list[str]:
    """Each class's stable name, or "" where it has none. Nothing, if no class has one."""
    if isinstance(dataset, FolderSet):
        return dataset.classes.tolist()
    if isinstance(dataset, FileSet) and not all(map(str.isdecimal, folders := dataset.folders)):
        return folders
    if table := packed_people(dataset):
        return [table[label].person if label in table else "" for label in dataset.classes.tolist()]
    return []


def stable_names(dataset: Dataset) -> list[str]:
    """The names of the people in a dataset, as far as they have any. This is what a run should remember."""
    return [name for name in class_names(dataset) if name]


def held_out_among(pairs: Path, names: Iterable[str]) -> list[str]:
    """Which people of the holdout in the `.bin` file `pairs` are among `names`. Nobody, unless `pack` made it."""
    finish_swap(pairs.parent)
    held = [each.person for each in read_people(pairs.with_suffix(".tsv")).values() if each.person]
    keys = set(map(name_key, names)) if held else set()
    return [person for person in held if name_key(person) in keys]
