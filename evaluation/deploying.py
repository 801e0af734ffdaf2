"""The threshold to deploy: set at a false accept rate, without the mirror. A cosine above it is accepted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from facemill.datasets.pairs import PairSet
from facemill.errors import FacemillError
from facemill.evaluation.intervals import TAIL, Tally, by_person
from facemill.evaluation.pairings import Pairing, Scored, pairing_of
from facemill.evaluation.rates import FAR, FARS, allowed, far_name

LEAST_FALSE_ACCEPTS = 3  # that a rate must allow, for a threshold to be set at it
PAIRS_OF_TWO_PEOPLE = 100  # more pairs of the same two people tell no more about strangers
MOST_KEPT = 10_000_000  # non-matching pairs, of 12 bytes each
DEPTH = 10  # times as many pairs as the rate allows are kept, if there is room
STEPS = 48  # other thresholds, among which a resampled set finds its own
RESAMPLINGS = 1000
WORST = 12  # mistakes of each kind that are kept


def least_far(pairing: Pairing) -> float:
    """The lowest rate that the pairs support, rounded up to one digit."""
    two_people = pairing.person_count * (pairing.person_count - 1) // 2
    exact = LEAST_FALSE_ACCEPTS / min(pairing.impostors, PAIRS_OF_TWO_PEOPLE * max(1, two_people))
    digit = 10.0 ** math.floor(math.log10(exact) + 1e-9)
    return min(0.5, float(f"{math.ceil(exact / digit - 1e-9) * digit:.0e}"))


@dataclass(frozen=True)
class Errors:
    false_accepts: Tally
    false_rejects: Tally

    def figures(self) -> dict[str, Any]:
        def described(tally: Tally) -> dict[str, Any]:
            rate = {"rate": tally.share, "ci95": tally.interval()} if tally.total else {"rate": None, "ci95": None}
            return {"count": tally.hits, "pairs": tally.total, **rate}

        return {"false_accepts": described(self.false_accepts), "false_rejects": described(self.false_rejects)}


@dataclass(frozen=True)
class Point:
    """One model's threshold on one set, and what it gives there."""

    protocol: "Protocol"
    nearest: Scored  # the non-matching pairs with the highest cosines
    accepted_by_person: np.ndarray  # for each of the protocol's ranks: the matching pairs above that impostor's cosine
    matches_by_person: np.ndarray
    errors: Errors
    groups: dict[str, Errors]
    worst_rejects: Scored

    def _threshold(self, far: float) -> float:
        return float(self.nearest.cosines[allowed(far, self.protocol.pairing.impostors)])

    @property
    def threshold(self) -> float:
        return self._threshold(self.protocol.far)

    @property
    def tar(self) -> float:
        return 1 - self.errors.false_rejects.share

    @property
    def worst_accepts(self) -> Scored:
        return self.nearest.take(slice(min(WORST, self.errors.false_accepts.hits)))

    def _at(self, far: float) -> dict[str, float]:
        row = np.searchsorted(self.protocol.ranks, allowed(far, self.protocol.pairing.impostors))
        tar = self.accepted_by_person[row].sum() / self.matches_by_person.sum()
        return {"threshold_cosine": self._threshold(far), "tar": float(tar)}

    def figures(self) -> dict[str, Any]:
        """`deploy` in the JSON of verify."""
        protocol = self.protocol
        return {
            "far": protocol.far,
            **self._at(protocol.far),
            "wanted_far": protocol.wanted_far,
            "least_far": least_far(protocol.pairing),
            "pairs": protocol.pairing.name,
            **self.errors.figures(),
            "other_rates": {far_name(far): self._at(far) for far in protocol.other_rates},
            "groups": {name: errors.figures() for name, errors in self.groups.items()},
        }

    def _resampled_tar(self, weights: np.ndarray) -> float:
        """With each person counted `weights` times, and the threshold set anew."""
        protocol, people = self.protocol, self.protocol.pairing.people
        of_images = weights[people].astype(np.float32)
        products = np.append(np.float32(0), of_images[self.nearest.first] * of_images[self.nearest.second])
        starts = np.append(0, protocol.ranks + 1)
        above = np.add.reduceat(products[: starts[-1]], starts[:-1], dtype=np.float64).cumsum()
        limit = protocol.far * protocol.pairing.impostor_weight(weights)
        row = max(0, int(np.searchsorted(above, limit + 1e-9, "right")) - 1)
        return float(self.accepted_by_person[row] @ weights) / max(1, self.matches_by_person @ weights)


@dataclass(frozen=True)
class Difference:
    """How much more of the matching pairs one model accepts than another, at one false accept rate."""

    tar: float
    ci95: list[float]

    @classmethod
    def between(cls, one: Point, other: Point) -> "Difference":
        """Both are scored on the same resampled people, so how hard those are cancels out."""
        random, people = np.random.default_rng(0), one.protocol.pairing.person_count
        draws = (np.bincount(random.integers(people, size=people), minlength=people) for _ in range(RESAMPLINGS))
        differences = [one._resampled_tar(weights) - other._resampled_tar(weights) for weights in draws]
        return cls(one.tar - other.tar, np.quantile(differences, [TAIL, 1 - TAIL]).tolist())

    @property
    def verdict(self) -> str:
        return "better" if self.ci95[0] > 0 else "worse" if self.ci95[1] < 0 else "undecided"


