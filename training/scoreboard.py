"""A run's verification scores: the one place that knows which model is the best.

A set is known by a checksum of its content, since a score means nothing for another set of the same name.
"""

import hashlib
import statistics
from dataclasses import asdict, dataclass

import numpy as np

from facemill.datasets.pairs import PairSet
from facemill.training.state import State

Accuracies = dict[str, float]  # Accuracy-Flip, by the set's checksum


def set_checksum(pairs: PairSet) -> str:
    digest = hashlib.sha256(pairs.pairs.astype("<i8").tobytes() + pairs.same.astype(np.uint8).tobytes())
    for image in pairs.images:
        digest.update(image)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Entry:
    step: int
    score: float
    accuracies: Accuracies


def ranked(entries: list[Entry]) -> list[Entry]:
    """Best first. The later step wins a tie."""
    return sorted(entries, key=lambda entry: (-entry.score, -entry.step))


@dataclass
class Ranking:
    """The best steps by the mean over some sets, best first."""

    names: list[str]
    checksums: list[str]  # empty if an earlier release made the ranking, since it recorded none
    entries: list[Entry]


class Scoreboard:
    """The same on every rank. The checkpoints of all ranked steps are kept."""

    version = 1

    def __init__(self, checksums: dict[str, str], deciding: list[str], keep: int) -> None:
        self.checksums, self.deciding, self.keep = checksums, deciding, keep  # the first two are by name, in this job
        self.rankings: list[Ranking] = []  # the last one chose model_best
        self.highest: Accuracies = {}
        self.before: Accuracies = {}  # of the starting model
        self.highest_by_name: dict[str, float] = {}  # from a run that knew its sets only by name

    @property
    def _deciding_checksums(self) -> list[str]:
        return sorted(self.checksums[name] for name in self.deciding)

    @property
    def comparable(self) -> bool:
        """Whether model_best was chosen by the sets that decide in this job."""
        return bool(self.deciding and self.rankings) and self.rankings[-1].checksums == self._deciding_checksums

    @property
    def published(self) -> Entry | None:
        """The step that model_best is from."""
        return self.rankings[-1].entries[0] if self.rankings else None

    @property
    def ranked_steps(self) -> set[int]:
        return {entry.step for ranking in self.rankings for entry in ranking.entries}

    def score(self, accuracies: Accuracies) -> float | None:
        """The mean over the deciding sets, if they are all there."""
        if not self.deciding or not accuracies.keys() >= set(self._deciding_checksums):
            return None
        return round(statistics.fmean(map(accuracies.__getitem__, self._deciding_checksums)), 12)  # so ties are ties

    def note(self, accuracies: Accuracies) -> None:
        for checksum, accuracy in accuracies.items():
            self.highest[checksum] = max(accuracy, self.highest.get(checksum, 0))

    def _supersedes(self, ranking: Ranking) -> bool:
        return ranking.checksums == self._deciding_checksums if ranking.checksums else ranking.names == self.deciding

    def enter(self, step: int, accuracies: Accuracies) -> None:
        """Rank a step, if it has a score."""
        if (score := self.score(accuracies)) is None:
            return
        if not self.comparable:
            self.rankings = [each for each in self.rankings if not self._supersedes(each)]
            self.rankings.append(Ranking(self.deciding, self._deciding_checksums, []))
        ranking = self.rankings[-1]
        ranking.entries = ranked([*ranking.entries, Entry(step, score, accuracies)])[: self.keep]

    def by_name(self, accuracies: Accuracies) -> dict[str, float]:
        """Those of this job's sets."""
        return {name: accuracies[checksum] for name, checksum in self.checksums.items() if checksum in accuracies}

    def state(self) -> State:
        rankings = [asdict(each) for each in self.rankings]
        return State({"rankings": rankings, "highest": dict(self.highest), "before": dict(self.before)})

    def restore(self, state: State) -> None:
        self.rankings, self.highest, self.before = read_rankings(state), state.data["highest"], state.data["before"]
        self.highest_by_name = state.data.get("highest_by_name", {})


def read_rankings(state: State) -> list[Ranking]:
    return [
        Ranking(each["names"], each["checksums"], [Entry(**entry) for entry in each["entries"]])
        for each in state.data["rankings"]
    ]
