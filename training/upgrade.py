"""The one migration: a checkpoint of format 1, as the rest of the program knows format 2."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from facemill.default import Settings
from facemill.engines.buckets import Layout
from facemill.networks.params import read_params
from facemill.networks.symbol import read_symbol
from facemill.training.averages import BUFFERS
from facemill.training.scoreboard import Entry, Ranking, ranked
from facemill.training.state import Json, Record, Saved, State

# What every run of format 1 did, in the words of the settings that came later.
LATER_SETTINGS = {
    "optimizer": "sgd",
    "decay_norms": True,
    "ema": 0.0,
    "freeze": [],
    "drop_path": 0.0,
    "sub_centres": 1,
    "interclass_filter": 0.0,
    "balance": 0.0,
    "augment": None,
    "hold": 0.0,
    "teacher": None,
    "teacher_weight": Settings.teacher_weight,
    "betas": list(Settings.betas),
}
LATER_IDENTITY = {"--optimizer": "sgd", "--sub-centres": 1, "--drop-path": 0.0}


def upgraded_config(config: dict[str, Json]) -> dict[str, Json]:
    """It leaves one of format 2 as it is."""
    later = {"given": LATER_SETTINGS, "identity": LATER_IDENTITY}
    return config | {key: values | config[key] for key, values in later.items() if config.get(key)}


def _rankings(state: Json, all_states: Iterable[Json]) -> list[Ranking]:
    """Release 0.1.0 kept each score in its own checkpoint, by the sets' names. The best may have outlived its own."""
    scores: dict[tuple[str, ...], dict[int, float]] = defaultdict(dict)
    for earlier in all_states:
        if "scored_by" in earlier and earlier["score"] is not None and earlier["step"] <= state["step"]:
            names = tuple(earlier["scored_by"])
            scores[names] = scores.pop(names, {}) | {earlier["step"]: earlier["score"]}  # the latest comes last
    if state["best"]:
        score, step = state["best"]
        scores[tuple(state["scored_by"])][step] = score
    entries = {names: [Entry(step, score, {}) for step, score in found.items()] for names, found in scores.items()}
    return [Ranking(list(names), [], ranked(found)) for names, found in entries.items()]


def _with_scoreboard(state: Json, all_states: Iterable[Json]) -> Json:
    highest = state["callbacks"].get("Verification")  # the built-in callback's, unless a user's had the same name
    logged = state["metrics"]["latest"]
    built_in = isinstance(highest, dict) and all(f"{name}/accuracy_flip" in logged for name in highest)
    board = {"rankings": list(map(asdict, _rankings(state, all_states))), "highest": {}, "before": {}}
    return state | {
        "scoreboard": board | {"highest_by_name": highest if built_in else {}},
        "callbacks": state["callbacks"] | {"Verification": None if built_in else highest},
    }


def _buffers(folder: Path) -> dict[str, np.ndarray]:
    """statistics.npy has a row for each rank, in the order of the graph."""
    graph, _ = read_symbol(folder / "model_average-symbol.json")
    ranks = [Layout(graph, graph.statistics).views(row) for row in np.load(folder / "statistics.npy")]
    return {name: np.stack([rank[name] for rank in ranks]) for name in graph.statistics}


def from_format_1(folder: Path, state: Json, all_states: Iterable[Json], arrays: bool) -> Saved:
    """`all_states` are those of the run's checkpoints, oldest first."""
    if "scoreboard" not in state:
        state = _with_scoreboard(state, all_states)
    record = Record(
        step=state["step"],
        seen=state["seen"],
        score=state["score"],
        recipe=state["recipe"],
        identity=LATER_IDENTITY | state["identity"],
        spot_checks=state.get("spot_checks"),
        pretrained_checksum=state.get("pretrained_checksum"),
        defaults=state.get("defaults", 1),
        config=upgraded_config(state.get("config", {})),  # if empty, only config.json has it
    )
    slots = {"momentum": read_params(folder / "momentum.params")} if arrays else {}
    parts = {
        "backbone": State(arrays={BUFFERS: _buffers(folder)} if arrays else {}),
        "optimizer": State({"count": state["step"], "since": {}}, slots),
        "margin": State(state["trainer"]["margin"]),
        "loss_scale": State(state["trainer"]["loss_scaler"]),
        **{name: State(state[name]) for name in ("metrics", "scoreboard", "bad_images", "callbacks")},
    }
    return Saved(record, parts)
