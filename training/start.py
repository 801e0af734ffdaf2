"""Where a job starts: a new network, a pretrained model, or the folder's newest checkpoint.

Only rank 0 needs to see those files. It shares what it finds with the other ranks.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from facemill.datasets.sets import Dataset
from facemill.default import DATASETS, DEFAULTS_EDITION, Settings
from facemill.engines.buckets import Layout
from facemill.engines.world import World
from facemill.networks import backbones
from facemill.networks.graph import Graph, Model, Weights
from facemill.networks.symbol import from_json, to_json
from facemill.settings import complete
from facemill.training import folder, identity, pretrained, store
from facemill.training.upgrade import upgraded


class Defaults(NamedTuple):
    """A run keeps the edition of the defaults that it began with."""

    edition: int
    begun_on: str | None  # in edition 1, the dataset's fingerprint: a folder is then listed by that edition's rules


@dataclass
class Start:
    model: Model
    pretrained_checksum: int | None = None
    velocity: Weights | None = None
    state: dict[str, Any] = field(default_factory=dict)  # of the checkpoint, if there is one
    # On rank 0 alone:
    statistics: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))  # a row for each rank
    checkpoint: Path | None = None
    centre_rows: np.ndarray | None = None  # the checkpoint's row for each class, unless that is the class's number


def _listing_of_edition_1(root: Path) -> str | None:
    """The fingerprint of the dataset of the run in a folder, if that run began with edition 1 of the defaults."""
    state = store.Store(root).latest_state()
    return identity.fingerprint(state["identity"]) if state and state.get("defaults", 1) == 1 else None


def defaults_of_run(settings: Settings, world: World) -> Defaults:
    root = Path(str(complete(settings.typed, edition=1).models_root))  # unless it is typed, it is named after the loss
    begun_on = world.gather_data(_listing_of_edition_1(root) if world.rank == 0 else None)[0]
    return Defaults(1 if begun_on else DEFAULTS_EDITION, begun_on)


def _new_model(settings: Settings) -> Model:
    graph = backbones.build(str(settings.network), int(settings.embedding_size or 0), settings.dropout)
    preset = DATASETS.get(settings.dataset)
    if preset and settings.network in backbones.IRESNET_UNITS:
        deviations = {"Convolution": preset.convolution_deviation, "FullyConnected": preset.linear_deviation}
        return backbones.initialise(graph, settings.seed, deviations)
    return backbones.initialise(graph, settings.seed)


def find_start(settings: Settings, dataset: Dataset, root: Path) -> Start:
    """On rank 0. A folder that holds another run is refused before anything in it is touched."""
    checkpoints, config = store.Store(root), folder.read_config(root)
    stored = config.get("identity")
    path, damaged = checkpoints.newest()
    folder.refuse_foreign_files(root, is_ours=bool(path or stored))
    if path:
        snapshot = store.read_snapshot(path, centres=False)
        state = upgraded(snapshot.state, checkpoints)
        state.setdefault("config", config)  # release 0.1.0 kept it only in the file
        checksum = state["pretrained_checksum"]
        identity.refuse_other_settings(root, settings, dataset, state["identity"], checksum)
        rows = identity.match_dataset(root, settings, dataset, state, np.load(path / "classes.npy"))
        checkpoints.set_aside(damaged, path)
        folder.sweep(root)
        return Start(snapshot.model, checksum, snapshot.velocity, state, snapshot.statistics, path, rows)
    if stored:  # a job that saved nothing, perhaps because of its data
        identity.refuse_other_settings(root, settings, dataset, stored, None)
    folder.sweep(root)
    if settings.pretrained:
        model = pretrained.load_pretrained(settings)
        return Start(model, identity.weights_checksum(model))
    return Start(_new_model(settings))


def _share(layout: Layout, weights: Weights | None, world: World) -> Weights:
    return layout.views(world.broadcast(layout.flatten(weights) if weights else np.empty(layout.size, np.float32)))


def share_model(graph: Graph, model: Model | None, world: World) -> Model | None:
    """Rank 0's model of that graph, or its None, on every rank."""
    if not world.gather_data(model is not None)[0]:
        return None
    return Model(graph, _share(Layout(graph, graph.weight_shapes), model.weights if model else None, world))


def share_start(found: Start | None, world: World) -> Start:
    """What rank 0 has `found`, with this rank's own BatchNorm statistics if the checkpoint has as many ranks."""
    news = found and [to_json(found.model.graph), found.pretrained_checksum, found.state, found.statistics.shape]
    text, checksum, state, shape = world.gather_data(news)[0]
    graph = from_json(text)
    weights = _share(Layout(graph, graph.weight_shapes), found.model.weights if found else None, world)
    start = Start(Model(graph, weights), checksum, state=state)
    if state:
        trained = Layout(graph, (name for node in graph.nodes for name in node.trained))
        start.velocity = _share(trained, found.velocity if found else None, world)
    if shape[0] == world.size:
        statistics = world.broadcast(found.statistics if found else np.empty(shape, np.float32))
        weights |= Layout(graph, graph.statistics).views(statistics[world.rank])
    if found:
        start.checkpoint, start.centre_rows = found.checkpoint, found.centre_rows
    return start
