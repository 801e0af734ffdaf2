"""config.json: the settings that a run's newest checkpoint was trained with."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from facemill import files
from facemill.default import Settings
from facemill.errors import FacemillError
from facemill.settings import FIELDS, PATHS, as_data, flag
from facemill.training import folder
from facemill.training.extensions import Extensions
from facemill.training.run import Run
from facemill.training.state import Record

log = logging.getLogger(__name__)

# These say where and how a job runs, not what comes of it.
OF_THE_JOB = (
    *(name for name in PATHS if name != "teacher"),
    *("engine", "device", "compile", "cuda_graphs", "centres", "workers", "callbacks"),
    *("log_every", "save_every", "save_minutes", "keep_last", "keep_best"),
    *("max_bad_images", "max_bad_share", "max_skipped", "stall_timeout"),
)
SET_BY_THE_RANKS = ("batch_size", "accumulate")


def _changes(record: Record, settings: Settings, extensions: Extensions) -> dict[str, tuple[object, object]]:
    """Each setting, and each mark of the user's code, that differs from the job that saved `record`: old and new."""
    before = record["config"].get("given", {}) | record["config"].get("code", {})
    present = as_data(settings) | extensions.marks
    return {name: (before[name], now) for name, now in present.items() if before.get(name, now) != now}


def log_changes(record: Record, settings: Settings, extensions: Extensions) -> None:
    if changes := [f"{name} {old} -> {new}" for name, (old, new) in _changes(record, settings, extensions).items()]:
        log.info("Changed since the last job: %s", ", ".join(changes))


def refuse_unused_settings(root: Path, record: Record, settings: Settings, extensions: Extensions) -> None:
    """For a run that has no step left: raise if the settings ask for another result than the one that is there."""
    harmless = {*OF_THE_JOB, *(name for name in SET_BY_THE_RANKS if name not in settings.typed)}
    changes = [
        f"{flag(name) if name in FIELDS else name} was {old} and is now {new}"
        for name, (old, new) in _changes(record, settings, extensions).items()
        if name not in harmless
    ]
    if changes:
        raise FacemillError(
            f"{root} finished at step {record['step']}, so these settings would train nothing: {'; '.join(changes)}. "
            "Use another --models-root for a new run, or raise --epochs or --max-update to go on with this one."
        )


def config(run: Run) -> dict[str, Any]:
    recipe, given = run.recipe, as_data(run.settings)
    resolved = {name: value for name, value in asdict(recipe).items() if name in FIELDS} | {
        "engine": run.engine.name,
        "embedding_size": run.network.embedding_size,
        "num_classes": len(run.dataset.classes),
        "max_update": run.last_step,
        "warmup": max(0, recipe.steps(recipe.warmup, run.step, run.seen)),
        "margin_ramp": max(0, recipe.steps(recipe.ramp, run.step, run.seen)),
        "lr_steps": [recipe.steps(drop, run.step, run.seen) for drop in recipe.drops],
        "ranks": run.world.size,
    }
    return given | resolved | {"given": given, "code": run.extensions.marks, "identity": run.origin["identity"]}


def write_config(root: Path, values: dict[str, Any]) -> None:
    files.write_json(root / folder.CONFIG, values)
