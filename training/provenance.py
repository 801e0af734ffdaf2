"""The run behind a model file: the checkpoint that holds the same weights, its settings and its scores."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from facemill import files
from facemill.errors import FacemillError
from facemill.evaluation.leaks import run_folder_of
from facemill.evaluation.models import ModelSource
from facemill.settings import FIELDS, without_place
from facemill.training import folder, store
from facemill.training.extensions import EXTENSIBLE
from facemill.training.record import OF_THE_JOB
from facemill.training.state import Json
from facemill.training.upgrade import upgraded_config

NAMING_FILES = ("val_targets", "best_target")
TRAINED_FROM = ("dataset", "pretrained")


def checkpoint_of(source: ModelSource) -> Path | None:
    """If the model lies in a run folder that still has it. Rank 0's `model` counts as the averaged one."""
    weights = source.weights_file
    if weights.stem.removesuffix("-0000") == "model":
        weights = weights.with_name(weights.name.replace("model", store.MODEL, 1))
    steps = store.Store(run_folder_of(source.path)).steps()
    wanted = store.checksum(weights) if steps and weights.is_file() else None
    for path in reversed(steps):
        with suppress(store.Damaged):
            if wanted in store.read_manifest(path)["files"].values():
                return path
    return None


def _scores(root: Path, step: int) -> dict[str, dict[str, float]]:
    scores: dict[str, dict[str, float]] = {}
    with suppress(OSError, FacemillError):
        for line in files.read_text(root / "metrics.jsonl").splitlines():
            with suppress(ValueError, LookupError, TypeError):  # what a crash left of a line
                row = json.loads(line)
                for key in row if row["step"] == step else ():
                    name, _, figure = key.rpartition("/")
                    if figure in ("accuracy", "accuracy_flip"):
                        scores.setdefault(name, {})[figure] = row[key]
    return scores


def _run_of(source: ModelSource) -> tuple[Path, int, dict[str, Json]] | None:
    """Its folder, step and config."""
    if not (checkpoint := checkpoint_of(source)):
        return None
    root, record = checkpoint.parent.parent, store.read_saved(checkpoint, arrays=False).record
    return root, record["step"], record["config"] or folder.read_config(root)


def differing_settings(sources: Sequence[ModelSource]) -> dict[str, dict[str, Json]]:
    """Among the models that are from runs: each setting in which they differ, with each model's value."""
    runs = {source.name: run for source in sources if (run := _run_of(source))}
    configs = {name: upgraded_config(config) for name, (_, _, config) in runs.items()}
    values = {name: config.get("given", {}) | config | {"step": runs[name][1]} for name, config in configs.items()}
    compared = [*(name for name in FIELDS if name not in OF_THE_JOB or name in TRAINED_FROM), "ranks", "step"]
    table = {key: {name: each.get(key) for name, each in values.items()} for key in compared}
    return {key: row for key, row in table.items() if len({json.dumps(each) for each in row.values()}) > 1}


def describe_run(source: ModelSource) -> dict[str, Json]:
    """What an export says of its run. It names no path and no person, since the file will be handed on."""
    if not (run := _run_of(source)):
        return {}
    root, step, config = run
    shown = (name for name in FIELDS if name in config and name not in (*OF_THE_JOB, *NAMING_FILES))
    settings = {name: config[name] for name in shown}
    settings |= {name: without_place(settings[name]) for name in EXTENSIBLE if settings.get(name)}
    settings |= {name: Path(config[name]).name for name in ("pretrained", "teacher") if config.get(name)}
    return {
        "settings": settings | {"ranks": config.get("ranks")},
        "step": step,
        "scores": _scores(root, step),
    }
