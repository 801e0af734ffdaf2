"""The verification protocol and its figures. A pair is accepted when its distance is strictly under the threshold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from facemill.datasets.pairs import PairSet
from facemill.evaluation.embedding import lengths, unit
from facemill.evaluation.intervals import Tally
from facemill.evaluation.rates import FARS, allowed, far_name

THRESHOLDS = np.arange(0, 4, 0.01)


def distances(embeddings: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The squared distance of each pair on the unit sphere, which is 2 - 2 cos."""
    vectors = unit(embeddings)
    parts = np.array_split(pairs, 1 + len(pairs) // 4096)
    return np.concatenate([np.square(vectors[p[:, 0]] - vectors[p[:, 1]]).sum(1, np.float64) for p in parts])


def _folds(count: int, folds: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pairs that choose a threshold and those that it scores. With one fold they are the same."""
    for test in np.array_split(np.arange(count), folds):
        yield np.delete(np.arange(count), test) if folds > 1 else test, test


def _right(distance: np.ndarray, same: np.ndarray) -> np.ndarray:
    """How many pairs each of THRESHOLDS gets right."""
    accepted, wrongly = (np.searchsorted(np.sort(distance[kind]), THRESHOLDS) for kind in (same, ~same))
    return accepted + (~same).sum() - wrongly


def _right_in_folds(distance: np.ndarray, same: np.ndarray, folds: int) -> list[np.ndarray]:
    """Which of each fold's pairs are right, at the first best threshold of the other folds."""
    return [
        (distance[test] < THRESHOLDS[_right(distance[train], same[train]).argmax()]) == same[test]
        for train, test in _folds(len(same), folds)
    ]


def fold_accuracies(distance: np.ndarray, same: np.ndarray, folds: int = 10) -> np.ndarray:
    return np.array([right.mean() for right in _right_in_folds(distance, same, folds)])


def most_accurate_threshold(distance: np.ndarray, same: np.ndarray) -> float:
    """The most accurate threshold over all pairs; the middle one, if several are equally good."""
    right = _right(distance, same)
    best = np.flatnonzero(right == right.max())
    return round(float(THRESHOLDS[best[len(best) // 2]]), 2)


def threshold_at(impostors: np.ndarray, far: float) -> float:
    """The largest distance threshold that accepts no more than the share `far` of the impostors."""
    count = allowed(far, len(impostors))
    return float(np.partition(impostors, count)[count])


def tar_at_far(distance: np.ndarray, same: np.ndarray, far: float, folds: int = 10) -> dict[str, float] | None:
    """The cross-validated true accept rate; None if too few impostors allow even one false accept."""
    accepted = np.zeros(len(same), bool)
    for train, test in _folds(len(same), folds):
        impostors = distance[train][~same[train]]
        if not allowed(far, len(impostors)):
            return None
        accepted[test] = distance[test] < threshold_at(impostors, far)
    threshold = threshold_at(distance[~same], far)
    return {"tar": float(accepted[same].mean()), "far": float(accepted[~same].mean()), **both_forms(threshold)}


def both_forms(threshold: float) -> dict[str, float]:
    return {"threshold_distance": threshold, "threshold_cosine": 1 - threshold / 2}


class Roc(NamedTuple):
    far: np.ndarray
    tar: np.ndarray
    auc: float
    eer: float


def roc(distance: np.ndarray, same: np.ndarray) -> Roc:
    from sklearn.metrics import auc, roc_curve  # slow to import, and training needs none of it

    far, tar, _ = roc_curve(same, -distance)
    return Roc(far, tar, float(auc(far, tar)), float(np.interp(1, far + tar, far)))


def accuracy_figures(raw: np.ndarray, pairs: PairSet, folds: int = 10) -> dict[str, float]:
    """From the raw embeddings of the distinct images and their mirrors."""
    figures = {"xnorm": float(lengths(raw)[:, pairs.pairs].mean())}
    for name, embeddings in (("accuracy", raw[0]), ("accuracy_flip", raw.sum(0))):
        accuracies = fold_accuracies(distances(embeddings, pairs.pairs), pairs.same, folds)
        figures |= {name: float(accuracies.mean()), f"{name}_std": float(accuracies.std())}
    return figures


def _most_accurate(distance: np.ndarray, same: np.ndarray) -> dict[str, float]:
    threshold = most_accurate_threshold(distance, same)
    return both_forms(threshold) | {"far": float((distance[~same] < threshold).mean())}


def all_figures(raw: np.ndarray, pairs: PairSet, people: np.ndarray, folds: int = 10) -> dict[str, Any]:
    """All but `accuracy` and `no_flip` are of the embeddings with the mirror added. `people` are the images'."""
    figures, same = accuracy_figures(raw, pairs, folds), pairs.same
    distance = distances(raw.sum(0), pairs.pairs)
    curve = roc(distance, same)
    rates = {far_name(far): tar_at_far(distance, same, far, folds) for far in FARS}
    first, second = people[pairs.pairs].T
    right = Tally.of(first, second, np.concatenate(_right_in_folds(distance, same, folds)), people.max() + 1)
    return {
        **figures,
        "accuracy_flip_ci95": right.interval(),
        "fold_accuracies": fold_accuracies(distance, same, folds).tolist(),
        "auc": curve.auc,
        "eer": curve.eer,
        "tar_at_far": {far: rate for far, rate in rates.items() if rate},
        **_most_accurate(distance, same),
        "no_flip": _most_accurate(distances(raw[0], pairs.pairs), same),
        "pairs": len(same),
        "matching_pairs": int(same.sum()),
        "distinct_images": len(pairs.images),
    }
