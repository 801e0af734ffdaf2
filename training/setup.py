"""Building a Run from settings, in the order that lets every check pass before the run folder is touched."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from facemill import engines
from facemill.datasets.loader import Loader, Stream
from facemill.datasets.pairs import PairSet
from facemill.default import DATASETS, Settings
from facemill.engines.base import Engine
from facemill.engines.launch import Launch, cores, host_memory, launcher_process
from facemill.engines.turns import turns_for
from facemill.errors import FacemillError
from facemill.settings import check_optimizer, complete, is_module
from facemill.training import announce, data, folder, guidance, identity, pretrained, record
from facemill.training.agreement import Agreement, refuse_differences, refuse_disagreement
from facemill.training.assembly import build_trainer
from facemill.training.bad_images import BadImages
from facemill.training.extensions import Extensions, load_extensions
from facemill.training.first_centres import fill_centres
from facemill.training.health import Health
from facemill.training.metrics import Metrics
from facemill.training.progress import Progress
from facemill.training.recipe import Recipe, plan
from facemill.training.run import Run
from facemill.training.scoreboard import Scoreboard, set_checksum
from facemill.training.start import Start, defaults_of_run, find_start, share_start
from facemill.training.state import Origin, Parts
from facemill.training.stepping import Stepper
from facemill.training.stopping import StopRequests
from facemill.training.teacher import Teacher
from facemill.training.text_log import text_log
from facemill.training.watchdog import Watchdog

log = logging.getLogger(__name__)
LONGEST_WAIT = 10.0  # seconds, for a turn on the cores


@dataclass(frozen=True)
class Caller:
    """What the command, or a program in Python, adds to the settings."""

    folders: Sequence[str] = (".",)  # in which the user's modules are looked for
    objects: Mapping[str, object] = field(default_factory=dict)  # in place of the names in those settings
    owns_process: bool = True


@dataclass(frozen=True)
class _Job:
    """What is there before the data and the model are."""

    settings: Settings
    extensions: Extensions
    teacher: Teacher | None
    engine: Engine
    watchdog: Watchdog
    stops: StopRequests
    stack: ExitStack


def _progress(job: _Job, start: Start, images: int, classes: int) -> Progress:
    settings, ranks, preset = job.settings, job.engine.world.size, DATASETS.get(job.settings.dataset)
    step, earlier = settings.start_step or 0, None
    seen = step * (preset.batch if preset else settings.batch_size * settings.accumulate * ranks)
    if start.saved:
        stored = start.saved.record
        step, seen, earlier = stored["step"], stored["seen"], Recipe(**stored["recipe"])
    rate = job.extensions.optimizer.rate
    recipe = plan(settings, images, classes, ranks, step=step, seen=seen, before=earlier, usual_rate=rate)
    progress = Progress(recipe, images, step, seen, saved_step=step if start.saved else None)
    if progress.finished and not start.saved:
        raise FacemillError(f"--start-step {step} is not before the end of the run. Raise --max-update.")
    if progress.finished and start.saved and job.engine.world.rank == 0:
        record.refuse_unused_settings(Path(settings.models_root), start.saved.record, settings, job.extensions)
    return progress


def _loader(job: _Job, stream: Stream, seen: int) -> Loader:
    settings, engine = job.settings, job.engine
    cores_for_each = 16 if engine.gpu is None else 1
    loader = Loader(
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
    return job.stack.enter_context(closing(loader))


def _scoreboard(settings: Settings, validation: dict[str, PairSet]) -> Scoreboard:
    checksums = {name: set_checksum(pairs) for name, pairs in validation.items()}
    deciding = [settings.best_target] if settings.best_target else sorted(validation)
    return Scoreboard(checksums, deciding, settings.keep_best)


def _assemble(job: _Job, start: Start, stream: Stream, validation: dict[str, PairSet], edition: int) -> Run:
    settings, engine, dataset, saved = job.settings, job.engine, stream.dataset, start.saved
    classes, parts = len(dataset.classes), Parts(saved.parts if saved else {})
    progress = _progress(job, start, len(dataset), classes)
    trainer = build_trainer(
        settings, job.extensions, engine, model=start.model, recipe=progress.recipe, classes=classes, parts=parts
    )
    held = guidance.starting_teacher(settings, start, engine, parts)
    for objective in guidance.objectives(settings, engine, parts, held, job.teacher, trainer.head.centres.size):
        trainer.other_objectives.append(objective)
        if not progress.finished:
            path = Path(settings.models_root) / f"{objective.name}_cache.npz"
            objective.teacher.cache(stream, progress.recipe.total, path, engine.world, host_memory(engine.launch))
    fill_centres(trainer.head.centres, settings, start, stream=stream, engine=engine, progress=progress, embed=held)
    same_listing = saved is not None and identity.has_same_listing(dataset, saved.record["identity"])
    bad_images = parts.add("bad_images", BadImages(stream, settings, engine.world, same_listing))
    agreement = Agreement(engine.world, job.stops, bad_images)
    metrics = parts.add("metrics", Metrics(settings.log_every))
    health = Health(settings, metrics, trainer.loss_scale.dynamic, may_start_narrow=is_module(settings.network))
    longest_wait = min(LONGEST_WAIT, settings.stall_timeout / 4)
    turns = turns_for(engine.launch, engine.threads, longest_wait) if engine.gpu is None else None
    stepper = Stepper(
        engine=engine,
        trainer=trainer,
        loader=_loader(job, stream, progress.seen),
        progress=progress,
        agreement=agreement,
        health=health,
        turns=turns and job.stack.enter_context(closing(turns)),
    )
    return Run(
        settings=settings,
        folder=Path(settings.models_root),
        metrics=metrics,
        resumed=saved is not None,
        engine=engine,
        extensions=job.extensions,
        network=start.model.network,
        dataset=dataset,
        validation=validation,
        loader=stepper.loader,
        trainer=trainer,
        stepper=stepper,
        progress=progress,
        agreement=agreement,
        health=health,
        scoreboard=parts.add("scoreboard", _scoreboard(settings, validation)),
        parts=parts,
        origin=Origin(
            identity=identity.identity(settings, dataset),
            spot_checks=stream.spots,
            pretrained_checksum=start.pretrained_checksum,
            defaults=edition,
        ),
        watchdog=job.watchdog,
        closing=job.stack,
    )


def _build(
    settings: Settings, caller: Caller, engine: Engine, watchdog: Watchdog, stops: StopRequests, stack: ExitStack
) -> Run:
    world = engine.world
    log_file = stack.enter_context(text_log(world.rank))
    announce.engine(settings, engine)
    refuse_disagreement(settings, engine)
    edition, begun_on = defaults_of_run(settings, world)
    settings = complete(settings.typed, world.size, edition)
    extensions = load_extensions(settings, caller.objects, caller.folders)
    if teacher := guidance.open_teacher(settings, engine):
        extensions.marks["the teacher's checksum"] = teacher.checksum
    refuse_differences(extensions.marks, world)
    root, building = Path(settings.models_root), extensions.building(engine)
    dataset = data.open_training_set(settings, engine, begun_on)
    validation = data.open_validation_sets(settings, dataset, world)

    if world.rank == 0:
        stack.enter_context(folder.lock(root))
    start = share_start(find_start(settings, dataset, root, building) if world.rank == 0 else None, world, building)
    stream = data.open_stream(dataset, settings, start.model.network.image_size, world, extensions.augmentation)
    run = _assemble(
        _Job(settings, extensions, teacher, engine, watchdog, stops, stack), start, stream, validation, edition
    )

    if world.rank == 0:
        if start.saved:
            record.log_changes(start.saved.record, settings, extensions)
        else:  # it marks the folder as ours. A resume writes it with its first checkpoint.
            record.write_config(root, record.config(run))
        data.note_people(settings, dataset, validation, root)
    log_file.attach(root, run.step)
    announce.run(run)
    stops.listen(root)
    return run


def _engine_name(settings: Settings) -> str:
    if not is_module(settings.network):
        return settings.engine
    if settings.engine == "mxnet":
        raise FacemillError(f"{settings.network} is a PyTorch module, which MXNet cannot run. Use --engine torch.")
    return "torch"


@contextmanager
def open_run(settings: Settings, caller: Caller | None = None) -> Iterator[Run]:
    """A Run that is ready for its next step. Every check on the settings and the data has passed by then."""
    caller, settings = caller or Caller(), pretrained.with_its_network(settings)
    check_optimizer(settings)
    may_end_process = caller.owns_process or Launch.detect().size > 1
    with ExitStack() as stack:
        watchdog = stack.enter_context(closing(Watchdog(settings.stall_timeout, may_end_process)))
        stops = stack.enter_context(closing(StopRequests(launcher_process())))
        engine = stack.enter_context(closing(engines.start(_engine_name(settings), settings.device)))
        watchdog.setting_up(engine.world)
        with ExitStack() as of_the_run:
            yield _build(settings, caller, engine, watchdog, stops, of_the_run)
        if caller.owns_process:
            engine.world.close()
