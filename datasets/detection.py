"""Finding a photo's dominant face, whatever its size and whichever way up the photo is.

The photo is scanned from coarse to fine, until no face that is still too small to see could rival the best one. A
scan's landmarks are rough, and YuNet also "finds" an upright face in one that is upside down. So each hit that matters
is looked at again in close-up, in several turns: the best score gives the turn and the landmarks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from facemill.datasets.images import BadImage, fit
from facemill.datasets.yunet import CORNER, EXTENT, LANDMARKS, SCORE, YuNet

THUMBNAIL = 192  # the longer side in the first scan
ZOOM = 3  # from one scan to the next, up to the photo's own pixels
VISIBLE_AREA = 24 * 32  # of the smallest face that a scan finds reliably, in the scan's pixels
TILE, TILE_OVERLAP = 1280, 160  # a face larger than the overlap was visible in the scan before
CLOSE_UP = 128  # its side
CLOSE_UP_FILL = 0.65  # the share of that side that the face takes

CLEAR_SCORE = 0.82  # things that are no faces reach 0.8
TURNED_SCORE = 0.88  # in the best of several turns they reach 0.86
PLAUSIBLE_SCORE = 0.75  # enough to list the photo, if such a face is large
UNMISTAKABLE_SCORE = 0.9  # in close-up. A face on its side stays under this, but one on its head may not
DECISIVE_LEAD = 0.03  # of one turn's score over the next. With less, the next gets a second look
TURN_PENALTY = 0.01  # by so much a turned close-up must beat the upright one
PROMINENT_SHARE = 0.2  # of the photo's longer side: a hit this large is the subject, even with a low score
RIVAL_SHARE = 0.5  # of the best face's dominance
CENTRE_PULL = 10
TURNS = (0, 1, 3, 2)  # quarter turns anticlockwise, the likeliest first


@dataclass(frozen=True)
class Face:
    """Places are x and y in the photo as it is stored."""

    centre: np.ndarray
    extent: np.ndarray  # of its box, when upright
    landmarks: np.ndarray  # 5 x 2
    score: float
    turn: int  # the quarter turns anticlockwise that make it upright

    @property
    def size(self) -> float:
        return float(self.extent.max())

    @property
    def is_clear(self) -> bool:
        return self.score >= CLEAR_SCORE

    def coincides(self, other: "Face") -> bool:
        return bool(np.linalg.norm(self.centre - other.centre) < 0.4 * max(self.size, other.size))


def _merit(face: Face) -> float:
    return face.score - (TURN_PENALTY if face.turn else 0)


class Finding(NamedTuple):
    face: Face
    contested: bool  # another face was nearly as dominant


@dataclass(frozen=True)
class _View:
    """A part of the photo, scaled. Its pixel p is the photo's `origin + (p + 0.5) * step - 0.5`."""

    pixels: np.ndarray
    origin: np.ndarray
    step: np.ndarray

    def faces(self, network: YuNet, role: str, turn: int) -> Iterator[Face]:
        """What the detector finds when the view is turned."""
        turned = np.ascontiguousarray(np.rot90(self.pixels, turn))
        for row in network.detect(turned, role):
            points = np.vstack([row[CORNER] + row[EXTENT] / 2, row[LANDMARKS].reshape(5, 2)])
            height, width = turned.shape[:2]
            for _ in range(turn):  # turn them back
                points = np.column_stack([height - 1 - points[:, 1], points[:, 0]])
                height, width = width, height
            points = self.origin + (points + 0.5) * self.step - 0.5
            yield Face(points[0], row[EXTENT] * self.step.mean(), points[1:], float(row[SCORE]), turn)

    def tiles(self) -> Iterator["_View"]:
        """Overlapping parts of one size, which bound the detector's memory."""
        height, width = self.pixels.shape[:2]
        for rows, columns in product(_spans(height), _spans(width)):
            origin = self.origin + self.step * (columns.start, rows.start)
            yield _View(self.pixels[rows, columns], origin, self.step)


def _spans(length: int) -> list[slice]:
    count = max(1, math.ceil((length - TILE_OVERLAP) / (TILE - TILE_OVERLAP)))
    span = math.ceil((length + (count - 1) * TILE_OVERLAP) / count)
    return [slice(start, start + span) for start in np.linspace(0, length - span, count).astype(int).tolist()]


def _view(photo: np.ndarray, corner: np.ndarray, extent: np.ndarray, scale: float) -> _View:
    """A rectangle of the photo, scaled without aliasing. It is black where it reaches past the photo."""
    start = np.rint(corner).astype(int).clip(0, np.array(photo.shape[1::-1]) - 1)
    stop = np.rint(corner + extent).astype(int).clip(start + 1, photo.shape[1::-1])
    inner = np.rint((stop - start) * scale).astype(int).clip(1)
    outer = np.maximum(np.rint(extent * scale).astype(int), 1)
    inner = np.minimum(inner, outer)
    before = np.rint((start - corner) * scale).astype(int).clip(0, outer - inner)
    (left, top), (right, bottom) = before.tolist(), (outer - inner - before).tolist()
    part = fit(photo[start[1] : stop[1], start[0] : stop[0]], (int(inner[1]), int(inner[0])), resize=True)
    step = (stop - start) / inner
    return _View(cv2.copyMakeBorder(part, top, bottom, left, right, cv2.BORDER_CONSTANT), start - before * step, step)


def _finer_scales(side: int) -> list[float]:
    """Of the scans after the first, for a photo with this longer side."""
    scales, scale = [], THUMBNAIL / side
    while scale < 1:
        scale *= ZOOM
        if scale * 1.5 > 1:  # not worth a scan of its own
            scale = 1.0
        scales.append(scale)
    return scales


