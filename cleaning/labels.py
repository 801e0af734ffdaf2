"""Images under the wrong person, two people under one name, and one person under two."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from facemill.cleaning.evidence import Evidence, Strangers
from facemill.cleaning.faces import CHUNK, Faces, members, nearest, nearest_other, row_dot
from facemill.evaluation.embedding import unit

NOBODY = -1
ROUNDS, SEARCHES = 6, (0, 2)  # of weighing the faces, and those that look for other people anew
SURE = 1e-4  # a face whose cosine a stranger reaches less often than this is its person's
FIRST_SHARES = (0.96, 0.02, 0.02)  # of faces that are rightly labelled, another listed person's, and a stranger's
LEAST_SHARE = 1e-3
LEAST_CORE = 1.5  # other faces, by weight, that it takes to outvote one
MIXED_PRIOR = -4.0  # the log odds that a person is two
BISECTED = 200  # faces of a person, at most, that decide where to cut
FALSE_SPLIT = 1e-3  # the chance that a person's nearest stranger is near enough to count


@dataclass(frozen=True)
class Verdicts:
    """On each face."""

    evidence: Evidence
    own: np.ndarray  # its cosine to the other faces of its label
    doubt: np.ndarray  # the chance that its label is wrong
    right: np.ndarray  # its likely person: its label, another one, or NOBODY


def _nearest_others(faces: Faces, sums: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    centres = unit(sums)
    parts = np.array_split(chosen, 1 + len(chosen) // CHUNK)
    return np.concatenate([nearest_other(faces.vectors(part), centres, faces.labels[part])[1] for part in parts])


def _cosines_to(faces: Faces, chosen: np.ndarray, sums: np.ndarray, people: np.ndarray) -> np.ndarray:
    parts = np.array_split(np.arange(len(chosen)), 1 + len(chosen) // CHUNK)
    return np.concatenate([row_dot(faces.vectors(chosen[part]), unit(sums[people[part]])) for part in parts])


def judge_faces(faces: Faces) -> Verdicts:
    """By expectation and maximisation: the centres, the evidence and the shares of faults follow the verdicts."""
    labels, weights, shares = faces.labels, np.ones(len(faces)), np.array(FIRST_SHARES)
    for number in range(ROUNDS):
        sums, counts = faces.sums(labels, weights), np.bincount(labels, weights, faces.people)
        own, company = faces.to_the_rest(sums, labels, weights), counts[labels] - weights
        if number == 0:
            evidence = Evidence.first_guess(faces, Strangers.measure(faces, sums), own, company)
        if number in SEARCHES:
            has_company = np.bincount(labels)[labels] > 1  # else it is a matter of one person under two names
            doubtful = np.flatnonzero(has_company & (own < evidence.strangers.level(SURE)))
            others = _nearest_others(faces, sums, doubtful)
        logits = np.full((len(faces), 3), -np.inf)
        logits[:, 0] = evidence.log_ratio(slice(None), own, company)
        to_others = _cosines_to(faces, doubtful, sums, others)
        logits[doubtful, 1] = evidence.log_ratio(doubtful, to_others, counts[others]) - np.log(faces.people)
        logits[doubtful, 2] = np.where(company[doubtful] >= LEAST_CORE, 0, -np.inf)
        chances = softmax(logits + np.log(shares), axis=1)
        weights, shares = chances[:, 0], np.maximum(chances.mean(0), LEAST_SHARE)
        evidence = evidence.fitted(own, company, weights)
    right = np.where(weights < 0.5, NOBODY, labels)
    moved = (weights[doubtful] < 0.5) & (chances[doubtful, 1] > chances[doubtful, 2])
    right[doubtful[moved]] = others[moved]
    return Verdicts(evidence, own, 1 - weights, right)


class Mixed(NamedTuple):
    first: np.ndarray  # the faces of the person who keeps the name
    second: np.ndarray
    chance: float


def _bisect(vectors: np.ndarray) -> np.ndarray:
    """Marks the smaller of the two sides that differ most."""
    sample = vectors[:: 1 + len(vectors) // BISECTED]
    centred = sample - sample.mean(0)
    direction = np.linalg.eigh(centred @ centred.T)[1][:, -1] @ centred
    along = vectors @ direction
    side = along > along.mean()
    if side.any():
        side = along > (along[side].mean() + along[~side].mean()) / 2
    return ~side if 2 * side.sum() > len(side) else side


def _second_person(faces: Faces, group: np.ndarray, evidence: Evidence) -> Mixed | None:
    vectors = faces.vectors(group)
    side = _bisect(vectors)
    if side.sum() < min(2, len(group) - 1):  # a lone stranger is a wrong label
        return None
    sums, counts = np.stack([vectors[~side].sum(0), vectors[side].sum(0)]), np.bincount(side)
    if unit(sums[0]) @ unit(sums[1]) > evidence.strangers.level(FALSE_SPLIT):
        return None
    mine, theirs = side.astype(int), 1 - side
    to_mine = evidence.log_ratio(group, row_dot(vectors, unit(sums[mine] - vectors)), counts[mine] - 1)
    to_theirs = evidence.log_ratio(group, row_dot(vectors, unit(sums)[theirs]), counts[theirs])
    belong = (to_mine >= 0) & (to_mine > to_theirs)
    first, second = belong & ~side, belong & side
    if min(first.sum(), second.sum()) < min(2, len(group) - 1):
        return None
    chance = float(expit(MIXED_PRIOR - to_theirs[second].mean()))  # their faces are alike, so they count as one
    return Mixed(group[first], group[second], chance) if chance > 0.5 else None


def _people_among(faces: Faces, group: np.ndarray, evidence: Evidence) -> list[tuple[np.ndarray, float]]:
    """Each one's faces, with the chance that they are apart from the rest."""
    if not (cut := _second_person(faces, group, evidence)):
        return [(group, 1.0)]
    parts = (
        _people_among(faces, side, evidence) if len(side) > 3 else [(side, 1.0)] for side in (cut.first, cut.second)
    )
    return [(own, min(chance, cut.chance)) for part in parts for own, chance in part]


