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
from facemill.evaluation.collapse import check_distinguishes
from facemill.evaluation.exporting import Written, write_checked, write_onnx
from facemill.evaluation.models import ModelSource, find_model
from facemill.files import refuse_overwrite
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable


def _convert(source: ModelSource, engine: str, output: Path) -> Written:
    model, convention = source.read()
    echo_convention(convention)
    name = "torch" if source.is_module and engine == "auto" else engine
    embedder = engines.start(name, "cpu").embedder(model, fold=False)
    check_distinguishes(embedder, model.network.image_size, source.name, convention, model)
    return write_onnx(model, embedder, output, source.name)


def _copy(source: ModelSource, output: Path) -> Written:
    """The ONNX file that a run of the user's own module wrote, after it had compared the two."""
    embedder = OnnxEmbedder(source.path)
    echo_convention(embedder.convention)
    check_distinguishes(embedder, embedder.image_size, source.name, embedder.convention)
    return write_checked(source.path.read_bytes(), embedder, output, source.name)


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
    stand_in = source.without_code()
    (height, width), size, error = _convert(source, engine, output) if stand_in is source else _copy(stand_in, output)
    click.echo(
        f"Wrote {printable(output)} from {printable(source.name)}: float32 RGB 0-255 of batch x 3 x {height} x {width} "
        f"in, {size} numbers out; relative difference {error:.1e}"
    )
