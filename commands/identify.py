"""`facemill identify`."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill import files
from facemill.commands.common import (
    FOLDER,
    OUTPUT_FILE,
    crop_options,
    depth_option,
    echo_convention,
    engine_options,
    flip_option,
    json_option,
    model_option,
)
from facemill.datasets.align import Cropper, Remarks
from facemill.datasets.folders import FolderSet, NumberedFiles, image_paths
from facemill.datasets.sets import FileSet
from facemill.datasets.tables import spreadsheet_key
from facemill.errors import FacemillError, some
from facemill.evaluation.embedding import unit
from facemill.evaluation.faces import Runtime
from facemill.evaluation.identification import NOBODY, Search
from facemill.evaluation.models import find_model
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable

log = logging.getLogger(__name__)
UNENROLLED = -2  # in place of a person's number
CANDIDATES = 10
Embed = Callable[[FileSet], Iterator[tuple[list[int], np.ndarray]]]


@dataclass(frozen=True)
class Gallery:
    vectors: np.ndarray
    owners: np.ndarray  # for each entry, its place among the `people`
    entries: list[str]  # what to call them
    people: list[str]
    failed: list[str]  # those with no usable image


def _people(folder: Path, depth: int | None) -> FileSet:
    if flat := NumberedFiles.find(folder):
        return flat
    people = FolderSet(folder, depth)
    if not len(people):
        raise FacemillError(f"{folder} holds no images in subfolders, one for each person")
    for path, why in people.left_out.items():
        log.warning("left out %s: %s", printable(path), why)
    return people


def _enrol(images: FileSet, embed: Embed, size: int) -> Gallery:
    """A person's folder is one entry. In a flat folder each image is one, as TinyFace's protocol has it."""
    by_person = isinstance(images, FolderSet)
    owners = np.arange(len(images.classes)) if by_person else images.labels
    sums = np.zeros((len(owners), size), np.float32)
    for indexes, rows in embed(images):
        np.add.at(sums, images.labels[indexes] if by_person else indexes, rows)
    usable = np.flatnonzero(sums.any(1))
    enrolled, places = np.unique(owners[usable], return_inverse=True)
    people = images.classes[enrolled].tolist()
    failed = {*images.classes.tolist(), *(images.empty if isinstance(images, FolderSet) else ())} - set(people)
    return Gallery(
        unit(sums[usable]), places, people if by_person else list(map(images.name, usable)), people, sorted(failed)
    )


def _people_in_gallery(probes: FileSet, gallery: Gallery) -> np.ndarray:
    """For each probe. One who failed to enrol is no stranger, and cannot be found either."""
    places = dict.fromkeys(gallery.failed, UNENROLLED) | {name: place for place, name in enumerate(gallery.people)}
    places = {spreadsheet_key(name): place for name, place in places.items()} | places
    found = [places.get(name, places.get(spreadsheet_key(name), NOBODY)) for name in probes.classes.tolist()]
    return np.array(found)[probes.labels]


def _candidates(
    search: Search, probes: FileSet, kept: list[int], gallery: Gallery, distractors: list[str]
) -> Iterator[tuple[object, ...]]:
    yield "probe", "person", "rank_of_mate", "rank", "candidate", "cosine", "is_mate"
    names, owners = [*gallery.entries, *distractors], [*gallery.owners, *[None] * len(distractors)]
    for row, index in enumerate(kept):
        probe = (
            probes.name(index),
            str(probes.classes[probes.labels[index]]),
            search.ranks[row] if search.mated[row] else "",
        )
        best = zip(search.best_entries[row, : search.entries], search.best_scores[row].tolist(), strict=False)
        for rank, (entry, cosine) in enumerate(best, 1):
            yield *probe, rank, names[entry], round(cosine, 4), int(owners[entry] == search.people[row])


@click.command("identify")
@model_option
@click.option(
    "--gallery", type=FOLDER, required=True, help="A subfolder for each enrolled person, or TinyFace's flat folder."
)
@click.option("--probes", type=FOLDER, required=True, help="A subfolder for each person, enrolled or not.")
@click.option("--distractors", type=FOLDER, help="Images of other people; each joins the gallery on its own.")
@click.option("--candidates", type=OUTPUT_FILE, help=f"Write each probe's best {CANDIDATES} entries to this table.")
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
    candidates: Path | None,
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

    def embed(images: FileSet) -> Iterator[tuple[list[int], np.ndarray]]:
        return faces.stream(images.read, images.name, len(images), cropper, flip, remarks)

    entries = _enrol(enrolled, embed, faces.embedding_size)
    people, names, failed = _people_in_gallery(searched, entries), entries.people, entries.failed
    vectors, kept = np.empty((len(searched), faces.embedding_size), np.float32), list[int]()
    for indexes, rows in embed(searched):
        wanted = people[indexes] != UNENROLLED
        vectors[len(kept) : len(kept) + wanted.sum()] = rows[wanted]
        kept += compress(indexes, wanted)
    if not (people[kept] >= 0).any():
        raise FacemillError(f"no person in {probes} is in {gallery}. People are matched by their folder's name.")

    search = Search(
        vectors[: len(kept)], people[kept], entries.vectors, entries.owners, CANDIDATES if candidates else 1
    )
    others: list[str] = []
    for indexes, rows in faces.stream(extra.__getitem__, extra.__getitem__, len(extra), cropper, flip, remarks):
        search.add(rows)
        others += map(extra.__getitem__, indexes)
    if candidates:
        files.write_table(candidates, _candidates(search, searched, kept, entries, others))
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
        f"{len(names):,} people and {len(others):,} distractors; "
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
