"""The Run that callbacks see."""

import logging
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from facemill.datasets.loader import Batch, Loader
from facemill.datasets.pairs import PairSet
from facemill.datasets.sets import Dataset
from facemill.default import Settings
from facemill.engines.arrays import Array
from facemill.engines.base import Engine
from facemill.engines.buckets import Layout
from facemill.engines.turns import Turns
from facemill.errors import FacemillError
from facemill.networks.graph import Graph, Model
from facemill.training.agreement import Requests, agree
from facemill.training.bad_images import BadImages
from facemill.training.health import COLLAPSED_STEPS, Health
from facemill.training.metrics import Metrics
from facemill.training.recipe import Recipe
from facemill.training.scoreboard import Scoreboard
from facemill.training.stopping import StopRequests
from facemill.training.trainer import Outcome, Trainer
from facemill.training.trial import trial_spread
from facemill.training.watchdog import Watchdog

log = logging.getLogger(__name__)


class Callback:
    """Runs on every rank, in the order that `train.py` lists. Override what you need."""

    @property
    def name(self) -> str:
        """What its state is saved under."""
        return type(self).__name__

    @property
    def has_state(self) -> bool:
        return type(self).state is not Callback.state

    def start(self, run: "Run") -> None:
        """Before the first step of this job, which may be a resume."""

    def after_step(self, run: "Run") -> None:
        pass

    def halted(self, run: "Run") -> None:
        """In place of a step that could not be taken. `run.failure` says why, and `finish` comes next."""

    def finish(self, run: "Run") -> None:
        """After the last step of this job, whether the run is finished or was asked to stop."""

    def state(self) -> Any:
        """Plain JSON data. Rank 0's goes into each checkpoint."""

    def restore(self, state: Any) -> None:
        """Called on every rank before `start`, with what `state` returned."""


