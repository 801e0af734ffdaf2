"""`facemill identify`."""

import logging
from itertools import compress
from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill import files
from facemill.commands.common import (
    FOLDER,
    crop_options,
    depth_option,
    echo_convention,
    engine_options,
    flip_option,
    json_option,
    model_option,
)
from facemill.datasets.align import Cropper, Remarks
from facemill.datasets.folders import FolderSet, image_paths
from facemill.datasets.lists import folded
from facemill.errors import FacemillError, some
from facemill.evaluation.embedding import unit
from facemill.evaluation.faces import Runtime
from facemill.evaluation.identification import Search
from facemill.evaluation.models import find_model
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable

log = logging.getLogger(__name__)
UNENROLLED = -2  # in place of a gallery row; -1 is a stranger


def _people(folder: Path, depth: int | None) -> FolderSet:
    people = FolderSet(folder, depth)
    if not len(people):
        raise FacemillError(f"{folder} holds no images in subfolders, one for each person")
    for path, why in people.left_out.items():
        log.warning("left out %s: %s", printable(path), why)
    return people


@click.command("identify")
@model_option
@click.option("--gallery", type=FOLDER, required=True, help="A subfolder for each enrolled person.")
@click.option("--probes", type=FOLDER, required=True, help="A subfolder for each person, enrolled or not.")
@click.option("--distractors", type=FOLDER, help="Images of other people; each joins the gallery on its own.")
@json_option
@depth_option
@flip_option
@crop_options
@engine_options
def command(
    model: str,
    gallery: Path,
    probes: Path,
    distractors: Path | None,
    json_path: Path | None,
    person_depth: int | None,
    flip: bool,
    align: bool,
    detector: Path | None,
    resize: bool,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    **where: Any,
) -> None:
    """Search a gallery for each probe: rank-k accuracy, and open-set TPIR at FPIR."""
    runtime = Runtime(**where)
    runtime.refuse_ranks("identify")
    source = find_model(model, image_size, pixels)
    enrolled, searched = _people(gallery, person_depth), _people(probes, person_depth)
    extra = image_paths([distractors]) if distractors else []
    faces = runtime.open(source)
    echo_convention(faces.convention)
    cropper, remarks = Cropper(align, detector, resize, faces.image_size), Remarks()

    sums = np.zeros((len(enrolled.classes), faces.embedding_size), np.float32)
    for indexes, rows in faces.stream(enrolled.read, enrolled.name, len(enrolled), cropper, flip, remarks):
        np.add.at(sums, enrolled.labels[indexes], rows)
    usable = sums.any(1)
    names = enrolled.classes[usable].tolist()
    # One who failed to enrol is no stranger, and cannot be found either: their probes are left out and counted.
    failed = sorted(set(enrolled.classes[~usable].tolist()) | set(enrolled.empty))
    rows_of = dict.fromkeys(failed, UNENROLLED) | {name: row for row, name in enumerate(names)}
    rows_of = {folded(name): row for name, row in rows_of.items()} | rows_of
    mate_of = np.array([rows_of.get(name, rows_of.get(folded(name), -1)) for name in searched.classes.tolist()])
    vectors, kept = np.empty((len(searched), faces.embedding_size), np.float32), list[int]()
    for indexes, rows in faces.stream(searched.read, searched.name, len(searched), cropper, flip, remarks):
        wanted = mate_of[searched.labels[indexes]] != UNENROLLED
        vectors[len(kept) : len(kept) + wanted.sum()] = rows[wanted]
        kept += compress(indexes, wanted)
    mates = mate_of[searched.labels[kept]]
    if not (mates >= 0).any():
        raise FacemillError(f"no person in {probes} is in {gallery}. People are matched by their folder's name.")

    search = Search(vectors[: len(kept)], unit(sums[usable]), mates)
    for _, rows in faces.stream(extra.__getitem__, extra.__getitem__, len(extra), cropper, flip, remarks):
        search.add(rows)
    figures = {"model": source.name, "gallery_people": len(names), **search.figures()}
    figures |= {"failed_to_enrol": failed, "probes_left_out": len(searched) - len(kept)}
    if align:
        figures |= {"turned": dict(sorted(remarks.turned.items())), "contested": sorted(remarks.contested)}
    for line in remarks.lines():
        click.echo(line)
    if failed or len(kept) < len(searched):
        enrolment = f"; no usable gallery image of {printable(some(failed))}" if failed else ""
        click.echo(f"The figures leave out {figures['probes_left_out']:,} of {len(searched):,} probes{enrolment}")
    click.echo(
        f"{len(names):,} people and {search.entries - len(names):,} distractors; "
        f"{figures['mated_probes']:,} probes in the gallery and {figures['non_mated_probes']:,} not"
    )
    for rank, share in figures["rank"].items():
        click.echo(f"Rank-{rank}: {share:.5f}")
    for fpir, each in figures["tpir_at_fpir"].items():
        click.echo(f"TPIR@FPIR={fpir}: {each['tpir']:.5f} at cosine above {each['threshold_cosine']:.4f}")
    if not figures["tpir_at_fpir"]:
        click.echo("No open-set figure: it needs at least 10 probes of people who are not in the gallery")
    if json_path:
        files.write_json(json_path, figures)
