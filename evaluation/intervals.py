"""95% intervals for a share of pairs. Pairs that share a person are not independent, so people are resampled."""

from dataclasses import dataclass

import numpy as np

TAIL = 0.025


def by_person(first: np.ndarray, second: np.ndarray, people: int) -> np.ndarray:
    """In how many of some pairs each person is. `first` and `second` are the pairs' people."""
    return np.bincount(first, minlength=people) + np.bincount(second[first != second], minlength=people)


@dataclass(frozen=True)
class Tally:
    """`hits` among `total` pairs, and how many of each have each person in them."""

    hits: int
    total: int
    hits_of: np.ndarray
    totals_of: np.ndarray

    @classmethod
    def of(cls, first: np.ndarray, second: np.ndarray, hit: np.ndarray, people: int) -> "Tally":
        hits_of, totals_of = by_person(first[hit], second[hit], people), by_person(first, second, people)
        return cls(int(hit.sum()), len(hit), hits_of, totals_of)

    def __add__(self, other: "Tally") -> "Tally":
        hits_of, totals_of = self.hits_of + other.hits_of, self.totals_of + other.totals_of
        return Tally(self.hits + other.hits, self.total + other.total, hits_of, totals_of)

    @property
    def share(self) -> float:
        return self.hits / self.total

    def _independent_pairs(self) -> float:
        """How many independent pairs would be as informative, by the variance when each person is left out in turn."""
        present = self.totals_of > 0
        people, left = int(present.sum()), self.total - self.totals_of[present]
        if not left.all():
            return 1.0
        if self.hits in (0, self.total):  # no variance shows, so each person, or each two, count once
            has_strangers = self.totals_of.sum() == 2 * self.total
            return min(self.total, people * (people - 1) / 2 if has_strangers else people)
        variance = (people - 1) * np.var((self.hits - self.hits_of[present]) / left)
        from scipy.special import ndtri, stdtrit

        for_few_people = (ndtri(TAIL) / stdtrit(people - 1, TAIL)) ** 2
        return float(for_few_people * self.total / max(1, variance * self.total / (self.share * (1 - self.share))))

    def interval(self) -> list[float]:
        """Clopper and Pearson's, at that number of pairs. It is not empty at a perfect score."""
        from scipy.special import betaincinv  # slow to import, and training needs none of it

        count = self._independent_pairs()
        hits, misses = self.share * count, (1 - self.share) * count
        lowest = betaincinv(hits, misses + 1, TAIL) if self.hits else 0
        highest = betaincinv(hits + 1, misses, 1 - TAIL) if self.hits < self.total else 1
        return [float(lowest), float(highest)]
