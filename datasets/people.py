"""The people of the sources that are to be packed, and reading their pictures for as long as the sources last."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from facemill.datasets.folders import FolderSet, SameNames
from facemill.datasets.images import Unreadable
from facemill.datasets.lists import name_key
from facemill.datasets.names import class_names, packed_people
from facemill.datasets.sets import Dataset, FileSet
from facemill.datasets.source_files import source_names
from facemill.errors import FacemillError, some
from facemill.terminal import progress


class Picture(NamedTuple):
    source: Dataset
    number: int

    @property
    def name(self) -> str:
        return self.source.name(self.number)


@dataclass(eq=False)
class Person:
    name: str  # what their first source calls them
    stable_name: str  # or "" if they have only a number
    parts: list[tuple[Dataset, np.ndarray]]  # each source that has them, with their images' numbers in it
    packed_before: bool = False
    has_namesake: bool = False

    @property
    def source(self) -> str:
        return str(self.parts[0][0].path)

    @property
    def count(self) -> int:
        return sum(len(images) for _, images in self.parts)

    def pictures(self) -> Iterator[Picture]:
        return (Picture(source, number) for source, images in self.parts for number in images.tolist())


def class_titles(source: Dataset) -> list[str]:
    """What to call each class to a user: its folder or its label, in the source that it first came from."""
    table = packed_people(source)
    titles = [table[label].name if label in table else str(label) for label in source.classes.tolist()]
    taken: set[str] = set()
    return [unused_name(title, taken) for title in titles]


def _people_of(source: Dataset) -> Iterator[Person]:
    table = packed_people(source)
    groups = np.split(np.argsort(source.labels, kind="stable"), np.cumsum(np.bincount(source.labels))[:-1])
    stable = class_names(source) or [""] * len(groups)
    for label, stable_name, images in zip(source.classes.tolist(), stable, groups, strict=True):
        name = table[label].name if label in table else str(label)
        yield Person(name, stable_name, [(source, images)], packed_before=label in table)


def _place(person: Person) -> str:
    """Where a name stands for one person: in one source, or in one of the folders above a source's people."""
    if isinstance(person.parts[0][0], FolderSet):
        return os.path.join(person.source, os.path.dirname(person.name)).rstrip("/")
    return person.source


def gather(sources: Sequence[Dataset], same_names: SameNames | None) -> list[Person]:
    """Everybody in the sources. Only the user knows whether one name in two places is one person."""
    people = [person for source in sources for person in _people_of(source)]
    by_name: dict[str, list[Person]] = defaultdict(list)
    for person in people:
        if person.stable_name:
            by_name[name_key(person.stable_name)].append(person)
    shared = [group for group in by_name.values() if len(set(map(_place, group))) > 1]
    if shared and not same_names:
        places = Counter(_place(person) for group in shared for person in group)
        raise FacemillError(
            f"{some(places, 4)} share {len(shared):,} people's names ({some((g[0].stable_name for g in shared), 4)}). "
            "Pass --same-names merge if one name is one person, or --same-names apart if they are different people."
        )
    merged = set()
    if same_names == "merge":
        for first, *others in shared:
            first.parts += [part for other in others for part in other.parts]
            first.packed_before |= any(other.packed_before for other in others)
            merged.update(others)
    for group in by_name.values():
        for person in group[1:]:
            if person not in merged:
                person.has_namesake = group[0].has_namesake = True
    return [person for person in people if person not in merged]


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, or `name (2)` and so on if that is among the `taken`. It is added to them."""
    free, numbers = name, count(2)
    while free in taken:
        free = f"{name} ({next(numbers)})"
    taken.add(free)
    return free


def checksum(data: bytes) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:16]


class Reader:
    """Tells a picture that was never there, which is left out, from a source that goes away, which ends the work."""

    def __init__(self, sources: Sequence[Dataset]) -> None:
        self._absent: set[Picture] = set()
        self._names = {source: source_names(source) for source in sources}
        for source in sources:
            for number in progress(range(len(source)), what="finding") if isinstance(source, FileSet) else ():
                path = source.name(number)
                # A file that a folder had a moment ago is absent only if it is a dead link or is barred.
                if not os.access(path, os.R_OK) and (not isinstance(source, FolderSet) or os.path.lexists(path)):
                    self._absent.add(Picture(source, number))

    def source_name(self, picture: Picture) -> str:
        """Its file, also if it was packed before."""
        return self._names[picture.source](picture.number)

    def read(self, picture: Picture) -> bytes:
        """Raises BadImage for what can be left out."""
        try:
            return picture.source.read(picture.number)
        except (Unreadable, OSError) as error:
            if picture in self._absent:
                raise
            raise FacemillError(
                f"{picture.source.path} went away or changed while it was being packed ({picture.name}: {error}). "
                "Nothing was written or replaced."
            ) from None
