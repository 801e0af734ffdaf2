"""Score models on pair sets. `python evaluation/verification.py`, plain or under mpirun, is `facemill verify`."""

import glob
import logging
import re
from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill import files
from facemill.commands.common import FOLDER, OUTPUT_FOLDER, echo_convention, engine_options, json_option, run_command
from facemill.datasets.images import encode, sheet
from facemill.datasets.pairs import USUAL_SETS, PairSet, open_sets
from facemill.errors import FacemillError
from facemill.evaluation.collapse import Collapsed
from facemill.evaluation.crops import crop_warnings
from facemill.evaluation.embedding import embed_pairs, unit
from facemill.evaluation.faces import Runtime
from facemill.evaluation.leaks import leak_warning, people_behind
from facemill.evaluation.metrics import Result, all_figures, distances
from facemill.evaluation.models import ModelSource, find_models
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable, table

log = logging.getLogger(__name__)
REPORT_TITLE = b"<title>Face verification report</title>"
SCORES, PICTURES, EMBEDDINGS = range(3)


def _sources(
    specs: tuple[str, ...], newest: str, image_size: tuple[int, ...] | None, pixels: PixelOptions
) -> list[ModelSource]:
    bounds = re.fullmatch(r"(\d+),(\d+)", newest)
    if newest and not bounds:
        raise FacemillError(f"--max must be two numbers such as 0,3, not {newest!r}")
    part = slice(int(bounds[1]), int(bounds[2])) if bounds else slice(None)
    found = [each for spec in specs for each in find_models(spec, image_size, pixels)[part]]
    if not found:
        raise FacemillError(f"--max {newest} leaves no model")
    return list(dict.fromkeys(found))


def _describe(result: Result) -> str:
    name, figures = printable(result.pairs.path.stem), result.figures

    def threshold(of: dict[str, float]) -> str:
        return f"cosine above {of['threshold_cosine']:.4f}, squared distance under {of['threshold_distance']:.4f}"

    lines = [
        f"XNorm: {figures['xnorm']:f}",
        f"Accuracy: {figures['accuracy']:.5f}+-{figures['accuracy_std']:.5f}",
        f"Accuracy-Flip: {figures['accuracy_flip']:.5f}+-{figures['accuracy_flip_std']:.5f}",
        "95% interval: {:.5f} to {:.5f}".format(*figures["accuracy_flip_ci95"]),
        f"AUC: {figures['auc']:.5f}",
        f"EER: {figures['eer']:.5f}",
        *(f"TAR@FAR={far}: {each['tar']:.5f} at {threshold(each)}" for far, each in figures["tar_at_far"].items()),
        f"Threshold: {threshold(figures)}",
        f"Threshold without flip: {threshold(figures['no_flip'])}",
    ]
    return "\n".join(f"[{name}]{line}" for line in lines)


def _write_mistakes(result: Result, folder: Path) -> None:
    for kind, wrong in result.mistakes().items():
        for earlier in folder.glob(f"{glob.escape(result.pairs.path.stem)}_{kind}_[0-9]*.jpg"):
            earlier.unlink()
        for page, start in enumerate(range(0, len(wrong), 40), 1):
            shown = wrong[start : start + 40]
            images = [result.pairs.decode(index, (112, 112)) for index in result.pairs.pairs[shown].ravel()]
            captions = [text for pair in shown for text in (f"pair {pair + 1}", f"cos {result.cosines[pair]:.3f}")]
            with files.atomic(folder / f"{result.pairs.path.stem}_{kind}_{page}.jpg") as partial:
                partial.write_bytes(encode(sheet(images, 8, captions)))
        click.echo(f"{len(wrong)} {kind.replace('_', ' ')}, pictured in {folder}")


def _write_embeddings(raw: np.ndarray, pairs: PairSet, folder: Path) -> None:
    path = folder / f"{pairs.path.stem}_embeddings.npz"
    with files.atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, embeddings=unit(raw.sum(0))[pairs.pairs.ravel()], same=pairs.same)
    click.echo(f"Wrote {printable(path)}")


