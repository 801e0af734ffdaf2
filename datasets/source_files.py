"""The file that each image of a packed set came from: `sources.tsv`, with a row for each key."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from facemill import files
from facemill.datasets.names import packed_people
from facemill.datasets.sets import Dataset, RecordSet
from facemill.errors import FacemillError

SOURCES = "sources.tsv"
COLUMNS = ("key", "path")


@contextmanager
def writing_sources(folder: Path) -> Iterator[Callable[[str], None]]:
    """Yields a function that takes each image's file, in the order of the keys."""
    with files.writing_table(folder / SOURCES) as write_row:
        write_row(COLUMNS)
        keys = itertools.count(1)
        yield lambda path: write_row((next(keys), path))


def source_names(dataset: Dataset) -> Callable[[int], str]:
    """What to call each image to a user: its file, also in a set that `pack` made of files."""
    path = dataset.path.with_name(SOURCES) if isinstance(dataset, RecordSet) and packed_people(dataset) else None
    if not (isinstance(dataset, RecordSet) and path and path.exists()):
        return dataset.name
    titles, *rows = files.read_table(path) or [[]]
    in_order = all(row[:1] == [str(key)] and len(row) == 2 for key, row in enumerate(rows, 1))
    if tuple(titles) != COLUMNS or not in_order or len(rows) < dataset.keys.max():
        raise FacemillError(f"{path} is not as pack wrote it for {dataset.path}. Pack again, or delete it.")
    paths = [row[1] for row in rows]
    return lambda index: paths[dataset.keys[index] - 1]
