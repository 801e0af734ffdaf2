"""`facemill export`."""

from functools import partial
from pathlib import Path

import click
import onnx

from facemill import engines
from facemill.commands.common import (
    EXISTING,
    FOLDER,
    OUTPUT_FILE,
    crop_options,
    depth_option,
    echo_convention,
    engine_option,
    far_option,
    model_option,
    overwrite_option,
    pixel_options,
    size_option,
)
from facemill.datasets.align import Cropper
from facemill.datasets.pairs import PairSet
from facemill.datasets.sources import open_dataset
from facemill.datasets.targets import open_targets
from facemill.engines.base import Embedder, Engine
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.evaluation.collapse import check_distinguishes
from facemill.evaluation.deploying import Protocol
from facemill.evaluation.embedding import embed_pairs, unit
from facemill.evaluation.exporting import Match, checked_onnx, compare, write_onnx, write_pth
from facemill.evaluation.models import ModelSource, find_model
from facemill.evaluation.quantising import MAX_LOSS, Quantising
from facemill.evaluation.rates import FAR
from facemill.evaluation.results import deploy_lines, warnings_about
from facemill.files import refuse_overwrite
from facemill.networks.base import Model, Network
from facemill.networks.onnx_files import load_onnx
from facemill.networks.pixels import PixelOptions
from facemill.settings import flag
from facemill.terminal import printable
from facemill.training.provenance import describe_run

NEEDS = {
    **dict.fromkeys(("calibrate", "target", "max_loss"), ("quantise",)),
    "data_dir": ("quantise", "threshold_from"),
    "far": ("threshold_from",),
}


def _open(source: ModelSource, engine: str) -> tuple[Model[Network], Engine, Embedder]:
    model, convention = source.read()
    echo_convention(convention)
    runner = engines.start("torch" if source.is_module and engine == "auto" else engine, "cpu")
    embedder = runner.embedder(model, fold=False)
    check_distinguishes(embedder, model.network.image_size, source.name, convention, model)
    return model, runner, embedder


def _as_onnx(source: ModelSource, engine: str) -> tuple[onnx.ModelProto, Match]:
    stand_in = source.without_code()
    if stand_in is source:
        model, _, embedder = _open(source, engine)
        return checked_onnx(model, embedder, source.name)
    # A run of the user's own module wrote this file, after it had compared the two.
    stored = OnnxEmbedder(stand_in.path)
    echo_convention(stored.convention)
    check_distinguishes(stored, stored.image_size, stand_in.name, stored.convention)
    return load_onnx(stand_in.path), compare(stored, stored, stored.image_size, stand_in.name)


def _check_flags(output: Path, given: dict[str, object]) -> None:
    if output.suffix.lower() not in (".onnx", ".pth", ".pt"):
        raise FacemillError(f"the output must be an .onnx or .pth file, not {output}")
    for name in ("quantise", "threshold_from"):
        if given[name] and output.suffix.lower() != ".onnx":
            raise FacemillError(f"{flag(name)} is for an .onnx file, not {output}")
    for name, needed in NEEDS.items():
        if given[name] is not None and not any(given[each] for each in needed):
            raise FacemillError(f"{flag(name)} has no effect without {' or '.join(map(flag, needed))}")
    if given["quantise"] == "int8" and not given["calibrate"]:
        raise FacemillError("--quantise int8 needs --calibrate DATASET, with faces like those that the model will see")


def _for_threshold(sets: list[PairSet], far: float | None) -> tuple[PairSet, Protocol]:
    """A rate that the user asks for is never replaced by another."""
    if sets[1:]:
        raise FacemillError("--threshold-from takes one set")
    protocol = Protocol.of(sets[0], far or FAR)
    if far and protocol.shortfall:
        raise FacemillError(f"{sets[0].path}: {protocol.shortfall}.")
    return sets[0], protocol


def _threshold(proto: onnx.ModelProto, source: ModelSource, pairs: PairSet, protocol: Protocol) -> dict[str, object]:
    """Measured on the file itself. It names no path."""
    embedder = OnnxEmbedder(source.path, proto=proto)
    warnings_about(pairs, protocol, source, embedder.image_size)
    raw = embed_pairs(pairs, embedder, embedder.image_size, World(), {}, mirror=False)
    figures = protocol.measure(unit(raw[0])).figures()
    click.echo("\n".join(deploy_lines(figures)))
    return {"set": pairs.title} | figures


def _beside(dataset: Path | None) -> Path:
    if not dataset:
        return Path(".")
    return dataset if dataset.is_dir() else dataset.parent


@click.command("export")
@model_option
@click.option(
    "-o", "--output", type=OUTPUT_FILE, required=True, help="The .onnx file to write, or a .pth for arcface_torch."
)
@click.option("--quantise", "--quantize", type=click.Choice(["fp16", "int8"], False), help="Make the file smaller.")
@click.option("--calibrate", type=EXISTING, help="A dataset whose faces set the ranges of int8.")
@click.option("--target", help="The sets that measure what quantising loses; else the usual ones that are found.")
@click.option("--data-dir", type=FOLDER, help="The folder of those .bin sets; else that of --calibrate, or this one.")
@click.option("--max-loss", type=click.FloatRange(0, 1), help=f"Of accuracy on any set.  [default: {MAX_LOSS}]")
@click.option("--threshold-from", metavar="SET", help="Store a threshold, measured on this .bin set or dataset.")
@far_option
@crop_options
@depth_option
@engine_option
@size_option
@pixel_options
@overwrite_option
def command(
    model: str,
    output: Path,
    quantise: str | None,
    calibrate: Path | None,
    target: str | None,
    data_dir: Path | None,
    max_loss: float | None,
    threshold_from: str | None,
    far: float | None,
    align: bool,
    detector: Path | None,
    resize: bool,
    person_depth: int | None,
    engine: str,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    overwrite: bool,
) -> None:
    """Write a model as ONNX, or as weights for arcface_torch. The file appears only after it has matched its source."""
    _check_flags(output, click.get_current_context().params)
    refuse_overwrite(output, overwrite)
    source, quantising = find_model(model, image_size, pixels), None
    sets = partial(
        open_targets,
        folder=data_dir or _beside(calibrate),
        cropper=Cropper(align, detector, resize),
        person_depth=person_depth,
    )
    for_threshold = _for_threshold(sets(threshold_from), far) if threshold_from else None
    if quantise:
        quantising = Quantising(
            precision=quantise,
            sets=sets(target),
            max_loss=MAX_LOSS if max_loss is None else max_loss,
            dataset=open_dataset(calibrate, person_depth) if calibrate else None,
            resize=resize,
        )
    if output.suffix.lower() == ".onnx":
        proto, match = _as_onnx(source, engine)
        facts = describe_run(source) if pixels == PixelOptions() else {}
        if quantising:
            proto, facts["quantised"] = quantising.apply(proto, output, click.echo)
        if for_threshold:
            facts["threshold"] = _threshold(proto, source, *for_threshold)
        write_onnx(proto, facts, output)
    else:
        match = write_pth(*_open(source, engine), output, source.name)
    (height, width), pixel_range = match.image_size, "0-255" if output.suffix.lower() == ".onnx" else "from -1 to 1"
    click.echo(
        f"Wrote {printable(output)} from {printable(source.name)}: float32 RGB {pixel_range} of batch x 3 x {height} x "
        f"{width} in, {match.embedding_size} numbers out; relative difference {match.error:.1e}"
        + (" before quantising" if quantising else "")
    )
