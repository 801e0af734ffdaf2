"""Trying the weights before they may replace a checkpoint.

A step's figures are from before its update, so they cannot vouch for the weights after it. The trial is a forward pass
in training mode, since BatchNorm's running statistics lag too far behind to show either a young or a ruined network.
"""

import logging
import math

import numpy as np

from facemill.engines.base import Staged
from facemill.engines.world import World
from facemill.evaluation.embedding import unit
from facemill.training.trainer import Trainer

log = logging.getLogger(__name__)
MOST_OF_ONE_PERSON = 0.75  # of a batch, for its embeddings to be expected to differ


def _moments(trainer: Trainer, images: Staged) -> list[float] | None:
    """The mean of the unit embeddings and then of their squared lengths. None if the pass fails."""
    try:
        raw = trainer.arrays.numpy(trainer.backbone.try_forward(images))
    except Exception as error:  # as when the memory is full, which says nothing about the weights
        log.warning("The weights could not be tried before saving: %r", error, extra={"everywhere": True})
        return None
    directions = unit(raw.astype(np.float64))
    return [*directions.mean(0).tolist(), float(np.square(directions).sum(1).mean())]


@np.errstate(all="ignore")
def trial_spread(trainer: Trainer, images: Staged, labels: np.ndarray, world: World) -> float | None:
    """The spread of a batch's embeddings: NaN if they or the centres are not finite, and None if there is no telling.

    All ranks must call this together, each with its own `images` of the global batch that has `labels`.
    """
    moments, finite = zip(*world.gather_data([_moments(trainer, images), trainer.head.centres.finite()]), strict=True)
    known = np.array([each for each in moments if each is not None])
    if not (all(finite) and np.isfinite(known).all()):
        return math.nan
    if None in moments or np.unique(labels, return_counts=True)[1].max() > MOST_OF_ONE_PERSON * len(labels):
        return None
    *centre, square = known.mean(0)
    return float(square - np.square(centre).sum())
