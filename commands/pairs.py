"""`facemill pairs`."""

import logging
from pathlib import Path

import click

from facemill.commands.common import EXISTING, FOLDER, OUTPUT_FILE, align_options, overwrite_option
from facemill.datasets.align import SIZE, Cropper, Remarks
from facemill.datasets.images import BadImage, decode, encode, is_portable, read_file
from facemill.datasets.pairs import write_pairs
from facemill.datasets.parallel import ordered_map
from facemill.datasets.protocols import read_cfp, read_pair_list
from facemill.errors import FacemillError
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
    """Build a validation set from LFW's, CALFW's or CPLFW's list, lines of two paths and a flag, or CFP's Protocol."""
    refuse_overwrite(output, overwrite)
    cropper = Cropper(align, detector)
    if source.is_dir():
        split = (split or ("ff" if output.stem.lower().endswith("ff") else "fp")).upper()
        pairs = read_cfp(source, split, images)
        click.echo(f"CFP, the {split} split")
    else:
        pairs = read_pair_list(source, images or source.parent)
    places = {path: pair.place for pair in reversed(pairs) for path in pair[:2]}
    sizes, remarks = set(), Remarks()

    def prepare(path: str) -> bytes | None:
        try:
            image = decode(data := read_file(path))
        except BadImage as error:
            raise FacemillError(f"{places[path]}: {path}: {error}") from None
        crop = image
        if align:
            try:
                found = cropper.crop(image)
            except BadImage as error:
                log.warning("left out %s: %s", printable(path), error)
                return None
            remarks.add(path, found)
            crop = found.pixels
        sizes.add(crop.shape[:2])
        return data if crop is image and is_portable(data) else encode(crop)

    encoded = progress(ordered_map(prepare, places, 16), what="reading", total=len(places))
    usable = {path: data for path, data in zip(places, encoded, strict=True) if data}
    kept = [pair for pair in pairs if pair.first in usable and pair.second in usable]
    if not kept:
        raise FacemillError(f"no pair of {source} has a face in both pictures")
    write_pairs(output, [usable[path] for pair in kept for path in pair[:2]], [pair.same for pair in kept])
    matching = sum(pair.same for pair in kept)
    click.echo(f"Wrote {printable(output)}: {len(kept):,} pairs ({matching:,} matching) of {len(usable):,} images")
    for line in remarks.lines():
        click.echo(line)
    if len(kept) < len(pairs):
        log.warning("%d pairs are left out with those images, so scores are not the protocol's", len(pairs) - len(kept))
    if matching in (0, len(kept)):
        log.warning("All pairs are of one kind, so the set cannot be scored")
    if sizes - {SIZE}:
        log.warning("Some images are not 112x112 and are stored as they are. If they are photos, pass --align.")
