"""Verification during training, and the choice of the best model."""

import logging
from contextlib import suppress
from functools import cache

import numpy as np

from facemill.datasets.pairs import PairSet
from facemill.engines.base import Embedder
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.evaluation.embedding import embed_pairs
from facemill.evaluation.metrics import accuracy_figures
from facemill.networks.base import Model, Network
from facemill.networks.saving import load_like
from facemill.training import store
from facemill.training.identity import weights_checksum
from facemill.training.pretrained import load_pretrained
from facemill.training.run import Callback, Run
from facemill.training.scoreboard import Accuracies
from facemill.training.start import share_model

log = logging.getLogger(__name__)
Figures = dict[str, float]
SAME_SCORE = 0.002  # engines and devices may differ by a pair or two


def _figures(raw: np.ndarray, pairs: PairSet, world: World) -> Figures:
    """Worked out on rank 0 alone, so that all ranks act on the very same scores."""
    figures, failure = {}, None
    if world.rank == 0:
        try:
            figures = accuracy_figures(raw, pairs)
        except Exception as error:
            failure = repr(error)
    figures, failure = world.gather_data([figures, failure])[0]
    if failure:
        raise FacemillError(failure)
    return figures


def _score(run: Run, model: Model[Network]) -> dict[str, Figures]:
    """The figures of each set on which scoring works, with the images shared out over the ranks."""

    @cache
    def embedder() -> Embedder:  # built inside `embed_pairs`, where a failure reaches all ranks
        return run.engine.embedder(model)

    def embed(images: np.ndarray) -> np.ndarray:
        run.stepper.share_cores()
        return embedder()(images)

    found, known = {}, dict[bytes, np.ndarray]()
    for name, pairs in run.validation.items():
        try:
            raw = embed_pairs(pairs, embed, model.network.image_size, run.world, known)
            found[name] = _figures(raw, pairs, run.world)
        except FacemillError as error:  # raised on all ranks alike
            log.error("Verification on %s failed at step %d, and training goes on: %s", name, run.step, error)
    return found


def _accuracies(run: Run, found: dict[str, Figures]) -> Accuracies:
    return {run.scoreboard.checksums[name]: figures["accuracy_flip"] for name, figures in found.items()}


def _report(run: Run, found: dict[str, Figures]) -> None:
    board = run.scoreboard
    for name, figures in found.items():
        accuracy = figures["accuracy_flip"]
        highest = max(accuracy, board.highest.get(board.checksums[name], 0))
        for figure, value in (figures | {"accuracy_highest": highest}).items():
            run.metrics.put(f"{name}/{figure}", value)
        log.info("[%s][%d]XNorm: %f", name, run.step, figures["xnorm"])
        log.info("[%s][%d]Accuracy-Flip: %.5f+-%.5f", name, run.step, accuracy, figures["accuracy_flip_std"])
        log.info("[%s][%d]Accuracy-Highest: %.5f", name, run.step, highest)


def _ranked_model(run: Run, step: int) -> Model[Network] | None:
    """On rank 0: the model of a ranked step, if it is still there."""
    with suppress(store.Damaged):
        return store.read_model(store.Store(run.folder).path(step), run.network)
    if run.scoreboard.published and run.scoreboard.published.step == step:
        with suppress(FacemillError, OSError):
            return load_like(run.folder / "model_best", run.network)
    return None


def _starting_model(run: Run) -> Model[Network] | None:
    """On rank 0: the model that a fine-tune began with, if it is still there."""
    with suppress(FacemillError, OSError):
        model = load_pretrained(run.settings, run.extensions.building(run.engine))
        if run.origin["pretrained_checksum"] in (None, weights_checksum(model)):
            return model
    return None


def _rank_again(run: Run) -> None:
    """Other sets decide now. Score the models that were best on them, so that no worse one takes their place."""
    board, scored = run.scoreboard, {}
    for step in sorted(board.ranked_steps):
        if model := share_model(run.network, _ranked_model(run, step) if run.rank == 0 else None, run.world):
            scored[step] = _accuracies(run, _score(run, model))
            if (score := board.score(scored[step])) is None:
                raise FacemillError(f"the best model so far, of step {step}, cannot be scored on the new sets")
            log.info("The best model of other sets, from step %d, scores %.5f on this job's", step, score)
    former, by_name = board.published, board.highest_by_name
    if by_name and former and abs((board.score(scored.get(former.step, {})) or 0) - former.score) <= SAME_SCORE:
        board.note({board.checksums[name]: by_name[name] for name in by_name.keys() & board.checksums.keys()})
    for step, accuracies in scored.items():
        board.note(accuracies)
        board.enter(step, accuracies)


class Verification(Callback):
    """Scores the rank-averaged model on each validation set, and enters the scores on the run's scoreboard."""

    def start(self, run: Run) -> None:
        board = run.scoreboard
        if run.finished or not run.validation:
            return
        if not run.resumed:
            if run.settings.pretrained or run.settings.verify_start == 0:
                found = _score(run, run.published())
                _report(run, found)
                board.before = _accuracies(run, found)  # a baseline, not a result of this run
            return
        if not board.comparable:
            _rank_again(run)
        if run.settings.pretrained and not board.before.keys() >= set(board.checksums.values()):
            model = share_model(run.network, _starting_model(run) if run.rank == 0 else None, run.world)
            board.before |= _accuracies(run, _score(run, model)) if model else {}

    def after_step(self, run: Run) -> None:
        due = run.every(run.recipe.verify_every) and run.step >= run.settings.verify_start
        if not (run.validation and (due or run.finished)):
            return
        found = _score(run, run.published())
        _report(run, found)
        if not run.stepper.ruin():  # a ranked step must have a checkpoint
            accuracies = _accuracies(run, found)
            run.progress.score = run.scoreboard.score(accuracies)
            run.scoreboard.note(accuracies)
            run.scoreboard.enter(run.step, accuracies)

    def finish(self, run: Run) -> None:
        board, path = run.scoreboard, run.folder / "model_best"
        if not (board.comparable and (best := board.published)):
            return
        before = board.score(board.before) if run.settings.pretrained else None
        if before is not None and best.score <= before:
            log.warning(
                "Fine-tuning has not beaten the starting model's Accuracy-Flip of %.5f. Its highest is %.5f at step "
                "%d, saved as %s",
                before,
                best.score,
                best.step,
                path,
            )
        else:
            log.info("Best Accuracy-Flip: %.5f at step %d, saved as %s", best.score, best.step, path)
        for name, checksum in board.checksums.items():
            if run.settings.pretrained and checksum in board.before and checksum in best.accuracies:
                log.info(
                    "%s: %.5f before fine-tuning, %.5f after", name, board.before[checksum], best.accuracies[checksum]
                )
