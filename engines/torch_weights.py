"""IResNet weights under the names of InsightFace's `arcface_torch`, alone or inside a training checkpoint."""

import argparse
import io
import pickle
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from facemill.engines.choice import INSTALL_TORCH, installed
from facemill.errors import FacemillError, some
from facemill.networks.backbones import iresnet
from facemill.networks.base import Model, Weights
from facemill.networks.checkpoint import fit_weights, refuse_left_over, warn_unused
from facemill.networks.graph import INPUT, Graph
from facemill.networks.pixels import FLAGS, Convention, PixelOptions

LAYERS = {"conv1": "conv0", "bn1": "bn0", "prelu": "relu0", "bn2": "bn1", "fc": "pre_fc1", "features": "fc1"}
IN_UNIT = {"prelu": "relu1", "downsample.0": "conv1sc", "downsample.1": "sc"}
BATCH_NORM = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_var"}
# Where training scripts keep the network in a checkpoint, and what wrapping it puts before its keys.
CONTAINERS = ("state_dict_backbone", "state_dict", "model_state_dict", "backbone", "model", "net")
FIRST_UNIT = re.compile(r"((?:(?:module|_orig_mod|backbone|model|net)\.)*)layer1\.0\.prelu\.weight")
CLASSIFIER = re.compile(r"(weight|kernel|head|header|classifier|logits|margin|loss|arcface|fc7|\w*partial_fc)(\.|$)")
CONVENTION = Convention.uniform(f"as arcface_torch trains; see {FLAGS}", 127.5, 127.5)


def _write_tensors(path: str) -> None:
    """Write the tensors of the file's state dictionary to standard output as .npz, or exit with the cause."""
    import torch

    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # a script's settings: plain attributes
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch raises many kinds on damaged data
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            sys.exit(f"is refused: it holds more than tensors ({named[1]:.80}), and loading it could run code")
        if "TorchScript" in str(error):
            sys.exit("is a TorchScript program, and loading it could run code. Export it to ONNX, and give that.")
        sys.exit(f"is truncated or is not a PyTorch file ({type(error).__name__})")
    for container in CONTAINERS:
        if isinstance(state, Mapping) and isinstance(state.get(container), Mapping):
            state = state[container]
    entries = state.items() if isinstance(state, Mapping) else ()
    tensors = {key: value for key, value in entries if isinstance(key, str) and isinstance(value, torch.Tensor)}
    if not tensors:
        sys.exit(f"holds no state dictionary, neither at its top nor under {', '.join(CONTAINERS)}")
    if sum(tensor.numel() for tensor in tensors.values()) > 4 * Path(path).stat().st_size:
        sys.exit("is damaged: its tensors are far larger than the file")
    try:
        arrays = [tensor.detach().float().numpy() for tensor in tensors.values()]
    except (TypeError, RuntimeError):
        sys.exit("holds sparse, quantised or empty tensors, which Facemill does not read")
    archive = io.BytesIO()
    np.savez(archive, *arrays, keys=list(tensors))
    sys.stdout.buffer.write(archive.getvalue())


def _read_tensors(path: Path) -> Weights:
    if not installed("torch"):
        raise FacemillError(f"reading {path} needs PyTorch. Run {INSTALL_TORCH}.")
    # In a process of its own, so that an MXNet job does not carry PyTorch, and a damaged file cannot crash it.
    reader = subprocess.run([sys.executable, "-m", __name__, path], capture_output=True, check=False)
    if reader.returncode:
        said = reader.stderr.decode(errors="replace").strip().splitlines()
        raise FacemillError(f"{path} {said[-1] if said else f'stopped PyTorch with status {reader.returncode}'}")
    archive = np.load(io.BytesIO(reader.stdout))
    keys = archive["keys"].tolist()
    return {key: archive[f"arr_{place}"] for place, key in enumerate(keys) if not key.endswith("num_batches_tracked")}


def _rename(key: str) -> str:
    layer, _, part = key.rpartition(".")
    if unit := re.fullmatch(r"layer(\d)\.(\d{1,4})\.(.+)", layer):
        layer = f"stage{unit[1]}_unit{int(unit[2]) + 1}_{IN_UNIT.get(unit[3], unit[3])}"
    else:
        layer = LAYERS.get(layer, layer)
    return f"{layer}_{part if 'conv' in layer or layer == 'pre_fc1' else BATCH_NORM.get(part, part)}"


def _graph(units: list[int], stored: Weights) -> Graph:
    """Without the two nodes that scale the pixels."""
    _, _, stem, *middle, last = iresnet(units, len(stored["pre_fc1_weight"]), eps=1e-5).nodes
    if "fc1_gamma" in stored and (stored["fc1_gamma"] != 1).any():
        last = replace(last, attrs=last.attrs | {"fix_gamma": False})
    return Graph((replace(stem, inputs=(INPUT,)), *middle, last))


def read_iresnet(
    path: Path, image_size: tuple[int, int] | None, pixels: PixelOptions
) -> tuple[Model[Graph], Convention]:
    """A model that takes RGB from 0 to 255, and what the file's own network gets of that."""
    tensors = _read_tensors(path)
    prefixes = [found[1] for key in tensors if (found := FIRST_UNIT.fullmatch(key))]
    if len(prefixes) > 1:
        raise FacemillError(f"{path} holds several networks, under {some(prefixes)}. Save one of them alone.")
    inside = {key.removeprefix(prefix): key for prefix in prefixes for key in tensors if key.startswith(prefix)}
    layers = {key: _rename(short) for short, key in inside.items() if not CLASSIFIER.match(short)}
    keys = {name: key for key, name in layers.items()}
    stored = {name: tensors[key] for name, key in keys.items()}
    units = [len({name.split("_")[1] for name in stored if name.startswith(f"stage{s}_")}) for s in (1, 2, 3, 4)]
    if not all(units) or np.ndim(stored.get("pre_fc1_weight", 0)) != 2:
        raise FacemillError(
            f"{path} holds another network than an arcface_torch IResNet (its keys are {some(tensors, 3)}). "
            "Export it to ONNX, and give that."
        )
    convention = pixels.over(CONVENTION, path)
    model = fit_weights(_graph(units, stored), stored, convention, image_size, path)
    refuse_left_over([key for key, name in layers.items() if name not in model.weights or keys[name] != key], path)
    warn_unused(tensors.keys() - layers.keys(), path)
    return model, convention


if __name__ == "__main__":
    _write_tensors(sys.argv[1])
