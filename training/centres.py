"""One rank's class centres and their optimiser's slots."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from facemill.engines.arrays import Array, Arrays

DRAW_ROWS = 1024
WEIGHT = "the weights"  # the other kinds are the slots, whose names have no space


class Selection(NamedTuple):
    """Some rows of one block."""

    block: int
    rows: slice | Array  # a slice can be worked on in place


class Centres:
    """The centres of the classes in `owned`, in blocks. They live in `home` and are worked on in `arrays`.

    A class's row has its `per_class` sub-centres side by side.
    """

    def __init__(
        self,
        owned: range,
        size: int,
        arrays: Arrays,
        *,
        home: Arrays | None = None,
        slots: Sequence[str] = (),
        per_class: int = 1,
    ) -> None:
        self.owned, self.size, self.arrays, self.home = owned, size, arrays, home or arrays
        self.per_class, self.width, self.kinds = per_class, per_class * size, (WEIGHT, *slots)
        self.block_rows = max(1, self.home.block_elements // self.width)
        lengths = [min(self.block_rows, len(owned) - start) for start in range(0, len(owned), self.block_rows)]
        self.blocks = {kind: [self.home.zeros(length, self.width) for length in lengths] for kind in self.kinds}

    def split(self, rows: Array) -> list[Array]:
        """A matrix for each sub-centre."""
        if self.per_class == 1:
            return [rows]
        return [rows[:, start : start + self.size] for start in range(0, self.width, self.size)]

    def randomise(self, seed: int, threads: int = 1) -> None:
        """Draw from N(0, 0.01). A class gets the same centre on any number of ranks."""

        def draw(first: int) -> tuple[int, np.ndarray]:
            start, stop = max(first, self.owned.start), min(first + DRAW_ROWS, self.owned.stop)
            values = np.random.default_rng([seed, 4, first]).standard_normal((stop - first, self.width), np.float32)
            values *= 0.01
            return start, values[start - first :]

        firsts = range(self.owned.start // DRAW_ROWS * DRAW_ROWS, self.owned.stop, DRAW_ROWS)
        with ThreadPoolExecutor(threads) as pool:
            for at in range(0, len(firsts), 2 * threads):
                for start, values in pool.map(draw, firsts[at : at + 2 * threads]):
                    self.write(WEIGHT, start, values)

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        start, stop = start - self.owned.start, stop - self.owned.start
        while start < stop:
            block, first = divmod(start, self.block_rows)
            count = min(stop - start, self.block_rows - first)
            yield block, slice(first, first + count)
            start += count

    def read(self, kind: str, start: int, stop: int) -> np.ndarray:
        """The WEIGHT or a slot of a range of classes, by global number."""
        return np.concatenate([self.home.numpy(self.blocks[kind][b][rows]) for b, rows in self._spans(start, stop)])

    def write(self, kind: str, start: int, values: np.ndarray) -> None:
        for block, rows in self._spans(start, start + len(values)):
            part, values = np.split(values, [rows.stop - rows.start])
            self.blocks[kind][block][rows] = self.home.array(part)

    def finite(self) -> bool:
        return all(np.isfinite(self.home.numpy(block.sum().reshape(1))).all() for block in self.blocks[WEIGHT])

    def select(self, rows: np.ndarray | None, most: int) -> Iterator[tuple[np.ndarray, Selection]]:
        """Cut sorted rows of this rank (None for all) into selections of at most `most` rows from one block."""
        for block, stored in enumerate(self.blocks[WEIGHT]):
            first = block * self.block_rows
            if rows is None:
                for start in range(0, len(stored), most):
                    stop = min(start + most, len(stored))
                    yield np.arange(first + start, first + stop), Selection(block, slice(start, stop))
            else:
                inside = rows[slice(*np.searchsorted(rows, [first, first + len(stored)]))]
                for part in np.array_split(inside, -(-len(inside) // most)) if len(inside) else ():
                    yield part, Selection(block, self.home.array(part - first))

    def fetch(self, kind: str, selection: Selection) -> Array:
        stored, rows = self.blocks[kind][selection.block], selection.rows
        values = stored[rows] if isinstance(rows, slice) else self.home.take(stored, rows)
        return values if self.home is self.arrays else self.arrays.array(self.home.numpy(values))

    def store(self, kind: str, selection: Selection, values: Array) -> None:
        """Put back what `fetch` gave, unless that was the stored rows themselves."""
        if self.home is not self.arrays:
            values = self.home.array(self.arrays.numpy(values))
        elif isinstance(selection.rows, slice):
            return
        self.blocks[kind][selection.block][selection.rows] = values
