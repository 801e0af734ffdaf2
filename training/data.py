"""Finding a run's data, and checking it before the first step."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from facemill import files
from facemill.datasets.augment import CHANGES
from facemill.datasets.folders import FolderSet
from facemill.datasets.images import Size
from facemill.datasets.loader import Stream
from facemill.datasets.names import stable_names
from facemill.datasets.own_augmentation import OwnAugmentation
from facemill.datasets.pairs import PairSet, find_pairs, read_pairs
from facemill.datasets.sets import Dataset, RandomSet
from facemill.datasets.sources import check_usable, open_dataset
from facemill.datasets.spot_checks import choose_spots
from facemill.datasets.synthetic import demo_folder
from facemill.default import DATASETS, Settings
from facemill.engines.base import Engine
from facemill.engines.world import World
from facemill.errors import FacemillError, some, unknown
from facemill.evaluation import leaks
from facemill.evaluation.collapse import probe_faces
from facemill.evaluation.crops import crop_warnings
from facemill.evaluation.models import find_model
from facemill.training.scoreboard import set_checksum

log = logging.getLogger(__name__)
USUAL_SETS = ("holdout", "lfw", "cfp_fp", "agedb_30")


def _open(settings: Settings, begun_on: str | None) -> Dataset:
    name, preset = settings.dataset, DATASETS.get(settings.dataset)
    if name == "demo":
        return open_dataset(demo_folder())
    if preset and not preset.images:
        return RandomSet(name, settings.num_classes or preset.classes, (112, 112))
    if preset:
        root = Path(settings.data_dir or ".")
        places = list(dict.fromkeys(root / each / "train.rec" for each in (name, preset.folder, "")))
        found = next((path for path in places if path.exists()), None)
        if not found:
            raise FacemillError(f"the preset {name} needs its data: there is no {some(places)}. Pass --data-dir.")
        return open_dataset(found)
    if not Path(name).exists() and name.replace("_", "").isalnum():
        raise FacemillError(f"{name} is no file or folder, and an {unknown('preset', name, ['demo', *DATASETS])}")
    return open_dataset(Path(name), settings.person_depth, begun_on=begun_on)


def _check_labels(dataset: Dataset, settings: Settings) -> None:
    classes, preset = dataset.classes, DATASETS.get(settings.dataset)
    if len(classes) < 2:
        raise FacemillError(f"{dataset.path} has one person, and training needs at least two")
    numbered = classes.dtype.kind == "i"
    highest = int(classes[-1]) if numbered else len(classes) - 1
    if settings.num_classes and highest >= settings.num_classes:
        raise FacemillError(
            f"{dataset.path} has labels up to {highest:,}, out of range for --num-classes {settings.num_classes}. "
            f"Leave the flag out: the data has {len(classes):,} classes."
        )
    log.info("Dataset: %s, %s images of %s classes", dataset.path, f"{len(dataset):,}", f"{len(classes):,}")
    if highest != len(classes) - 1:
        log.info("Its labels run from %d to %d, and are renumbered from 0 with no gaps", classes[0], highest)
    stated = dataset.path.with_name("property") if dataset.path.suffix == ".rec" else None
    found = re.match(rb"\D*(\d+)", stated.read_bytes()) if stated and stated.is_file() else None
    expected = settings.num_classes or (preset.classes if preset else int(found[1]) if found else len(classes))
    if expected != len(classes):
        log.warning("Expected %s classes; training on the %s that the data has", f"{expected:,}", f"{len(classes):,}")
    if isinstance(dataset, FolderSet) and dataset.left_out:
        log.warning("Not used: %s", some((f"{path} ({why})" for path, why in dataset.left_out.items()), 5))


def _refuse_other_data(what: object, mark: object, world: World) -> None:
    marks = world.gather_data(mark)
    if different := [rank for rank, each in enumerate(marks) if each != marks[0]]:
        raise FacemillError(f"{what} is not the same data on rank {some(different)} as on rank 0")


def open_training_set(settings: Settings, engine: Engine, begun_on: str | None) -> Dataset:
    """One rank of each host goes first, so that an index or the demo's faces are made only once."""
    first = _open(settings, begun_on) if engine.launch.local_rank == 0 else None
    engine.world.barrier()
    dataset = first or _open(settings, begun_on)
    _refuse_other_data(dataset.path, dataset.fingerprint, engine.world)
    _check_labels(dataset, settings)
    return dataset


