"""Text lists as people save them: any usual separator, blank rows, comments, title lines and Windows paths."""

import csv
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from facemill.datasets.boxes import BoxForm, box_form, role_of
from facemill.datasets.images import EXTENSIONS
from facemill.errors import FacemillError
from facemill.files import read_text

Row = TypeVar("Row")
LIST_SUFFIXES = (".lst", ".list", ".txt", ".csv", ".tsv")
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
IMAGE_NAME = re.compile(rf"\.({'|'.join(extension[1:] for extension in EXTENSIONS)})\b", re.IGNORECASE)
OTHER_IMAGES = (".gif",)  # data all the same, and named as unusable
LIST_SHAPES = "'aligned path label [box] [landmarks]', 'index label path', 'path 0 label 0' or 'path label'"
LABEL_TITLES = ("label", "class", "class_id", "identity", "person", "person_id")
GROUPED = re.compile(r"\d{1,3}(\s\d{3})+([.,]\d+)?")
LONGEST_LINE = 8192
LONGEST_NUMBER = 100
FIELD = re.compile(r'"([^"]*)"|(\S+)')


def _splits(line: str) -> Iterator[list[str]]:
    """The ways to cut a line into fields, likeliest first."""
    for separator in "\t;,|":
        if separator in line:
            quoted = '"' in line
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if quoted else None
            fields = [field.strip() for field in fields or line.split(separator) if field.strip()]
            yield fields
            if any(map(GROUPED.fullmatch, fields)):  # cutting it at its space would make another number of it
                return
    yield [quoted or bare for quoted, bare in FIELD.findall(line)]


def _is_data(line: str) -> bool:
    """Whether a line that did not parse was meant as data all the same, and so is no title."""
    fields = next(_splits(line))
    return bool(IMAGE_NAME.search(line)) or (2 <= len(fields) <= 4 and sum(f.isdigit() for f in fields) >= 2)


def read_rows(
    path: Path, parse: Callable[[list[str]], Row], titles: list[list[str]] | None = None, header: bool = False
) -> Iterator[tuple[int, Row]]:
    """Each data line's number and what `parse` makes of its fields. `parse` raises ValueError to refuse them.

    Titles may stand before the first data line, and with `header` so may a line of counts. They go to `titles`.
    """
    started = False
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(line) > LONGEST_LINE:
            raise FacemillError(f"{path}, line {number}: it is over the limit of {LONGEST_LINE:,} characters")
        if not line.strip(' \t;,|"\xa0'):
            continue
        if line.startswith("#") and line[1:2] in " #\t":
            if titles is not None and not started and not header:  # a comment may name the columns
                titles.append(next(_splits(line.lstrip("# \t"))))
            continue
        cause = None
        for fields in _splits(line):
            try:
                row = parse(fields)
            except ValueError as error:
                cause = cause or error
            except FacemillError as error:
                raise FacemillError(f"{path}: {error}") from None
            else:
                started = True
                yield number, row
                break
        else:
            counts = header and re.fullmatch(r'[\s"]*\d+([\s;,|"]+\d+)?[\s;,|"]*', line)
            if started or (_is_data(line) and not counts):
                raise FacemillError(f"{path}, line {number}: {cause}: {line[:200]!r}")
            started = bool(counts)
            if titles is not None:
                titles.append(re.findall(r"\d+", line) if counts else next(_splits(line)))


def whole_number(text: str, what: str) -> int:
    """An integer, exact, that may be written as `7`, `7.000000` or `7e0`."""
    if len(text) > LONGEST_NUMBER:
        raise ValueError(f"the {what} must be a whole number of at most {LONGEST_NUMBER} digits")
    if text.isdecimal():
        return int(text)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"the {what} {text} may be {text[:-4]} or {text[:-4]}000; write it with digits only")
    value = Decimal(text.replace(",", ".")) if NUMBER.fullmatch(text) else None
    if value is None or value < 0 or value != int(value):
        raise ValueError(f"the {what} must be a whole number from 0 up, not {text!r}")
    if "e" in text.lower() and int(value.as_tuple().exponent) > 0:
        raise ValueError(f"the {what} {text} has lost its last digits, perhaps in a spreadsheet")
    return int(value)


