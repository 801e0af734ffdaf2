"""Turning flags and a config file into checked Settings."""

import dataclasses
import math
import operator
import os
import re
import tomllib
import types
import typing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from facemill import default
from facemill.default import DATASETS, DEFAULTS_EDITION, DEMO, LOSSES, MODULES, NETWORKS, Preset, Settings
from facemill.errors import FacemillError, unknown
from facemill.files import read_text
from facemill.networks.module_files import LARGEST_SIDE, TIMM

FIELDS = {field.name: field for field in dataclasses.fields(Settings) if "help" in field.metadata}
RENAMED = {"frequent": "log_every", "verbose": "verify_every", "lr": "backbone_lr", "sample_rate": "sample_ratio"}
PATHS = ("dataset", "data_dir", "pretrained", "pretrained_centres", "teacher", "models_root")
LIMITS = {"least": (operator.ge, "at least"), "above": (operator.gt, "above"), "most": (operator.le, "at most")}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_own(name: str | None) -> bool:
    """Whether a setting's value names the user's code."""
    return name is not None and ":" in name and not name.startswith(TIMM)


def without_place(name: str) -> str:
    """The user's code may move to another folder: path/to/file.py:name is file:name."""
    return re.sub(r"^(?:.*[/\\])?([^/\\]+)\.py:", r"\1:", name)


def is_module(network: str | None) -> bool:
    """Whether a network is a PyTorch module, and not a graph."""
    return network is not None and (":" in network or network in MODULES)


def kind(name: str) -> Any:
    """A setting's type, without the None."""
    declared = FIELDS[name].type
    return typing.get_args(declared)[0] if isinstance(declared, types.UnionType) else declared


def _choice(value: str, limits: Any) -> str:
    """A built-in name in any letter case or, where the user's code may be named, that as it is typed."""
    if value.lower() in limits["choices"]:
        return value.lower()
    if "own" in limits and value.lower().startswith(TIMM) and TIMM in limits["own"]:
        return value.lower().replace(" ", "")
    if "own" in limits and re.fullmatch(r".+:[^:]+", value) and not value.startswith(TIMM):
        return value
    allowed = [*limits["choices"], *limits.get("own", "").split("|")]
    raise ValueError(f"must be one of {', '.join(filter(None, allowed))}, not {value!r}")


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
    return _choice(value.strip(), limits) if "choices" in limits else value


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


