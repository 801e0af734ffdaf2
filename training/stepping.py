"""Taking steps: a batch, the ranks' agreement, the trainer's step, and what its figures say."""

import time
from dataclasses import dataclass

import numpy as np

from facemill.datasets.loader import Batch, Loader
from facemill.engines.arrays import Array
from facemill.engines.base import Engine, Staged
from facemill.engines.turns import Turns
from facemill.training.agreement import Agreement
from facemill.training.health import COLLAPSED_STEPS, Health
from facemill.training.progress import Progress
from facemill.training.trainer import Trainer
from facemill.training.trial import trial_spread


@dataclass(kw_only=True)
class Stepper:
    engine: Engine
    trainer: Trainer
    loader: Loader
    progress: Progress
    agreement: Agreement
    health: Health
    turns: Turns | None
    busy: float = 0.0  # seconds of this job spent in steps, so without verification and saving

    def __post_init__(self) -> None:
        self._pending: list[Array] = []  # the numbers of the steps that the device may not have finished
        self._latest_pass: tuple[Staged, np.ndarray] | None = None  # this rank's images, and the labels of all ranks
        self._tried_step: int | None = None
        self._tried_spread: float | None = None

    def share_cores(self) -> None:
        """Call between pieces of heavy work, so that another job on the same cores gets its turn."""
        if self.turns:
            self.turns.take()

    def _next_batch(self) -> Batch:
        try:
            return next(self.loader)
        except Exception as error:
            self.agreement.fail_with(error, f"reading {self.loader.stream.dataset.path}")
            return self.loader.empty_batch()

    def advance(self) -> None:
        """Take one step, unless the ranks agree on a failure."""
        progress, started = self.progress, time.perf_counter()
        self.share_cores()
        batch = self._next_batch()
        labels = self.agreement.agree(batch)
        if self.agreement.failure:
            return
        sampled = self.trainer.sampler.ratio < 1
        upcoming = self.loader.stream.labels(progress.seen + labels.size, labels.size) if sampled else None
        self._pending.append(self.trainer.step(batch.images, labels, progress.seen, upcoming))
        progress.advance()
        self.health.metrics.row, self._latest_pass = {}, (batch.images[-1], labels[-1])
        if self.trainer.error:
            self.agreement.fail_with(self.trainer.error, f"step {progress.step}")
        self.busy += time.perf_counter() - started
        logged = progress.epoch_ended or progress.every(self.health.settings.log_every)
        if self.engine.gpu is None or self.agreement.stopping or logged:
            self.settle()
            if self.health.collapsed_in_a_row >= COLLAPSED_STEPS and (ruin := self.ruin()):
                self.agreement.fail(ruin)

    def settle(self) -> None:
        """Wait for the device, and take in the figures of the steps since the last call."""
        if not self._pending:
            return
        started, arrays = time.perf_counter(), self.trainer.arrays
        rows = arrays.numpy(arrays.concat(self._pending)).reshape(len(self._pending), -1).tolist()
        self._pending = []
        self.busy += time.perf_counter() - started
        for step, row in enumerate(rows, self.progress.step - len(rows) + 1):
            self.health.take(step, self.trainer.outcome(row))
            if message := self.health.too_many_skipped(step, self.progress.recipe.backbone_lr):
                self.agreement.fail(message)

    def ruin(self) -> str | None:
        """Why the weights must not replace earlier ones, or None if they may. All ranks must call this together."""
        self.settle()
        step = self.progress.step
        if self._tried_step != step and self._latest_pass:
            self._tried_step = step
            self._tried_spread = trial_spread(self.trainer, *self._latest_pass, self.engine.world)
        return self.health.ruin(step, self.progress.recipe.backbone_lr, self._tried_spread)
