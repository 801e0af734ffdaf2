"""`--groups FILE`: lines of a person and their group."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from facemill.datasets.lists import folded, name_key, read_rows
from facemill.datasets.pairs import PairSet
from facemill.datasets.tables import spreadsheet_key
from facemill.errors import FacemillError, some
from facemill.terminal import printable

log = logging.getLogger(__name__)
MOST_GROUPS = 100


def _key(name: str) -> str:
    return spreadsheet_key(name_key(name.replace("\\", "/")))


def _may_be_one(name: str, person: str) -> bool:
    """Of two names with one key. The folders above them count if both have some."""
    return "/" not in name or "/" not in person or folded(name) == folded(person)


def _row(fields: list[str]) -> tuple[str, str]:
    if len(fields) > 2:
        raise ValueError("expected a person and their group, and no other column")
    return fields[0], "".join(fields[1:])


def _group_of_each(path: Path, people: set[str]) -> dict[str, str]:
    """Rows about others, such as a row of titles, are passed over."""
    named, spelled, found = defaultdict[str, list[str]](list), dict[str, str](), dict[str, str]()
    for person in people:
        named[_key(person)].append(person)
    for number, (name, group) in read_rows(path, _row):
        matches = [name] if name in people else named.get(_key(name), [])
        matches = [person for person in matches if _may_be_one(name.replace("\\", "/"), person)]
        if matches[1:]:
            raise FacemillError(f"{path}, line {number}: {name} may be any of {some(sorted(matches))}")
        if matches and group:
            group = spelled.setdefault(folded(group), group)
            if found.setdefault(matches[0], group) != group:
                raise FacemillError(f"{path}, line {number}: {name} is in {found[matches[0]]} already, not in {group}")
    if len(spelled) > MOST_GROUPS:
        raise FacemillError(f"{path} has {len(spelled):,} groups, and the limit is {MOST_GROUPS}")
    return found


def with_groups(sets: list[PairSet], path: Path) -> list[PairSet]:
    """A set that has none of the file's people stays as it is."""
    grouped = []
    for pairs in sets:
        scored = {origin.person for origin in pairs.origins if origin.person}
        groups = _group_of_each(path, scored)
        if groups and (others := sorted(scored - groups.keys())):
            log.warning(
                "%s", printable(f"{path} puts {len(others):,} people of {pairs.title} in no group: {some(others, 3)}")
            )
        origins = [origin._replace(group=groups.get(origin.person, "")) for origin in pairs.origins]
        grouped.append(replace(pairs, origins=origins) if groups else pairs)
    if all(new is old for new, old in zip(grouped, sets, strict=True)):
        people = list(dict.fromkeys(origin.person for pairs in sets for origin in pairs.origins if origin.person))
        known = f"They are called {some(people, 3)}" if people else "A .bin names them only if pack or pairs made it"
        raise FacemillError(f"the first column of {path} has none of the people who are scored. {known}.")
    return grouped
