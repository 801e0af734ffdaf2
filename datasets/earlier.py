"""What earlier packs bind a new one to: who is held out, and who may have been trained on.

People are known again by their stable names, and by their pictures' checksums, which outlast a new name or label.
A holdout that has no checksums of its photos has their crops, and those are looked for by their appearance.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from facemill.datasets.cropping import Cropping
from facemill.datasets.holdout import HELD_OUT, HOLDOUT, ImagePair
from facemill.datasets.images import BadImage, decode
from facemill.datasets.lists import name_key
from facemill.datasets.lookalikes import Lookalikes
from facemill.datasets.names import Listed, read_people
from facemill.datasets.pairs import read_pairs
from facemill.datasets.parallel import ordered_map
from facemill.datasets.people import Person, Picture, Reader, checksum
from facemill.errors import FacemillError
from facemill.terminal import progress

Sighting = tuple[Person, Picture, str]  # with a checksum


@dataclass(frozen=True)
class Holdout:
    folder: Path
    pairs: list[ImagePair]
    people: list[Listed]  # nobody, if the folder has no table of them
    crops: list[frozenset[str]]  # each person's checksums, in no order

    @property
    def size(self) -> int:
        return len(self.people or self.crops)

    @property
    def pictures(self) -> list[frozenset[str]]:
        """Groups of checksums that are of one person each: of the crops, and of the photos that they were cut from."""
        return self.crops + [frozenset(row.checksums) for row in self.people]


def _owners(pairs: Sequence[ImagePair]) -> list[frozenset[str]]:
    """The images that matching pairs link up are one person's."""
    groups = {image: {image} for pair in pairs for image in (pair.first, pair.second)}
    for first, second, same in pairs:
        if same and groups[first] is not groups[second]:
            smaller, larger = sorted((groups[first], groups[second]), key=len)
            larger |= smaller
            groups.update(dict.fromkeys(smaller, larger))
    distinct = {id(group): group for group in groups.values()}
    return [frozenset(map(checksum, group)) for group in distinct.values()]


def read_holdouts(folders: Iterable[Path]) -> list[Holdout]:
    """The holdouts of those folders that have one, less any that another has all of."""
    found = []
    for folder in folders:
        if not (folder / HOLDOUT).exists():
            continue
        try:
            stored, people = read_pairs(folder / HOLDOUT), read_people(folder / HELD_OUT)
            if not people and (folder / HELD_OUT).exists():
                raise FacemillError(f"{folder / HELD_OUT} does not say who is in it")
        except FacemillError as error:
            raise FacemillError(f"cannot keep the holdout: {error}. Restore it, or pass --drop-holdout.") from None
        pairs = [
            ImagePair(stored.images[first], stored.images[second], same)
            for (first, second), same in zip(stored.pairs.tolist(), stored.same.tolist(), strict=True)
        ]
        found.append(Holdout(folder, pairs, list(people.values()), _owners(pairs)))
    kept: list[Holdout] = []
    for holdout in sorted(found, key=lambda each: (-len(each.pairs), -len(each.people))):
        if not any(set(holdout.pairs) <= set(other.pairs) for other in kept):
            kept.append(holdout)
    return kept


def _label_in(source: str, name: str) -> tuple[str, ...]:
    """A label or name together with the end of its source's path, which stays when the source is moved."""
    parts = Path(source).parts
    return (*parts[-2 if source.lower().endswith(".rec") else -1 :], name)


def _labels(person: Person) -> set[tuple[str, ...]]:
    return {_label_in(str(source.path), person.name) for source, _ in person.parts}


