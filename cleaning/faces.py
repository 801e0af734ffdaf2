"""A dataset's usable faces with their labels, and the sums and searches over them."""

from collections.abc import Iterator
from dataclasses import dataclass

import faiss
import numpy as np
from scipy.sparse import csr_array

from facemill.evaluation.embedding import unit

CHUNK = 16_384  # faces that are held in float32 at a time


def nearest(queries: np.ndarray, among: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each unit vector, the `count` highest cosines and their rows; -inf and -1 where there are too few."""
    cosines, rows = faiss.knn(queries, among, count, faiss.METRIC_INNER_PRODUCT)
    return np.where(rows < 0, -np.inf, cosines), rows


def nearest_other(queries: np.ndarray, among: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The highest cosine to any row but each query's `own`, and that row."""
    cosines, rows = nearest(queries, among, 2)
    second = rows[:, 0] == own
    return np.where(second, cosines[:, 1], cosines[:, 0]), np.where(second, rows[:, 1], rows[:, 0])


def row_dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)


def members(labels: np.ndarray, least: int = 1) -> Iterator[np.ndarray]:
    """The places of each label that has at least so many. One below 0 is nobody's."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return (group for group in groups if len(group) >= least and labels[group[0]] >= 0)


@dataclass(frozen=True)
class Faces:
    prints: np.ndarray  # of all the dataset's images
    images: np.ndarray  # each face's number in the dataset
    labels: np.ndarray
    people: int

    def __len__(self) -> int:
        return len(self.images)

    def vectors(self, chosen: np.ndarray | slice) -> np.ndarray:
        return self.prints["vector"][self.images[chosen]].astype(np.float32)

    def chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, len(self), CHUNK):
            yield (span := slice(start, start + CHUNK)), self.vectors(span)

    def sums(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Of each person's vectors."""
        sums = np.zeros((max(self.people, labels.max() + 1), self.prints["vector"].shape[1]), np.float32)
        for span, vectors in self.chunks():
            present, rows = np.unique(labels[span].clip(0), return_inverse=True)
            sums[present] += csr_array((weights[span].astype(np.float32), (rows, np.arange(len(rows))))) @ vectors
        return sums

    def to_the_rest(self, sums: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each face's cosine to the sum of its person's other faces."""
        cosines = np.zeros(len(self), np.float32)
        for span, vectors in self.chunks():
            cosines[span] = row_dot(
                vectors, unit(sums[labels[span]] - weights[span, None].astype(np.float32) * vectors)
            )
        return cosines
