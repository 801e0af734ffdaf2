"""Building a Run from settings."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from facemill import engines
from facemill.datasets.loader import Loader, Stream
from facemill.datasets.pairs import PairSet
from facemill.default import DATASETS, Settings
from facemill.engines.arrays import NumpyArrays
from facemill.engines.base import Engine
from facemill.engines.choice import gpu_obstacle, gpus
from facemill.engines.launch import cores, launcher_process
from facemill.engines.turns import turns_for
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.networks.passes import freeze_batch_norm
from facemill.settings import complete
from facemill.training import capacity, data, folder, identity, pretrained, record, store
from facemill.training.agreement import refuse_disagreement
from facemill.training.bad_images import BadImages
from facemill.training.centres import Centres
from facemill.training.margins import AdaFace, Margin
from facemill.training.partial_fc import PartialFC
from facemill.training.recipe import Recipe, plan
from facemill.training.run import Run
from facemill.training.scoreboard import Scoreboard, set_checksum
from facemill.training.start import Start, defaults_of_run, find_start, share_start
from facemill.training.stopping import StopRequests
from facemill.training.text_log import text_log
from facemill.training.trainer import Trainer
from facemill.training.watchdog import Watchdog

log = logging.getLogger(__name__)
FP16_LOSS_SCALE = 4096.0
LONGEST_WAIT = 10.0  # seconds, for a turn on the cores


def _place_in_run(settings: Settings, start: Start, ranks: int) -> tuple[int, int]:
    """Steps taken and images seen."""
    if start.state:
        return start.state["step"], start.state["seen"]
    preset, step = DATASETS.get(settings.dataset), settings.start_step or 0
    return step, step * (preset.batch if preset else settings.batch_size * settings.accumulate * ranks)


def build_head(settings: Settings, scale: float, centres: Centres, world: World) -> PartialFC:
    arrays = centres.arrays
    m1, m2, m3 = (float(each or 0) for each in (settings.m1, settings.m2, settings.m3))
    adaptive = settings.loss == "adaface"
    margin = AdaFace(arrays, m1, settings.adaface_m, settings.adaface_h) if adaptive else Margin(arrays, m1, m2, m3)
    return PartialFC(centres, margin, scale, world)


def _build_trainer(settings: Settings, engine: Engine, start: Start, recipe: Recipe, classes: int) -> Trainer:
    graph, world, precision = start.model.graph, engine.world, engine.precision(settings.precision)
    on_host = capacity.place(settings, engine, graph, classes, precision)
    in_head = classes * (settings.sample_ratio or 1) * graph.embedding_size
    work = 3 * (graph.multiplications + in_head) * recipe.total / world.size  # all of it, so a resume decides alike
    compiled = settings.compile == "on" or (settings.compile == "auto" and engine.worth_compiling(graph, work))
    if compiled and engine.name == "torch":
        log.info("Compiling the network and the head")
    arrays = engine.head_arrays(precision, compiled)
    centres = Centres(world.share(classes), graph.embedding_size, arrays, NumpyArrays() if on_host else None)
    trained = replace(start.model, graph=freeze_batch_norm(graph)) if settings.freeze_bn else start.model
    backbone = engine.backbone(
        trained, start.velocity, settings.batch_size, precision, compiled, captured=settings.cuda_graphs
    )
    loss_scale = settings.loss_scale or (FP16_LOSS_SCALE if precision == "fp16" else None)
    return Trainer(backbone, build_head(settings, recipe.scale, centres, world), recipe, settings, loss_scale)


def _build_loader(settings: Settings, engine: Engine, stream: Stream, seen: int) -> Loader:
    cores_for_each = 16 if engine.gpu is None else 1
    return Loader(
        stream,
        seen,
        settings.batch_size,
        passes=settings.accumulate,
        rank=engine.world.rank,
        ranks=engine.world.size,
        workers=settings.workers or min(8, 1 + cores(engine.launch) // cores_for_each),
        stage=engine.stage,
        patience=settings.stall_timeout / 2,  # so that there is time to save before the watchdog ends the job
    )


def _build_scoreboard(settings: Settings, validation: dict[str, PairSet]) -> Scoreboard:
    checksums = {name: set_checksum(pairs) for name, pairs in validation.items()}
    deciding = [settings.best_target] if settings.best_target else sorted(validation)
    return Scoreboard(checksums, deciding, settings.keep_best)


def _build_bad_images(settings: Settings, stream: Stream, start: Start, world: World) -> BadImages:
    """The saved list holds only while the images keep their numbers, and for those that are still bad."""
    known = []
    if start.state and world.rank == 0 and identity.has_same_listing(stream.dataset, start.state["identity"]):
        known = [index for index in start.state["bad_images"] if stream.image_if_usable(index) is None]
    return BadImages(stream, settings, world.gather_data(known)[0])


def _fill_centres(run: Run, start: Start) -> None:
    settings, centres, classes = run.settings, run.trainer.head.centres, run.dataset.classes
    if run.resumed:
        read = partial(store.read_centres, start.checkpoint or Path(), start.centre_rows)
        store.load_centres(read, centres, len(classes), run.world)
    elif settings.pretrained_centres:
        rate = run.recipe.memory_bank_lr * run.recipe.rate_factor(max(0, run.seen - 1))
        source = Path(settings.pretrained_centres)
        original = None if run.world.rank else pretrained.OriginalCentres(source, classes, centres.size, rate)
        store.load_centres(original and original.read, centres, len(classes), run.world)
    else:
        centres.randomise(settings.seed, run.engine.threads)
        if settings.pretrained:
            pretrained.centres_from_embeddings(centres, start.model, run.loader.stream, run.engine)


def _log_engine(settings: Settings, engine: Engine) -> None:
    precision = engine.precision(settings.precision)
    log.info("Engine: %s on the %s in %s, %d rank(s)", engine.name, engine.device, precision, engine.world.size)
    if engine.gpu is None and settings.device == "auto" and (found := gpus()):
        log.warning("The %s is not used: %s", found[0].name, gpu_obstacle(engine.name, found))


def _log_run(run: Run) -> None:
    settings, graph = run.settings, run.graph
    network = (
        f"{settings.network or settings.pretrained}, {graph.parameter_count:,} parameters, {graph.embedding_size}-d"
    )
    log.info("Network: %s; loss %s, sample ratio %g", network, settings.loss, settings.sample_ratio)
    log.info("Recipe: %s", run.recipe.describe(len(run.dataset), run.step, run.seen))
    if run.resumed and run.finished:
        log.info("%s finished at step %d. Raise --epochs or --max-update to go on.", run.folder, run.step)
    elif run.resumed:
        log.info("Resuming %s from step %d", run.folder, run.step)


def _build(settings: Settings, engine: Engine, watchdog: Watchdog, stops: StopRequests, stack: ExitStack) -> Run:
    world = engine.world
    log_file = stack.enter_context(text_log(world.rank))
    _log_engine(settings, engine)
    refuse_disagreement(settings, engine)
    edition, begun_on = defaults_of_run(settings, world)
    settings = complete(settings.typed, world.size, edition)
    root = Path(str(settings.models_root))
    dataset = data.open_training_set(settings, engine, begun_on)
    classes = len(dataset.classes)
    validation = data.open_validation_sets(settings, dataset, world)

    if world.rank == 0:
        stack.enter_context(folder.lock(root))
    start = share_start(find_start(settings, dataset, root) if world.rank == 0 else None, world)
    step, seen = _place_in_run(settings, start, world.size)
    earlier = Recipe(**start.state["recipe"]) if start.state else None
    recipe = plan(settings, len(dataset), classes, world.size, step, seen, earlier)
    if seen >= recipe.total and not start.state:
        raise FacemillError(f"--start-step {step} is not before the end of the run. Raise --max-update.")
    if seen >= recipe.total and world.rank == 0:
        record.refuse_unused_settings(root, start.state, settings)
    stream = data.open_stream(dataset, settings, start.model.graph.image_size, world)
    longest_wait = min(LONGEST_WAIT, settings.stall_timeout / 4)
    turns = turns_for(engine.launch, engine.threads, longest_wait) if engine.gpu is None else None
    run = Run(
        settings=settings,
        recipe=recipe,
        engine=engine,
        dataset=dataset,
        validation=validation,
        graph=start.model.graph,
        folder=root,
        trainer=_build_trainer(settings, engine, start, recipe, classes),
        loader=stack.enter_context(closing(_build_loader(settings, engine, stream, seen))),
        scoreboard=_build_scoreboard(settings, validation),
        bad_images=_build_bad_images(settings, stream, start, world),
        stops=stops,
        watchdog=watchdog,
        turns=turns and stack.enter_context(closing(turns)),
        closing=stack,
        origin={
            "identity": identity.identity(settings, dataset),
            "spot_checks": stream.spots,
            "pretrained_checksum": start.pretrained_checksum,
            "defaults": edition,
        },
        step=step,
        seen=seen,
        resumed=start.state or None,
    )
    _fill_centres(run, start)

    if world.rank == 0:
        record.log_changes(start.state, settings)
        if not run.resumed:  # it marks the folder as ours. A resume writes it with its first checkpoint.
            record.write_config(root, record.config(run))
        data.note_people(settings, dataset, validation, root)
    log_file.attach(root, step)
    _log_run(run)
    stops.listen(root)
    return run


@contextmanager
def open_run(settings: Settings) -> Iterator[Run]:
    """A Run that is ready for its next step. Every check on the settings and the data has passed by then."""
    with closing(Watchdog(settings.stall_timeout)) as watchdog, closing(StopRequests(launcher_process())) as stops:
        engine = engines.start(settings.engine, settings.device)
        watchdog.setting_up(engine.world)
        with ExitStack() as stack:
            yield _build(settings, engine, watchdog, stops, stack)
        engine.world.close()
