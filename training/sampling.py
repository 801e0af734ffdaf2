"""Which of a rank's classes take part in a step."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

SAMPLING = 3  # keeps this random stream apart from those of the loader and the centres


def sample(owned: int, positives: np.ndarray, ratio: float, random: np.random.Generator) -> np.ndarray | None:
    """Sorted rows: all of the sorted, distinct `positives`, and others drawn uniformly. None means every row."""
    wanted = max(int(owned * ratio), len(positives), 1)
    if wanted >= owned:
        return None
    drawn = np.sort(random.choice(owned - len(positives), wanted - len(positives), replace=False, shuffle=False))
    drawn += np.searchsorted(positives - np.arange(len(positives)), drawn, "right")  # step over the positives
    return np.insert(drawn, np.searchsorted(drawn, positives), positives)


class Draw(NamedTuple):
    rows: np.ndarray | None  # of this rank's centres; None means every row
    random: np.random.Generator  # for whatever else the step leaves to chance


class Sampler:
    """A step's draw depends only on the seed, the rank, the place in the run and the labels.

    Drawing from ten million classes takes longer than a GPU's step, so a thread draws ahead for the expected labels.
    """

    def __init__(self, owned: range, ratio: float, seed: int, rank: int) -> None:
        self.owned, self.ratio, self.seed, self.rank = owned, ratio, seed, rank
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._ahead: dict[tuple[int, bytes], Future[Draw]] = {}

    def _draw(self, labels: np.ndarray, seen: int) -> Draw:
        random = np.random.default_rng([self.seed, SAMPLING, seen, self.rank])
        mine = labels[(labels >= self.owned.start) & (labels < self.owned.stop)]
        positives = np.unique(mine).astype(np.int64) - self.owned.start
        return Draw(sample(len(self.owned), positives, self.ratio, random), random)

    def expect(self, labels: np.ndarray, seen: int) -> None:
        """Start on the draw of the step after `seen` images. If its labels turn out to differ, it is drawn again."""
        self._ahead = {(seen, labels.tobytes()): self._thread.submit(self._draw, labels, seen)}

    def draw(self, labels: np.ndarray, seen: int) -> Draw:
        ahead = self._ahead.pop((seen, labels.tobytes()), None)
        return ahead.result() if ahead else self._draw(labels, seen)
