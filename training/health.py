"""What the steps' figures say about a run: skipped steps, collapse, and a loss that stays at the level of chance."""

import logging
import math

import numpy as np

from facemill.default import Settings
from facemill.engines.base import Engine
from facemill.evaluation.collapse import probe_faces, radius
from facemill.networks.graph import Model
from facemill.training.metrics import Metrics
from facemill.training.trainer import Outcome

log = logging.getLogger(__name__)
NARROW_SPREAD = 0.1  # of a training batch, under which the model is tried. A sound run has about 1.
COLLAPSED_RADIUS = 0.1  # in that trial: the faces' cosine to their mean is then above 0.995
NARROW_STEPS = 20  # in a row, before the first trial; each later one waits twice as long
LEAST_STEPS_TO_JUDGE = 50


def gives_distinct_embeddings(model: Model, engine: Engine) -> bool:
    try:
        with np.errstate(all="ignore"):
            raw = engine.embedder(model)(probe_faces(model.graph.image_size))
    except Exception:  # as when the memory is full: then only the weights themselves can tell
        return not model.not_finite()
    return bool(np.isfinite(raw).all() and radius(raw) >= COLLAPSED_RADIUS)


class Health:
    """Takes in each step's Outcome, which is the same on every rank."""

    def __init__(self, settings: Settings, metrics: Metrics, scaling: bool) -> None:
        self.settings, self.metrics, self.scaling = settings, metrics, scaling
        self.counted = 0  # the steps of this job that moved the weights
        self.skipped_in_a_row = self.narrow_in_a_row = 0
        self._not_finite, self._next_trial = "loss", NARROW_STEPS

    @property
    def in_doubt(self) -> bool:
        """Whether the latest step gave a reason to doubt the weights."""
        return bool(self.skipped_in_a_row or self.narrow_in_a_row)

    @property
    def has_trained(self) -> bool:
        """Whether any step of the run, in this job or before, has moved the weights."""
        return bool(self.metrics.medians())

    def take(self, step: int, outcome: Outcome) -> None:
        if not outcome.skipped:
            self.counted += 1
            self.skipped_in_a_row = 0
            narrow = outcome.spread < NARROW_SPREAD
            self.narrow_in_a_row = self.narrow_in_a_row + 1 if narrow else 0
            self._next_trial = self._next_trial if narrow else NARROW_STEPS
            for name in ("loss", "loss_without_margin", "accuracy", "gradient_norm"):
                self.metrics.observe(name, getattr(outcome, name))
            if self.scaling:
                self.metrics.observe("loss_scale", outcome.loss_scale)
        elif math.isfinite(outcome.loss) and outcome.loss_scale > 1:
            log.info("step %d overflowed at loss scale %g and was skipped", step, outcome.loss_scale)
        else:
            self.skipped_in_a_row += 1
            self._not_finite = "gradient" if math.isfinite(outcome.loss) else "loss"
            log.warning("step %d had a non-finite %s and was skipped", step, self._not_finite)

    @property
    def skipped_too_many(self) -> bool:
        return self.skipped_in_a_row >= self.settings.max_skipped

    def wants_trial(self) -> bool:
        """Whether the embeddings have been so alike for so long that it is time to see if the run has collapsed."""
        due = self.narrow_in_a_row >= self._next_trial
        if due:
            self._next_trial = 2 * self.narrow_in_a_row
        return due

    def diagnosis(self, step: int, rate: float) -> str:
        """What is wrong with a run that is not worth saving at `step`, and the likely cause. `rate` is its peak."""
        remedy = "try a lower --backbone-lr, a longer --warmup or --clip-norm 5"
        if not self.in_doubt:
            return f"all steps up to step {step} overflowed. Train for longer, or lower --loss-scale."
        if not self.skipped_in_a_row:
            return (
                f"the run has collapsed: since step {step - self.narrow_in_a_row + 1}, all faces get the same "
                f"embedding. The likely cause is too high a learning rate (up to {rate:.3g}) or weight decay: {remedy}."
            )
        steps = "1 step" if self.skipped_in_a_row == 1 else f"{self.skipped_in_a_row} steps in a row"
        symptom = f"{steps} had a non-finite {self._not_finite}, up to step {step}."
        if not self.has_trained:
            return (
                f"{symptom} No step has succeeded, so the likely cause is the starting weights, or fp16 (try "
                "--precision fp32)."
            )
        if self.scaling:
            remedy += ", or --precision fp32 if activations overflow fp16"
        return (
            f"{symptom} The likely cause is a learning rate (up to {rate:.3g}) at which the weights diverged: {remedy}."
        )

    def warn_if_not_learning(self, step: int, classes: float) -> None:
        """Compare the latest figures with those of a guess among the `classes` that a step samples."""
        latest = self.metrics.medians()
        if step < LEAST_STEPS_TO_JUDGE or "loss_without_margin" not in latest:
            return
        loss, chance = latest["loss_without_margin"], math.log(classes)
        if loss > 0.9 * chance and latest["accuracy"] <= max(0.01, 2 / classes):
            log.warning(
                "The run is not learning: at step %d the loss without the margin is %.2f, where guessing gives %.2f, "
                "and the accuracy is %.3f. Check the labels and the learning rate; with few images a person, try "
                "more --epochs or a smaller --scale and margin.",
                step,
                loss,
                chance,
                latest["accuracy"],
            )
