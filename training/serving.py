"""Whether a run of the user's own module can publish ONNX files, which work without the user's code."""

import logging
import tempfile
from pathlib import Path

from facemill.errors import FacemillError
from facemill.networks.base import Model
from facemill.training.run import Run

log = logging.getLogger(__name__)


def can_publish_onnx(run: Run) -> bool:
    """On rank 0, before the first step: export the model as it is, and compare."""
    from facemill.evaluation.exporting import write_onnx

    model = Model(run.network, run.trainer.published_weights())
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_onnx(model, run.engine.embedder(model), Path(folder) / "model.onnx", str(run.settings.network))
    except FacemillError as error:
        log.warning(
            "The run's models will have no ONNX files, so they open only in Python, by facemill.load(MODEL, "
            "network=...): %s",
            error,
        )
        return False
    return True