def from_python(keywords: dict[str, Any]) -> dict[str, Any]:
    """A caller's keywords as flags. Paths and NumPy's numbers are taken too."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if hasattr(value, "item") else value

    for name in keywords:
        if name in RENAMED:
            raise FacemillError(f"{name} is called {RENAMED[name]} here")
        if name not in FIELDS:
            raise unknown("setting", name, FIELDS)
    return {name: plain(value) for name, value in keywords.items()}


def _is_fine_tuning(values: dict[str, Any]) -> bool:
    return values.get("pretrained") is not None and values.get("start_step") is None


def _with_hold(values: dict[str, Any], edition: int = DEFAULTS_EDITION) -> dict[str, Any]:
    """Statistics that followed the new images would move the model for everyone else too."""
    hold = values.get("hold", default.HOLD if _is_fine_tuning(values) and edition > 1 else 0.0)
    return {"hold": hold, "freeze_bn": hold > 0} | values


def _check_network(values: dict[str, Any]) -> None:
    network, pretrained, size = values.get("network"), values.get("pretrained"), values.get("image_size")
    if pretrained and pretrained.startswith(TIMM):
        raise FacemillError(f"timm's weights are asked for by their tag, as in --network {TIMM}resnet18.a1_in1k")
    has_file = pretrained or values.get("teacher")
    for name in ("input_mean", "input_std", "bgr"):
        if values.get(name) is not None and not has_file:
            raise FacemillError(f"{flag(name)} describes a model's file, so it needs --pretrained or --teacher")
    if size is not None and not (has_file or is_module(network)):
        raise FacemillError("--image-size needs --pretrained, or a network that is a module: the others take 112x112")
    if size is not None and len(size) != 2:
        raise FacemillError("--image-size must be height,width")
    if size and is_module(network) and max(size) > LARGEST_SIDE:
        raise FacemillError(f"--image-size must be at most {LARGEST_SIDE} a side")
    for name in default.OF_A_NEW_NETWORK:
        if values.get(name) and (pretrained or is_own(network)):
            whose = "a pretrained model keeps its own graph" if pretrained else f"{network} has its own layers"
            raise FacemillError(f"{flag(name)} shapes a new network; {whose}")
    if values.get("drop_path") and not is_module(network):
        raise FacemillError("--drop-path is for a ViT or a timm network")
    if values.get("batch_size") == 1 and not (_with_hold(values).get("freeze_bn") or is_own(network)):
        raise FacemillError("BatchNorm needs a --batch-size of at least 2, or --freeze-bn")


def _check(values: dict[str, Any]) -> None:
    def given(name: str) -> bool:
        return values.get(name) is not None

    if given("epochs") and given("max_update"):
        raise FacemillError("give --epochs or --max-update, not both")
    if values.get("lr_steps") and values.get("schedule") not in (None, "step"):
        raise FacemillError(f"--lr-steps belongs to --schedule step, not {values['schedule']}")
    if list(steps := values.get("lr_steps") or ()) != sorted(steps):
        raise FacemillError(f"--lr-steps must rise: {','.join(map(str, steps))}")
    for name, needed in (("start_step", "pretrained"), ("hold", "pretrained"), ("teacher_weight", "teacher")):
        if given(name) and not given(needed) and (name, values[name]) != ("hold", 0):
            raise FacemillError(f"{flag(name)} needs {flag(needed)}")
    if given("pretrained_centres") and not (given("pretrained") and given("start_step")):
        raise FacemillError("--pretrained-centres needs --pretrained, and --start-step: those files hold no step")
    if given("pretrained_centres") and (values.get("sub_centres") or 1) > 1:
        raise FacemillError("--pretrained-centres has one centre for each class, so it cannot fill --sub-centres")
    if given("betas") and len(values["betas"]) != 2:
        raise FacemillError("--betas must be two numbers")
    if is_own(values.get("loss")) and any(map(given, ("m1", "m2", "m3"))):
        raise FacemillError(f"--m1, --m2 and --m3 belong to the built-in losses, not to {values['loss']}")
    _check_network(values)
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


def check_optimizer(settings: Settings) -> None:
    """Once the network is known, which may choose the optimiser."""
    for name, other in (("momentum", "adamw"), ("betas", "sgd")):
        if name in settings.typed and settings.optimizer == other:
            raise FacemillError(f"{flag(name)} has no effect on the optimiser {other}")


def _published_batch(preset: Preset, ranks: int) -> dict[str, int]:
    """As near to the preset's global batch as `ranks` come, with BatchNorm on as many images as in its run."""
    batch_size = min(preset.batch_size, max(Settings.batch_size, preset.batch // ranks))
    return {"batch_size": batch_size, "accumulate": max(1, round(preset.batch / (batch_size * ranks)))}


def is_vit(network: str | None) -> bool:
    return network in MODULES


def preset_of(dataset: str, network: str | None) -> Preset | None:
    """A ViT has its own published schedule on any preset."""
    preset = DATASETS.get(dataset)
    if not (preset and preset.images and is_vit(network)):
        return preset
    batch = default.VIT_BATCH if dataset == "webface42m" else preset.batch
    return dataclasses.replace(preset, batch=batch, steps=0, drops=(), epochs=default.VIT_EPOCHS)


def _of_family(network: str | None, values: dict[str, Any]) -> dict[str, Any]:
    """The defaults that the network and the optimiser imply."""
    patterns = (each for each in default.FAMILIES if network and not is_own(network) and fnmatchcase(network, each))
    family = default.FAMILIES.get(next(patterns, ""), {})
    own = family.get("optimizer", Settings.optimizer)
    optimizer = values.get("optimizer", own)
    void: tuple[str, ...] = default.OF_THE_OPTIMIZER if optimizer != own else ()
    if "pretrained" in values:
        void += default.OF_A_NEW_NETWORK
    return default.OPTIMIZERS.get(optimizer, {}) | {name: value for name, value in family.items() if name not in void}


def _folder_name(dataset: str, network: str | None, loss: str) -> str:
    path = Path(os.path.abspath(dataset))
    name = dataset if dataset in DATASETS else path.parent.name if path.stem == "train" else path.stem
    parts = (re.sub(r"[^\w.]+", "_", re.split(r"[/\\]", each)[-1]) for each in (network or "pretrained", loss))
    return f"runs/{'-'.join([name, *parts])}"


def complete(values: dict[str, Any], ranks: int = 1, edition: int = DEFAULTS_EDITION) -> Settings:
    """The user's values, with what they imply for a job of `ranks` under that edition of the defaults."""
    dataset, pretrained = values.get("dataset", Settings.dataset), "pretrained" in values
    network = values.get("network") or (None if pretrained else "r50")
    implied: dict[str, Any] = {"network": network}
    if not pretrained:
        implied["embedding_size"] = NETWORKS.get(str(network), default.OTHER_EMBEDDING_SIZE)
    if preset := preset_of(dataset, network):
        had_arcface = edition == 1 and dataset.startswith("glint360k")
        implied |= {"loss": "arcface" if had_arcface else preset.loss, "sample_ratio": preset.sample_ratio}
        if (
            preset.images
            and edition > 1
            and not (_is_fine_tuning(values) or values.keys() & {"batch_size", "accumulate"})
        ):
            implied |= _published_batch(preset, ranks)
    implied |= _of_family(network, values)
    loss = (implied | values).get("loss", Settings.loss)
    implied |= LOSSES.get(loss, {}) | {"models_root": _folder_name(dataset, network, loss)}
    return Settings(**implied | _with_hold(values, edition), typed=values)


def as_data(settings: Settings) -> dict[str, Any]:
    """Every setting, as JSON holds it."""
    values = {name: getattr(settings, name) for name in FIELDS}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