def open_stream(dataset: Dataset, settings: Settings, size: Size, world: World, own: OwnAugmentation | None) -> Stream:
    resize = settings.resize or isinstance(dataset, RandomSet)
    check_usable(dataset, size, resize, "Run facemill pack --align first if these are photos")
    chances = {name: getattr(settings, f"augment_{name}") for name in CHANGES}
    spots = choose_spots(dataset)
    _refuse_other_data(dataset.path, spots, world)
    if own:
        own.check(probe_faces(size)[0])
    return Stream(dataset, settings.seed, size, resize, settings.mirror, chances, spots, settings.balance, own)


def note_people(settings: Settings, dataset: Dataset, validation: dict[str, PairSet], root: Path) -> None:
    """On rank 0: record whom the run's models are trained on, and say if a holdout has any of them."""
    names, recorded = stable_names(dataset), leaks.read_people(root)
    inherited = []
    if settings.pretrained:
        with suppress(FacemillError):  # a resume does not need the model
            inherited = leaks.people_behind(find_model(settings.pretrained).path)
    everyone = list(dict.fromkeys([*recorded, *inherited, *names]))
    if everyone != recorded or (everyone and not (root / leaks.PEOPLE).exists()):
        files.write_json(root / leaks.PEOPLE, everyone)
    for pairs in validation.values():
        of_the_start = leaks.leak_warning(pairs, inherited, f"The starting model {settings.pretrained}")
        if warning := of_the_start or leaks.leak_warning(pairs, everyone, "This run's model"):
            log.warning("%s", warning)


def _validation_files(settings: Settings, dataset: Dataset) -> dict[str, Path]:
    """The run's validation sets by name. Each is looked for in --data-dir, and then beside the dataset."""
    beside = [dataset.path, dataset.path.parent] if dataset.path.is_dir() else [dataset.path.parent]
    folders = [Path(settings.data_dir), *beside] if settings.data_dir else beside
    if not folders[0].is_dir():
        raise FacemillError(f"--data-dir {folders[0]} is not a folder")

    def holder(target: str) -> Path | None:
        return next((each for each in folders if (each / f"{target.removesuffix('.bin')}.bin").is_file()), None)

    targets, preset = settings.val_targets, DATASETS.get(settings.dataset)
    if targets is None:
        targets = preset.val_targets if preset else tuple(filter(holder, USUAL_SETS))
    paths = [find_pairs(target, holder(target) or folders[0]) for target in dict.fromkeys(targets)]
    found = {path.stem: path for path in paths}
    if len(found) < len(paths):
        raise FacemillError(f"two validation sets have the same name: {some(paths)}")
    if settings.best_target and settings.best_target not in found:
        raise FacemillError(f"--best-target {settings.best_target} is not among the validation sets ({some(found)})")
    return found


def open_validation_sets(settings: Settings, dataset: Dataset, world: World) -> dict[str, PairSet]:
    """Every image is decoded once, so that a set that cannot be scored stops the run now and not hours in."""
    sets = {name: read_pairs(path) for name, path in _validation_files(settings, dataset).items()}
    checksums = [[name, set_checksum(pairs)] for name, pairs in sets.items()]
    _refuse_other_data(f"the validation ({some(sets) or 'none'})", checksums, world)
    for pairs in sets.values():
        pairs.check_scorable()
        for index in world.share(len(pairs.images)):
            pairs.decode(index)
        for warning in crop_warnings(pairs):
            log.warning("%s", warning)
    log.info("Validation: %s", some(pairs.path for pairs in sets.values()) or "none, so there will be no model_best")
    return sets