@dataclass(kw_only=True)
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
    scoreboard: Scoreboard
    bad_images: BadImages
    stops: StopRequests
    watchdog: Watchdog
    turns: Turns | None
    closing: ExitStack  # unwound when the job ends, however it ends
    origin: dict[str, Any]  # what tells this run from others; it goes into each checkpoint as it is
    step: int = 0  # steps taken
    seen: int = 0  # images that they covered, over all ranks
    resumed: dict[str, Any] | None = None  # the state of the checkpoint that this job started from
    callbacks: dict[str, Callback] = field(default_factory=dict)  # by the name that each one's state is saved under

    def __post_init__(self) -> None:
        self.world = self.engine.world
        self.metrics = Metrics(self.settings.log_every)
        self.health = Health(self.settings, self.metrics, self.trainer.scaling)
        self.score: float | None = None  # of this step, if it was verified
        self.saved_step = self.step if self.resumed else None  # of the newest checkpoint
        self.busy = 0.0  # seconds of this job spent in steps, so without verification and saving
        # What all ranks have agreed on:
        self.stopping: str | None = None  # why they stop after this step
        self.failure: str | None = None  # why they take no further step; it is raised once the run is saved
        self.saving = False
        self._requests = Requests()  # this rank's, for the next agreement
        self._pending: list[Array] = []
        self._latest_pass: tuple[Any, np.ndarray] | None = None  # this rank's images, and the labels of all ranks
        self._tried_step: int | None = None
        self._tried_spread: float | None = None
        if self.resumed:
            self.trainer.restore(self.resumed["trainer"])
            self.metrics.restore(self.resumed["metrics"])
            self.scoreboard.restore(self.resumed["scoreboard"])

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

    def fail(self, message: str) -> None:
        """Have all ranks save and end with this error, without another step. Any one rank may ask."""
        self._requests.failure = self._requests.failure or message

    def request_save(self) -> None:
        """Have all ranks save after the next step. Any one rank may ask."""
        self._requests.save = True

    def share_cores(self) -> None:
        """Call between pieces of heavy work, so that another job on the same cores gets its turn."""
        if self.turns:
            self.turns.take()

    def _fail_with(self, error: Exception, work: str) -> None:
        if isinstance(error, FacemillError):
            self.fail(str(error))
            return
        expected = isinstance(error, OSError | MemoryError)
        log.error("%s failed: %r", work, error, exc_info=None if expected else error, extra={"everywhere": True})
        self.fail(f"{work} failed on rank {self.world.rank}: {error!r}")

    def _next_batch(self) -> Batch:
        try:
            return next(self.loader)
        except Exception as error:
            self._fail_with(error, f"reading {self.dataset.path}")
            return Batch([], np.zeros((self.settings.accumulate, self.settings.batch_size), np.int32), {})

    def agree(self, batch: Batch | None = None) -> np.ndarray:
        """Make each rank's requests those of all. Returns the labels of all ranks' batches, which travel with them."""
        mine, self._requests = self._requests, Requests()
        if batch:
            mine.stop, mine.bad_images = self.stops.reason(), self.bad_images.news(batch.bad)
        labels, agreed = agree(self.world, batch.labels if batch else np.zeros((1, 1), np.int32), mine)
        self.bad_images.add(dict(agreed.bad_images))
        self.saving, self.stopping = agreed.save, self.stopping or agreed.stop
        self.failure = self.failure or agreed.failure or (self.bad_images.excess() if batch else None)
        return labels

    def advance(self) -> None:
        """Take one step, unless the ranks agree on a `failure`."""
        started = time.perf_counter()
        self.share_cores()
        batch = self._next_batch()
        labels = self.agree(batch)
        if self.failure:
            return
        sampled = self.trainer.sampler.ratio < 1
        upcoming = self.loader.stream.labels(self.seen + labels.size, labels.size) if sampled else None
        self._pending.append(self.trainer.step(batch.images, labels, self.seen, upcoming))
        self.step, self.seen = self.step + 1, self.seen + self.recipe.batch
        self.score, self.metrics.row, self._latest_pass = None, {}, (batch.images[-1], labels[-1])
        if self.trainer.error:
            self._fail_with(self.trainer.error, f"step {self.step}")
        self.busy += time.perf_counter() - started
        epoch_ended = self.seen // len(self.dataset) > self.epoch
        if self.engine.gpu is None or self.stopping or epoch_ended or self.every(self.settings.log_every):
            self.settle()
            if self.health.collapsed_in_a_row >= COLLAPSED_STEPS and (ruin := self.ruin()):
                self.fail(ruin)

    def settle(self) -> None:
        """Wait for the device, and take in the figures of the steps since the last call."""
        if not self._pending:
            return
        started, arrays = time.perf_counter(), self.trainer.arrays
        rows = arrays.numpy(arrays.concat(self._pending)).reshape(len(self._pending), -1).tolist()
        self._pending = []
        self.busy += time.perf_counter() - started
        for step, row in enumerate(rows, self.step - len(rows) + 1):
            self.health.take(step, Outcome(*row))
            if message := self.health.too_many_skipped(step, self.recipe.backbone_lr):
                self.fail(message)

    def models(self) -> tuple[Model, np.ndarray]:
        """The rank-averaged model, and each rank's BatchNorm statistics. All ranks must call this together."""
        self.settle()
        graph, weights = self.graph, self.trainer.backbone.weights()
        layout = Layout(graph, graph.statistics)
        statistics = self.world.gather(np.append(layout.flatten(weights), np.float32(0)))
        return Model(graph, weights | layout.views(statistics.mean(0, np.float64).astype(np.float32))), statistics

    def ruin(self) -> str | None:
        """Why the weights must not replace earlier ones, or None if they may. All ranks must call this together."""
        self.settle()
        if self._tried_step != self.step and self._latest_pass:
            self._tried_step, self._tried_spread = self.step, trial_spread(self.trainer, *self._latest_pass, self.world)
        return self.health.ruin(self.step, self.recipe.backbone_lr, self._tried_spread)

    def state(self) -> dict[str, Any]:
        """All that a resume needs besides the arrays."""
        states = {name: callback.state() for name, callback in self.callbacks.items()}
        return self.origin | {
            "step": self.step,
            "seen": self.seen,
            "score": self.score,
            "scoreboard": self.scoreboard.state(),
            "recipe": asdict(self.recipe),
            "trainer": self.trainer.state(),
            "metrics": self.metrics.state(),
            "bad_images": sorted(self.bad_images.known),
            "callbacks": {name: state for name, state in states.items() if state is not None},
        }
