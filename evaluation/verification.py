"""Score models on pair sets. `python evaluation/verification.py`, plain or under mpirun, is `facemill verify`."""

import glob
import re
from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill import files
from facemill.commands.common import (
    FILE,
    FOLDER,
    OUTPUT_FOLDER,
    crop_options,
    depth_option,
    echo_convention,
    engine_options,
    far_option,
    json_option,
    run_command,
)
from facemill.datasets.align import Cropper
from facemill.datasets.groups import with_groups
from facemill.datasets.images import encode, sheet
from facemill.datasets.pairs import USUAL_SETS, PairSet
from facemill.datasets.targets import open_targets
from facemill.errors import FacemillError
from facemill.evaluation.collapse import Collapsed
from facemill.evaluation.deploying import Protocol
from facemill.evaluation.embedding import embed_pairs, unit
from facemill.evaluation.faces import Runtime
from facemill.evaluation.models import ModelSource, find_models
from facemill.evaluation.rates import FAR
from facemill.evaluation.results import Comparison, Result, describe, warnings_about
from facemill.networks.pixels import PixelOptions
from facemill.terminal import printable, table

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


def _write_mistakes(result: Result, folder: Path) -> None:
    for kind, wrong in result.mistakes().items():
        for earlier in folder.glob(f"{glob.escape(result.pairs.title)}_{kind}_[0-9]*.jpg"):
            earlier.unlink()
        for page, start in enumerate(range(0, len(wrong), 40), 1):
            shown = wrong[start : start + 40]
            images = [result.pairs.decode(index, (112, 112)) for index in result.pairs.pairs[shown].ravel()]
            captions = [text for pair in shown for text in (f"pair {pair + 1}", f"cos {result.cosines[pair]:.3f}")]
            with files.atomic(folder / f"{result.pairs.title}_{kind}_{page}.jpg") as partial:
                partial.write_bytes(encode(sheet(images, 8, captions)))
        click.echo(f"{len(wrong)} {kind.replace('_', ' ')}, pictured in {folder}")


def _write_embeddings(raw: np.ndarray, pairs: PairSet, folder: Path) -> None:
    path = folder / f"{pairs.title}_embeddings.npz"
    with files.atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, embeddings=unit(raw.sum(0))[pairs.pairs.ravel()], same=pairs.same)
    click.echo(f"Wrote {printable(path)}")


def _summarise(results: dict[str, list[Result]], comparisons: dict[str, list[Comparison]]) -> dict[str, Any]:
    """Print each set's best score and, if there are several models, how they compare. Returns what --json holds."""
    summary = {}
    for name, scored in results.items():
        best = max(scored, key=lambda result: result.figures["accuracy_flip"])
        click.echo(f"Max of [{printable(name)}] is {best.figures['accuracy_flip']:.5f}")
        against = {each.result.model: {"against_first": each.figures()} for each in comparisons[name]}
        models = {result.model: result.figures | against.get(result.model, {}) for result in scored}
        others = {"models": models} if scored[1:] else {}
        summary[name] = {"model": best.model, **best.figures, "warnings": best.warnings, **others}
    by_model = list(zip(*results.values(), strict=True))
    if by_model[1:]:
        rows = [[row[0].model, *(f"{each.figures['accuracy_flip']:.5f}" for each in row)] for row in by_model]
        click.echo(table([["Accuracy-Flip", *results], *rows]))
    for name, compared in comparisons.items():
        for comparison in compared:
            click.echo(printable(f"[{name}]{comparison.words}"))
    return summary


def _settings_table(sources: list[ModelSource]) -> list[list[str]]:
    """A row of titles, and one for each setting in which the models' runs differ. No rows, if they do in none."""
    if not sources[1:]:
        return []
    from facemill.training.provenance import differing_settings

    differing = differing_settings(sources)
    rows = [[name, *map(str, values.values())] for name, values in differing.items()]
    return [["The runs differ in", *next(iter(differing.values()))], *rows] if rows else []


