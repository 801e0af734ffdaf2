"""Reading an ONNX file as a model that trains, and holding that to what ONNX Runtime gets from the file."""

import logging
from pathlib import Path

import onnx

from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.evaluation.collapse import probe_faces
from facemill.evaluation.embedding import relative_difference
from facemill.networks.base import Model
from facemill.networks.graph import Graph
from facemill.networks.onnx_export import to_onnx
from facemill.networks.onnx_files import load_onnx, mend
from facemill.networks.onnx_import import read_graph, untrainable
from facemill.networks.passes import unfolded
from facemill.networks.pixels import Convention, PixelOptions
from facemill.terminal import printable

log = logging.getLogger(__name__)
# Of the embedding's length. A file that rounds its activations differs that much from its own weights in float32.
TOLERANCES = {"float32": 1e-3, "float16": 5e-2, "int8": 0.5}


def precision_of(proto: onnx.ModelProto) -> str:
    if any("Quantize" in node.op_type for node in proto.graph.node):
        return "int8"
    return "float16" if any(each.data_type == each.FLOAT16 for each in proto.graph.initializer) else "float32"


def import_onnx(
    path: Path, image_size: tuple[int, ...] | None, pixels: PixelOptions
) -> tuple[Model[Graph], Convention]:
    """A model that takes RGB from 0 to 255, and what the file gets of that. Raises Untrainable."""
    original = OnnxEmbedder(path, image_size, pixels)
    proto = load_onnx(path, external_data=True)
    mend(proto)
    model = unfolded(read_graph(proto, original.input, original.convention, path))
    faces, precision = probe_faces(original.image_size), precision_of(proto)
    error = relative_difference(OnnxEmbedder(path, proto=to_onnx(model))(faces), original(faces))
    if not error < TOLERANCES[precision]:
        raise untrainable(path, f"read as a graph, it differs by {error:.2g} from what ONNX Runtime gives")
    log.info("%s (%s), read as a graph, is within %.1e of ONNX Runtime", printable(path), precision, error)
    return model, original.convention
