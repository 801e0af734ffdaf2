"""Whether a model was trained on the people of a set that scores it."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facemill import files
from facemill.datasets.lists import name_key
from facemill.datasets.names import held_out_among
from facemill.datasets.pairs import PairSet
from facemill.errors import FacemillError, some
from facemill.terminal import printable

PEOPLE = "people.json"  # in a run folder: the names of all whom its models were trained on


def read_people(run_folder: Path) -> list[str]:
    """Release 0.1.0 wrote no such file, but its checkpoints have the names if it trained on folders."""
    path = run_folder / PEOPLE
    try:
        if path.exists():
            return [str(name) for name in json.loads(files.read_text(path))]
        for path in sorted(run_folder.glob("checkpoints/step-*/classes.npy"))[-1:]:
            classes = np.load(path)
            return classes.tolist() if classes.dtype.kind == "U" else []
    except (ValueError, TypeError, EOFError, RecursionError):
        raise FacemillError(f"{path} is damaged. Restore or delete it.") from None
    return []


def run_folder_of(model: Path) -> Path:
    """Where the run is, if a model lies in its folder or in one of its checkpoints. `model` is its prefix or file."""
    folder = model.absolute().parent
    return folder.parent.parent if folder.parent.name == "checkpoints" else folder


def people_behind(model: Path) -> list[str]:
    """Whom a model of a run was trained on."""
    return read_people(run_folder_of(model))


def _named_among(pairs: PairSet, names: Sequence[str]) -> list[str]:
    """A number names nobody outside its own set."""
    keys = {name_key(name) for name in names if not name.isdecimal()}
    return [person for person in dict.fromkeys(origin.person for origin in pairs.origins) if name_key(person) in keys]


def leak_warning(pairs: PairSet, trained_on: Sequence[str], model: str) -> str | None:
    of_holdout = [] if pairs.is_dataset else held_out_among(pairs.path, trained_on)
    shared = of_holdout or _named_among(pairs, trained_on)
    if not shared:
        return None
    return (
        f"{model} was trained on {len(shared)} of the people in {pairs.path} ({printable(some(shared, 3))}), so its "
        "score there is too high, and no guide to how it does on strangers."
    )
