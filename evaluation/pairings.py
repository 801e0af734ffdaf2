"""The pairs on which a threshold is set: all pairs of a set's images if its people are known, else those it lists."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from facemill.datasets.pairs import PairSet
from facemill.evaluation.intervals import by_person

TILE = 2048  # images on each side


class Scored(NamedTuple):
    """Pairs, by their images' numbers."""

    first: np.ndarray
    second: np.ndarray
    cosines: np.ndarray

    @classmethod
    def joined(cls, parts: list["Scored"]) -> "Scored":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, chosen: np.ndarray | slice) -> "Scored":
        return Scored(self.first[chosen], self.second[chosen], self.cosines[chosen])

    def highest(self, count: int) -> "Scored":
        """The highest comes first."""
        kept = self.take(np.argpartition(-self.cosines, count)[:count]) if len(self.cosines) > count else self
        return kept.take(np.argsort(-kept.cosines, kind="stable"))

    def lowest(self, count: int) -> "Scored":
        negated = self._replace(cosines=-self.cosines).highest(count)
        return negated._replace(cosines=-negated.cosines)


class Pairing(ABC):
    """`vectors` are the images' embeddings at unit length."""

    name: str

    def __init__(self, people: np.ndarray) -> None:
        self.people, self.person_count = people, int(people.max()) + 1

    @abstractmethod
    def impostors_by_person(self, among: np.ndarray) -> np.ndarray:
        """In how many non-matching pairs each person is, of those whose two images are both `among`."""

    @abstractmethod
    def impostor_weight(self, weights: np.ndarray) -> float:
        """The sum over the non-matching pairs of the product of their two people's weights."""

    @abstractmethod
    def nearest_impostors(self, vectors: np.ndarray, count: int) -> Scored:
        """The non-matching pairs with the highest cosines, in order."""

    @abstractmethod
    def matches(self, vectors: np.ndarray) -> Iterator[Scored]:
        """The matching pairs, some at a time."""

    @property
    def impostors(self) -> int:
        return int(self.impostors_by_person(np.ones(len(self.people), bool)).sum()) // 2


class ListedPairs(Pairing):
    name = "listed"

    def __init__(self, people: np.ndarray, pairs: np.ndarray, same: np.ndarray) -> None:
        super().__init__(people)
        self._matching, self._others = pairs[same].T, pairs[~same].T

    @property
    def impostors(self) -> int:
        return self._others.shape[1]

    def impostors_by_person(self, among: np.ndarray) -> np.ndarray:
        first, second = self.people[self._others[:, among[self._others].all(0)]]
        return by_person(first, second, self.person_count)

    def impostor_weight(self, weights: np.ndarray) -> float:
        return float(weights[self.people[self._others]].prod(0).sum())

    @staticmethod
    def _scored(vectors: np.ndarray, pairs: np.ndarray) -> Scored:
        parts = np.array_split(pairs, 1 + pairs.shape[1] // TILE, axis=1)
        return Scored.joined([Scored(a, b, np.einsum("ij,ij->i", vectors[a], vectors[b])) for a, b in parts])

    def nearest_impostors(self, vectors: np.ndarray, count: int) -> Scored:
        return self._scored(vectors, self._others).highest(count)

    def matches(self, vectors: np.ndarray) -> Iterator[Scored]:
        yield self._scored(vectors, self._matching)


class AllPairs(Pairing):
    """A tile at a time, with the images in the order of their people. So matching pairs lie near the diagonal."""

    name = "all"

    def __init__(self, people: np.ndarray) -> None:
        super().__init__(people)
        self._order, self._counts = np.argsort(people, kind="stable").astype(np.int32), np.bincount(people)

    def impostors_by_person(self, among: np.ndarray) -> np.ndarray:
        counts = np.bincount(self.people[among], minlength=self.person_count)
        return counts * (counts.sum() - counts)

    def impostor_weight(self, weights: np.ndarray) -> float:
        images = weights * self._counts.astype(np.float64)
        return float(images.sum() ** 2 - images @ images) / 2

    def _tiles(self, vectors: np.ndarray, matching: bool) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Rows, columns and cosines. Those of the other kind of pair, and of a pair's second mention, are -inf."""
        blocks = [self._order[start : start + TILE] for start in range(0, len(self._order), TILE)]
        for number, rows in enumerate(blocks):
            of_rows = vectors[rows]
            for columns in blocks[number:]:
                share_people = self.people[columns[0]] <= self.people[rows[-1]]
                if matching and not share_people:
                    break
                cosines = of_rows @ vectors[columns].T
                if share_people:
                    cosines[(self.people[rows, None] == self.people[columns]) != matching] = -np.inf
                if columns is rows:
                    cosines[np.tri(len(rows), dtype=bool)] = -np.inf
                yield rows, columns, cosines

    @staticmethod
    def _above(floor: float, rows: np.ndarray, columns: np.ndarray, cosines: np.ndarray) -> Scored:
        places = np.flatnonzero(cosines > floor)
        return Scored(rows[places // len(columns)], columns[places % len(columns)], cosines.ravel()[places])

    def nearest_impostors(self, vectors: np.ndarray, count: int) -> Scored:
        parts, held, floor = [], 0, -np.inf
        for tile in self._tiles(vectors, matching=False):
            parts.append(self._above(floor, *tile))
            held += len(parts[-1].cosines)
            if held > 2 * count:
                parts, held = [Scored.joined(parts).highest(count)], count
                floor = parts[0].cosines[-1]
        return Scored.joined(parts).highest(count)

    def matches(self, vectors: np.ndarray) -> Iterator[Scored]:
        return (self._above(-np.inf, *tile) for tile in self._tiles(vectors, matching=True))


def people_of(pairs: PairSet) -> np.ndarray:
    """Each image's person. In a set that names none, the images that matching pairs link up count as one's."""
    if pairs.names_people:
        return np.unique([origin.person for origin in pairs.origins], return_inverse=True)[1]
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(pairs.same.sum()), pairs.pairs[pairs.same].T), (len(pairs.images),) * 2)
    return csgraph.connected_components(links, directed=False)[1]


def pairing_of(pairs: PairSet) -> Pairing:
    people = people_of(pairs)
    if pairs.names_people and 1 < people.max() + 1 < len(people):
        return AllPairs(people)
    return ListedPairs(people, pairs.pairs, pairs.same)
