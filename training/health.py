"""What a run's figures say about it: skipped steps, collapse, and a loss that stays at the level of chance.

Spread is the unit embeddings' mean squared distance from their mean, and a sound run's is near 1. At the full margin a
run may drift down to 0.01 and go on learning. So a low spread means collapse only if it came suddenly, or is so low
that no command would take the model. A module that does not end in BatchNorm may start that low, and then learn.
"""

import logging
import math

from facemill.default import DATASETS, Settings
from facemill.evaluation.collapse import COLLAPSED
from facemill.training.metrics import Metrics
from facemill.training.trainer import Outcome

log = logging.getLogger(__name__)
SUDDEN_FALL = 0.05  # the share of its usual value under which a spread has collapsed
USUAL_DECAY = 0.99  # the most that the usual value follows it down in a step
COLLAPSED_STEPS = 20  # in a row, that stop the run
LEAST_STEPS_TO_JUDGE = 50
NARROW_START = 0.01  # until its spread has once been above this, a module cannot have collapsed


class Health:
    """Takes in each step's Outcome, which is the same on every rank."""

    def __init__(self, settings: Settings, metrics: Metrics, scaling: bool, may_start_narrow: bool) -> None:
        self.settings, self.metrics, self.scaling = settings, metrics, scaling
        self.counted = 0  # the steps of this job that moved the weights
        self.skipped_in_a_row = self.collapsed_in_a_row = 0
        self._usual_spread, self._not_finite = 0.0, "loss"
        self._has_spread = not may_start_narrow
        preset = DATASETS.get(settings.dataset)
        self._is_speed_test = preset is not None and not preset.images  # noise, from which nothing can be learned

    @property
    def has_trained(self) -> bool:
        """Whether any step of the run, in this job or before, has moved the weights."""
        return bool(self.metrics.medians())

    def is_collapse(self, spread: float) -> bool:
        judged = self._has_spread and not self._is_speed_test
        return judged and spread < max(COLLAPSED**2, SUDDEN_FALL * self._usual_spread)

    def take(self, step: int, outcome: Outcome) -> None:
        if not outcome.skipped:
            self._count(outcome)
        elif math.isfinite(outcome.figures["loss"]) and outcome.loss_scale > 1:
            log.info("step %d overflowed at loss scale %g and was skipped", step, outcome.loss_scale)
        else:
            self.skipped_in_a_row += 1
            self._not_finite = "gradient" if math.isfinite(outcome.figures["loss"]) else "loss"
            log.warning("step %d had a non-finite %s and was skipped", step, self._not_finite)

    def _count(self, outcome: Outcome) -> None:
        self.counted += 1
        self.skipped_in_a_row = 0
        self._has_spread |= outcome.figures["spread"] > NARROW_START
        if self.is_collapse(outcome.figures["spread"]):
            self.collapsed_in_a_row += 1
        else:
            self.collapsed_in_a_row = 0
            self._usual_spread = max(outcome.figures["spread"], USUAL_DECAY * self._usual_spread)
        for name, value in (outcome.figures | {"gradient_norm": outcome.gradient_norm}).items():
            if name != "spread":
                self.metrics.observe(name, value)
        if self.scaling:
            self.metrics.observe("loss_scale", outcome.loss_scale)

    def _cause(self, rate: float) -> str:
        if not self.has_trained:
            return "No step has succeeded, so the likely cause is the starting weights, or fp16 (try --precision fp32)."
        fp16 = ", or --precision fp32 if activations overflow fp16" if self.scaling else ""
        return (
            f"The likely cause is too high a learning rate (up to {rate:.3g}): try a lower --backbone-lr, a longer "
            f"--warmup or --clip-norm 5{fp16}."
        )

    def too_many_skipped(self, step: int, rate: float) -> str | None:
        """The error message, if the steps up to `step` are reason to stop. `rate` is the run's peak."""
        if self.skipped_in_a_row < self.settings.max_skipped:
            return None
        symptom = f"{self.skipped_in_a_row} steps in a row had a non-finite {self._not_finite}, up to step {step}."
        return f"{symptom} {self._cause(rate)}"

    def ruin(self, step: int, rate: float, spread: float | None) -> str | None:
        """Why the weights after `step` are not worth saving, if so. `spread` is that of their trial, if it has one."""
        if not self.has_trained:
            return f"every step was skipped. {self._cause(rate)}"
        if spread is not None and not math.isfinite(spread):
            return f"the run has diverged: after step {step}, its embeddings are not finite. {self._cause(rate)}"
        if spread is not None and self.is_collapse(spread):
            return f"the run has collapsed: after step {step}, all faces get the same embedding. {self._cause(rate)}"
        return None

    def warn_if_not_learning(self, step: int, classes: float) -> None:
        """Compare the latest figures with those of a guess among the `classes` that a step samples."""
        latest = self.metrics.medians()
        if self.counted and not (self._has_spread or self._is_speed_test):
            log.warning(
                "At step %d the network still gives all faces nearly the same embedding, as it did from the start. "
                "A BatchNorm as its last layer mends that.",
                step,
            )
        if self._is_speed_test or step < LEAST_STEPS_TO_JUDGE or "loss_without_margin" not in latest:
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