class Protocol:
    """How a set is measured. It depends on no model, so it can refuse before any image is embedded."""

    def __init__(self, pairing: Pairing, wanted_far: float = FAR, groups: dict[str, np.ndarray] | None = None) -> None:
        """Each of the `groups` marks its images."""
        self.pairing, self.wanted_far, self.groups = pairing, wanted_far, groups or {}
        self.far = max(wanted_far, least_far(pairing))
        own_rank = allowed(self.far, pairing.impostors)
        if own_rank >= MOST_KEPT:
            raise FacemillError(
                f"a false accept rate of {far_name(self.far)} is {own_rank:,} of its {pairing.impostors:,} "
                f"non-matching pairs, and the limit is {MOST_KEPT:,}. Give a lower --far, or fewer images."
            )
        deepest = min(DEPTH * own_rank, pairing.impostors - 1, MOST_KEPT)
        supported = (far for far in FARS if far >= least_far(pairing) and far != self.far)
        self.other_rates = [far for far in supported if allowed(far, pairing.impostors) <= deepest]
        named = [own_rank, *(allowed(far, pairing.impostors) for far in self.other_rates)]
        steps = np.geomspace(1 + own_rank // DEPTH, deepest + 1, STEPS).round().astype(int) - 1
        self.ranks = np.unique([*named, *steps.clip(0, deepest)])  # of the impostors whose cosines are thresholds

    @classmethod
    def of(cls, pairs: PairSet, wanted_far: float) -> "Protocol":
        names = np.array([origin.group for origin in pairs.origins], str)
        try:
            return cls(pairing_of(pairs), wanted_far, {str(name): names == name for name in np.unique(names) if name})
        except FacemillError as error:
            raise FacemillError(f"{pairs.path}: {error}") from None

    @property
    def shortfall(self) -> str | None:
        """Why the threshold is not at the rate that was wanted."""
        if self.far == self.wanted_far:
            return None
        remedy = "That takes more people" if self.pairing.name == "all" else "All pairs of a labelled dataset give more"
        return (
            f"its {self.pairing.impostors:,} non-matching pairs support a false accept rate of {far_name(self.far)}, "
            f"but not {far_name(self.wanted_far)}. {remedy}"
        )

    def _false_accepts(self, accepted: Scored, among: np.ndarray) -> Tally:
        pairing, inside = self.pairing, accepted.take(among[accepted.first] & among[accepted.second])
        hits_of = by_person(pairing.people[inside.first], pairing.people[inside.second], pairing.person_count)
        totals_of = pairing.impostors_by_person(among)
        total = pairing.impostors if among.all() else int(totals_of.sum()) // 2
        return Tally(len(inside.cosines), total, hits_of, totals_of)

    def _false_rejects(self, matches: Scored, threshold: float, among: np.ndarray) -> Tally:
        inside = matches.take(among[matches.first] & among[matches.second])
        owners = self.pairing.people[inside.first]
        return Tally.of(owners, owners, inside.cosines <= threshold, self.pairing.person_count)

    def measure(self, vectors: np.ndarray) -> Point:
        """`vectors` are the images' embeddings at unit length."""
        pairing, subsets = self.pairing, [np.ones(len(vectors), bool), *self.groups.values()]
        nearest = pairing.nearest_impostors(vectors, self.ranks[-1] + 1)
        threshold, thresholds = nearest.cosines[allowed(self.far, pairing.impostors)], nearest.cosines[self.ranks]

        # Row r counts the matching pairs that threshold r is the first, and so the highest, to accept.
        first_accepted = np.zeros((len(thresholds) + 1, pairing.person_count), np.int64)
        rejects: list[Tally] = []
        worst: list[Scored] = []
        for matches in pairing.matches(vectors):
            rows = np.searchsorted(-thresholds, -matches.cosines, "right")
            np.add.at(first_accepted, (rows, pairing.people[matches.first]), 1)
            found = [self._false_rejects(matches, threshold, among) for among in subsets]
            rejects = [earlier + new for earlier, new in zip(rejects, found, strict=True)] if rejects else found
            worst = [Scored.joined([*worst, matches.take(matches.cosines <= threshold)]).lowest(WORST)]

        accepted = nearest.take(nearest.cosines > threshold)
        overall, *of_groups = map(Errors, (self._false_accepts(accepted, among) for among in subsets), rejects)
        totals = first_accepted.cumsum(0)
        return Point(
            self, nearest, totals[:-1], totals[-1], overall, dict(zip(self.groups, of_groups, strict=True)), worst[0]
        )
