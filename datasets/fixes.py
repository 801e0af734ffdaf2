"""`pack --fixes`: applying the table that `clean` wrote, as a person or a spreadsheet has left it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facemill.datasets.lists import folded
from facemill.datasets.people import Person, Picture, Reader, unused_name
from facemill.datasets.sets import Dataset
from facemill.datasets.tables import read_titled, spreadsheet_key
from facemill.errors import FacemillError, unknown

COLUMNS = ("kind", "path", "person", "other", "score", "action")
KEEP, DROP, MOVE, MERGE, DROP_PERSON = ACTIONS = ("keep", "drop", "move", "merge", "drop person")
MIXED = "mixed"  # the one kind of finding whose `other` is a new person
RECORD = re.compile(r"\.rec key \d+$")


@dataclass(frozen=True)
class Fix:
    place: str
    kind: str
    path: str
    person: str
    other: str
    action: str


def read_fixes(path: Path) -> list[Fix]:
    """An empty action means keep."""
    fixes = []
    for place, row in read_titled(path, [column for column in COLUMNS if column != "score"]):
        action = re.sub(r"[-_\s]+", " ", row["action"].lower()) or KEEP
        if action not in ACTIONS:
            raise FacemillError(f"{place}: {unknown('action', row['action'], ACTIONS)}")
        if action in (MOVE, MERGE) and not row["other"]:
            raise FacemillError(f"{place}: {action} needs a person in the column other")
        fixes.append(Fix(place, row["kind"].lower(), row["path"], row["person"], row["other"], action))
    return fixes


class _Found(NamedTuple):
    picture: Picture
    person: Person
    path: str  # absolute
    key: str  # of the person


def _parts(path: str) -> tuple[str, ...]:
    """From the last to the first, in one letter case."""
    spelled = path.replace("\\", "/").encode(errors="backslashreplace").decode()
    return tuple(part.strip() for part in reversed(folded(spelled).split("/")) if part not in ("", ".", ".."))


def row_key(kind: str, path: str, other: str) -> tuple[object, ...]:
    """What a finding keeps through a spreadsheet."""
    return kind, _parts(path), tuple(map(spreadsheet_key, _parts(other)))


class _Finder:
    """Finds a row's pictures, though the photos may have moved, and its people, though their names may be mangled."""

    def __init__(self, people: Sequence[Person], reader: Reader, fixes: Sequence[Fix]) -> None:
        self._people = defaultdict[str, list[Person]](list)
        self._by_path = {_parts(fix.path): list[_Found]() for fix in fixes}
        self._by_end = {(_parts(fix.path)[:2], spreadsheet_key(fix.person)): list[_Found]() for fix in fixes}
        lengths, taken = set(map(len, self._by_path)), defaultdict[Dataset, set[str]](set)
        for person in people:
            key = spreadsheet_key(unused_name(person.name, taken[person.parts[0][0]]))  # as in `class_titles`
            self._people[key].append(person)
            for picture in person.pictures():
                parts = _parts(path := os.path.abspath(reader.source_name(picture)))
                ends = {parts[:length] for length in lengths}
                for matches in (*map(self._by_path.get, ends), self._by_end.get((parts[:2], key))):
                    if matches is not None:
                        matches.append(_Found(picture, person, path, key))

    def _matches(self, fix: Fix) -> list[_Found]:
        """A record's key, or only the end of a path, counts only under the row's person."""
        parts, key = _parts(fix.path), spreadsheet_key(fix.person)
        whole = [each for each in self._by_path[parts] if each.key == key or not RECORD.search(each.path)]
        if whole or os.path.isdir(os.path.dirname(fix.path.replace("\\", "/"))):  # then the photos have not moved
            return whole
        return self._by_end[parts[:2], key]

    def pictures(self, fix: Fix) -> list[_Found]:
        """Several, if a list names one file several times."""

        def fit(found: _Found) -> tuple[int, bool, bool]:
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(_parts(fix.path), _parts(found.path), strict=False))
            return (
                len(list(shared)),
                found.path.endswith(fix.path.lstrip("./")),
                found.key == spreadsheet_key(fix.person),
            )

        matches = self._matches(fix)
        best_fit = max(map(fit, matches), default=None)
        best = [each for each in matches if fit(each) == best_fit]
        if len(paths := sorted({each.path for each in best})) > 1:
            raise FacemillError(f"{fix.place}: {fix.path} may be {paths[0]} or {paths[1]}")
        return best

    def person(self, name: str, source: Dataset | None, fix: Fix) -> Person | None:
        found = self._people[spreadsheet_key(name)]
        found = [each for each in found if any(source is part for part, _ in each.parts)] or found
        found = [each for each in found if each.name == name] or found
        if found[1:]:
            options = " or ".join(f"{each.name} of {each.source}" for each in found[:2])
            raise FacemillError(f"{fix.place}: {name} may be {options}")
        return found[0] if found else None

    def existing(self, name: str, source: Dataset | None, fix: Fix) -> Person:
        if person := self.person(name, source, fix):
            return person
        raise FacemillError(f"{fix.place}: the sources have nobody called {name}. A spreadsheet may have changed it.")

    def add(self, name: str, part_of: Person) -> None:
        person = Person(
            name,
            name if part_of.stable_name else "",
            [(part_of.parts[0][0], np.zeros(0, np.int64))],
            part_of.packed_before,
        )
        self._people[spreadsheet_key(name)].append(person)


