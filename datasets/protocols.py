"""Lists of pairs: LFW's, CALFW's and CPLFW's, lines of two paths and a flag, and CFP's `Protocol` folder."""

import logging
import math
import os
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from facemill.datasets.images import EXTENSIONS
from facemill.datasets.lists import IMAGE_NAME, NUMBER, join_path, locate, read_rows, whole_number
from facemill.datasets.pairs import FOLDS
from facemill.errors import FacemillError

log = logging.getLogger(__name__)
FLAG_WORDS = dict.fromkeys(("true", "yes", "same"), "1") | dict.fromkeys(
    ("false", "no", "diff", "different", "-1"), "0"
)


class Pair(NamedTuple):
    first: str
    second: str
    same: bool
    place: str = ""  # the file and line that it came from


class _Half(NamedTuple):
    """A line of CALFW's or CPLFW's list, where a pair takes two. The flag is 0, or else a matching pair's fold."""

    name: str
    flag: int


def _flag(text: str) -> bool | None:
    text = FLAG_WORDS.get(text.lower(), text)
    if not NUMBER.fullmatch(text) or whole_number(text, "flag") > 1:
        return None
    return whole_number(text, "flag") == 1


def _line(fields: list[str]) -> Pair | _Half:
    """What a line says, with its images named as it names them. An LFW name has no extension."""
    ends = [index + 1 for index, field in enumerate(fields) if IMAGE_NAME.search(field)]
    if ends == [len(fields) - 1] and len(IMAGE_NAME.findall(" ".join(fields))) == 1:
        return _Half(join_path(fields[:-1]), whole_number(FLAG_WORDS.get(fields[-1].lower(), fields[-1]), "flag"))
    if ends[1:] == [len(fields) - 1] and (same := _flag(fields[-1])) is not None:
        return Pair(join_path(fields[: ends[0]]), join_path(fields[ends[0] : -1]), same)
    if ends[1:] == [len(fields)] and (same := _flag(fields[0])) is not None:
        return Pair(join_path(fields[1 : ends[0]]), join_path(fields[ends[0] :]), same)
    if ends:
        raise ValueError("expected two image paths, with a flag of 1 or 0 before or after them")
    if len(fields) == 3:
        fields = [*fields[:2], fields[0], fields[2]]
    if len(fields) != 4:
        raise ValueError("expected 'name number number', 'name number name number' or 'path path flag'")
    first, second = (
        f"{name}/{name}_{whole_number(number, 'image number'):04d}" for name, number in (fields[:2], fields[2:])
    )
    return Pair(first, second, fields[0].casefold() == fields[2].casefold())


