"""One photo that occurs twice, perhaps resized or compressed again: in the dataset, or in a validation set too."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from facemill.cleaning.evidence import Evidence
from facemill.cleaning.faces import Faces, members, nearest, row_dot
from facemill.cleaning.prints import THUMBNAIL
from facemill.evaluation.embedding import unit

# Of two thumbnails' detail. Copies reach the first, unless alignment has cut them differently. Then they reach the
# second, and their embeddings are nearly the same.
LEAST_CORRELATION, LEAST_IF_SHIFTED, COSINE_IF_SHIFTED = 0.95, 0.7, 0.95
SAME_PERSON = 1e-5  # copies have a cosine that strangers reach less often than this
NEIGHBOURS = 3  # in a validation set, that get a look at their pixels
TILE = 2048


def _blur(deviation: float) -> np.ndarray:
    """As a matrix on a thumbnail's rows, without the two at each edge."""
    return cv2.GaussianBlur(np.eye(THUMBNAIL, dtype=np.float32), (1, 0), sigmaX=deviation, sigmaY=deviation)[2:-2]


FINE, COARSE = _blur(0.6), _blur(2)


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    """Without what all aligned faces have in common, at unit length."""
    grey = thumbnails.astype(np.float32)
    return unit((FINE @ grey @ FINE.T - COARSE @ grey @ COARSE.T).reshape(len(grey), len(FINE) ** 2))


def _are_copies(cosines: np.ndarray, correlations: np.ndarray, evidence: Evidence) -> np.ndarray:
    as_they_are = (correlations > LEAST_CORRELATION) & (cosines > evidence.strangers.level(SAME_PERSON))
    return as_they_are | ((correlations > LEAST_IF_SHIFTED) & (cosines > COSINE_IF_SHIFTED))


class Copy(NamedTuple):
    face: int
    original: int  # a face, or an image of the validation set
    correlation: float


def _copies_among(faces: Faces, group: np.ndarray, evidence: Evidence) -> Iterator[Copy]:
    """Each face that is a copy of an earlier one."""
    vectors, details = faces.vectors(group), _detail(faces.prints["thumbnail"][faces.images[group]])
    step = max(1, TILE**2 // len(group))
    for start in range(0, len(group), step):
        rows, earlier = slice(start, start + step), slice(start + step)
        correlations = details[rows] @ details[earlier].T
        copies = np.tril(_are_copies(vectors[rows] @ vectors[earlier].T, correlations, evidence), start - 1)
        for row in np.flatnonzero(copies.any(1)):
            first = copies[row].argmax()
            yield Copy(int(group[start + row]), int(group[first]), float(correlations[row, first]))


def find_duplicates(faces: Faces, labels: np.ndarray, evidence: Evidence) -> Iterator[Copy]:
    """Within each person, once the `labels` are right. The largest file is the original."""
    sizes = faces.prints["size"][faces.images]
    for group in members(labels, least=2):
        yield from _copies_among(faces, group[np.argsort(-sizes[group], kind="stable")], evidence)


def find_shared_images(faces: Faces, others: np.ndarray, evidence: Evidence) -> Iterator[Copy]:
    """`others` are a validation set's prints."""
    of_others, details = others["vector"].astype(np.float32), _detail(others["thumbnail"])
    for span, vectors in faces.chunks():
        cosines, places = nearest(vectors, of_others, NEIGHBOURS)
        rows, columns = np.nonzero(cosines > min(COSINE_IF_SHIFTED, evidence.strangers.level(SAME_PERSON)))
        mine = _detail(faces.prints["thumbnail"][faces.images[span][rows]])
        correlations = row_dot(mine, details[places[rows, columns]])
        copies = np.flatnonzero(_are_copies(cosines[rows, columns], correlations, evidence))
        for pair in copies[np.unique(rows[copies], return_index=True)[1]]:
            yield Copy(span.start + int(rows[pair]), int(places[rows[pair], columns[pair]]), float(correlations[pair]))
