"""`facemill export`."""

from pathlib import Path

import click

from facemill import engines
from facemill.commands.common import (
    OUTPUT_FILE,
    echo_convention,
    engine_option,
    model_option,
    overwrite_option,
    pixel_options,
    size_option,
)
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.errors import FacemillError
from facemill.evaluation.collapse import check_distinguishes, probe_faces
from facemill.evaluation.embedding import lengths
from facemill.evaluation.models import find_model
from facemill.files import atomic, refuse_overwrite
from facemill.networks.onnx_export import to_onnx
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable

TOLERANCE = 1e-3  # of the embedding's length


@click.command("export")
@model_option
@click.option("-o", "--output", type=OUTPUT_FILE, required=True, help="The .onnx file to write.")
@engine_option
@size_option
@pixel_options
@overwrite_option
def command(
    model: str, output: Path, engine: str, image_size: tuple[int, ...] | None, pixels: PixelOptions, overwrite: bool
) -> None:
    """Write a model as ONNX. The file appears only after it has matched the source model in ONNX Runtime."""
    if output.suffix.lower() != ".onnx":
        raise FacemillError(f"the output must be an .onnx file, not {output}")
    refuse_overwrite(output, overwrite)
    source = find_model(model, image_size, pixels)
    loaded, convention = source.read()
    echo_convention(convention)
    embedder = engines.start(engine, "cpu").embedder(loaded, fold=False)
    expected = check_distinguishes(embedder, loaded.graph.image_size, source.name, convention, loaded)
    with atomic(output) as partial:
        partial.write_bytes(to_onnx(loaded).SerializeToString())
        found = OnnxEmbedder(partial)(probe_faces(loaded.graph.image_size))
        error = (lengths(found - expected) / lengths(expected)).max()
        if not error < TOLERANCE:
            raise FacemillError(f"the export of {source.name} differs from it by {error:.2g}, so it was not written")
    height, width = loaded.graph.image_size
    click.echo(
        f"Wrote {printable(output)} from {printable(source.name)}: float32 RGB 0-255 of batch x 3 x {height} x {width} "
        f"in, {loaded.graph.embedding_size} numbers out; relative difference {error:.1e}"
    )
