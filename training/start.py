"""Where a job starts: a new network, a pretrained model, or the folder's newest checkpoint.

Only rank 0 needs to see those files. It shares what it finds with the other ranks.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facemill.datasets.sets import Dataset
from facemill.default import DATASETS, DEFAULTS_EDITION, Settings
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.networks import backbones
from facemill.networks.base import Model, Network
from facemill.networks.graph import Graph
from facemill.networks.module_files import Spec, parse_spec
from facemill.networks.saving import Building, load_saved, module_of
from facemill.networks.symbol import from_json, to_json
from facemill.settings import complete, is_module, is_own
from facemill.training import folder, identity, pretrained, store
from facemill.training.averages import WEIGHTS
from facemill.training.state import Saved, State
from facemill.training.upgrade import upgraded_config


class Defaults(NamedTuple):
    """A run keeps the edition of the defaults that it began with."""

    edition: int
    begun_on: str | None  # in edition 1, the dataset's fingerprint: a folder is then listed by that edition's rules


@dataclass
class Start:
    model: Model[Network]  # the weights to train, averaged over the ranks
    pretrained_checksum: int | None = None
    saved: Saved | None = None
    # On rank 0 alone:
    checkpoint: Path | None = None
    centre_rows: np.ndarray | None = None  # the checkpoint's row for each class, unless that is the class's number


def _listing_of_edition_1(root: Path) -> str | None:
    """The fingerprint of the dataset of the run in a folder, if that run began with edition 1 of the defaults."""
    saved = store.Store(root).latest()
    return identity.fingerprint(saved.record["identity"]) if saved and saved.record["defaults"] == 1 else None


def defaults_of_run(settings: Settings, world: World) -> Defaults:
    root = Path(complete(settings.typed, edition=1).models_root)  # unless it is typed, it is named after the loss
    begun_on = world.gather_data(_listing_of_edition_1(root) if world.rank == 0 else None)[0]
    return Defaults(1 if begun_on else DEFAULTS_EDITION, begun_on)


def _new_module(settings: Settings, name: str, size: int, building: Building) -> Model[Network]:
    from facemill.networks.modules.factories import new_model

    height, width = settings.image_size or Spec.image_size
    spec = Spec(name, size, (height, width), settings.dropout, settings.drop_path, settings.seed, is_own(name))
    model = new_model(spec, building.own, building.device)
    if settings.typed.get("embedding_size") not in (None, model.network.embedding_size):
        raise FacemillError(f"{name} has embeddings of {model.network.embedding_size}, not --embedding-size {size}")
    return model


def _new_model(settings: Settings, building: Building) -> Model[Network]:
    name, size = settings.network, settings.embedding_size
    assert name and size  # only a pretrained model leaves them open
    if is_module(name):
        return _new_module(settings, name, size, building)
    graph, preset = backbones.build(name, size, settings.dropout), DATASETS.get(settings.dataset)
    if preset and name in backbones.IRESNET_UNITS:
        deviations = {"Convolution": preset.convolution_deviation, "FullyConnected": preset.linear_deviation}
        return backbones.initialise(graph, settings.seed, deviations)
    return backbones.initialise(graph, settings.seed)


def _resume(path: Path, saved: Saved, settings: Settings, dataset: Dataset, building: Building) -> Start:
    root, checksum = path.parent.parent, saved.record["pretrained_checksum"]
    identity.refuse_other_settings(root, settings, dataset, saved.record["identity"], checksum)
    rows = identity.match_dataset(root, settings, dataset, saved, store.read_classes(path))
    model = load_saved(path / store.MODEL, building)
    weights = saved.parts["backbone"].arrays.pop(WEIGHTS, model.weights)  # they differ under a moving average
    return Start(Model(model.network, weights), checksum, saved, path, rows)


def find_start(settings: Settings, dataset: Dataset, root: Path, building: Building) -> Start:
    """On rank 0. A folder that holds another run is refused before anything in it is touched."""
    checkpoints, config = store.Store(root), upgraded_config(folder.read_config(root))
    path, damaged = checkpoints.newest()
    folder.refuse_foreign_files(root, is_ours=bool(path or config.get("identity")))
    if path:
        saved = store.read_saved(path)
        saved.record["config"] = saved.record["config"] or config
        start = _resume(path, saved, settings, dataset, building)
        checkpoints.set_aside(damaged, path)
        folder.sweep(root)
        return start
    if config.get("identity"):  # a job that saved nothing, perhaps because of its data
        identity.refuse_other_settings(root, settings, dataset, config["identity"], None)
    folder.sweep(root)
    if settings.pretrained:
        model = pretrained.load_pretrained(settings, building)
        return Start(model, identity.weights_checksum(model))
    return Start(_new_model(settings, building))


def share_model(network: Network, model: Model[Network] | None, world: World) -> Model[Network] | None:
    """Rank 0's model of that network, or its None, on every rank."""
    weights = world.broadcast_arrays(model.weights if model else None)
    return Model(network, weights) if weights else None


def _share_network(network: Network | None, world: World, building: Building) -> Network:
    """Each rank builds a module from its own copy of the code, so they are compared."""
    mine = None
    if isinstance(network, Graph):
        mine = ["graph", to_json(network)]
    elif network:
        mine = ["module", json.dumps(asdict(module_of(network).spec))]
    kind, text = world.gather_data(mine)[0]
    if kind == "graph":
        return from_json(text)
    from facemill.networks.modules.factories import network_of

    spec = parse_spec(text)
    network = network or network_of(spec, building.own, building.device)
    first, *others = world.gather_data(
        [network.weight_shapes, network.trained, module_of(network).survey.channels_last]
    )
    if differing := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise FacemillError(f"the network {spec.name} is another on rank {differing[0]} than on rank 0")
    return network


def _share_saved(saved: Saved | None, world: World) -> Saved | None:
    parts = saved.parts if saved else {}
    described = {name: [state.data, list(state.arrays), state.version] for name, state in parts.items()}
    record, described = world.gather_data([saved and saved.record, described])[0]
    shared = {}
    for name, (data, files, version) in described.items():
        arrays = {file: world.broadcast_arrays(parts[name].arrays[file] if saved else None) for file in files}
        shared[name] = State(data, arrays, version)
    return Saved(record, shared) if record else None


def share_start(found: Start | None, world: World, building: Building) -> Start:
    """What rank 0 has `found`, on every rank."""
    network = _share_network(found.model.network if found else None, world, building)
    model = Model(network, world.broadcast_arrays(found.model.weights if found else None))
    saved = _share_saved(found.saved if found else None, world)
    checksum = world.gather_data(found.pretrained_checksum if found else None)[0]
    return replace(found, model=model, saved=saved) if found else Start(model, checksum, saved)