def find_mixed(faces: Faces, verdicts: Verdicts) -> Iterator[Mixed]:
    """Whoever has the most faces keeps the name."""
    staying = np.where((verdicts.right == faces.labels) | (verdicts.right == NOBODY), faces.labels, NOBODY)
    for group in members(staying, least=2):
        (first, _), *others = sorted(_people_among(faces, group, verdicts.evidence), key=lambda each: -len(each[0]))
        yield from (Mixed(first, second, chance) for second, chance in others)


def unmixed(faces: Faces, right: np.ndarray, all_mixed: list[Mixed]) -> np.ndarray:
    """The labels in which the n-th second person has the number `faces.people` + n."""
    labels, people_in = right.copy(), defaultdict[int, dict[int, np.ndarray]](dict)
    for number, (first, second, _) in enumerate(all_mixed, faces.people):
        folder = int(faces.labels[first[0]])
        labels[first], labels[second] = folder, number  # the second may have outvoted the first
        people_in[folder] |= {folder: first, number: second}
    for face in np.flatnonzero((labels != faces.labels) & np.isin(labels, list(people_in))):  # moved to such a folder
        people = people_in[labels[face]]
        labels[face] = max(people, key=lambda person: unit(faces.vectors(people[person]).sum(0)) @ faces.vectors(face))
    return labels


class Split(NamedTuple):
    person: int
    other: int  # who has more faces, and so keeps the name
    cosine: float


def _centres(faces: Faces, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The people who have faces, their centres, and their numbers of faces."""
    present, counts = np.unique(labels[labels >= 0], return_counts=True)
    return present, unit(faces.sums(labels, labels >= 0)[present]), counts


def _one_person(
    cosines: np.ndarray, counts: tuple[np.ndarray, np.ndarray], searched: int, evidence: Evidence
) -> np.ndarray:
    """Two centres are one person's if their cosine is nearer to what that gives than to the nearest stranger's."""
    of_strangers = evidence.strangers.level(FALSE_SPLIT / searched)
    of_same = evidence.closeness(counts[0]) * evidence.closeness(counts[1])
    return np.flatnonzero(cosines > np.maximum(of_strangers, (of_strangers + of_same) / 2))


def find_splits(faces: Faces, labels: np.ndarray, evidence: Evidence) -> list[Split]:
    present, centres, counts = _centres(faces, labels)
    cosines, others = nearest_other(centres, centres, np.arange(len(present)))
    splits = {}
    for one in _one_person(cosines, (counts, counts[others]), len(present), evidence):
        keeps, goes = sorted((one, others[one]), key=lambda each: (-counts[each], each))
        splits[goes, keeps] = Split(int(present[goes]), int(present[keeps]), float(cosines[one]))
    return list(splits.values())


def find_shared_people(
    faces: Faces, labels: np.ndarray, others: np.ndarray, evidence: Evidence
) -> Iterator[tuple[int, int, float]]:
    """Each person who is in a validation set, with their image among its prints and the cosine to that."""
    present, centres, counts = _centres(faces, labels)
    cosines, images = (each[:, 0] for each in nearest(centres, others["vector"].astype(np.float32), 1))
    for one in _one_person(cosines, (counts, np.ones(1)), len(others), evidence):
        yield int(present[one]), int(images[one]), float(cosines[one])
