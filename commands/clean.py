"""`facemill clean`."""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill import files
from facemill.cleaning.findings import Checks, Finding, worst_first
from facemill.cleaning.prints import Images, Printer
from facemill.cleaning.quality import SAMPLES, non_faces
from facemill.cleaning.review import HEADINGS, Review
from facemill.commands.common import (
    EXISTING,
    OUTPUT_FOLDER,
    crop_options,
    depth_option,
    echo_convention,
    engine_options,
    model_option,
    overwrite_option,
)
from facemill.datasets.align import Cropper
from facemill.datasets.fixes import read_fixes
from facemill.datasets.images import decode
from facemill.datasets.pairs import USUAL_SETS, PairSet
from facemill.datasets.people import Picture, Reader, checksum, class_titles
from facemill.datasets.sets import Dataset
from facemill.datasets.sources import check_usable, open_dataset
from facemill.datasets.targets import find_target, open_images
from facemill.errors import FacemillError, some
from facemill.evaluation.faces import FaceModel, Runtime
from facemill.evaluation.models import find_model
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable

TABLE, PAGE, CACHE = "findings.tsv", "index.html", "embeddings"


def _check_output(output: Path, dataset: Dataset, overwrite: bool) -> None:
    if dataset.path.resolve() in (output.resolve(), *output.resolve().parents):
        raise FacemillError(f"the output {output} would change the dataset {dataset.path}. Choose another folder.")
    for name in (TABLE, PAGE):  # the table may have someone's decisions in it
        files.refuse_overwrite(output / name, overwrite)


def _validation_sets(against: tuple[str, ...], dataset: Dataset) -> list[Path]:
    """Those that are named, or else the usual ones that lie beside the dataset."""
    folder = dataset.path.resolve().parent
    if against:
        return list(dict.fromkeys(find_target(name, folder) for name in against))
    return [path for name in USUAL_SETS if (path := folder / f"{name}.bin").exists()]


def _images_of(dataset: Dataset, reader: Reader, cropper: Cropper) -> Images:
    def content(index: int) -> bytes:
        where = dataset.marks(index).tobytes() + bytes([dataset.aligned(index)]) if cropper.align else b""
        return reader.read(Picture(dataset, index)) + where

    def crop(index: int) -> np.ndarray:
        image = decode(reader.read(Picture(dataset, index)))
        return cropper(image, dataset.marks(index), dataset.aligned(index))

    return Images("embedding", len(dataset), content, crop)


def _images_in(pairs: PairSet, model: FaceModel) -> Images:
    return Images(
        pairs.title, len(pairs.images), pairs.images.__getitem__, lambda index: pairs.decode(index, model.image_size)
    )


def _find(
    dataset: Dataset, images: Images, prints: np.ndarray, others: list[tuple[PairSet, np.ndarray]], model: FaceModel
) -> list[Finding]:
    usable = np.random.default_rng(0).permutation(np.flatnonzero(prints["length"]))
    if not len(usable):
        raise FacemillError(f"{dataset.path} has no usable face")
    directions = non_faces([images.crop(index) for index in usable[:SAMPLES].tolist()], model.embedder)
    try:
        checks = Checks(prints, dataset.labels, class_titles(dataset), directions)
    except FacemillError as error:
        raise FacemillError(f"{dataset.path} cannot be checked: {error}") from None
    return worst_first(chain(checks.within(), *(checks.against(*each) for each in others)))


def _write(review: Review, dataset: Dataset, output: Path) -> None:
    files.write_table(output / TABLE, review.table())
    files.write_text(output / PAGE, review.page(str(dataset.path)))
    click.echo(f"{len(review.findings):,} findings in {len(dataset):,} images of {len(dataset.classes):,} people")
    for kind, count in Counter(finding.kind for finding in review.findings).items():
        click.echo(f"  {kind}: {count:,} ({HEADINGS[kind].lower()})")
    click.echo(
        f"Review them in {printable(output / PAGE)}, or edit {printable(output / TABLE)}. Then pack with --fixes."
    )


@click.command("clean")
@click.argument("dataset_path", metavar="DATASET", type=EXISTING)
@model_option
@click.option("-o", "--output", type=OUTPUT_FOLDER, required=True, help=f"The folder for {TABLE} and {PAGE}.")
@click.option("--against", multiple=True, metavar="SET", help="A .bin set or dataset; else the usual sets beside it.")
@crop_options
@depth_option
@engine_options
@overwrite_option
def command(
    dataset_path: Path,
    model: str,
    output: Path,
    against: tuple[str, ...],
    align: bool,
    detector: Path | None,
    resize: bool,
    person_depth: int | None,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    overwrite: bool,
    **where: Any,
) -> None:
    """Find wrong labels, split and mixed people, copies, leaks and non-faces. It changes nothing."""
    dataset, source = open_dataset(dataset_path, person_depth), find_model(model, image_size, pixels)
    _check_output(output, dataset, overwrite)
    earlier = read_fixes(output / TABLE) if (output / TABLE).exists() else []
    runtime = Runtime(**where)
    world, faces = runtime.world, runtime.open(source)
    if not (align or resize):
        check_usable(dataset, faces.image_size, False, "Pass --align if these are photos")
    cropper, reader = Cropper(align, detector, resize, faces.image_size), Reader([dataset])
    images = _images_of(dataset, reader, cropper)
    sets = [open_images(path, cropper, person_depth) for path in _validation_sets(against, dataset)]
    if world.rank == 0:
        echo_convention(faces.convention)
        click.echo(
            f"Looking for leaks into: {printable(some(pairs.path for pairs in sets)) or 'no set; see --against'}"
        )

    of_detector = detector and checksum(detector.read_bytes())
    decisive = (
        source.checksum(),
        of_detector,
        faces.convention.described,
        faces.image_size,
        where["precision"],
        resize,
    )
    printer = Printer(faces, output / CACHE / checksum(repr(decisive).encode()), world)
    prints, others = printer.prints(images), [(pairs, printer.prints(_images_in(pairs, faces))) for pairs in sets]
    world.close()
    if world.rank == 0:
        findings, names = _find(dataset, images, prints, others, faces), class_titles(dataset)
        review = Review(
            findings,
            images,
            lambda index: reader.source_name(Picture(dataset, index)),
            lambda index: names[dataset.labels[index]],
        )
        _write(review.rejecting(earlier) if earlier else review, dataset, output)
