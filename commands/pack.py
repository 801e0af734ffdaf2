"""`facemill pack`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from facemill.commands.common import EXISTING, FILE, OUTPUT_FOLDER, crop_options, depth_option, overwrite_option
from facemill.datasets.align import SIZE
from facemill.datasets.holdout import HOLDOUT
from facemill.datasets.names import LABELS
from facemill.datasets.packing import CONTACT_SHEET, LEFT_OUT, NOTES, OUTPUTS, Options, Summary, pack
from facemill.datasets.sets import Dataset
from facemill.datasets.sources import check_usable, open_dataset
from facemill.errors import FacemillError, some
from facemill.terminal import printable

LISTED = 10  # of the pictures left out, on the screen


def _check_sources(datasets: Sequence[Dataset], output: Path, how: Options) -> None:
    if len({os.path.realpath(dataset.path) for dataset in datasets}) < len(datasets):
        raise FacemillError("a source is given twice, which would make two classes of each of its people")
    for dataset in datasets:
        if dataset.path.resolve() in (output.resolve(), output.resolve() / "train.rec", *output.resolve().parents):
            raise FacemillError(f"the output {output} would change the source {dataset.path}. Choose another folder.")
        if not (how.align or how.resize):
            check_usable(dataset, SIZE, False, "Pass --align if these are photos")


def _report(summary: Summary, output: Path) -> Iterator[str]:
    yield f"Wrote {output / 'train.rec'}: {summary.images:,} images of {summary.people:,} people, named in {LABELS}"
    if summary.pairs:
        yield f"Wrote {output / HOLDOUT}: {summary.pairs:,} pairs of {summary.held_out:,} other people"
    yield from summary.remarks
    if summary.left_out:
        yield f"Left out {len(summary.left_out):,}, all listed in {output / LEFT_OUT}:"
        yield from (f"  {path}: {reason}" for path, reason in summary.left_out[:LISTED])
    noted = defaultdict(list)
    for picture, note in summary.notes:
        noted[note.kind].append(picture)
    for kind, pictures in noted.items():
        yield f"{len(pictures):,} {kind}, all listed in {output / NOTES}: {some(pictures, 3)}"
    yield f"Look at a sample in {output / CONTACT_SHEET}"


@click.command("pack")
@click.argument("sources", type=EXISTING, nargs=-1, required=True)
@click.option("-o", "--output", type=OUTPUT_FOLDER, required=True, help="The folder to write train.rec into.")
@click.option("--fixes", type=FILE, help="A findings.tsv from facemill clean, to apply.")
@click.option("--holdout", type=click.IntRange(0), default=0, help="Keep this many people out, as a validation set.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Decides who is held out, and the pairs.")
@click.option("--keep-holdout", type=EXISTING, multiple=True, metavar="PACKED", help="Keep this packed set's holdout.")
@click.option("--drop-holdout", is_flag=True, help="Do not keep the holdout of the output or of a packed source.")
@click.option(
    "--same-names",
    type=click.Choice(["merge", "apart"]),
    help="Whether a name that several sources have is one person (merge) or several (apart).",
)
@crop_options
@depth_option
@overwrite_option
def command(
    sources: tuple[Path, ...], output: Path, keep_holdout: tuple[Path, ...], person_depth: int | None, **flags: Any
) -> None:
    """Pack folders of one subfolder per person, lists and .rec sets into one training set."""
    folders = [path.parent if path.is_file() and path.name in OUTPUTS else path for path in keep_holdout]
    how = Options(keep_holdout=folders, **flags)
    datasets = [open_dataset(source, person_depth, how.same_names) for source in sources]
    _check_sources(datasets, output, how)
    summary = pack(datasets, output, how)
    click.echo("\n".join(map(printable, _report(summary, output))))
