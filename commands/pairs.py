"""`facemill pairs`."""

import logging
from pathlib import Path

import click
import numpy as np

from facemill.commands.common import EXISTING, FOLDER, OUTPUT_FILE, align_options, overwrite_option
from facemill.datasets.align import SIZE, Cropper, Remarks, as_points, warp
from facemill.datasets.images import BadImage, decode, encode, fit, is_portable, read_file
from facemill.datasets.origins import people_by_path, write_origins
from facemill.datasets.pairs import Origin, write_pairs
from facemill.datasets.parallel import ordered_map
from facemill.datasets.people import checksum
from facemill.datasets.protocols import read_cfp, read_pair_list
from facemill.datasets.rfw import pair_lists, read_rfw
from facemill.errors import FacemillError, some
from facemill.files import refuse_overwrite
from facemill.terminal import printable, progress

log = logging.getLogger(__name__)


@click.command("pairs")
@click.argument("source", type=EXISTING)
@click.option("--images", type=FOLDER, help="The folder that the list's names are in; else the list's own.")
@click.option("-o", "--output", type=OUTPUT_FILE, required=True, help="The .bin file to write.")
@click.option("--split", type=click.Choice(["fp", "ff"], False), help="For CFP; else ff if the output ends in ff.")
@align_options
@overwrite_option
def command(
    source: Path,
    images: Path | None,
    output: Path,
    split: str | None,
    align: bool,
    detector: Path | None,
    overwrite: bool,
) -> None:
    """Build a validation set from LFW's, CALFW's or CPLFW's list, lines of two paths and a flag, CFP or RFW."""
    refuse_overwrite(output, overwrite)
    cropper = Cropper(align, detector)
    rfw = read_rfw(source, images) if source.is_dir() and pair_lists(source) else None
    if rfw:
        pairs = rfw.pairs
        click.echo(f"RFW, with the groups {printable(some(sorted({each.group for each in rfw.origins.values()})))}")
    elif source.is_dir():
        split = (split or ("ff" if output.stem.lower().endswith("ff") else "fp")).upper()
        pairs = read_cfp(source, split, images)
        click.echo(f"CFP, the {split} split")
    else:
        pairs = read_pair_list(source, images or source.parent)
    places = {path: pair.place for pair in reversed(pairs) for path in pair[:2]}
    sizes, faceless, remarks = set(), set(), Remarks()

    def aligned(path: str, image: np.ndarray) -> np.ndarray:
        """Leaving out the pairs of a picture with no face would move the folds, and flatter every model."""
        try:
            found = cropper.crop(image)
        except BadImage as error:
            log.warning("%s is only scaled, so its pairs will be hard: %s", printable(path), error)
            faceless.add(path)
            return fit(image, SIZE, resize=True)
        remarks.add(path, found)
        return found.pixels

    def prepare(path: str) -> bytes:
        try:
            image = decode(data := read_file(path))
            if rfw:
                return encode(warp(image, as_points(rfw.landmarks[path])))
        except BadImage as error:
            raise FacemillError(f"{places[path]}: {path}: {error}") from None
        crop = aligned(path, image) if align else image
        sizes.add(crop.shape[:2])
        return data if crop is image and is_portable(data) else encode(crop)

    prepared = progress(ordered_map(prepare, places, 16), what="reading", total=len(places))
    encoded = dict(zip(places, prepared, strict=True))
    if 2 * len(faceless) > len(places):
        raise FacemillError(f"no face was found in {len(faceless):,} of the {len(places):,} pictures of {source}")
    write_pairs(output, [encoded[path] for pair in pairs for path in pair[:2]], [pair.same for pair in pairs])
    people = people_by_path(pairs)
    origins = rfw.origins if rfw else {path: Origin(people.get(path, ""), path) for path in encoded}
    write_origins(output, encoded.values(), {checksum(data): origins[path] for path, data in encoded.items()})
    matching = sum(pair.same for pair in pairs)
    click.echo(f"Wrote {printable(output)}: {len(pairs):,} pairs ({matching:,} matching) of {len(encoded):,} images")
    if not (people or rfw):
        click.echo("Neither folders nor file names tell who is who, so verify can score only the listed pairs")
    for line in remarks.lines():
        click.echo(line)
    if matching in (0, len(pairs)):
        log.warning("All pairs are of one kind, so the set cannot be scored")
    if sizes - {SIZE}:
        log.warning("Some images are not 112x112 and are stored as they are. If they are photos, pass --align.")
