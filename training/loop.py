"""The training loop, and the Run that callbacks see."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from facemill.datasets.loader import Loader
from facemill.datasets.pairs import PairSet
from facemill.datasets.sets import Dataset
from facemill.default import Settings
from facemill.engines.arrays import Array
from facemill.engines.base import Engine
from facemill.engines.buckets import Layout
from facemill.errors import FacemillError
from facemill.networks.graph import Graph, Model
from facemill.training.faults import BadImages, StopRequests, Watchdog
from facemill.training.metrics import Metrics
from facemill.training.recipe import Recipe
from facemill.training.trainer import Outcome, Trainer

log = logging.getLogger(__name__)


class Callback:
    """Runs on every rank, in the order that `train.py` lists. Override what you need."""

    @property
    def name(self) -> str:
        """What its state is saved under."""
        return type(self).__name__

    def start(self, run: "Run") -> None:
        """Before the first step of this job, which may be a resume."""

    def after_step(self, run: "Run") -> None:
        pass

    def finish(self, run: "Run") -> None:
        """After the last step of this job, whether the run is finished or was asked to stop."""

    def state(self) -> Any:
        """Plain JSON data. Rank 0's goes into each checkpoint."""

    def restore(self, state: Any) -> None:
        """Called on every rank before `start`, with what `state` returned."""


