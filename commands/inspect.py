"""`facemill inspect`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from facemill import files
from facemill.commands.common import FOLDER, depth_option, json_option, pixel_options, size_option
from facemill.datasets.audit import audit_dataset, audit_pairs
from facemill.datasets.lists import LIST_SUFFIXES
from facemill.datasets.pairs import find_pairs, read_pairs
from facemill.datasets.sources import open_dataset
from facemill.errors import FacemillError
from facemill.evaluation.crops import crop_warnings
from facemill.evaluation.faces import Runtime
from facemill.evaluation.models import find_model
from facemill.networks.base import Network
from facemill.networks.graph import Graph
from facemill.networks.module_files import SUFFIX
from facemill.networks.pixels import PixelOptions
from facemill.networks.saving import module_of
from facemill.terminal import printable
from facemill.training import folder, store
from facemill.training.scoreboard import read_rankings

SHOWN = 10  # items of a list on the screen; --json has more


def _dataset(path: Path, depth: int | None, data_dir: Path | None, targets: str | None) -> dict[str, Any]:
    dataset = open_dataset(path, depth)
    place = data_dir or (dataset.path if dataset.path.is_dir() else dataset.path.parent)
    named = [find_pairs(name.strip(), place) for name in (targets or "").split(",") if name.strip()]
    sets, warnings = [read_pairs(each) for each in named], []
    for each in [] if named else sorted(place.glob("*.bin")):
        try:
            sets.append(read_pairs(each))
        except FacemillError as error:
            warnings.append(str(error))
    return audit_dataset(dataset, sets) | {"warnings": warnings}


def _pairs(path: Path) -> dict[str, Any]:
    pairs = read_pairs(path)
    try:
        pairs.check_scorable()
        warnings = crop_warnings(pairs)
    except FacemillError as error:
        warnings = [str(error)]
    return audit_pairs(pairs) | {"warnings": warnings}


def _kind_of(network: Network) -> dict[str, Any]:
    if isinstance(network, Graph):
        return {"operators": dict(Counter(node.op for node in network.nodes))}
    return {"network": module_of(network).spec.name}


def _model(spec: str, image_size: tuple[int, ...] | None, pixels: PixelOptions) -> dict[str, Any]:
    source = find_model(spec, image_size, pixels)
    if source.without_code().is_onnx:
        faces = Runtime(device="cpu").open(source)
        sizes = {"image_size": faces.image_size, "embedding_size": faces.embedding_size}
        return {"kind": "ONNX model", "input": str(faces.convention), **sizes}
    model, convention = source.read()
    return {
        "kind": "model",
        "model": source.name,
        "input": str(convention),
        "image_size": model.network.image_size,
        "embedding_size": model.network.embedding_size,
        "parameters": model.network.parameter_count,
        "multiplications": model.network.cost.multiplications,
        **_kind_of(model.network),
        "weights_not_finite": model.not_finite(),
    }


def _checkpoint(path: Path) -> dict[str, Any]:
    try:
        store.verify(path)
        record = store.read_saved(path, arrays=False).record
    except store.Damaged as error:
        return {"whole": False, "damage": str(error)}
    return {"whole": True, "step": record["step"], "images_seen": record["seen"], "score": record["score"]}


def _best(checkpoints: store.Store) -> dict[str, str]:
    saved = checkpoints.latest()
    rankings = read_rankings(saved.parts["scoreboard"]) if saved else []
    leaders = {",".join(ranking.names): ranking.entries[0] for ranking in rankings}
    return {sets: f"{entry.score:.5f} ({checkpoints.path(entry.step).name})" for sets, entry in leaders.items()}


def _run(path: Path) -> dict[str, Any]:
    config, checkpoints = folder.read_config(path), store.Store(path)
    shown = ("dataset", "num_classes", "network", "pretrained", "loss", "engine", "ranks", "max_update")
    return {
        "kind": "run",
        **{name: config[name] for name in shown if config.get(name) is not None},
        "models": sorted(
            each.name.removesuffix(end) for end in ("-0000.params", SUFFIX) for each in path.glob(f"*{end}")
        ),
        "best": _best(checkpoints),
        "checkpoints": {each.name: _checkpoint(each) for each in checkpoints.steps()},
    }


def _lines(report: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in report.items():
        label = f"{indent}{key if indent else key.replace('_', ' ')}:"
        if isinstance(value, dict) and "examples" in value:
            count, value = value["count"], value["examples"]
        else:
            count = len(value) if isinstance(value, list) else 0
        if isinstance(value, list):
            yield f"{label} {count:,}" if count else f"{label} none"
            yield from (f"{indent}  {' = '.join(each) if isinstance(each, list) else each}" for each in value[:SHOWN])
        elif isinstance(value, dict) and any(isinstance(each, dict) for each in value.values()):
            yield label
            yield from _lines(value, indent + "  ")
        elif isinstance(value, dict):
            yield f"{label} {', '.join(f'{name} {each}' for name, each in value.items())}"
        else:
            yield f"{label} {value}"


@click.command("inspect")
@click.argument("path")
@click.option("--data-dir", type=FOLDER, help="Folder of the .bin sets to look for shared images in; else the data's.")
@click.option("--val-targets", help="Which of those sets; else all.")
@depth_option
@size_option
@pixel_options
@json_option
def command(
    path: str,
    data_dir: Path | None,
    val_targets: str | None,
    person_depth: int | None,
    image_size: tuple[int, ...] | None,
    pixels: PixelOptions,
    json_path: Path | None,
) -> None:
    """Describe and check a dataset, a pair set, a model, a run folder or a checkpoint."""
    place = Path(path)
    holds_model = any(place.glob("*-symbol.json")) or any(place.glob(f"*{SUFFIX}"))
    if (place / store.MANIFEST).exists() and holds_model:
        report = {"kind": "checkpoint"} | _checkpoint(place)
    elif (place / "checkpoints").is_dir() or ((place / "0_hist.log").exists() and (place / folder.CONFIG).exists()):
        report = _run(place)
    elif place.suffix.lower() == ".bin":
        report = _pairs(place)
    elif (place.is_dir() and not holds_model) or place.suffix.lower() in (".rec", *LIST_SUFFIXES):
        report = _dataset(place, person_depth, data_dir, val_targets)
    else:
        report = _model(path, image_size, pixels)
    click.echo("\n".join(map(printable, _lines(report))))
    if json_path:
        files.write_json(json_path, report)
