"""Whose face each image of a pair set is, and which file it came from: `SET.images.tsv`, beside `SET.bin`.

Its rows go by the images' checksums, so it cannot be taken for that of another set under the same name.
"""

import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from facemill import files
from facemill.datasets.lists import folded
from facemill.datasets.pairs import Origin, PairSet
from facemill.datasets.people import checksum
from facemill.datasets.protocols import Pair
from facemill.datasets.tables import read_titled
from facemill.terminal import printable

log = logging.getLogger(__name__)
COLUMNS = ("checksum", *Origin._fields)
PREFIX = "x"  # so that no spreadsheet takes a checksum for a number
WAYS_TO_NAME: list[Callable[[str], str]] = [
    lambda path: os.path.dirname(os.path.dirname(path)),
    os.path.dirname,
    lambda path: re.sub(r"[-_ ]\d+\.\w+$", "", path),
]


def origins_path(pairs: Path) -> Path:
    return pairs.with_suffix(".images.tsv")


def read_origins(pairs: Path) -> dict[str, Origin]:
    """By checksum."""
    if not origins_path(pairs).exists():
        return {}
    rows = (row for _, row in read_titled(origins_path(pairs), COLUMNS))
    return {row["checksum"].lower().removeprefix(PREFIX): Origin(*map(row.__getitem__, Origin._fields)) for row in rows}


def write_origins(pairs: Path, images: Iterable[bytes], origins: dict[str, Origin]) -> None:
    """Of those `images` that are among the `origins`."""
    known = (key for key in dict.fromkeys(map(checksum, images)) if key in origins)
    files.write_table(origins_path(pairs), [COLUMNS, *((PREFIX + key, *origins[key]) for key in known)])


def with_origins(pairs: PairSet) -> PairSet:
    known = read_origins(pairs.path)
    found = [known[key] for key in map(checksum, pairs.images) if key in known] if known else []
    if known and len(found) < len(pairs.images):
        log.warning(
            "%s lacks %d of the set's %d images, so it is not used",
            printable(origins_path(pairs.path)),
            len(pairs.images) - len(found),
            len(pairs.images),
        )
        return pairs
    return replace(pairs, origins=found)


def people_by_path(pairs: Sequence[Pair]) -> dict[str, str]:
    """A pair list names nobody. A person is the folder, the one above it, or the file's name up to its number.

    Of the ways that agree with every pair's flag, this takes the one with the fewest people. Nobody, if none does.
    """
    paths = list(dict.fromkeys(path for pair in pairs for path in pair[:2]))
    agreeing = []
    for way in WAYS_TO_NAME:
        names = {path: way(path) for path in paths}
        if all((folded(names[pair.first]) == folded(names[pair.second])) == pair.same for pair in pairs):
            agreeing.append(names)
    if not agreeing or all(pair.same for pair in pairs):
        return {}
    names = min(agreeing, key=lambda names: len(set(names.values())))
    root = os.path.commonpath([os.path.abspath(name) for name in names.values()])
    return {path: os.path.relpath(name, root) for path, name in names.items()}