def _conclude(
    results: dict[str, list[Result]], sources: list[ModelSource], json_path: Path | None, report: Path | None
) -> None:
    comparisons = {name: Comparison.of_all(scored) for name, scored in results.items()}
    summary, settings = _summarise(results, comparisons), _settings_table(sources)
    if settings:
        click.echo(table(settings))
    if json_path:
        files.write_json(json_path, summary)
    if report:
        from facemill.evaluation.report import render  # matplotlib is slow to import

        files.write_text(report / "index.html", render(results, comparisons, settings))
        click.echo(f"Wrote {printable(report / 'index.html')}")


@click.command("verify")
@click.option("--model", "models", multiple=True, required=True, help="A MODEL, or prefix,1|2|3. Repeat it to compare.")
@click.option("--data-dir", type=FOLDER, default=".", help="The folder of the .bin sets.")
@click.option("--target", help=f"Sets or datasets, with commas; else those found of {', '.join(USUAL_SETS)}.")
@far_option
@click.option("--groups", type=FILE, help="Lines of a person and their group, for each group's errors.")
@click.option("--nfolds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--max", "newest", default="", metavar="A,B", help="A slice of a prefix's epochs, newest first.")
@click.option("--mode", type=click.IntRange(0, 2), default=0, help="0 scores; 1 also wrong pairs; 2 also embeddings.")
@click.option("--output", type=OUTPUT_FOLDER, default=".", help="Where modes 1 and 2 write.")
@click.option("--report", type=OUTPUT_FOLDER, help="Write a self-contained index.html into this folder.")
@json_option
@crop_options
@depth_option
@engine_options
def command(
    models: tuple[str, ...],
    data_dir: Path,
    target: str | None,
    far: float | None,
    groups: Path | None,
    nfolds: int,
    newest: str,
    mode: int,
    output: Path,
    report: Path | None,
    json_path: Path | None,
    align: bool,
    detector: Path | None,
    resize: bool,
    person_depth: int | None,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    **where: Any,
) -> None:
    """Score models on validation sets such as LFW, and find the threshold to deploy."""
    sources = _sources(models, newest, image_size, pixels)
    if report and (report / "index.html").exists() and REPORT_TITLE not in (report / "index.html").read_bytes():
        raise FacemillError(f"{report / 'index.html'} exists and is not an earlier report. Choose another folder.")
    sets = open_targets(target, data_dir, nfolds, Cropper(align, detector, resize), person_depth)
    if align and not any(pairs.is_dataset for pairs in sets):
        raise FacemillError("--align is for a dataset of photos. A .bin set is aligned by facemill pairs --align.")
    sets = with_groups(sets, groups) if groups else sets
    protocols = [Protocol.of(pairs, far or FAR) for pairs in sets]
    runtime = Runtime(**where)
    world = runtime.world
    results: dict[str, list[Result]] = {pairs.title: [] for pairs in sets}
    refusals: list[str] = []  # one collapsed epoch must not cost the scores of the others
    for source in sources:
        try:
            model = runtime.open(source)
        except Collapsed as error:
            refusals.append(str(error))
            continue
        known: dict[bytes, np.ndarray] = {}
        first = source is sources[len(refusals)]  # of those that are scored
        if world.rank == 0:
            click.echo(f"loading {printable(source.name)}")
            echo_convention(model.convention)
        for pairs, protocol in zip(sets, protocols, strict=True):
            warnings = warnings_about(pairs, protocol, source, model.image_size)
            raw = embed_pairs(pairs, model.embedder, model.image_size, world, known, model.batch_size)
            if world.rank == 0:
                result = Result.of(source.name, pairs, raw, protocol, nfolds, warnings)
                results[pairs.title].append(result)
                click.echo(describe(result))
                if mode == PICTURES and first:
                    _write_mistakes(result, output / "badcases")
                if mode == EMBEDDINGS and first:
                    _write_embeddings(raw, pairs, output)
    if world.rank == 0 and len(refusals) < len(sources):
        _conclude(results, sources, json_path, report)
    world.close()
    if refusals:
        raise FacemillError(" ".join(refusals))


if __name__ == "__main__":
    run_command(command)
