"""Callback, and the Run that callbacks see. docs/callbacks.md is their reference."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from facemill.datasets.loader import Loader
from facemill.datasets.pairs import PairSet
from facemill.datasets.sets import Dataset
from facemill.default import Settings
from facemill.engines.base import Engine
from facemill.engines.world import World
from facemill.evaluation.faces import FaceModel
from facemill.networks.base import Model, Network
from facemill.training.agreement import Agreement
from facemill.training.averages import rank_average
from facemill.training.extensions import Extensions
from facemill.training.health import Health
from facemill.training.metrics import Metrics
from facemill.training.progress import Progress
from facemill.training.recipe import Recipe
from facemill.training.scoreboard import Scoreboard
from facemill.training.state import Json, Origin, Parts
from facemill.training.stepping import Stepper
from facemill.training.trainer import Trainer
from facemill.training.watchdog import Watchdog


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

    def state(self) -> Json:
        """Plain JSON data. Rank 0's goes into each checkpoint."""

    def restore(self, state: Json) -> None:
        """Called on every rank before `start`, with what `state` returned."""


@dataclass(kw_only=True)
class Run:
    """It does no work itself: it is the way to the parts that do."""

    settings: Settings
    folder: Path
    metrics: Metrics
    resumed: bool  # this job started from a checkpoint

    # The parts, for the built-in callbacks. They may change in any release.
    engine: Engine
    extensions: Extensions
    network: Network
    dataset: Dataset
    validation: dict[str, PairSet]
    loader: Loader
    trainer: Trainer
    stepper: Stepper
    progress: Progress
    agreement: Agreement
    health: Health
    scoreboard: Scoreboard
    parts: Parts
    origin: Origin
    watchdog: Watchdog
    closing: ExitStack  # unwound when the job ends, however it ends

    @property
    def world(self) -> World:
        return self.engine.world

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def ranks(self) -> int:
        return self.world.size

    @property
    def recipe(self) -> Recipe:
        return self.progress.recipe

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def last_step(self) -> int:
        return self.progress.last_step

    @property
    def seen(self) -> int:
        return self.progress.seen

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    @property
    def rate(self) -> float:
        return self.progress.rate

    @property
    def finished(self) -> bool:
        return self.progress.finished

    @property
    def stopping(self) -> str | None:
        return self.agreement.stopping

    @property
    def failure(self) -> str | None:
        return self.agreement.failure

    @property
    def starting_scores(self) -> dict[str, float]:
        """The starting model's Accuracy-Flip on each set, if it was scored. A resumed run has them too."""
        return self.scoreboard.by_name(self.scoreboard.before)

    @property
    def best_scores(self) -> dict[str, float]:
        """The Accuracy-Flip of model_best on each set."""
        best = self.scoreboard.published
        return self.scoreboard.by_name(best.accuracies) if best else {}

    def every(self, steps: int) -> bool:
        """Whether this step is a multiple of `steps`, or the last of the run."""
        return self.progress.every(steps)

    def stop(self, reason: str) -> None:
        """Have all ranks save and exit after the next step. Any one rank may ask."""
        self.agreement.stops.request(reason)

    def fail(self, message: str) -> None:
        """Have all ranks save and end with this error, without another step. Any one rank may ask."""
        self.agreement.fail(message)

    def request_save(self) -> None:
        """Have all ranks save after the next step. Any one rank may ask."""
        self.agreement.request_save()

    def published(self) -> Model[Network]:
        """The model that would be verified and published now. All ranks must call this together."""
        self.stepper.settle()
        return rank_average(self.network, self.trainer.published_weights(), self.world)

    def model(self) -> FaceModel:
        """That model, as `facemill.load` would give it. All ranks must call this together."""
        return FaceModel.of(self.published(), self.engine)