@dataclass
class Run:
    settings: Settings
    recipe: Recipe
    engine: Engine
    dataset: Dataset
    validation: dict[str, PairSet]
    graph: Graph
    folder: Path
    trainer: Trainer
    loader: Loader
    stops: StopRequests
    watchdog: Watchdog
    closing: ExitStack  # unwound when the job ends, however it ends
    step: int = 0  # steps taken
    seen: int = 0  # images that they covered, over all ranks
    resumed: dict[str, Any] | None = None  # the state of the checkpoint that this job started from
    callbacks: list[Callback] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.world = self.engine.world
        self.metrics = Metrics(self.settings.log_every)
        self.bad_images = BadImages(self.dataset, self.settings)
        self.score: float | None = None  # of this step, if it was verified
        self.best: tuple[float, int] | None = None  # the highest score of the run, and its step
        self.stopping: str | None = None  # why all ranks stop after this step
        self.failure: BaseException | None = None  # raised once the run is saved
        self.save_requested = False  # set on any rank...
        self.saving = False  # ...it becomes this on all ranks at the next step
        self.skipped_in_a_row = 0
        self.busy = 0.0  # seconds of this job spent in steps, so without verification and saving
        self._pending: list[Array] = []
        if self.resumed:
            self.trainer.restore(self.resumed["trainer"])
            self.metrics.restore(self.resumed["metrics"])
            self.bad_images.known = set(self.resumed["bad_images"])
            if self.resumed["scored_by"] == self.deciding:  # a score on other sets cannot be compared
                self.best = self.resumed["best"]

    @property
    def deciding(self) -> list[str]:
        """The validation sets whose mean Accuracy-Flip is the score."""
        return [self.settings.best_target] if self.settings.best_target else sorted(self.validation)

    @property
    def finished(self) -> bool:
        return self.seen >= self.recipe.total

    @property
    def last_step(self) -> int:
        return self.recipe.steps(self.recipe.total, self.step, self.seen)

    @property
    def epoch(self) -> int:
        """The epoch in which the latest step began, from 0."""
        return max(0, self.seen - self.recipe.batch) // len(self.dataset)

    @property
    def rate(self) -> float:
        """The backbone's learning rate in the latest step."""
        return self.recipe.backbone_lr * self.recipe.rate_factor(max(0, self.seen - self.recipe.batch))

    def every(self, steps: int) -> bool:
        """Whether this step is a multiple of `steps`, or the last of the run."""
        return self.step % steps == 0 or self.finished

    def stop(self, reason: str) -> None:
        """Have all ranks save and exit after the next step. Any one rank may ask."""
        self.stops.request(reason)

    def advance(self) -> None:
        """Take one step. Labels and each rank's requests travel in one message, so the ranks stay in step."""
        started = time.perf_counter()
        batch = next(self.loader)
        reason, bad = self.stops.reason(), self.bad_images.news(batch.bad)
        message = np.append(batch.labels, [bool(reason or bad), self.save_requested]).astype(np.int32)
        messages = self.world.gather(message)
        news, self.saving, self.save_requested = messages[:, -2].any(), bool(messages[:, -1].any()), False
        if news:
            reasons, reports = zip(*self.world.gather_data([reason, bad]), strict=True)
            self.stopping = next(filter(None, reasons), None)
            if error := self.bad_images.add(list(reports)):
                self.stopping, self.failure = "too many unusable images", error
        labels = np.hstack([each.reshape(batch.labels.shape) for each in messages[:, :-2]])
        self._pending.append(self.trainer.step(batch.images, labels, self.seen))
        self.step, self.seen = self.step + 1, self.seen + self.recipe.batch
        self.score, self.metrics.row = None, {}
        self.busy += time.perf_counter() - started
        epoch_ended = self.seen // len(self.dataset) > self.epoch
        if self.engine.gpu is None or self.stopping or epoch_ended or self.every(self.settings.log_every):
            self.settle()

    def settle(self) -> None:
        """Wait for the device, and take in the figures of the steps since the last call."""
        if not self._pending:
            return
        started, arrays = time.perf_counter(), self.trainer.arrays
        rows = arrays.numpy(arrays.concat(self._pending)).reshape(len(self._pending), -1).tolist()
        self._pending = []
        self.busy += time.perf_counter() - started
        for step, row in enumerate(rows, self.step - len(rows) + 1):
            self._take(step, Outcome(*row))

    def _take(self, step: int, outcome: Outcome) -> None:
        if not outcome.skipped:
            self.skipped_in_a_row = 0
            for name in ("loss", "accuracy", "gradient_norm", *["loss_scale"] * self.trainer.scaling):
                self.metrics.observe(name, getattr(outcome, name))
        elif math.isfinite(outcome.loss) and outcome.loss_scale > 1:
            log.info("step %d overflowed at loss scale %g and was skipped", step, outcome.loss_scale)
        else:
            self.skipped_in_a_row += 1
            what = "gradient" if math.isfinite(outcome.loss) else "loss"
            log.warning("step %d had a non-finite %s and was skipped", step, what)
            if self.skipped_in_a_row >= self.settings.max_skipped:
                raise FacemillError(
                    f"{self.skipped_in_a_row} steps in a row had a non-finite {what}, up to step {step}. "
                    f"{self._likely_cause()} No checkpoint was saved since the first of them."
                )

    def _likely_cause(self) -> str:
        if not self.metrics.medians():
            return "No step has succeeded, so the likely cause is the starting weights, or fp16 (try --precision fp32)."
        fp16 = ", or --precision fp32 if activations overflow fp16" if self.trainer.scaling else ""
        return (
            f"The likely cause is a learning rate ({self.rate:.3g}) at which the weights diverged: "
            f"try a lower --backbone-lr, a longer --warmup or --clip-norm 5{fp16}."
        )

    def models(self) -> tuple[Model, np.ndarray]:
        """The rank-averaged model, and each rank's BatchNorm statistics. All ranks must call this together."""
        self.settle()
        graph, weights = self.graph, self.trainer.backbone.weights()
        layout = Layout(graph, graph.statistics)
        statistics = self.world.gather(np.append(layout.flatten(weights), np.float32(0)))
        return Model(graph, weights | layout.views(statistics.mean(0, np.float64).astype(np.float32))), statistics

    def state(self) -> dict[str, Any]:
        """All that a resume needs besides the arrays."""
        return {
            "step": self.step,
            "seen": self.seen,
            "score": self.score,
            "best": self.best,
            "scored_by": self.deciding,
            "recipe": asdict(self.recipe),
            "trainer": self.trainer.state(),
            "metrics": self.metrics.state(),
            "bad_images": sorted(self.bad_images.known),
            "callbacks": {callback.name: callback.state() for callback in self.callbacks},
        }


def fit(run: Run, callbacks: list[Callback]) -> None:
    run.callbacks = callbacks
    for callback in callbacks:
        if run.resumed and (state := run.resumed["callbacks"].get(callback.name)) is not None:
            callback.restore(state)
        callback.start(run)
    while not (run.finished or run.stopping):
        run.advance()
        run.watchdog.training()
        for callback in callbacks:
            callback.after_step(run)
    for callback in callbacks:
        callback.finish(run)
    run.world.barrier()  # no rank leaves, or fails, before rank 0 has everything on disk
    run.stops.clear()
    if run.failure:
        raise run.failure
    if not run.finished:
        log.info("Stopped after step %d by %s. The same command resumes.", run.step, run.stopping)
