"""Whether a run of the user's own module can publish ONNX files, which work without the user's code."""

import logging

import numpy as np

from facemill.errors import FacemillError
from facemill.networks.base import Model
from facemill.training.run import Run

log = logging.getLogger(__name__)


def can_publish_onnx(run: Run) -> bool:
    """On rank 0, before the first step: export the model, and compare.

    Its weights are changed a little for that, so a file with any of the first ones left in it would not pass.
    """
    from facemill.evaluation.exporting import checked_onnx

    weights, random = run.trainer.published_weights(), np.random.default_rng(0)
    for name in [name for name in weights if name not in run.network.counters]:
        weights[name] = np.asarray(weights[name] * random.uniform(0.9, 1.1, weights[name].shape), np.float32)
    model = Model(run.network, weights)
    try:
        checked_onnx(model, run.engine.embedder(model), str(run.settings.network))
    except FacemillError as error:
        log.warning(
            "The run's models will have no ONNX files, so they open only in Python, by facemill.load(MODEL, "
            "network=...): %s",
            error,
        )
        return False
    return True
