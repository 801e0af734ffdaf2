"""The run folder: one live job at a time, and one run for good."""

import fcntl
import json
import socket
from pathlib import Path
from typing import Any, TextIO

from facemill import files
from facemill.errors import FacemillError, some
from facemill.training.store import Store

CONFIG = "config.json"
MODEL_FILES = ("*.param*", "model*.safetensors", "model.onnx", "model_average.onnx", "model_best.onnx")


def lock(folder: Path) -> TextIO:
    """Hold the folder for as long as the returned file is open. The system lets go if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.seek(0)
        with file:
            holder = file.read() or "another host"
        raise FacemillError(
            f"another job is running in {folder} (on {holder}). Stop it, or use another --models-root."
        ) from None
    file.truncate(0)
    print(socket.gethostname(), end="", file=file, flush=True)
    return file


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        return {}
    try:
        config = dict(json.loads(files.read_text(folder / CONFIG)))
        return config | {key: dict(config[key]) for key in ("given", "identity", "code") if key in config}
    except (ValueError, TypeError, RecursionError) as error:
        raise FacemillError(
            f"{folder / CONFIG} is damaged ({error}). Delete it; the checkpoints know the run."
        ) from None


def refuse_foreign_files(folder: Path, is_ours: bool) -> None:
    """Raise if a new run would overwrite models, or another program's logs."""
    models = sorted(path.name for kind in MODEL_FILES for path in folder.glob(kind) if not path.name.startswith("."))
    if models and not Store(folder).steps():
        raise FacemillError(
            f"{folder} holds models ({some(models, 3)}) but no checkpoint to resume from, and they would be "
            "overwritten. Use another --models-root, with --pretrained to start from one of them."
        )
    others = [name for name in (CONFIG, "0_hist.log", "metrics.jsonl", "result.log") if (folder / name).exists()]
    if others and not is_ours:
        raise FacemillError(f"{folder} holds another program's {some(others)}. Use another --models-root.")


def sweep(folder: Path) -> None:
    """Remove what a killed job left half-written. Only a job that holds the folder's lock writes checkpoints."""
    files.sweep(folder)
    for path in Store(folder).folder.glob(f".*{files.PARTIAL}"):
        files.remove(path)