class _Search:
    """The faces found so far in one photo."""

    def __init__(self, photo: np.ndarray, network: YuNet) -> None:
        self.photo, self.network = photo, network
        self.extent = np.array(photo.shape[1::-1])
        self.trusted: list[Face] = []  # the most dominant first
        self.doubtful: list[Face] = []  # one is used only if it is prominent and none is trusted

    def dominance(self, face: Face) -> float:
        """Its area, discounted by its distance from the middle of the picture."""
        off_centre = np.square(face.centre / self.extent - 0.5).sum()
        return float(face.extent.prod() * np.exp(-CENTRE_PULL * off_centre))

    def run(self) -> Finding:
        side, origin = int(self.extent.max()), np.zeros(2)
        scale = THUMBNAIL / side
        self.scan(_view(self.photo, origin, self.extent, scale))
        if not self.trusted:  # a face that fills its picture is found only with room around it
            self.scan(_view(self.photo, -self.extent / 2, self.extent * 2, scale / 2))
        for finer in _finer_scales(side):
            if VISIBLE_AREA / scale**2 < self.dominance_that_matters():
                break
            scale = finer
            self.scan(_view(self.photo, origin, self.extent, scale))
        faces = self.trusted or sorted(filter(self.is_prominent, self.doubtful), key=self.dominance, reverse=True)
        if not faces:
            raise BadImage("no clear face was found" if self.doubtful else "no face was found")
        best = faces[0]
        rivals = [face for face in faces + self.passed_over(best.turn) if not face.coincides(best)]
        return Finding(best, any(self.dominance(face) >= RIVAL_SHARE * self.dominance(best) for face in rivals))

    def is_prominent(self, face: Face) -> bool:
        return bool(face.size >= PROMINENT_SHARE * self.extent.max())

    def passed_over(self, turn: int) -> list[Face]:
        """Doubtful faces that a person might well have chosen, in a photo that is upright after `turn`."""
        large = (face for face in self.doubtful if face.size >= PROMINENT_SHARE / 2 * self.extent.max())
        return [face for face in large if face.turn == turn and face.score >= PLAUSIBLE_SCORE]

    def dominance_that_matters(self) -> float:
        """Below this, a further face would change neither which face wins nor whether it has a rival."""
        if not self.trusted:
            return 0.0
        best, *others = map(self.dominance, self.trusted[:2])
        return max([RIVAL_SHARE * best, *others])

    def scan(self, view: _View) -> None:
        for turn in TURNS:
            if self.trusted and self.trusted[0].is_clear and turn not in (0, self.trusted[0].turn):
                continue
            hits = [face for tile in view.tiles() for face in tile.faces(self.network, "scan", turn)]
            for hit in sorted(hits, key=self.dominance, reverse=True):
                if self.dominance(hit) < 0.7 * self.dominance_that_matters():  # with room for a scan's rough box
                    break
                if not any(face.is_clear and hit.coincides(face) for face in self.trusted):
                    self.examine(hit)

    def examine(self, hit: Face) -> None:
        face = self.close_up(hit)
        if face and self.is_convincing(hit, face):
            sightings = [face, *(known for known in self.trusted if known.coincides(face))]
            others = [known for known in self.trusted if not known.coincides(face)]
            self.trusted = sorted([*others, max(sightings, key=_merit)], key=self.dominance, reverse=True)
        elif hit.turn == 0:
            self.doubtful.append(face or hit)

    def is_convincing(self, hit: Face, face: Face) -> bool:
        """The smaller a face, and the more turns it took to see it, the likelier it is a chance pattern."""
        if self.is_prominent(hit):
            return hit.turn == 0 or face.is_clear
        return face.is_clear if hit.turn == face.turn == 0 else face.score >= TURNED_SCORE

    def close_up(self, hit: Face) -> Face | None:
        """The face at a hit, in the turn that suits it best. Unless that is plain, a score is the mean of two looks."""
        faces = self.look(hit, turns=(0, 2))
        if all(face.score < UNMISTAKABLE_SCORE for face in faces):
            faces += self.look(hit, turns=(1, 3))
        if not faces:
            return None
        same_turn = max((face for face in faces if face.turn == hit.turn), key=_merit, default=hit)
        if same_turn.score < UNMISTAKABLE_SCORE:
            same_turn = replace(same_turn, score=(same_turn.score + hit.score) / 2)
        # In another turn, the hit's box may have framed the face badly.
        others = [face for face in faces if face.turn != hit.turn and face.score > same_turn.score - DECISIVE_LEAD]
        return max([same_turn, *map(self.look_again, others)], key=_merit)

    def look(self, at: Face, turns: tuple[int, ...]) -> list[Face]:
        """What a close-up shows in the place of `at`, when turned further by each of `turns`."""
        side = np.full(2, at.size / CLOSE_UP_FILL)
        view = _view(self.photo, at.centre - side / 2, side, CLOSE_UP / side[0])
        faces = (face for turn in turns for face in view.faces(self.network, "close-up", (at.turn + turn) % 4))
        return [face for face in faces if face.coincides(at)]

    def look_again(self, face: Face) -> Face:
        """Framed by its own box, with the mean score of the two looks."""
        again = max(self.look(face, turns=(0,)), key=lambda each: each.score, default=face)
        return replace(again, score=(face.score + again.score) / 2)


class Detector:
    """Safe to share between threads. Without a `path`, YuNet's published file is fetched."""

    def __init__(self, path: Path | None) -> None:
        self._network = YuNet(path)

    def find(self, photo: np.ndarray) -> Finding:
        """The dominant face of an RGB photo. Raises BadImage if there is none."""
        return _Search(photo, self._network).run()
