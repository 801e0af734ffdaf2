"""The tensors in a PyTorch or safetensors file, alone or inside a training checkpoint."""

import argparse
import io
import pickle
import re
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from facemill.engines.choice import INSTALL_TORCH, installed
from facemill.errors import FacemillError
from facemill.networks.base import Weights

# Where training scripts keep the network in a checkpoint.
CONTAINERS = ("state_dict_backbone", "state_dict", "model_state_dict", "backbone", "model", "net")
LIGHTNING = ("pytorch_lightning.", "lightning.", "lightning_fabric.")


def _load(path: str) -> object:
    """Lightning names its own classes beside the tensors. Each is read as a plain dictionary, and none is imported."""
    import torch

    if path.lower().endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    named: list[str] = []
    with suppress(Exception):  # it reads only the newer format, and `load` reports any damage
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    inert = [(OrderedDict, name) for name in named if name.startswith(LIGHTNING)]
    with torch.serialization.safe_globals([argparse.Namespace, *inert]):  # a script's settings: plain attributes
        return torch.load(path, map_location="cpu", weights_only=True)


def _write_tensors(path: str) -> None:
    """Write the tensors of the file's state dictionary to standard output as .npz, or exit with the cause."""
    import torch

    try:
        state = _load(path)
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


def read_tensors(path: Path) -> Weights:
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


def write_tensors(path: Path, weights: Weights) -> None:
    if not installed("torch"):
        raise FacemillError(f"writing {path.name} needs PyTorch. Run {INSTALL_TORCH}.")
    import torch

    torch.save({key: torch.tensor(values) for key, values in weights.items()}, path)


if __name__ == "__main__":
    _write_tensors(sys.argv[1])
