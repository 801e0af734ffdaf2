"""Writing a model as ONNX or for `arcface_torch`, and holding the file to its source."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from facemill.engines.base import Embedder, Engine
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.engines.torch_weights import write_tensors
from facemill.errors import FacemillError
from facemill.evaluation.collapse import probe_faces
from facemill.evaluation.embedding import lengths
from facemill.evaluation.models import ModelSource
from facemill.files import atomic
from facemill.networks.arcface_torch import state_dict
from facemill.networks.base import Model, Network
from facemill.networks.saving import as_onnx

TOLERANCE = 1e-3  # of the embedding's length
LARGEST_TOLERANCE = 1e-2
LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


class Written(NamedTuple):
    image_size: tuple[int, int]
    embedding_size: int
    error: float  # relative to the source


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    return float((lengths(found - expected) / np.maximum(lengths(expected), 1e-20)).max())


def compare(exported: Embedder, source: Embedder, size: tuple[int, int], name: str) -> Written:
    """Raises unless the two give the same embeddings."""
    faces = probe_faces(size)
    expected = np.concatenate([source(face[None]) for face in faces])
    found = np.concatenate([exported(faces[:1]), exported(faces[1:])])  # it must take any batch
    error, allowed = _relative(found, expected), TOLERANCE
    if not error < allowed:  # some networks magnify rounding, and then the last bit of the pixels too
        allowed = min(LARGEST_TOLERANCE, _relative(source(faces ^ 1), expected) / 20)
    if not error < allowed:
        raise FacemillError(f"the export of {name} differs from it by {error:.2g}, so it was not written")
    return Written(size, found.shape[1], error)


def write_checked(data: bytes, source: Embedder, output: Path, name: str) -> Written:
    """The file appears only if ONNX Runtime gets from it what `source` gives."""
    with atomic(output) as partial:
        partial.write_bytes(data)
        exported = OnnxEmbedder(partial)
        return compare(exported, source, exported.image_size, name)


def write_pth(model: Model[Network], engine: Engine, source: Embedder, output: Path, name: str) -> Written:
    """The file appears only if it gives what `source` does, when it is read as one of `arcface_torch`'s."""
    state = state_dict(model, name)
    with atomic(output) as partial:
        write_tensors(partial, state)
        return compare(engine.embedder(ModelSource(partial).load()), source, model.network.image_size, name)


def write_onnx(model: Model[Network], source: Embedder, output: Path, name: str) -> Written:
    if sum(values.nbytes for values in model.weights.values()) > LARGEST_FILE:
        raise FacemillError(f"{name} has over 2 GB of weights, which is more than one ONNX file holds")
    return write_checked(as_onnx(model).SerializeToString(), source, output, name)
