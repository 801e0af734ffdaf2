"""Tables with titled columns, as we write them and as a spreadsheet saves them again."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from facemill import files
from facemill.datasets.lists import folded
from facemill.errors import FacemillError

SEPARATORS = "\t;,|"
TITLE_LINES = 20  # the row of titles is among the first so many


def spreadsheet_key(name: str) -> str:
    """What a name shares with its spellings in a table. A spreadsheet drops the zeros in front of a number."""
    key = " ".join(folded(name.encode(errors="backslashreplace").decode()).split())
    return key.lstrip("0") or "0" if key.isdecimal() else key


def _titles(line: str, separator: str) -> list[str]:
    return [cell.strip(' "\xa0#\r').lower() for cell in line.split(separator)]


def _find_titles(lines: list[str], columns: Sequence[str], path: Path) -> tuple[int, str]:
    """The line that has them, and its separator."""
    for number, line in enumerate(lines[:TITLE_LINES]):
        for separator in SEPARATORS:
            titles = _titles(line, separator)
            if all(titles.count(column) == 1 for column in columns):
                return number, separator
    raise FacemillError(f"{path} has no row of titles with the columns {', '.join(columns)}")


def read_titled(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, for messages, and its cells by their titles. The `columns` must be there, in any order."""
    lines = re.split(r"(?<=\n)", files.read_text(path))
    start, separator = _find_titles([line.rstrip("\n") for line in lines[:TITLE_LINES]], columns, path)
    titles = _titles(lines[start].rstrip("\n"), separator)
    rows = csv.reader(io.StringIO("".join(lines[start + 1 :])), delimiter=separator, strict=True)
    try:
        for row in rows:
            place, cells = f"{path}, line {start + 1 + rows.line_num}", [cell.strip(" \xa0") for cell in row]
            if any(cells[len(titles) :]):
                raise FacemillError(f"{place}: it has more cells than there are titles")
            if any(cells) and cells != titles:  # two tables may have been joined
                yield place, dict.fromkeys(titles, "") | dict(zip(titles, map(files.as_written, cells), strict=False))
    except csv.Error as error:
        raise FacemillError(f"{path}, line {start + 1 + rows.line_num}: {error}") from None
