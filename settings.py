"""Turning flags and a config file into checked Settings."""

import dataclasses
import math
import operator
import os
import re
import tomllib
import types
import typing
from pathlib import Path
from typing import Any

from facemill.default import DATASETS, DEFAULTS_EDITION, DEMO, LOSSES, NETWORKS, Preset, Settings
from facemill.errors import FacemillError, unknown
from facemill.files import read_text

FIELDS = {field.name: field for field in dataclasses.fields(Settings) if "help" in field.metadata}
RENAMED = {"frequent": "log_every", "verbose": "verify_every", "lr": "backbone_lr", "sample_rate": "sample_ratio"}
PATHS = ("dataset", "data_dir", "pretrained", "pretrained_centres", "models_root")
LIMITS = {"least": (operator.ge, "at least"), "above": (operator.gt, "above"), "most": (operator.le, "at most")}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind(name: str) -> Any:
    """A setting's type, without the None."""
    declared = FIELDS[name].type
    return typing.get_args(declared)[0] if isinstance(declared, types.UnionType) else declared


def _one(value: Any, wanted: type, limits: Any) -> Any:
    if wanted in (int, float):
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (wanted is int and not number.is_integer()):
            raise ValueError(f"must be a {'whole ' if wanted is int else ''}number, not {value!r}")
        value = wanted(value if str(value).isdecimal() else number)
    elif not isinstance(value, wanted):
        raise ValueError(f"must be {'true or false' if wanted is bool else 'text in quotes'}, not {value!r}")
    for limit, (holds, words) in LIMITS.items():
        if limit in limits and not holds(value, limits[limit]):
            raise ValueError(f"must be {words} {limits[limit]}, not {value:g}")
    if "choices" in limits and (value := value.strip().lower()) not in limits["choices"]:
        raise ValueError(f"must be one of {', '.join(limits['choices'])}, not {value!r}")
    return value


def convert(name: str, value: Any, source: str) -> Any:
    """A value from a flag or a file, as the setting's type and within its limits."""
    wanted, limits = kind(name), FIELDS[name].metadata
    try:
        if typing.get_origin(wanted) is not tuple:
            return _one(value, wanted, limits)
        items = value if isinstance(value, list | tuple) else [item.strip() for item in str(value).split(",")]
        return tuple(_one(item, typing.get_args(wanted)[0], limits) for item in items if item not in ("", "none"))
    except ValueError as error:
        raise FacemillError(f"{source} {error}") from None


def read_config(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = " Write paths with / or in 'single quotes'." if re.search("escape|hex", str(error), re.I) else ""
        raise FacemillError(f"{path} is not valid TOML: {error}.{hint}") from None
    except (RecursionError, ValueError):
        raise FacemillError(f"{path} is no config file: it has too deep a nesting or too long a number") from None
    values = {}
    for key, value in document.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict):
            raise FacemillError(f"{path}: settings stand at the top level, not in a table such as [{key}]")
        if name in RENAMED:
            raise FacemillError(f"{path}: {key} is called {RENAMED[name]} here")
        if name not in FIELDS:
            raise FacemillError(f"{path}: {unknown('setting', key, FIELDS)}")
        if name in values:
            raise FacemillError(f"{path} sets {name} twice")
        values[name] = convert(name, value, f"{path}: {key}")
        if name in PATHS:
            values[name] = values[name].replace("\\", "/")
    return values


