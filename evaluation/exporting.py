"""Writing a model as ONNX or for `arcface_torch`, and holding the file to its source."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from facemill.engines.base import Embedder, Engine
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.engines.torch_weights import write_tensors
from facemill.errors import FacemillError
from facemill.evaluation.collapse import probe_faces
from facemill.evaluation.embedding import relative_difference
from facemill.evaluation.models import ModelSource
from facemill.files import atomic
from facemill.networks.arcface_torch import state_dict
from facemill.networks.base import Model, Network
from facemill.networks.saving import as_onnx

TOLERANCE = 1e-3  # of the embedding's length
LARGEST_TOLERANCE = 1e-2
LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


class Match(NamedTuple):
    image_size: tuple[int, int]
    embedding_size: int
    error: float  # relative to the source


def compare(exported: Embedder, source: Embedder, size: tuple[int, int], name: str) -> Match:
    """Raises unless the two give the same embeddings."""
    faces = probe_faces(size)
    expected = np.concatenate([source(face[None]) for face in faces])
    found = np.concatenate([exported(faces[:1]), exported(faces[1:])])  # it must take any batch
    error, allowed = relative_difference(found, expected), TOLERANCE
    if not error < allowed:  # some networks magnify rounding, and then the last bit of the pixels too
        allowed = min(LARGEST_TOLERANCE, relative_difference(source(faces ^ 1), expected) / 20)
    if not error < allowed:
        raise FacemillError(f"the export of {name} differs from it by {error:.2g}, so it was not written")
    return Match(size, found.shape[1], error)


def write_pth(model: Model[Network], engine: Engine, source: Embedder, output: Path, name: str) -> Match:
    """The file appears only if it gives what `source` does, when it is read as one of `arcface_torch`'s."""
    state = state_dict(model, name)
    with atomic(output) as partial:
        write_tensors(partial, state)
        return compare(engine.embedder(ModelSource(partial).load()), source, model.network.image_size, name)


def checked_onnx(model: Model[Network], source: Embedder, name: str) -> tuple[onnx.ModelProto, Match]:
    """Raises unless ONNX Runtime gets from it what `source` gives."""
    if sum(values.nbytes for values in model.weights.values()) > LARGEST_FILE:
        raise FacemillError(f"{name} has over 2 GB of weights, which is more than one ONNX file holds")
    proto = as_onnx(model)
    return proto, compare(OnnxEmbedder(Path(name), proto=proto), source, model.network.image_size, name)


def write_onnx(proto: onnx.ModelProto, facts: dict[str, object], output: Path) -> None:
    """Each of the `facts` goes into its metadata as JSON."""
    stated = {entry.key: entry.value for entry in proto.metadata_props}
    onnx.helper.set_model_props(proto, stated | {key: json.dumps(value) for key, value in facts.items()})
    with atomic(output) as partial:
        partial.write_bytes(proto.SerializeToString())
