"""Choosing verification pairs among people who are held out of training."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from facemill.datasets.pairs import FOLDS
from facemill.errors import FacemillError

HOLDOUT, HELD_OUT, HELD_IMAGES = "holdout.bin", "holdout.tsv", "holdout.images.tsv"
AnyPair = TypeVar("AnyPair")
Image = tuple[int, int]  # a person, and one of that person's images


class ImagePair(NamedTuple):
    first: bytes
    second: bytes
    same: bool


def _matching(counts: Sequence[int], random: np.random.Generator) -> Iterator[tuple[Image, Image]]:
    """Every matching pair once. The people take turns, so that one with many images does not fill the set."""

    def of(person: int) -> Iterator[tuple[Image, Image]]:
        order = random.permutation(counts[person]).tolist()
        for gap in range(1, len(order)):
            yield from (((person, a), (person, b)) for a, b in zip(order, order[gap:], strict=False))

    people = [of(person) for person in random.permutation(len(counts)).tolist()]
    while people:
        turn = [(person, next(person, None)) for person in people]
        yield from (pair for _, pair in turn if pair)
        people = [person for person, pair in turn if pair]


def _non_matching(counts: Sequence[int], random: np.random.Generator) -> Iterator[tuple[Image, Image]]:
    seen = set()
    while True:
        people = sorted(random.choice(len(counts), 2, replace=False).tolist())
        first, second = ((person, int(random.integers(counts[person]))) for person in people)
        if (first, second) not in seen:
            seen.add((first, second))
            yield first, second


def choose_pairs(
    counts: Sequence[int], most: int, random: np.random.Generator, strangers: int = 0
) -> tuple[list[Image], list[bool]]:
    """Up to `most` pairs, as two images each and a flag. Each of ten folds is half matching, and no pair repeats.

    `strangers` are images of other people, for non-matching pairs only. They count as those of one last person.
    """
    everybody = [*counts, strangers] if strangers else counts
    matching = sum(count * (count - 1) // 2 for count in counts)
    others = (sum(everybody) ** 2 - sum(count**2 for count in everybody)) // 2
    each = min(matching, others, most // 2) // FOLDS
    if not each:
        raise FacemillError(
            f"the {len(counts)} people to hold out give {matching} matching and {others} non-matching pairs, and ten "
            "folds need 10 of each. Hold out more people."
        )
    kinds = [list(islice(kind, each * FOLDS)) for kind in (_matching(counts, random), _non_matching(everybody, random))]
    pairs = [pair for fold in range(FOLDS) for kind in kinds for pair in kind[fold::FOLDS]]
    return [image for pair in pairs for image in pair], ([True] * each + [False] * each) * FOLDS


def join_folds(sets: Sequence[Sequence[AnyPair]]) -> list[AnyPair]:
    """Several sets of pairs as one, in which every pair stays in its fold and none repeats."""
    joined = (
        pair
        for fold in range(FOLDS)
        for pairs in sets
        for pair in pairs[len(pairs) * fold // FOLDS : len(pairs) * (fold + 1) // FOLDS]
    )
    return list(dict.fromkeys(joined))