class Recognised:
    """The people of a new pack, held against the tables of earlier ones."""

    def __init__(
        self, people: Sequence[Person], cropping: Cropping, holdouts: Sequence[Holdout], trained: Sequence[Listed]
    ) -> None:
        self._people, self._trained = people, trained
        self._trained_names = {name_key(row.person) for row in trained if row.person}
        self._owners: dict[str, set[Person]] = defaultdict(set)  # by checksum
        self.in_holdout: set[Picture] = set()
        held = {each for holdout in holdouts for group in holdout.pictures for each in group}
        wanted = held | {each for row in trained for each in row.checksums}
        unrecorded = [each for each in holdouts if not (each.people and all(row.checksums for row in each.people))]
        by_bytes = self._checksums(cropping.reader) if wanted else ()
        for person, picture, found in chain(by_bytes, self._lookalikes(cropping, unrecorded)):
            if found in wanted:
                self._owners[found].add(person)
            if found in held:
                self.in_holdout.add(picture)

    def _checksums(self, reader: Reader) -> Iterable[Sighting]:
        def look(item: tuple[Person, Picture]) -> Sighting:
            try:
                return *item, checksum(reader.read(item[1]))
            except BadImage:
                return *item, ""

        items = ((person, picture) for person in self._people for picture in person.pictures())
        total = sum(person.count for person in self._people)
        return progress(ordered_map(look, items, 128), what="comparing", total=total)

    def _lookalikes(self, cropping: Cropping, holdouts: Sequence[Holdout]) -> Iterator[Sighting]:
        """The pictures that give one of the holdouts' crops, give or take the alignment, with that crop's checksum."""
        originals = {}
        for data in {image for holdout in holdouts for pair in holdout.pairs for image in (pair.first, pair.second)}:
            with suppress(BadImage):
                originals[checksum(data)] = decode(data)
        if not originals:
            return
        checksums = sorted(originals)
        known = Lookalikes([originals[each] for each in checksums])
        unsure = [person for person in self._people if not self._trained_by_name(person)]
        trial = Cropping(cropping.reader, cropping.cropper, cropping.not_aligned)  # whose account is not reported
        for crop in trial.crops(unsure, "recognising"):
            if crop.checksum in originals:
                continue
            if (place := known.find(decode(crop.data))) is not None:
                yield crop.person, crop.picture, checksums[place]

    def _trained_by_name(self, person: Person) -> bool:
        return person.packed_before or name_key(person.stable_name) in self._trained_names

    def _by_pictures(self, group: frozenset[str]) -> set[Person]:
        """Whoever has most of one person's pictures, or no others, is that person. One stray copy shows nothing."""
        hits = Counter(person for each in group for person in self._owners.get(each, ()))
        return {person for person, count in hits.items() if count > max(1, len(group) / 2) or count == person.count}

    def held_out(self, holdout: Holdout, trust_names: bool) -> tuple[set[Person], set[Person]]:
        """The people who are in a holdout, and those of them who are known by nothing but a label's number."""
        found = {person for group in holdout.pictures for person in self._by_pictures(group)}
        if len(found) < holdout.size:  # somebody is missing, and may have no more than one picture in the pairs
            single = (each for group in holdout.crops if len(group) == 1 for each in group)
            found.update(person for each in single for person in self._owners.get(each, ()))
        names = {row.name for row in holdout.people}
        renumbered = any(person.name.isdecimal() and person.name not in names for person in found)
        keys = {name_key(row.person) for row in holdout.people if row.person and trust_names}
        labels = {
            _label_in(row.source, row.name)
            for row in holdout.people
            if not (renumbered and row.name.isdecimal()) and not (row.person and trust_names)
        }
        found.update(person for person in self._people if person.stable_name and name_key(person.stable_name) in keys)
        by_label = {person for person in self._people if labels & _labels(person)} - found
        return found | by_label, {person for person in by_label if person.name.isdecimal()}

    def trained_on(self) -> set[Person]:
        """The people who were in an earlier training set, by any sign."""
        labels = {_label_in(row.source, row.name) for row in self._trained if not row.person and not row.checksums}
        found = {person for row in self._trained for each in row.checksums for person in self._owners.get(each, ())}
        for person in self._people:
            if self._trained_by_name(person) or labels & _labels(person):
                found.add(person)
        return found
