"""Images in folders, as people keep them."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from facemill.datasets.images import EXTENSIONS, FORMAT_NAMES
from facemill.datasets.lists import Entry, name_key
from facemill.datasets.sets import FileSet, index_files
from facemill.errors import FacemillError, some
from facemill.terminal import printable, progress

log = logging.getLogger(__name__)
CLUTTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir")
NOT_AN_IMAGE = f"not a {FORMAT_NAMES} file"
# What the parts of a dataset are called, as against its people.
PART = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?|gallery|probes?|query)[-_ ]?(set|data|images|\d*)"
    r"|(session|day|batch|part|fold|split|cam(era)?)[-_ ]?\d+",
    re.IGNORECASE,
)
NUMBERED = re.compile(r"[0-9]{1,18}_")
SameNames = Literal["merge", "apart"]  # the user's word on people who have one name in several places


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def walk_images(
    root: Path, others: list[str] | None = None, extensions: tuple[str, ...] = EXTENSIONS
) -> Iterator[tuple[str, list[str]]]:
    """Each folder under `root` that holds images, with their names, in a fixed order. Other files go to `others`."""

    def visit(folder: str, parents: frozenset[str]) -> Iterator[tuple[str, list[str]]]:
        real = os.path.realpath(root / folder)
        if real in parents:  # a link back up the tree
            return
        images, folders = [], []
        with os.scandir(root / folder) as entries:
            for entry in entries:
                if _is_clutter(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(os.path.join(folder, entry.name))
                elif entry.name.lower().endswith(extensions):
                    images.append(entry.name)
                elif others is not None:
                    others.append(entry.path)
        if images:
            yield folder, sorted(images)
        for child in sorted(folders):
            yield from visit(child, parents | {real})

    return visit("", frozenset())


def image_paths(places: Iterable[Path]) -> list[str]:
    """Each file, and all the images under each folder."""
    paths = []
    for place in places:
        others: list[str] = []
        found = [str(place)]
        if place.is_dir():
            found = [
                os.path.join(place, folder, name) for folder, names in walk_images(place, others) for name in names
            ]
        if not found:
            raise FacemillError(f"{place} holds no images")
        if others:
            log.warning("left out, as %s: %s", NOT_AN_IMAGE, printable(some(sorted(others))))
        paths += found
    return paths


class FolderSet(FileSet):
    """A person is a folder `depth` levels down, with every image below it."""

    def __init__(self, path: Path, depth: int | None = None, extensions: tuple[str, ...] = EXTENSIONS) -> None:
        people: dict[str, int] = {}
        albums: dict[str, Counter[str]] = defaultdict(Counter)  # images in each subfolder; "" is the person's own
        others: list[str] = []
        loose: list[str] = []
        levels = self._levels = depth or 1

        def entries() -> Iterator[Entry]:
            for folder, images in progress(walk_images(path, others, extensions), what="listing", unit="folder"):
                parts = Path(folder).parts
                if len(parts) < levels:
                    loose.extend(str(path / folder / image) for image in images)
                    continue
                person = "/".join(parts[:levels])
                albums[person]["/".join(parts[levels:])] += len(images)
                label = people.setdefault(person, len(people))
                yield from (Entry(f"{folder}/{image}", label) for image in images)

        super().__init__(path, path, index_files(entries()))
        self.classes = np.array(list(people), str)
        self.left_out = dict.fromkeys(loose, "not in a person's folder")
        self.left_out |= dict.fromkeys(sorted(others), NOT_AN_IMAGE)
        self._albums = albums
        if depth is None:
            self._refuse_parts(guessed=True)
            self._refuse_groups(albums)

    @property
    def empty(self) -> list[str]:
        """The folders that would be people if they held an image."""
        found = (each.relative_to(self.path) for each in self.path.glob("*/" * self._levels) if each.is_dir())
        return sorted({str(each) for each in found if not _is_clutter(each.name)} - set(self.classes.tolist()))

    def check_layout(self, same_names: SameNames | None) -> None:
        """Refuse, at any depth, a layout in which the classes would not be the people."""
        self._refuse_parts(guessed=False)
        if self._levels == 1 or same_names:
            return
        first: dict[str, str] = {}
        for person in self.classes.tolist():
            other = first.setdefault(name_key(person), person)
            if os.path.dirname(other) != os.path.dirname(person):
                raise FacemillError(
                    f"{self.path} has both {other} and {person}, which may be one person or two. Use one of those "
                    f"parts alone, or say which: facemill pack {self.path} --person-depth {self._levels} "
                    "--same-names merge (or apart)"
                )

    def _refuse_parts(self, guessed: bool) -> None:
        """`train` beside `val` are parts of a dataset. Val and Dev may be people, if the user gave the depth."""
        parts = [person for person in self._albums if PART.fullmatch(person.rpartition("/")[2])]
        nested = [part for part in parts if 2 * self._albums[part][""] < self._albums[part].total()]
        has_train = any(name_key(part).startswith("train") for part in parts)
        only_parts = len(parts) == len(self._albums)
        if (only_parts and has_train) or (guessed and nested and (has_train or len(nested) > 1)):
            remedy = "The folders that --person-depth counts down to must each hold one person."
            if nested:
                remedy = (
                    f"Give one part, such as {self.path / nested[0]}, or join them: facemill pack {self.path} "
                    f"--person-depth {self._levels + 1} --same-names merge"
                )
            raise FacemillError(f"{self.path} is laid out in parts ({some(parts, 4)}), which are not people. {remedy}")

    def _refuse_groups(self, albums: dict[str, Counter[str]]) -> None:
        """`ann/2019` beside `bob/2019` are albums, but `staff/ann` may be a person. Only the user can tell."""
        uses = Counter(name for names in albums.values() for name in names)
        for person, counts in albums.items():
            names = counts.keys() - {""}
            unlike_others = all(uses[name] == 1 for name in names) or len(names) > max(len(albums), 2)
            if len(names) > 1 and 2 * counts[""] < counts.total() and unlike_others:
                raise FacemillError(
                    f"{self.path / person} is made of folders ({some(sorted(names), 4)}), so it may be one person or "
                    "several. Pass --person-depth 1 if it is one person, or 2 if each folder in it is."
                )


class NumberedFiles(FileSet):
    """One flat folder, as TinyFace has them. A person is the number in front of a file name's first underscore."""

    def __init__(self, path: Path, names: list[str]) -> None:
        super().__init__(path, path, index_files(Entry(name, int(name.partition("_")[0])) for name in names))
        self.classes = self.classes.astype(str)

    @classmethod
    def find(cls, path: Path) -> "NumberedFiles | None":
        """If all the images under `path` are of that kind."""
        folders = list(islice(walk_images(path), 2))
        flat = [folder for folder, _ in folders] == [""]
        return cls(path, folders[0][1]) if flat and all(map(NUMBERED.match, folders[0][1])) else None