@dataclass
class Fixed:
    people: list[Person]
    dropped: list[Picture] = field(default_factory=list)
    remark: str = ""


@dataclass
class _Plan:
    dropped: set[Picture] = field(default_factory=set)
    dropped_people: list[Person] = field(default_factory=list)
    moved: dict[Picture, Person] = field(default_factory=dict)
    merged: dict[Person, Person] = field(default_factory=dict)

    def final(self, person: Person) -> Person:
        while person in self.merged:
            person = self.merged[person]
        return person

    def take_for_picture(self, fix: Fix, found: _Found, finder: _Finder) -> None:
        picture = found.picture
        if fix.action == DROP:
            self.dropped.add(picture)
            return
        if fix.kind == MIXED and not finder.person(fix.other, picture.source, fix):
            finder.add(fix.other, found.person)
        other = finder.existing(fix.other, picture.source, fix)
        if self.moved.setdefault(picture, other) is not other:
            raise FacemillError(f"{fix.place}: another row moves {fix.path} to {self.moved[picture].name}")

    def take_for_person(self, fix: Fix, source: Dataset | None, finder: _Finder) -> None:
        person = self.final(finder.existing(fix.person, source, fix))
        if fix.action == DROP_PERSON:
            self.dropped_people.append(person)
        elif person is not (other := self.final(finder.existing(fix.other, source, fix))):
            self.merged[person] = other

    def take(self, fix: Fix, finder: _Finder) -> bool:
        """False if the sources no longer have what the row is about."""
        pictures = finder.pictures(fix)
        if fix.action in (MERGE, DROP_PERSON):  # its path is only an example
            if not (pictures or finder.person(fix.person, None, fix)):
                return False
            self.take_for_person(fix, pictures[0].picture.source if pictures else None, finder)
            return True
        is_own_original = fix.action == DROP and _parts(fix.other) == _parts(fix.path)
        for found in pictures[1:] if is_own_original else pictures:
            self.take_for_picture(fix, found, finder)
        return bool(pictures)

    def carry_out(self, people: Sequence[Person]) -> Fixed:
        fixed, gone = Fixed([]), set(map(self.final, self.dropped_people))
        numbers = {
            person: defaultdict[Dataset, list[int]](list)
            for person in (*people, *self.moved.values(), *self.merged.values())
        }
        for person in people:
            for picture in person.pictures():
                owner = self.final(self.moved.get(picture, person))
                if picture in self.dropped or owner in gone:
                    fixed.dropped.append(picture)
                else:
                    numbers[owner][picture.source].append(picture.number)
        for person, found in numbers.items():
            if found:
                person.parts = [(source, np.sort(each)) for source, each in found.items()]
                fixed.people.append(person)
        return fixed


def apply_fixes(path: Path, people: Sequence[Person], reader: Reader) -> Fixed:
    fixes, plan, done = [fix for fix in read_fixes(path) if fix.action != KEEP], _Plan(), Counter[str]()
    finder, absent = _Finder(people, reader, fixes), []
    for fix in sorted(fixes, key=lambda fix: fix.kind != MIXED):  # other rows may name the people that these add
        if plan.take(fix, finder):
            done[fix.action] += 1
        else:
            absent.append(fix)
    if len(absent) > done.total():
        raise FacemillError(
            f"{absent[0].place}: the sources have no {absent[0].path} under {absent[0].person}, and lack the "
            f"pictures of {len(absent):,} of the {len(fixes):,} fixes. Is the table that of another dataset?"
        )
    fixed = plan.carry_out(people)
    fixed.remark = (
        f"Applied {path}: {', '.join(f'{action} {count:,}' for action, count in done.items()) or 'nothing to do'}"
    )
    if absent:
        fixed.remark += f". The sources no longer have the pictures of {len(absent):,} rows, such as {absent[0].path}"
    return fixed
