"""`pack --fixes`: applying the table that `clean` wrote, as a person or a spreadsheet has left it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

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
Owned = tuple[Picture, Person]


@dataclass(frozen=True)
class Fix:
    place: str
    kind: str
    path: str
    person: str
    other: str
    action: str


def read_fixes(path: Path) -> list[Fix]:
    """Those that are to be carried out. An empty action means keep."""
    fixes = []
    for place, row in read_titled(path, [column for column in COLUMNS if column != "score"]):
        action = re.sub(r"[-_\s]+", " ", row["action"].lower()) or KEEP
        if action not in ACTIONS:
            raise FacemillError(f"{place}: {unknown('action', row['action'], ACTIONS)}")
        if action in (MOVE, MERGE) and not row["other"]:
            raise FacemillError(f"{place}: {action} needs a person in the column other")
        if action != KEEP:
            fixes.append(Fix(place, row["kind"].lower(), row["path"], row["person"], row["other"], action))
    return fixes


def _parts(path: str) -> list[str]:
    """From the last to the first, in one letter case."""
    spelled = path.replace("\\", "/").encode(errors="backslashreplace").decode()
    return [folded(part).strip() for part in reversed(spelled.split("/")) if part not in ("", ".", "..")]


class _Finder:
    """Finds a row's picture, though the photos may have moved, and its people, though their names may be mangled."""

    def __init__(self, people: Sequence[Person], reader: Reader, fixes: Sequence[Fix]) -> None:
        self._reader, wanted = reader, {tuple(_parts(fix.path)[:2]) for fix in fixes}
        self._pictures = defaultdict[tuple[str, ...], list[Owned]](list)
        self._people = defaultdict[str, list[Person]](list)
        self._titles: dict[Person, str] = {}
        taken = defaultdict[Dataset, set[str]](set)
        for person in people:
            title = unused_name(person.name, taken[person.parts[0][0]])  # as `class_titles` tells namesakes apart
            self._people[spreadsheet_key(title)].append(person)
            self._titles[person] = title
            for picture in person.pictures():
                parts = _parts(os.path.abspath(reader.source_name(picture)))
                for end in wanted.intersection((tuple(parts[:1]), tuple(parts[:2]))):
                    self._pictures[end].append((picture, person))

    def _fit(self, fix: Fix, picture: Picture, person: Person) -> tuple[int, bool, bool] | None:
        """How well it fits the row. A record's key, or the end of a path, counts only under the row's person."""
        name, parts = os.path.abspath(self._reader.source_name(picture)), _parts(fix.path)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(parts, _parts(name), strict=False))))
        same_person = spreadsheet_key(self._titles[person]) == spreadsheet_key(fix.person)
        if not same_person and (shared < len(parts) or RECORD.search(name)):
            return None
        return shared, name.endswith(fix.path.lstrip("./")), same_person

    def picture(self, fix: Fix) -> Owned | None:
        fits = [
            (fit, owned) for owned in self._pictures[tuple(_parts(fix.path)[:2])] if (fit := self._fit(fix, *owned))
        ]
        best = [owned for fit, owned in fits if fit == max(each for each, _ in fits)]
        if len(names := sorted({self._reader.source_name(picture) for picture, _ in best})) > 1:
            raise FacemillError(f"{fix.place}: {fix.path} may be {names[0]} or {names[1]}")
        return best[-1] if best else None  # a list may name one file twice

    def person(self, name: str, source: Dataset, place: str) -> Person | None:
        found = self._people[spreadsheet_key(name)]
        found = [each for each in found if any(source is part for part, _ in each.parts)] or found
        found = [each for each in found if each.name == name] or found
        if found[1:]:
            raise FacemillError(
                f"{place}: {name} may be {found[0].name} of {found[0].source}, or {found[1].name} of {found[1].source}"
            )
        return found[0] if found else None

    def add(self, name: str, part_of: Person) -> Person:
        person = Person(
            name,
            name if part_of.stable_name else "",
            [(part_of.parts[0][0], np.zeros(0, np.int64))],
            part_of.packed_before,
        )
        self._people[spreadsheet_key(name)].append(person)
        return person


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

    def take(self, fix: Fix, picture: Picture, person: Person, finder: _Finder) -> None:
        if fix.action == DROP:
            self.dropped.add(picture)
            return
        if fix.action == DROP_PERSON:
            self.dropped_people.append(person)
            return
        other = finder.person(fix.other, picture.source, fix.place)
        if other is None and fix.kind != MIXED:
            raise FacemillError(
                f"{fix.place}: the sources have nobody called {fix.other}. A spreadsheet may have changed the name."
            )
        other = other or finder.add(fix.other, person)
        if fix.action == MOVE and self.moved.setdefault(picture, other) is not other:
            raise FacemillError(f"{fix.place}: an earlier row moves {fix.path} to {self.moved[picture].name}")
        if fix.action == MERGE and self.final(person) is not self.final(other):
            self.merged[self.final(person)] = self.final(other)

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
    fixes, plan, done = read_fixes(path), _Plan(), Counter[str]()
    finder, absent = _Finder(people, reader, fixes), []
    for fix in fixes:
        if found := finder.picture(fix):
            plan.take(fix, *found, finder)
            done[fix.action] += 1
        elif fix.action in (MERGE, DROP_PERSON) and (
            person := finder.person(fix.person, people[0].parts[0][0], fix.place)
        ):
            plan.take(fix, next(person.pictures()), person, finder)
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
