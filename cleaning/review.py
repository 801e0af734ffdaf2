"""findings.tsv, and the page on which a person reviews it."""

import base64
import hashlib
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import cv2
import numpy as np

from facemill import files
from facemill.cleaning.findings import KINDS, Finding
from facemill.cleaning.prints import Images
from facemill.datasets.fixes import COLUMNS, DROP, DROP_PERSON, KEEP, MERGE, MOVE, Fix, row_key
from facemill.datasets.images import BadImage
from facemill.datasets.parallel import ordered_map
from facemill.evaluation.pages import face_uri, render_page, resource

SHOWN = 300  # findings of each kind; the table has all
SHOWN_IMAGES = 8  # of one finding
SIDE = 96
HEADINGS = {
    "leak": "Shared with a validation set",
    "split": "One person under two names",
    "mixed": "Two people under one name",
    "mislabelled": "Under the wrong person",
    "poor": "No usable face",
    "duplicate": "Copies of one photo",
}
PROPOSALS = {
    DROP: "Leave it out",
    MOVE: "Move to {other}",
    MERGE: "Merge {person} into {other}",
    DROP_PERSON: "Leave out all of {person}",
}


def _picture(crop: np.ndarray) -> str:
    return face_uri(cv2.resize(crop, (SIDE, SIDE), interpolation=cv2.INTER_AREA))


def _as_text(rows: Sequence[Sequence[object]]) -> list[str]:
    """Each row as it is written, without its line's end."""
    text = io.StringIO(newline="")
    write_row, lines = files.row_writer(text), []
    for row in rows:
        write_row(row)
        lines.append(text.getvalue()[:-1].encode(errors="backslashreplace").decode())
        text.seek(0)
        text.truncate()
    return lines


@dataclass(frozen=True)
class Review:
    findings: list[Finding]
    images: Images
    path_of: Callable[[int], str]
    person_of: Callable[[int], str]

    def _other(self, finding: Finding) -> str:
        if finding.in_set:
            pairs, image = finding.in_set
            return pairs.name(image)
        return finding.other if finding.original is None else self.path_of(finding.original)

    def _rows(self, finding: Finding) -> Iterator[tuple[object, ...]]:
        """Without the action."""
        other, score = self._other(finding), round(finding.score, 3)
        return ((finding.kind, self.path_of(image), self.person_of(image), other, score) for image in finding.images)

    def table(self) -> Iterator[Sequence[object]]:
        yield COLUMNS
        for finding in self.findings:
            yield from ((*row, KEEP if finding.rejected else finding.action) for row in self._rows(finding))

    def rejecting(self, earlier: Sequence[Fix]) -> "Review":
        """What was rejected in an earlier table stays so."""
        kept, findings = {row_key(fix.kind, fix.path, fix.other) for fix in earlier if fix.action == KEEP}, []
        for finding in self.findings:
            sides = defaultdict(list)
            for image in finding.images:
                sides[row_key(finding.kind, self.path_of(image), self._other(finding)) in kept].append(image)
            findings += [replace(finding, images=images, rejected=rejected) for rejected, images in sides.items()]
        return replace(self, findings=findings)

    def _face(self, image: int) -> dict[str, str]:
        try:
            return {"name": self.path_of(image), "picture": _picture(self.images.crop(image)), "fault": ""}
        except BadImage as error:
            return {"name": self.path_of(image), "picture": "", "fault": str(error)}

    def _card(self, number: int, face: Callable[[int], dict[str, str]]) -> dict[str, Any]:
        finding = self.findings[number]
        person, other = self.person_of(finding.images[0]), self._other(finding)
        pointed_to = list(map(face, finding.other_examples if finding.original is None else [finding.original]))
        if finding.in_set:
            pointed_to = [
                {"name": other, "picture": _picture(finding.in_set[0].decode(finding.in_set[1])), "fault": ""}
            ]
        first = self.path_of(finding.images[0])
        strips = [
            (
                f"{first} and {len(finding.images) - 1:,} more" if finding.images[1:] else first,
                list(map(face, finding.images[:SHOWN_IMAGES])),
            ),
            (f"Others of {person}", list(map(face, finding.own_examples))),
            (other, pointed_to),
        ]
        return {
            "number": number,
            "kind": finding.kind,
            "score": finding.score,
            "rejected": finding.rejected,
            "proposal": PROPOSALS[finding.action].format(person=person, other=other),
            "strips": [strip for strip in strips if strip[1]],
        }

    def page(self, title: str) -> str:
        counts, shown = Counter[str](), []
        for number, finding in enumerate(self.findings):
            counts[finding.kind] += 1
            if counts[finding.kind] <= SHOWN:
                shown.append(number)
        face = cache(self._face)
        cards = list(ordered_map(lambda number: self._card(number, face), shown))
        sections = [
            {
                "kind": kind,
                "heading": HEADINGS[kind],
                "count": counts[kind],
                "cards": [card for card in cards if card["kind"] == kind],
            }
            for kind in KINDS
            if counts[kind]
        ]
        # The page puts the action behind each row, so that there is one way of writing cells.
        rows = [[finding.action, finding.rejected, _as_text(list(self._rows(finding)))] for finding in self.findings]
        script = resource("facemill.cleaning", "review.js")
        return render_page(
            resource("facemill.cleaning", "review.html"),
            title=title,
            images=self.images.count,
            sections=sections,
            table={"titles": "\t".join(COLUMNS), "keep": KEEP, "findings": rows},
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