def _join_halves(path: Path, halves: list[tuple[str, _Half]]) -> list[Pair]:
    """The pairs of a two-line list. If all the matching ones come first, fold k joins the k-th tenth of each kind."""
    if len(halves) % 2:
        raise FacemillError(f"{halves[-1][0]}: a pair takes two lines, and this one has no second. Is it cut off?")
    pairs, folds = [], []
    for (place, first), (second_place, second) in zip(halves[::2], halves[1::2], strict=True):
        if first.flag != second.flag or first.flag > FOLDS:
            raise FacemillError(f"{second_place}: the two lines of a pair must have one flag, from 0 to {FOLDS}")
        pairs.append(Pair(first.name, second.name, first.flag > 0, place))
        folds.append(first.flag)
    count = sum(pair.same for pair in pairs)
    if not all(pair.same for pair in pairs[:count]):
        return pairs
    if 2 * count != len(pairs):
        raise FacemillError(
            f"{path} has {count:,} matching pairs and then {len(pairs) - count:,} others, where such a list has as "
            "many of each. Is it cut off?"
        )
    matching = [pairs[index] for index in sorted(range(count), key=folds.__getitem__)]
    tenths = pairwise(count * fold // FOLDS for fold in range(FOLDS + 1))
    return [pair for start, end in tenths for kind in (matching, pairs[count:]) for pair in kind[start:end]]


def _check_header(path: Path, counts: list[int], pairs: list[Pair]) -> None:
    """LFW's header is folds and matching pairs in each, or matching pairs alone. Other lists count all their pairs."""
    promised = 2 * math.prod(counts)
    as_in_lfw = all(pair.same for pair in pairs[: counts[-1]])  # as a list that is cut in half would be
    if len(pairs) == promised or (2 * len(pairs) == promised and not as_in_lfw):
        return
    matching = sum(pair.same for pair in pairs)
    if counts == [matching, len(pairs) - matching] and 2 * len(pairs) != promised:  # it counts each kind
        return
    if len(pairs) < promised:
        raise FacemillError(
            f"{path} has {len(pairs)} pairs, but its header promises {promised}, so it is cut off. Copy it again or, "
            "if you shortened it, delete the header."
        )
    log.warning("%s has %d pairs, more than the %d that its header says. All are used.", path, len(pairs), promised)


def _existing(root: Path, name: str, place: str) -> str:
    endings = [""] if IMAGE_NAME.search(name) else EXTENSIONS
    for ending in endings:
        if os.path.isfile(path := locate(str(root), name + ending)):
            return path
    raise FacemillError(f"{place}: there is no image {root / name}{endings[0]}. Is --images the right folder?")


def read_named_pairs(path: Path) -> list[Pair]:
    """A list's pairs in the order in which they are scored, with the images named as the list names them."""
    titles: list[list[str]] = []
    lines = [(f"{path}, line {number}", row) for number, row in read_rows(path, _line, titles, header=True)]
    if not lines:
        raise FacemillError(f"{path} lists no pairs")
    for place, row in lines:
        if type(row) is not type(lines[0][1]):
            raise FacemillError(f"{place}: expected as many images as on the lines above it")
    pairs = [row._replace(place=place) for place, row in lines if isinstance(row, Pair)]
    pairs = pairs or _join_halves(path, [(place, row) for place, row in lines if isinstance(row, _Half)])
    if titles and 1 <= len(titles[-1]) <= 2 and all(text.isdecimal() and len(text) < 20 for text in titles[-1]):
        _check_header(path, [int(text) for text in titles[-1]], pairs)
    return pairs


def read_pair_list(path: Path, images: Path) -> list[Pair]:
    return [
        Pair(_existing(images, first, place), _existing(images, second, place), same, place)
        for first, second, same, place in read_named_pairs(path)
    ]


def _numbered_path(fields: list[str]) -> tuple[int, str]:
    if len(fields) < 2:
        raise ValueError("expected a number and a path")
    return whole_number(fields[0], "image number"), join_path(fields[1:])


def _two_numbers(tables: list[dict[int, str]], fields: list[str]) -> list[str]:
    numbers = [whole_number(field, "image number") for field in fields]
    if len(numbers) != 2 or not all(number in table for number, table in zip(numbers, tables, strict=False)):
        raise ValueError("expected two image numbers that the Pair_list files have")
    return [table[number] for number, table in zip(numbers, tables, strict=True)]


def read_cfp(protocol: Path, split: str, images: Path | None) -> list[Pair]:
    """`split` is FP or FF. `images` may be the CFP folder, its `Data/Images`, or None for the lists' own paths."""
    folds = sorted(path.parent for path in protocol.glob(f"Split/{split}/*/same.txt"))
    if not folds:
        raise FacemillError(f"{protocol} is not CFP's Protocol folder: it has no Split/{split}/*/same.txt")
    tables = [dict(row for _, row in read_rows(protocol / f"Pair_list_{kind}.txt", _numbered_path)) for kind in split]

    def find(name: str, place: str) -> str:
        if images is None:
            return _existing(protocol, name, place)
        tails = [name.split("/", cut)[-1] for cut in (1, 2, 3)]
        return _existing(images, next((tail for tail in tails if os.path.exists(images / tail)), tails[-1]), place)

    parts = [fold / name for fold in folds for name in ("same.txt", "diff.txt")]
    rows = {path: list(read_rows(path, partial(_two_numbers, tables))) for path in parts}
    longest = max(map(len, rows.values()))
    pairs = []
    for path in parts:
        if len(rows[path]) < max(longest, 1):
            raise FacemillError(f"{path} is cut off: it has {len(rows[path])} pairs, and another part has {longest}")
        for number, (first, second) in rows[path]:
            place = f"{path}, line {number}"
            pairs.append(Pair(find(first, place), find(second, place), path.name == "same.txt", place))
    return pairs
