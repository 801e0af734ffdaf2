"""Writing a model as ONNX, and holding the file to its source."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from facemill.engines.base import Embedder
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.errors import FacemillError
from facemill.evaluation.collapse import probe_faces
from facemill.evaluation.embedding import lengths
from facemill.files import atomic
from facemill.networks.base import Model, Network
from facemill.networks.saving import as_onnx

TOLERANCE = 1e-3  # of the embedding's length
LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


class Written(NamedTuple):
    image_size: tuple[int, int]
    embedding_size: int
    error: float  # relative to the source


def write_checked(data: bytes, source: Embedder, output: Path, name: str) -> Written:
    """The file appears only if ONNX Runtime gets from it what `source` gives."""
    with atomic(output) as partial:
        partial.write_bytes(data)
        exported = OnnxEmbedder(partial)
        faces = probe_faces(exported.image_size)
        expected = np.concatenate([source(face[None]) for face in faces])
        found = np.concatenate([exported(faces[:1]), exported(faces[1:])])  # it must take any batch
        error = float((lengths(found - expected) / np.maximum(lengths(expected), 1e-20)).max())
        if not error < TOLERANCE:
            raise FacemillError(f"the export of {name} differs from it by {error:.2g}, so it was not written")
    return Written(exported.image_size, found.shape[1], error)


def write_onnx(model: Model[Network], source: Embedder, output: Path, name: str) -> Written:
    if sum(values.nbytes for values in model.weights.values()) > LARGEST_FILE:
        raise FacemillError(f"{name} has over 2 GB of weights, which is more than one ONNX file holds")
    return write_checked(as_onnx(model).SerializeToString(), source, output, name)
