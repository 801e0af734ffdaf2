"""IJB-B and IJB-C 1:1. `python evaluation/ijb.py`, plain or under mpirun, is `facemill ijb`."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill import files
from facemill.commands.common import FOLDER, OUTPUT_FOLDER, echo_convention, engine_options, json_option, run_command
from facemill.datasets.align import warp
from facemill.datasets.images import BadImage, decode, read_file
from facemill.errors import FacemillError, some
from facemill.evaluation.embedding import embed_batches
from facemill.evaluation.faces import Runtime
from facemill.evaluation.models import find_model
from facemill.evaluation.templates import read_protocol, score_pairs, true_accept_rates
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable, table


@click.command("ijb")
@click.option("--model", "--model-prefix", "spec", required=True, help="A MODEL, or a prefix with --model-epoch.")
@click.option("--model-epoch", type=click.IntRange(0))
@click.option("--image-path", type=FOLDER, required=True, help="The folder that holds loose_crop/ and meta/.")
@click.option("--target", type=click.Choice(["IJBB", "IJBC"], case_sensitive=False), default="IJBC", show_default=True)
@click.option("--result-dir", type=OUTPUT_FOLDER, help="Write each pair's score to RESULT_DIR/JOB/ijbc.npy.")
@click.option("--job", default="facemill", show_default=True)
@click.option("--emb-size", type=int, help="Checked against the model.")
@json_option
@engine_options
def command(
    spec: str,
    model_epoch: int | None,
    image_path: Path,
    target: str,
    result_dir: Path | None,
    job: str,
    emb_size: int | None,
    json_path: Path | None,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    **where: Any,
) -> None:
    """Score a model on IJB-B or IJB-C 1:1 verification, in InsightFace's packaging."""
    source = find_model(spec if model_epoch is None else f"{spec},{model_epoch}", image_size, pixels)
    protocol, crops = read_protocol(image_path / "meta", target), image_path / "loose_crop"
    if absent := [name for name in protocol.names if not (crops / name).exists()]:
        raise FacemillError(f"{crops} lacks {some(absent)}")
    runtime = Runtime(**where)
    model, world = runtime.open(source), runtime.world
    if world.rank == 0:
        echo_convention(model.convention)
    if emb_size not in (None, model.embedding_size):
        raise FacemillError(f"{source.path} has embeddings of {model.embedding_size}, not --emb-size {emb_size}")

    def load(index: int) -> np.ndarray:
        path = crops / protocol.names[index]
        try:  # published figures come from a warp that does not smooth
            return warp(decode(read_file(str(path))), protocol.landmarks[index], model.image_size, smooth=False)
        except BadImage as error:
            raise FacemillError(f"{path}: {error}") from None

    sums, mine = protocol.empty_sums(model.embedding_size), world.share(len(protocol.names))
    for indexes, raw in embed_batches(model.embedder, load, mine, batch_size=model.batch_size, what=target):
        protocol.pool(sums, indexes, raw.sum(0))
    sums = np.concatenate([world.gather(part).sum(0) for part in np.array_split(sums, min(len(sums), world.size))])
    world.close()
    if world.rank:
        return
    scores = score_pairs(sums, protocol.pairs)
    rates = true_accept_rates(scores, protocol.same)
    click.echo(f"{target}: {len(protocol.names):,} images, {len(sums):,} templates, {len(scores):,} pairs")
    rows = [[far, f"{each['tar']:.5f}", f"{each['threshold_cosine']:.4f}"] for far, each in rates.items()]
    click.echo(table([["FAR", "TAR", "cosine above"], *rows]) if rows else "Too few impostor pairs for any FAR")
    if json_path:
        files.write_json(json_path, {target: {"model": source.name, "pairs": len(scores), "tar_at_far": rates}})
    if result_dir:
        path = result_dir / job / f"{target.lower()}.npy"
        with files.atomic(path) as partial, partial.open("wb") as file:
            np.save(file, scores)
        click.echo(f"Wrote {printable(path)}")


if __name__ == "__main__":
    run_command(command)
