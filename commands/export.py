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
from facemill.evaluation.exporting import Written, write_checked, write_onnx, write_pth
from facemill.evaluation.models import ModelSource, find_model
from facemill.files import refuse_overwrite
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable


def _convert(source: ModelSource, engine: str, output: Path) -> Written:
    model, convention = source.read()
    echo_convention(convention)
    name = "torch" if source.is_module and engine == "auto" else engine
    runner = engines.start(name, "cpu")
    embedder = runner.embedder(model, fold=False)
    check_distinguishes(embedder, model.network.image_size, source.name, convention, model)
    if output.suffix.lower() != ".onnx":
        return write_pth(model, runner, embedder, output, source.name)
    return write_onnx(model, embedder, output, source.name)


def _copy(source: ModelSource, output: Path) -> Written:
    """The ONNX file that a run of the user's own module wrote, after it had compared the two."""
    embedder = OnnxEmbedder(source.path)
    echo_convention(embedder.convention)
    check_distinguishes(embedder, embedder.image_size, source.name, embedder.convention)
    return write_checked(source.path.read_bytes(), embedder, output, source.name)


@click.command("export")
@model_option
@click.option(
    "-o", "--output", type=OUTPUT_FILE, required=True, help="The .onnx file to write, or a .pth for arcface_torch."
)
@engine_option
@size_option
@pixel_options
@overwrite_option
def command(
    model: str, output: Path, engine: str, image_size: tuple[int, ...] | None, pixels: PixelOptions, overwrite: bool
) -> None:
    """Write a model as ONNX, or as weights for arcface_torch. The file appears only after it has matched its source."""
    as_onnx = output.suffix.lower() == ".onnx"
    if not (as_onnx or output.suffix.lower() in (".pth", ".pt")):
        raise FacemillError(f"the output must be an .onnx or .pth file, not {output}")
    refuse_overwrite(output, overwrite)
    source = find_model(model, image_size, pixels)
    stand_in = source.without_code() if as_onnx else source
    (height, width), size, error = _convert(source, engine, output) if stand_in is source else _copy(stand_in, output)
    pixel_range = "0-255" if as_onnx else "from -1 to 1"
    click.echo(
        f"Wrote {printable(output)} from {printable(source.name)}: float32 RGB {pixel_range} of batch x 3 x {height} x "
        f"{width} in, {size} numbers out; relative difference {error:.1e}"
    )