def join_path(fields: list[str]) -> str:
    """A path from its fields: several, if spaces both separate the columns and occur in it."""
    return " ".join(fields).replace("\\", "/")


class Entry(NamedTuple):
    path: str
    label: int
    marks: tuple[float, ...] = ()  # where the face is: five landmarks, or else a box
    aligned: bool = False


class _EntryParser:
    """Makes an Entry of a line's fields. The titles above the first line say what the columns mean."""

    def __init__(self) -> None:
        self.titles: list[list[str]] = []
        self._box: BoxForm | None = None

    def __call__(self, fields: list[str]) -> Entry:
        words = [index for index, field in enumerate(fields) if not NUMBER.fullmatch(field)]
        ends = [index + 1 for index in words if fields[index].lower().endswith(EXTENSIONS + OTHER_IMAGES)]
        if not ends and not (len(words) == 1 and words[0] and re.search(r"[/\\][^\s,;]*[a-zA-Z]", fields[words[0]])):
            raise ValueError("the line has no image path")
        start, end = words[0], ends[0] if ends else words[0] + 1
        after = fields[end:]
        if start > 1 and not after:  # im2rec's index, labels and path
            return Entry(join_path(fields[start:end]), self._label(fields, 1))
        if start == 0 and len(after) == 3 and after[0] == after[2] == "0":  # MagFace's
            return Entry(join_path(fields[:end]), self._label(fields, end + 1))
        if len(after) not in (1, 5, 11, 15):
            raise ValueError(f"expected {LIST_SHAPES}, with the label in plain digits")
        label = self._label(fields, end)
        marks = tuple(float(field.replace(",", ".")) for field in after[1:][-10:])
        if not all(abs(mark) < 1e9 for mark in marks):
            raise ValueError("its box or landmarks are not in pixels")
        if len(marks) == 4:
            self._box = self._box or box_form(self.titles)
            marks = self._box.corners(marks)
        return Entry(join_path(fields[min(start, 1) : end]), label, marks, fields[0] == "1")

    def _label(self, fields: list[str], column: int) -> int:
        for title in self.titles:
            named = [index for index, name in enumerate(title) if name.lower() in LABEL_TITLES]
            if named and column not in named and len(title) == len(fields):
                raise FacemillError(
                    f"its title has the label in column {named[0] + 1}, but it must be column {column + 1}"
                )
            if len(title) == len(fields) > 4 and role_of(title[column]):
                raise FacemillError(f"its title has {title[column]} in column {column + 1}, where the label must be")
        return whole_number(fields[column], "label")

    def read(self, path: Path) -> Iterator[Entry]:
        for _, entry in read_rows(path, self, self.titles):
            if self.titles:
                self._box = self._box or box_form(self.titles)
                self.titles.clear()
            yield entry


def read_training_list(path: Path) -> Iterator[Entry]:
    """A list in InsightFace's dialect, in im2rec's, in MagFace's, or of `path label`."""
    return _EntryParser().read(path)


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def name_key(name: str) -> str:
    """What two names of one person share, whatever the letter case and the folders above, on disk or in a table."""
    return folded(name.rpartition("/")[2].encode(errors="backslashreplace").decode())


@lru_cache(maxsize=4096)
def _names(folder: str, changed: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder):
        names.setdefault(folded(name), []).append(name)
    return names


def locate(root: str, name: str) -> str:
    """The path of a listed file. A list made on Windows or macOS may differ from the disk in case or accents."""
    path = os.path.join(root, name)
    if os.path.exists(path):
        return path
    if re.match(r"[A-Za-z]:/", name):  # a path on a Windows drive: the longest end of it that is under the root
        tails = (_locate_parts(root, name.split("/", cut)[-1]) for cut in range(1, name.count("/")))
        return next(filter(os.path.exists, tails), name)
    return _locate_parts(root, name)


def _locate_parts(root: str, name: str) -> str:
    found = "/" if name.startswith("/") else root
    for part in filter(None, name.split("/")):
        matches = [part]
        if os.path.isdir(found) and not os.path.exists(os.path.join(found, part)):
            matches = _names(found, os.stat(found).st_mtime_ns).get(folded(part), [])
        if len(matches) != 1:
            return os.path.join(root, name)
        found = os.path.join(found, matches[0])
    return found
