"""Crops that are no usable face. A model gives all that it cannot recognise nearly the same few embeddings."""

import cv2
import numpy as np

from facemill.cleaning.evidence import LEAST_COMPANY, Strangers
from facemill.cleaning.faces import Faces
from facemill.engines.base import Embedder
from facemill.evaluation.embedding import unit

SAMPLES = 16
CLEAR, FAINT = 1e-6, 1e-4  # the chance that a face comes so near to a non-face as a stranger does to a person
NO_RESEMBLANCE = 0.1  # likewise, to its own person


def _ruined(crop: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """Blurred, its corner alone, upside down, and in shuffled strips."""
    height, width = crop.shape[:2]
    rows, columns = (
        np.concatenate([part[n] for n in random.permutation(4)])
        for part in (np.array_split(np.arange(side), 4) for side in (height, width))
    )
    corner = cv2.resize(crop[: height // 3, : width // 3], (width, height))
    return [cv2.GaussianBlur(crop, (0, 0), height / 12), corner, crop[::-1], crop[rows][:, columns]]


def non_faces(crops: list[np.ndarray], embed: Embedder) -> np.ndarray:
    """The mean direction of each kind of non-face that is made of these crops."""
    random = np.random.default_rng(0)
    kinds = zip(*(_ruined(crop, random) for crop in crops), strict=True)
    return unit(np.stack([unit(embed(np.stack(kind))).mean(0) for kind in kinds]))


def find_poor(faces: Faces, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Marks the faces that are more like a non-face than like their person, and gives that likeness."""
    likeness = np.concatenate([(vectors @ directions.T).max(1) for _, vectors in faces.chunks()])
    weights = np.ones(len(faces))
    strangers = Strangers.measure(faces, faces.sums(faces.labels, weights))
    weights[likeness > strangers.level(CLEAR)] = 0  # else one person's non-faces would vouch for each other
    company = np.bincount(faces.labels, weights)[faces.labels] - weights
    own = faces.to_the_rest(faces.sums(faces.labels, weights), faces.labels, weights) * (company > LEAST_COMPANY)
    unlike_its_person = (company > 1) & (own < strangers.level(NO_RESEMBLANCE))
    return likeness > np.where(
        unlike_its_person, strangers.level(FAINT), np.maximum(own, strangers.level(CLEAR))
    ), likeness
