"""Text lists as people save them: any usual separator, blank rows, comments, title lines and Windows paths."""

import csv
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from facemill.datasets.images import EXTENSIONS
from facemill.errors import FacemillError
from facemill.files import read_text

Row = TypeVar("Row")
LIST_SUFFIXES = (".lst", ".list", ".txt", ".csv", ".tsv")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d{1,3})?")
IMAGE_NAME = re.compile(rf"\.({'|'.join(extension[1:] for extension in EXTENSIONS)})\b", re.IGNORECASE)
OTHER_IMAGES = (".heic", ".heif", ".avif", ".tif", ".tiff", ".gif")  # data all the same, and named as unusable
LABEL_TITLES = ("label", "class", "class_id", "identity", "person", "person_id")
GROUPED = re.compile(r"\d{1,3}(\s\d{3})+([.,]\d+)?")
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
        if not line.strip(' \t;,|"\xa0') or (line.startswith("#") and line[1:2] in " #\t"):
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
    """An integer, exact however large, that may be written as `7`, `7.000000` or `7e0`."""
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


def _entry(titles: list[list[str]], fields: list[str]) -> Entry:
    words = [index for index, field in enumerate(fields) if not NUMBER.fullmatch(field)]
    ends = [index + 1 for index in words if fields[index].lower().endswith(EXTENSIONS + OTHER_IMAGES)]
    if not ends and not (len(words) == 1 and words[0] and re.search(r"[/\\][^\s,;]*[a-zA-Z]", fields[words[0]])):
        raise ValueError("the line has no image path")
    start, end = words[0], ends[0] if ends else words[0] + 1
    im2rec = start > 1 and end == len(fields)  # index, labels, path
    if not im2rec and len(fields) - end not in (1, 5, 11, 15):
        shapes = "'aligned path label [box] [landmarks]', 'index label path' or 'path label'"
        raise ValueError(f"expected {shapes}, with the label in plain digits")
    column = 1 if im2rec else end
    for title in titles:
        named = [index for index, name in enumerate(title) if name.lower() in LABEL_TITLES]
        if named and column not in named and len(title) == len(fields):
            raise FacemillError(f"its title has the label in column {named[0] + 1}, but it must be column {column + 1}")
    label = whole_number(fields[column], "label")
    if im2rec:
        return Entry(join_path(fields[start:end]), label)
    marks = tuple(float(field.replace(",", ".")) for field in fields[end + 1 :][-10:])
    return Entry(join_path(fields[min(start, 1) : end]), label, marks, fields[0] == "1")


def read_training_list(path: Path) -> Iterator[Entry]:
    """A list in InsightFace's dialect, in im2rec's, or of `path label`."""
    titles: list[list[str]] = []
    for _, entry in read_rows(path, partial(_entry, titles), titles):
        titles.clear()
        yield entry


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
        tails = (locate(root, name.split("/", cut)[-1]) for cut in range(1, name.count("/")))
        return next(filter(os.path.exists, tails), name)
    found = "/" if name.startswith("/") else root
    for part in filter(None, name.split("/")):
        matches = [part]
        if os.path.isdir(found) and not os.path.exists(os.path.join(found, part)):
            matches = _names(found, os.stat(found).st_mtime_ns).get(folded(part), [])
        if len(matches) != 1:
            return path
        found = os.path.join(found, matches[0])
    return found
