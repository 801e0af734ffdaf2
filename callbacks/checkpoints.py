"""When to save, and the three models and config.json at the top of the run folder."""

import copy
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from facemill import files
from facemill.errors import FacemillError
from facemill.networks import saving
from facemill.networks.base import Model, Network
from facemill.training import record, store
from facemill.training.centre_files import save_centres
from facemill.training.run import Callback, Run
from facemill.training.scoreboard import Scoreboard
from facemill.training.serving import can_publish_onnx
from facemill.training.start import share_model
from facemill.training.state import Record, Saved

log = logging.getLogger(__name__)


@contextmanager
def _saving(run: Run, building: list[Path]) -> Iterator[None]:
    """If the disk refuses, give back the space and say what is left."""
    try:
        yield
    except (OSError, FacemillError) as error:
        for path in building:
            files.remove(path)
        kept = store.Store(run.folder).steps()
        left = f"{kept[-1]} is whole, and the same command resumes from it" if kept else "There is no earlier one"
        cause = error.strerror if isinstance(error, OSError) else error
        raise FacemillError(f"cannot save a checkpoint in {run.folder}: {cause}. {left}.") from error


def final_model(run: Run) -> Model[Network]:
    """On all ranks together, once the run is saved: model_best, or else the latest model."""
    best = None
    if run.rank == 0 and run.scoreboard.published:
        best = saving.load_like(run.folder / "model_best", run.network)
    return share_model(run.network, best, run.world) or run.published()


class Checkpoints(Callback):
    """Saves on schedule, on a timer, at one of the best scores, on a stop or a failure, and at the end.

    Training waits only while the class centres stream to rank 0. The rest is written by a thread.
    """

    def start(self, run: Run) -> None:
        self.store = store.Store(run.folder)
        self.saved_at, self.owed = time.monotonic(), False
        self.writer = run.closing.enter_context(ThreadPoolExecutor(1, "checkpoints"))
        self.writing: Future[None] | None = None
        self.config = record.config(run)
        if run.rank == 0:
            self.classes = store.Classes.of(run.dataset)
            self.with_onnx = run.extensions.network is not None and can_publish_onnx(run)
            if run.resumed:
                self._publish_again(run)

    def _publish_again(self, run: Run) -> None:
        """A job may have died between a checkpoint and its models, and other sets may have chosen another best."""
        path = self.store.path(run.step)
        self._publish(run, store.Snapshot(store.read_model(path, run.network), store.read_saved(path)), best=False)
        best = run.scoreboard.published
        if best and self.store.path(best.step).exists():
            try:
                model = store.read_model(self.store.path(best.step), run.network)
                saving.save(run.folder / "model_best", model, self.with_onnx)
            except store.Damaged as error:
                log.warning("The best checkpoint is damaged (%s), so model_best stays as it is", error)

    def after_step(self, run: Run) -> None:
        if self.writing and self.writing.done():
            self.writing.result()
        ranked = run.step in run.scoreboard.ranked_steps
        self.owed |= run.every(run.settings.save_every) or run.agreement.saving or ranked or run.stopping is not None
        if self.owed:
            if not (ruin := run.stepper.ruin()):
                self._save(run)
            elif run.finished or (run.stopping and run.health.has_trained):
                run.fail(ruin)
        if run.rank == 0 and time.monotonic() - self.saved_at >= 60 * run.settings.save_minutes:
            run.request_save()

    def halted(self, run: Run) -> None:
        run.stepper.settle()
        if run.health.counted and run.progress.saved_step != run.step and not run.stepper.ruin():
            self._save(run)

    def finish(self, run: Run) -> None:
        self._wait(run)

    def _wait(self, run: Run) -> None:
        """All ranks wait for rank 0's thread. They hear of its progress, so that a long save is not a stall."""
        busy, checked = True, self.store.bytes_checked
        while busy:
            busy = bool(self.writing and wait([self.writing], timeout=1).not_done)
            if not busy and self.writing:
                self.writing.result()
            if not busy or self.store.bytes_checked > checked:
                checked = self.store.bytes_checked
                busy = bool(run.world.gather(np.array([busy], np.int32)).any())

    def _record(self, run: Run) -> Record:
        score, recipe = run.progress.score, asdict(run.recipe)
        return Record(step=run.step, seen=run.seen, score=score, recipe=recipe, config=self.config, **run.origin)

    def _save(self, run: Run) -> None:
        self._wait(run)
        model, states = run.published(), run.parts.states()
        building: list[Path] = []
        with _saving(run, building):
            if run.rank == 0:
                building.append(self.store.begin(run.step))
            save_centres(next(iter(building), None), run.trainer.head.centres, len(run.dataset.classes), run.world)
        self.saved_at, self.owed, run.progress.saved_step = time.monotonic(), False, run.step
        if building:
            snapshot = store.Snapshot(model, Saved(self._record(run), states))
            self.writing = self.writer.submit(self._write, run, building, snapshot, copy.deepcopy(run.scoreboard))

    def _write(self, run: Run, building: list[Path], snapshot: store.Snapshot, board: Scoreboard) -> None:
        with _saving(run, building):
            self.store.complete(building[0], snapshot, self.classes, self.with_onnx)
            is_best = board.published is not None and board.published.step == snapshot.saved.record["step"]
            self._publish(run, snapshot, is_best)
            self.store.prune(run.settings.keep_last, board.ranked_steps)
        log.info("Saved the checkpoint of step %d", snapshot.saved.record["step"])

    def _publish(self, run: Run, snapshot: store.Snapshot, best: bool) -> None:
        if config := snapshot.saved.record["config"]:
            record.write_config(run.folder, config)
        saving.save(run.folder / "model", snapshot.model_of_rank_0(), self.with_onnx)
        saving.save(run.folder / "model_average", snapshot.model, self.with_onnx)
        if best:
            saving.save(run.folder / "model_best", snapshot.model, self.with_onnx)