def _summarise(results: dict[str, list[Result]]) -> dict[str, Any]:
    """Print each set's best score, and a table if there are several models. Returns what --json holds."""
    summary = {}
    for name, scored in results.items():
        best = max(scored, key=lambda result: result.figures["accuracy_flip"])
        click.echo(f"Max of [{printable(name)}] is {best.figures['accuracy_flip']:.5f}")
        others = {"models": {result.model: result.figures for result in scored}} if scored[1:] else {}
        summary[name] = {"model": best.model, **best.figures, "warnings": best.warnings, **others}
    by_model = list(zip(*results.values(), strict=True))
    if by_model[1:]:
        rows = [[row[0].model, *(f"{each.figures['accuracy_flip']:.5f}" for each in row)] for row in by_model]
        click.echo(table([["Accuracy-Flip", *results], *rows]))
    return summary


@click.command("verify")
@click.option("--model", "models", multiple=True, required=True, help="A MODEL, or prefix,1|2|3. Repeat it to compare.")
@click.option("--data-dir", type=FOLDER, default=".", help="The folder of the .bin sets.")
@click.option("--target", help=f"Sets, with commas between; else those found of {', '.join(USUAL_SETS)}.")
@click.option("--nfolds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--max", "newest", default="", metavar="A,B", help="A slice of a prefix's epochs, newest first.")
@click.option("--mode", type=click.IntRange(0, 2), default=0, help="0 scores; 1 also wrong pairs; 2 also embeddings.")
@click.option("--output", type=OUTPUT_FOLDER, default=".", help="Where modes 1 and 2 write.")
@click.option("--report", type=OUTPUT_FOLDER, help="Write a self-contained index.html into this folder.")
@json_option
@engine_options
def command(
    models: tuple[str, ...],
    data_dir: Path,
    target: str | None,
    nfolds: int,
    newest: str,
    mode: int,
    output: Path,
    report: Path | None,
    json_path: Path | None,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    **where: Any,
) -> None:
    """Score models on validation sets such as LFW, and find the threshold to deploy."""
    sources, sets = _sources(models, newest, image_size, pixels), open_sets(target, data_dir, nfolds)
    if report and (report / "index.html").exists() and REPORT_TITLE not in (report / "index.html").read_bytes():
        raise FacemillError(f"{report / 'index.html'} exists and is not an earlier report. Choose another folder.")
    runtime = Runtime(**where)
    world = runtime.world
    results: dict[str, list[Result]] = {pairs.path.stem: [] for pairs in sets}
    refusals: list[str] = []  # one collapsed epoch must not cost the scores of the others
    for source in sources:
        try:
            model = runtime.open(source)
        except Collapsed as error:
            refusals.append(str(error))
            continue
        known: dict[bytes, np.ndarray] = {}
        trained_on = people_behind(source.path)
        first = source is sources[len(refusals)]  # of those that are scored
        if world.rank == 0:
            click.echo(f"loading {printable(source.name)}")
            echo_convention(model.convention)
        for pairs in sets:
            warnings = crop_warnings(pairs, model.image_size)
            if leak := leak_warning(pairs.path, trained_on, source.name):
                warnings.append(leak)
            for warning in warnings:
                log.warning("%s", printable(warning))
            raw = embed_pairs(pairs, model.embedder, model.image_size, world, known, model.batch_size)
            if world.rank == 0:
                cosines = 1 - distances(raw.sum(0), pairs.pairs) / 2
                result = Result(source.name, pairs, all_figures(raw, pairs, nfolds), cosines, warnings)
                results[pairs.path.stem].append(result)
                click.echo(_describe(result))
                if mode == PICTURES and first:
                    _write_mistakes(result, output / "badcases")
                if mode == EMBEDDINGS and first:
                    _write_embeddings(raw, pairs, output)
    if world.rank == 0 and len(refusals) < len(sources):
        summary = _summarise(results)
        if json_path:
            files.write_json(json_path, summary)
        if report:
            from facemill.evaluation.report import render  # matplotlib is slow to import

            files.write_text(report / "index.html", render(results))
            click.echo(f"Wrote {printable(report / 'index.html')}")
    world.close()
    if refusals:
        raise FacemillError(" ".join(refusals))


if __name__ == "__main__":
    run_command(command)
