"""IJB's 1:1 protocol: pooling images into templates, and scoring pairs of templates."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facemill.datasets.lists import join_path, read_rows, whole_number
from facemill.errors import FacemillError, some
from facemill.evaluation.embedding import unit
from facemill.evaluation.metrics import threshold_at
from facemill.evaluation.rates import FARS, allowed, far_name

SCORE_ELEMENTS = 1 << 24  # of the table of scores held at a time
LARGEST_NUMBER = 1e6  # of a landmark or a score


@dataclass(frozen=True)
class Protocol:
    names: list[str]
    landmarks: np.ndarray  # images x 5 x 2
    weights: np.ndarray  # each image's detector score over the size of its media
    templates: np.ndarray  # each image's template, numbered from 0
    pairs: np.ndarray  # of template numbers
    same: np.ndarray

    def empty_sums(self, size: int) -> np.ndarray:
        return np.zeros((self.templates.max() + 1, size), np.float32)

    def pool(self, sums: np.ndarray, indexes: list[int], embeddings: np.ndarray) -> None:
        """Add images to their templates. The weights make that a mean within each media and a sum over them."""
        for index, row in zip(indexes, embeddings * self.weights[indexes, None], strict=True):
            sums[self.templates[index]] += row


def _face(fields: list[str]) -> tuple[str, np.ndarray]:
    if len(fields) < 12:
        raise ValueError("expected a name, five x y landmarks and a score")
    numbers = np.array([field.replace(",", ".") for field in fields[-11:]], np.float64)
    if not (np.abs(numbers) < LARGEST_NUMBER).all() or numbers[-1] < 0:
        raise ValueError("the landmarks must be places in the picture, and the score a number from 0 up")
    return join_path(fields[:-11]), numbers.astype(np.float32)


def _id(text: str, what: str) -> int:
    number = whole_number(text, what)
    if number > np.iinfo(np.int32).max:
        raise ValueError(f"the {what} is too large")
    return number


def _membership(fields: list[str]) -> tuple[str, int, int]:
    if len(fields) < 3:
        raise ValueError("expected a name, a template id and a media id")
    return join_path(fields[:-2]), _id(fields[-2], "template id"), _id(fields[-1], "media id")


def _labelled_pair(fields: list[str]) -> tuple[int, int, int]:
    if len(fields) != 3:
        raise ValueError("expected two template ids and 0 or 1")
    return _id(fields[0], "template id"), _id(fields[1], "template id"), _id(fields[2], "label")


def _read_labelled_pairs(path: Path) -> np.ndarray:
    """NumPy reads the published form, of 15 million lines, in seconds. Any other form is read line by line."""
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # it warns of an empty file
        table = np.loadtxt(path, np.int32, ndmin=2, comments=None, encoding="utf-8-sig")
        if table.shape[1] == 3:
            return table
    return np.fromiter((row for _, row in read_rows(path, _labelled_pair)), np.dtype((np.int32, 3)))


def _read_faces(path: Path) -> dict[str, np.ndarray]:
    faces: dict[str, np.ndarray] = {}
    for line, (name, numbers) in read_rows(path, _face):
        if not np.array_equal(faces.setdefault(name, numbers), numbers):
            raise FacemillError(f"{path}, line {line}: {name} was listed before, with other landmarks or score")
    return faces


def read_protocol(meta: Path, target: str) -> Protocol:
    faces, members, labelled = (
        meta / f"{target.lower()}_{name}.txt" for name in ("name_5pts_score", "face_tid_mid", "template_pair_label")
    )
    found = _read_faces(faces)
    rows = [row for _, row in read_rows(members, _membership)]
    if not rows:
        raise FacemillError(f"{members} lists no image")
    if absent := [name for name, _, _ in rows if name not in found]:
        raise FacemillError(f"{members} lists images that {faces} does not: {some(absent)}")
    numbers, ids = np.array([found[name] for name, _, _ in rows]), np.array([row[1:] for row in rows])
    known, templates = np.unique(ids[:, 0], return_inverse=True)
    _, media, sizes = np.unique(ids, axis=0, return_inverse=True, return_counts=True)
    table = _read_labelled_pairs(labelled)
    pairs = np.searchsorted(known, table[:, :2]).clip(max=len(known) - 1).astype(np.int32)
    if (missing := known[pairs] != table[:, :2]).any():
        raise FacemillError(f"{labelled} names the template {table[:, :2][missing][0]}, which {members} does not have")
    if np.unique(table[:, 2]).tolist() != [0, 1]:
        raise FacemillError(f"{labelled} must have pairs labelled 1 and pairs labelled 0, and no others")
    weights = (numbers[:, 10] / sizes[media.ravel()]).astype(np.float32)
    landmarks = numbers[:, :10].reshape(-1, 5, 2)
    return Protocol([row[0] for row in rows], landmarks, weights, templates, pairs, table[:, 2] == 1)


def score_pairs(sums: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The cosine of each pair. Templates are compared a block at a time, by matrix product."""
    vectors, scores = unit(sums), np.empty(len(pairs), np.float32)
    order = np.argsort(pairs[:, 0], kind="stable")
    firsts, used = pairs[order, 0], np.flatnonzero(np.bincount(pairs[:, 0]))
    step = max(1, SCORE_ELEMENTS // len(vectors))
    for block in np.split(used, range(step, len(used), step)):
        start, stop = np.searchsorted(firsts, np.array([block[0], block[-1] + 1], firsts.dtype))
        chosen = order[start:stop]
        scores[chosen] = (vectors[block] @ vectors.T)[np.searchsorted(block, firsts[start:stop]), pairs[chosen, 1]]
    return scores


def true_accept_rates(scores: np.ndarray, same: np.ndarray) -> dict[str, dict[str, float]]:
    """The highest TAR within each FAR that the number of impostors supports."""
    genuine, impostors = scores[same], -scores[~same]
    thresholds = {far: -threshold_at(impostors, far) for far in FARS[::-1] if allowed(far, len(impostors))}
    return {
        far_name(far): {"tar": float((genuine > at).mean()), "threshold_cosine": at} for far, at in thresholds.items()
    }