def _check(values: dict[str, Any]) -> None:
    def given(name: str) -> bool:
        return values.get(name) is not None

    if given("epochs") and given("max_update"):
        raise FacemillError("give --epochs or --max-update, not both")
    if values.get("lr_steps") and values.get("schedule") not in (None, "step"):
        raise FacemillError(f"--lr-steps belongs to --schedule step, not {values['schedule']}")
    if list(steps := values.get("lr_steps") or ()) != sorted(steps):
        raise FacemillError(f"--lr-steps must rise: {','.join(map(str, steps))}")
    if given("pretrained_centres") and not (given("pretrained") and given("start_step")):
        raise FacemillError("--pretrained-centres needs --pretrained, and --start-step: those files hold no step")
    for name in ("start_step", "image_size", "input_mean", "input_std", "bgr"):
        if given(name) and not given("pretrained"):
            raise FacemillError(f"{flag(name)} describes a pretrained model, so it needs --pretrained")
    if given("image_size") and len(values["image_size"]) != 2:
        raise FacemillError("--image-size must be height,width")
    if values.get("dropout") and given("pretrained"):
        raise FacemillError("--dropout shapes a new network; a pretrained model keeps its own graph")
    if values.get("batch_size") == 1 and not values.get("freeze_bn"):
        raise FacemillError("BatchNorm needs a --batch-size of at least 2, or --freeze-bn")
    if values.get("loss") == "adaface" and (given("m2") or given("m3")):
        raise FacemillError("adaface sets m2 and m3 itself; use --adaface-m")


def _later_wins(*layers: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & {"epochs", "max_update"}:
            values |= {"epochs": None, "max_update": None}
        values |= layer
    return values


def resolve(flags: dict[str, Any], config: Path | None = None) -> Settings:
    """Merge flags, the config file and the presets. What depends on the data is left to the recipe."""
    typed = {name: convert(name, value, flag(name)) for name, value in flags.items() if value is not None}
    values = _later_wins(read_config(config) if config else {}, typed)
    values |= {name: os.path.expanduser(values[name]) for name in PATHS if name in values}
    dataset = values.get("dataset", Settings.dataset)
    if values.get("dataset") == "demo" and os.path.exists("demo"):
        raise FacemillError("--dataset demo is ambiguous here. Write ./demo for your folder, or leave the flag out.")
    if dataset == "demo":
        values = _later_wins(DEMO | ({"network": None} if values.get("pretrained") else {}), values)
    _check(values)
    return complete({name: value for name, value in values.items() if value is not None})


def _published_batch(preset: Preset, ranks: int) -> dict[str, int]:
    """As near to the preset's global batch as `ranks` come, with BatchNorm on as many images as in its run."""
    batch_size = min(preset.batch_size, max(Settings.batch_size, preset.batch // ranks))
    return {"batch_size": batch_size, "accumulate": max(1, round(preset.batch / (batch_size * ranks)))}


def complete(values: dict[str, Any], ranks: int = 1, edition: int = DEFAULTS_EDITION) -> Settings:
    """The user's values, with what the presets imply for a job of `ranks` under that edition of the defaults."""
    dataset = values.get("dataset", Settings.dataset)
    preset = DATASETS.get(dataset)
    had_arcface = edition == 1 and dataset.startswith("glint360k")
    loss = values.get("loss") or (preset.loss if preset and not had_arcface else "arcface")
    network = values.get("network") or (None if values.get("pretrained") else "r50")
    implied: dict[str, Any] = {
        "loss": loss,
        **LOSSES[loss],
        "network": network,
        "embedding_size": None if values.get("pretrained") else NETWORKS[str(network)],
        "sample_ratio": preset.sample_ratio if preset else 1.0,
    }
    fine_tuning = "pretrained" in values and "start_step" not in values
    if preset and preset.images and edition > 1 and not (fine_tuning or values.keys() & {"batch_size", "accumulate"}):
        implied |= _published_batch(preset, ranks)
    path = Path(os.path.abspath(dataset))
    name = dataset if preset else path.parent.name if path.stem == "train" else path.stem
    implied["models_root"] = f"runs/{name}-{network or 'pretrained'}-{loss}"
    return Settings(**implied | values, typed=values)


def as_data(settings: Settings) -> dict[str, Any]:
    """Every setting, as JSON holds it."""
    values = {name: getattr(settings, name) for name in FIELDS}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
