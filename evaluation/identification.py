"""1:N search: rank-k for probes who are in the gallery, and TPIR at FPIR with those who are not."""

from typing import Any

import numpy as np

from facemill.evaluation.metrics import threshold_at
from facemill.evaluation.rates import FARS, allowed, far_name

RANKS = (1, 5, 10, 20)
BLOCK = 2048  # probes and entries compared at a time
TIE = 1e-6  # float32 products of equal vectors differ by about this much with the order of the sum
NOBODY = -1


def _best_mates(probes: np.ndarray, people: np.ndarray, gallery: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each probe's highest cosine to an entry of its own person."""
    order = np.argsort(owners, kind="stable")
    firsts, ends = (np.searchsorted(owners[order], people, side) for side in ("left", "right"))
    best = np.full(len(probes), -np.inf, np.float32)
    for offset in range((ends - firsts).max()):
        rows = np.flatnonzero(firsts + offset < ends)
        scores = np.einsum("ij,ij->i", probes[rows], gallery[order[firsts[rows] + offset]])
        best[rows] = np.maximum(best[rows], scores)
    return best


class Search:
    """Keeps a few numbers for each probe while the entries stream past, so no table of scores is ever held."""

    def __init__(
        self, probes: np.ndarray, people: np.ndarray, gallery: np.ndarray, owners: np.ndarray, candidates: int = 1
    ) -> None:
        """Unit vectors, each with its person. A probe's is NOBODY if they are not in the gallery."""
        self.probes, self.people, self.mated = probes, people, people != NOBODY
        self.mate_scores = _best_mates(probes, people, gallery, owners)
        self.ranks = np.ones(len(probes), np.int64)  # a tie with someone else counts against the mate
        self.best_scores = np.full((len(probes), candidates), -np.inf, np.float32)  # the highest first
        self.best_entries = np.zeros((len(probes), candidates), np.int64)
        self.entries = 0
        self.add(gallery, owners)

    def _keep_best(self, rows: slice, scores: np.ndarray, first: int) -> None:
        best_scores, best_entries = self.best_scores[rows], self.best_entries[rows]
        changed, count = np.flatnonzero(scores.max(1) > best_scores[:, -1]), best_scores.shape[1]
        joined = np.hstack([best_scores[changed], scores[changed]])
        places = np.argpartition(-joined, count - 1)[:, :count]
        places = np.take_along_axis(places, np.argsort(-np.take_along_axis(joined, places, 1)), 1)
        earlier = np.take_along_axis(best_entries[changed], places.clip(max=count - 1), 1)
        best_scores[changed] = np.take_along_axis(joined, places, 1)
        best_entries[changed] = np.where(places < count, earlier, first + places - count)

    def add(self, entries: np.ndarray, owners: np.ndarray | None = None) -> None:
        """Without `owners`, they are distractors."""
        for first in range(0, len(entries), BLOCK):
            for start in range(0, len(self.probes), BLOCK):
                rows, columns = slice(start, start + BLOCK), slice(first, first + BLOCK)
                scores = self.probes[rows] @ entries[columns].T
                ahead = scores >= self.mate_scores[rows, None] - TIE
                if owners is not None:
                    ahead &= self.people[rows, None] != owners[columns]
                self.ranks[rows] += ahead.sum(1)
                self._keep_best(rows, scores, self.entries + first)
        self.entries += len(entries)

    def figures(self) -> dict[str, Any]:
        ranks, scores = self.ranks[self.mated], self.mate_scores[self.mated]
        strangers = -self.best_scores[~self.mated, 0]
        thresholds = {fpir: -threshold_at(strangers, fpir) for fpir in FARS if allowed(fpir, len(strangers))}
        return {
            "entries": self.entries,
            "mated_probes": len(ranks),
            "non_mated_probes": len(strangers),
            "rank": {str(k): float((ranks <= k).mean()) for k in RANKS if k <= self.entries},
            "tpir_at_fpir": {
                far_name(fpir): {"tpir": float(((ranks <= 1) & (scores > at)).mean()), "threshold_cosine": at}
                for fpir, at in thresholds.items()
            },
        }
