"""Building a Run from settings: new, from a pretrained model, or from the folder's newest checkpoint."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from facemill import engines, files
from facemill.datasets.loader import Loader, Stream
from facemill.datasets.sets import Dataset
from facemill.default import DATASETS, Settings
from facemill.engines.arrays import Arrays, NumpyArrays
from facemill.engines.base import Engine
from facemill.engines.buckets import Layout
from facemill.engines.choice import gpu_obstacle, gpus
from facemill.engines.launch import cores
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.networks import backbones
from facemill.networks.graph import Model, Weights
from facemill.networks.passes import freeze_batch_norm
from facemill.networks.symbol import from_json, to_json
from facemill.training import capacity, data, folder, pretrained, store
from facemill.training.centres import Centres
from facemill.training.faults import StopRequests, Watchdog
from facemill.training.loop import Run
from facemill.training.margins import AdaFace, Margin
from facemill.training.partial_fc import PartialFC
from facemill.training.recipe import Recipe, plan
from facemill.training.text_log import text_log
from facemill.training.trainer import Trainer

log = logging.getLogger(__name__)
FP16_LOSS_SCALE = 4096.0


def identity(settings: Settings, dataset: Dataset) -> dict[str, Any]:
    """What makes a run this run. A folder never goes on with another."""
    return {
        "the dataset": f"{len(dataset)} images (fingerprint {dataset.fingerprint})",
        "the class count": len(dataset.classes),
        "--network": None if settings.pretrained else settings.network,
        "--embedding-size": None if settings.pretrained else settings.embedding_size,
        "--dropout": settings.dropout,
        "--pretrained": settings.pretrained,
        "--loss": settings.loss,
        "--seed": settings.seed,
    }


def _starting_point(settings: Settings, dataset: Dataset, root: Path) -> tuple[Path | None, store.Snapshot]:
    """On rank 0: the checkpoint to resume from, or a snapshot of the model before its first step."""
    wanted = identity(settings, dataset)
    if stored := folder.read_config(root).get("identity"):  # before any checkpoint is read or set aside
        folder.refuse_other_run(root, wanted, stored)
    found = store.Store(root).newest()
    folder.refuse_other_run(root, wanted, found[1].state["identity"] if found else stored)
    folder.sweep(root)
    if found:
        return found
    if settings.pretrained:
        model = pretrained.load_pretrained(settings)
    else:
        graph = backbones.build(str(settings.network), int(settings.embedding_size or 0), settings.dropout)
        model = backbones.initialise(graph, settings.seed)
    return None, store.Snapshot(model, np.zeros((0, 0), np.float32), {}, {})


def _from_rank_0(snapshot: store.Snapshot | None, world: World) -> tuple[Model, Weights | None, dict[str, Any]]:
    """This rank's model and momentum, and the run's state. Only rank 0 needs to see any file."""
    head = [to_json(snapshot.model.graph), snapshot.state, snapshot.statistics.shape] if snapshot else None
    text, state, shape = world.gather_data(head)[0]
    graph = from_json(text)

    def spread(layout: Layout, weights: Weights | None) -> Weights:
        return layout.views(world.broadcast(layout.flatten(weights) if weights else np.empty(layout.size, np.float32)))

    weights = spread(Layout(graph, graph.weight_shapes), snapshot.model.weights if snapshot else None)
    if not state:
        return Model(graph, weights), None, state
    trained = Layout(graph, (name for node in graph.nodes for name in node.trained))
    velocity = spread(trained, snapshot.velocity if snapshot else None)
    if shape[0] == world.size:  # on another number of ranks, each starts from the mean of the statistics
        statistics = world.broadcast(snapshot.statistics if snapshot else np.empty(shape, np.float32))
        weights |= Layout(graph, graph.statistics).views(statistics[world.rank])
    return Model(graph, weights), velocity, state


def _place_in_run(settings: Settings, state: dict[str, Any], ranks: int) -> tuple[int, int]:
    """Steps taken and images seen."""
    if state:
        return state["step"], state["seen"]
    preset, step = DATASETS.get(settings.dataset), settings.start_step or 0
    return step, step * (preset.batch if preset else settings.batch_size * settings.accumulate * ranks)


def build_head(settings: Settings, scale: float, centres: Centres, world: World) -> PartialFC:
    arrays: Arrays = centres.arrays
    m1, m2, m3 = (float(each or 0) for each in (settings.m1, settings.m2, settings.m3))
    adaptive = settings.loss == "adaface"
    margin = AdaFace(arrays, m1, settings.adaface_m, settings.adaface_h) if adaptive else Margin(arrays, m1, m2, m3)
    return PartialFC(centres, margin, scale, world)


def _fill_centres(run: Run, checkpoint: Path | None, model: Model, stream: Stream) -> None:
    settings, centres, classes = run.settings, run.trainer.head.centres, run.dataset.classes
    if run.resumed:
        store.load_centres(partial(store.read_centres, checkpoint or Path()), centres, len(classes), run.world)
    elif settings.pretrained_centres:
        rate = run.recipe.memory_bank_lr * run.recipe.rate_factor(max(0, run.seen - 1))
        source = Path(settings.pretrained_centres)
        original = None if run.world.rank else pretrained.OriginalCentres(source, classes, centres.size, rate)
        store.load_centres(original and original.read, centres, len(classes), run.world)
    else:
        centres.randomise(settings.seed, run.engine.threads)
        if settings.pretrained:
            pretrained.centres_from_embeddings(centres, model, stream, run.engine)


def record_settings(run: Run) -> None:
    """On rank 0: write config.json, and say what differs from the job before."""
    values = json.loads(json.dumps(asdict(run.settings)))
    before = folder.read_config(run.folder).get("given", values)
    if changed := [
        f"{name} {before.get(name)} -> {value}" for name, value in values.items() if before.get(name) != value
    ]:
        log.info("Changed since the last job: %s", ", ".join(changed))
    recipe = run.recipe
    resolved = {name: value for name, value in asdict(recipe).items() if name in values} | {
        "engine": run.engine.name,
        "embedding_size": run.graph.embedding_size,
        "num_classes": len(run.dataset.classes),
        "max_update": run.last_step,
        "warmup": max(0, recipe.steps(recipe.warmup, run.step, run.seen)),
        "margin_ramp": max(0, recipe.steps(recipe.ramp, run.step, run.seen)),
        "lr_steps": [recipe.steps(drop, run.step, run.seen) for drop in recipe.drops],
        "ranks": run.world.size,
    }
    extra = {"given": values, "identity": identity(run.settings, run.dataset)}
    files.write_json(run.folder / folder.CONFIG, values | resolved | extra)


@contextmanager
def open_run(settings: Settings) -> Iterator[Run]:
    """A Run that is ready for its next step. Every check on the settings and the data has passed by then."""
    with closing(Watchdog(settings.stall_timeout)) as watchdog:
        engine = engines.start(settings.engine, settings.device)
        watchdog.setting_up(engine.world)
        with ExitStack() as stack:
            yield _build(settings, engine, watchdog, stack)
        engine.world.close()


def _build(settings: Settings, engine: Engine, watchdog: Watchdog, stack: ExitStack) -> Run:
    world, root = engine.world, Path(str(settings.models_root))
    log_file = stack.enter_context(text_log(world.rank))
    precision = engine.precision(settings.precision)
    log.info("Engine: %s on the %s in %s, %d rank(s)", engine.name, engine.device, precision, world.size)
    if engine.gpu is None and settings.device == "auto" and (found := gpus()):
        log.warning("The %s is not used: %s", found[0].name, gpu_obstacle(engine.name, found))
    dataset = data.open_training_set(settings, engine)
    classes = len(dataset.classes)
    validation = data.open_validation_sets(settings, dataset, world)

    checkpoint = snapshot = None
    if world.rank == 0:
        stack.enter_context(folder.lock(root))
        checkpoint, snapshot = _starting_point(settings, dataset, root)
    model, velocity, state = _from_rank_0(snapshot, world)
    del snapshot
    stops = stack.enter_context(closing(StopRequests(root)))
    step, seen = _place_in_run(settings, state, world.size)
    recipe = plan(settings, len(dataset), classes, world.size, step, seen, Recipe(**state["recipe"]) if state else None)
    if seen >= recipe.total and not state:
        raise FacemillError(f"--start-step {step} is not before the end of the run. Raise --max-update.")
    graph = model.graph
    stream = data.open_stream(dataset, settings, graph.image_size)
    on_host = capacity.place(settings, engine, graph, classes, precision)

    in_head = classes * (settings.sample_ratio or 1) * graph.embedding_size
    work = 3 * (graph.multiplications + in_head) * recipe.total / world.size  # all of it, so a resume decides alike
    compiled = settings.compile == "on" or (settings.compile == "auto" and engine.worth_compiling(graph, work))
    arrays = engine.head_arrays(precision, compiled)
    centres = Centres(world.share(classes), graph.embedding_size, arrays, NumpyArrays() if on_host else None)
    trained = replace(model, graph=freeze_batch_norm(graph)) if settings.freeze_bn else model
    backbone = engine.backbone(trained, velocity, settings.batch_size, precision, compiled)
    loss_scale = settings.loss_scale or (FP16_LOSS_SCALE if precision == "fp16" else None)
    trainer = Trainer(backbone, build_head(settings, recipe.scale, centres, world), recipe, settings, loss_scale)
    loader = Loader(
        stream, seen, settings.batch_size, passes=settings.accumulate, rank=world.rank, ranks=world.size,
        workers=settings.workers or min(8, 1 + cores(engine.launch) // (16 if engine.gpu is None else 1)),
        stage=engine.stage,
    )  # fmt: skip
    stack.callback(loader.close)
    run = Run(
        settings, recipe, engine, dataset, validation, graph, root, trainer, loader, stops, watchdog, stack, step, seen,
        state or None,
    )  # fmt: skip
    _fill_centres(run, checkpoint, model, stream)
    del model, trained, velocity

    if world.rank == 0:
        record_settings(run)
    log_file.attach(root, step)
    log.info(
        "Network: %s, %s parameters, %d-d; loss %s, sample ratio %g%s", settings.network or settings.pretrained,
        f"{graph.parameter_count:,}", graph.embedding_size, settings.loss, settings.sample_ratio,
        "; compiling" if compiled and engine.name == "torch" else "",
    )  # fmt: skip
    log.info("Recipe: %s", recipe.describe(len(dataset), step, seen))
    if state and run.finished:
        log.info("%s finished at step %d. Raise --epochs or --max-update to go on.", root, step)
    elif state:
        log.info("Resuming %s from step %d", root, step)
    return run
