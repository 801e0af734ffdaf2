"""`facemill embed`."""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill.commands.common import (
    EXISTING,
    OUTPUT_FILE,
    crop_options,
    echo_convention,
    engine_options,
    flip_option,
    model_option,
    overwrite_option,
)
from facemill.datasets.align import Cropper, Remarks
from facemill.datasets.folders import image_paths
from facemill.errors import FacemillError
from facemill.evaluation.faces import Runtime
from facemill.evaluation.models import find_model
from facemill.files import atomic, refuse_overwrite
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable


@click.command("embed")
@model_option
@click.argument("images", type=EXISTING, nargs=-1, required=True)
@click.option("-o", "--output", type=OUTPUT_FILE, required=True, help="The .npz file to write.")
@flip_option
@overwrite_option
@crop_options
@engine_options
def command(
    model: str,
    images: tuple[Path, ...],
    output: Path,
    flip: bool,
    overwrite: bool,
    align: bool,
    detector: Path | None,
    resize: bool,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    **where: Any,
) -> None:
    """Embed image files and folders into the arrays `embeddings` (unit length) and `paths`."""
    runtime = Runtime(**where)
    runtime.refuse_ranks("embed")
    refuse_overwrite(output, overwrite)
    paths, kept = image_paths(images), list[str]()
    source = find_model(model, image_size, pixels)
    faces = runtime.open(source)
    echo_convention(faces.convention)
    cropper, remarks = Cropper(align, detector, resize, faces.image_size), Remarks()
    with atomic(output) as partial, tempfile.TemporaryFile(dir=output.parent) as spool:  # rows go to disk as they come
        for indexes, rows in faces.stream(paths.__getitem__, paths.__getitem__, len(paths), cropper, flip, remarks):
            spool.write(rows.tobytes())
            kept += [paths[index] for index in indexes]
        if not kept:
            raise FacemillError(f"none of the {len(paths):,} images is usable")
        spool.flush()
        arrays: dict[str, Any] = {
            "embeddings": np.memmap(spool, np.float32, "r").reshape(len(kept), -1),
            "paths": np.array(kept),
            "model": np.array(source.name),
            "model_sha256": np.array(source.checksum()),
            "model_input": np.array(faces.convention.described),
            "flip": np.array(flip),
        }
        if align:
            arrays["turned"] = np.array([remarks.turned.get(path, 0) for path in kept])
            arrays["contested"] = np.array([path in remarks.contested for path in kept])
        with partial.open("wb") as file:
            np.savez(file, **arrays)
    for line in remarks.lines():
        click.echo(line)
    left_out = f"; {len(paths) - len(kept):,} left out" if len(kept) < len(paths) else ""
    click.echo(f"Wrote {printable(output)}: {len(kept):,} embeddings{left_out}")
