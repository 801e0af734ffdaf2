"""Running the checks in order, and what comes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array, csgraph

from facemill.cleaning.copies import find_duplicates, find_shared_images
from facemill.cleaning.faces import Faces, members
from facemill.cleaning.labels import NOBODY, find_mixed, find_shared_people, find_splits, judge_faces, unmixed
from facemill.cleaning.quality import find_poor
from facemill.datasets.fixes import DROP, DROP_PERSON, MERGE, MIXED, MOVE
from facemill.datasets.pairs import PairSet
from facemill.datasets.people import unused_name
from facemill.errors import FacemillError

KINDS = ("leak", "split", MIXED, "mislabelled", "poor", "duplicate")  # the most harmful first
EXAMPLES = 4  # of a person
LEAST_PEOPLE, LEAST_FACES = 3, 10


@dataclass(frozen=True)
class Finding:
    """Images go by their numbers in the dataset."""

    kind: str
    images: Sequence[int]  # each gets a row
    score: float
    action: str
    other: str = ""  # a person, or else the name of one of the next two
    original: int | None = None
    in_set: tuple[PairSet, int] | None = None
    own_examples: Sequence[int] = ()
    other_examples: Sequence[int] = ()
    rejected: bool = False


class Checks:
    """Each check sees the labels as the checks before it would leave them."""

    def __init__(self, prints: np.ndarray, labels: np.ndarray, names: list[str], non_faces: np.ndarray) -> None:
        """`names` are the labels'."""
        self.names, self._unusable = list(names), np.flatnonzero(prints["length"] == 0)
        usable = np.flatnonzero(prints["length"] > 0)
        self._all = _enough(Faces(prints, usable, labels[usable], len(names)))
        self._poor, self._likeness = find_poor(self._all, non_faces)
        self.faces = faces = _enough(
            replace(self._all, images=usable[~self._poor], labels=self._all.labels[~self._poor])
        )
        self.verdicts = judge_faces(faces)
        self.evidence, self.mixed = self.verdicts.evidence, list(find_mixed(faces, self.verdicts))
        self.labels, taken = unmixed(faces, self.verdicts.right, self.mixed), set(names)
        self.names += [unused_name(names[faces.labels[mixed.first[0]]], taken) for mixed in self.mixed]
        self._in_second = np.zeros(len(faces), bool)
        for mixed in self.mixed:
            self._in_second[mixed.second] = True
        splits = find_splits(faces, self.labels, self.evidence)
        links = np.array([split[:2] for split in splits], int).reshape(-1, 2).T
        graph = coo_array((np.ones(len(splits)), links), (len(self.names),) * 2)
        self._identities = csgraph.connected_components(graph, directed=False)[1]
        self.splits = [split for split in splits if max(split[:2]) < len(names)]
        # The second person of a folder may have a folder of their own.
        self._homes = {
            max(split[:2]): min(split[:2]) for split in splits if min(split[:2]) < len(names) <= max(split[:2])
        }
        self.merged = np.where(self.labels == NOBODY, NOBODY, self._identities[self.labels])

    @cached_property
    def _examples(self) -> dict[int, list[int]]:
        """Each person's most typical images, of those that stay in their folder or are its second person's."""
        labels = np.where((self.labels == self.faces.labels) | self._in_second, self.labels, NOBODY)
        typical = (group[np.argsort(-self.verdicts.own[group])[:EXAMPLES]] for group in members(labels))
        return {int(labels[group[0]]): self.faces.images[group].tolist() for group in typical}

    def _of(self, person: int) -> list[int]:
        return self._examples.get(int(person), [])

    def _poor_crops(self) -> Iterator[Finding]:
        yield from (Finding("poor", [int(image)], 1.0, DROP) for image in self._unusable)
        for face in np.flatnonzero(self._poor):
            image, examples = int(self._all.images[face]), self._of(self._all.labels[face])
            yield Finding("poor", [image], float(self._likeness[face]), DROP, own_examples=examples)

    def _wrong_labels(self) -> Iterator[Finding]:
        faces, verdicts = self.faces, self.verdicts
        wrong = np.flatnonzero((self.merged != self._identities[faces.labels]) & ~self._in_second)
        for face in wrong[np.argsort(verdicts.own[wrong], kind="stable")]:
            right, examples = self._homes.get(self.labels[face], self.labels[face]), self._of(faces.labels[face])
            finding = Finding(
                "mislabelled", [int(faces.images[face])], float(verdicts.doubt[face]), DROP, own_examples=examples
            )
            yield (
                finding
                if right == NOBODY
                else replace(finding, action=MOVE, other=self.names[right], other_examples=self._of(right))
            )

    def _mixed_people(self) -> Iterator[Finding]:
        for _, second, chance in self.mixed:
            person, new = self.faces.labels[second[0]], int(self.labels[second[0]])
            home, images = self._homes.get(new, new), self.faces.images[second].tolist()
            yield Finding(
                MIXED,
                images,
                chance,
                MOVE,
                self.names[home],
                own_examples=self._of(person),
                other_examples=self._of(home) if home != new else [],
            )

    def _split_people(self) -> Iterator[Finding]:
        for person, other, cosine in self.splits:
            if own := self._of(person):
                yield Finding(
                    "split",
                    own[:1],
                    cosine,
                    MERGE,
                    self.names[other],
                    own_examples=own[1:],
                    other_examples=self._of(other),
                )

    def _duplicates(self) -> Iterator[Finding]:
        images = self.faces.images
        for face, original, correlation in find_duplicates(self.faces, self.merged, self.evidence):
            yield Finding("duplicate", [int(images[face])], correlation, DROP, original=int(images[original]))

    def within(self) -> Iterator[Finding]:
        for check in (self._split_people, self._mixed_people, self._wrong_labels, self._poor_crops, self._duplicates):
            yield from check()

    def against(self, pairs: PairSet, prints: np.ndarray) -> Iterator[Finding]:
        """`prints` are those of the validation set."""
        for face, original, correlation in find_shared_images(self.faces, prints, self.evidence):
            yield Finding("leak", [int(self.faces.images[face])], correlation, DROP, in_set=(pairs, original))
        for person, image, cosine in find_shared_people(self.faces, self.labels, prints, self.evidence):
            if person >= self.faces.people:  # who has no name yet
                yield Finding(
                    "leak", self.faces.images[self.labels == person].tolist(), cosine, DROP, in_set=(pairs, image)
                )
            elif own := self._of(person):
                yield Finding("leak", own[:1], cosine, DROP_PERSON, in_set=(pairs, image), own_examples=own[1:])


def _enough(faces: Faces) -> Faces:
    counts = np.bincount(faces.labels, minlength=1)
    if (counts > 0).sum() < LEAST_PEOPLE or counts[counts > 1].sum() < LEAST_FACES:
        raise FacemillError(
            f"it takes {LEAST_PEOPLE} people, and {LEAST_FACES} usable faces of people who have several, to measure "
            "how alike one person's faces are"
        )
    return faces


def worst_first(findings: Iterator[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (KINDS.index(finding.kind), -round(finding.score, 3)))
