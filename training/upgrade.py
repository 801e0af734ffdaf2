"""Filling in what the checkpoints of release 0.1.0 lack, so that the rest of the program knows one kind of state."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from facemill.training import store
from facemill.training.scoreboard import Entry, Ranking, ranked


def _best_first(scores: dict[int, float]) -> list[Entry]:
    return ranked([Entry(step, score, {}) for step, score in scores.items()])


def _rankings(state: dict[str, Any], checkpoints: store.Store) -> list[Ranking]:
    """That release kept each score in its own checkpoint, under the sets' names. The best may have outlived its own."""
    scores: dict[tuple[str, ...], dict[int, float]] = defaultdict(dict)
    for path in checkpoints.steps():
        with suppress(store.Damaged):
            earlier = store.read_manifest(path)["state"]
            if earlier["score"] is not None and earlier["step"] <= state["step"]:
                names = tuple(earlier["scored_by"])
                scores[names] = scores.pop(names, {}) | {earlier["step"]: earlier["score"]}  # the latest comes last
    if state["best"]:
        score, step = state["best"]
        scores[tuple(state["scored_by"])][step] = score
    return [Ranking(list(names), [], _best_first(found)) for names, found in scores.items()]


def upgraded(state: dict[str, Any], checkpoints: store.Store) -> dict[str, Any]:
    """The state of one of `checkpoints`, with the keys that came after release 0.1.0."""
    if "scoreboard" in state:
        return state
    highest = state["callbacks"].get("Verification")  # the built-in callback's, unless a user's had the same name
    logged = state["metrics"]["latest"]
    built_in = isinstance(highest, dict) and all(f"{name}/accuracy_flip" in logged for name in highest)
    return state | {
        "scoreboard": {"rankings": list(map(asdict, _rankings(state, checkpoints))), "highest": {}, "before": {}},
        "highest_by_name": highest if built_in else {},
        "callbacks": state["callbacks"] | {"Verification": None if built_in else highest},
        "pretrained_checksum": None,
        "spot_checks": None,
    }
