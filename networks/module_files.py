"""A network that is a PyTorch module as a file: its state dictionary in safetensors, and a Spec that names it."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from facemill.errors import FacemillError
from facemill.files import atomic
from facemill.networks.base import Weights

SUFFIX = ".safetensors"
METADATA_KEY = "facemill"
TIMM = "timm:"
LARGEST_SIDE = 512


@dataclass(frozen=True)
class Spec:
    """All that a file may say of a module."""

    name: str  # a built-in name, timm:NAME, or what the user called their own, which is never imported for a file
    embedding_size: int
    image_size: tuple[int, int] = (112, 112)
    dropout: float = 0.0
    drop_path: float = 0.0
    seed: int = 0  # for whatever the module draws while it is built
    own: bool = False  # it is the user's


def module_path(prefix: Path) -> Path:
    return Path(f"{prefix}{SUFFIX}")


def write_module(path: Path, spec: Spec, weights: Weights) -> None:
    arrays = {name: np.require(values, requirements="C") for name, values in weights.items()}
    with atomic(path) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays, {METADATA_KEY: json.dumps(asdict(spec))}))


def parse_spec(text: str) -> Spec:
    """The inverse of dumping a Spec's fields as JSON. Raises ValueError, TypeError or KeyError."""
    given = json.loads(text)
    height, width = map(int, given["image_size"])
    spec = Spec(
        name=given["name"],
        embedding_size=int(given["embedding_size"]),
        image_size=(height, width),
        dropout=float(given["dropout"]),
        drop_path=float(given["drop_path"]),
        seed=int(given["seed"]),
        own=bool(given["own"]),
    )
    chances = 0 <= spec.dropout < 1 and 0 <= spec.drop_path < 1
    sizes = min(height, width, spec.embedding_size) > 0 and max(height, width) <= LARGEST_SIDE
    if not (re.fullmatch(r".{1,300}", spec.name) and chances and sizes and 0 <= spec.seed < 2**63):
        raise ValueError("a value is out of range")
    return spec


def _description(path: Path) -> str | None:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get(METADATA_KEY)
    except safetensors.SafetensorError as error:
        raise FacemillError(f"{path} is truncated or is not a safetensors file: {error}") from None


def is_ours(path: Path) -> bool:
    """Whether a file is a module that Facemill saved, and not another project's weights."""
    return path.suffix.lower() == SUFFIX and _description(path) is not None


def read_spec(path: Path) -> Spec:
    if (text := _description(path)) is None:
        raise FacemillError(f"{path} does not say what network its weights are for")
    try:
        return parse_spec(text)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise FacemillError(f"{path} is damaged: its description of the network is unusable ({error!r:.100})") from None


def read_weights(path: Path) -> Weights:
    try:
        return safetensors.numpy.load_file(path)
    except (
        safetensors.SafetensorError,
        TypeError,
        AttributeError,
    ) as error:  # the last two for a type that NumPy lacks
        raise FacemillError(f"{path} is truncated or damaged: {error}") from None
