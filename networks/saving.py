"""A model of either kind under a prefix, and as ONNX. PyTorch is loaded only for a module."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from facemill.files import atomic
from facemill.networks.base import Model, Network
from facemill.networks.checkpoint import load_model, save_model
from facemill.networks.graph import Graph
from facemill.networks.module_files import module_path, read_weights, write_module

if TYPE_CHECKING:
    import onnx

    from facemill.networks.modules.network import ModuleNetwork


@dataclass(frozen=True)
class Building:
    """What a module needs besides its file."""

    own: object = None  # the user's module, or their function that returns it
    device: str = "cpu"  # where it is tried


def module_of(network: Network) -> "ModuleNetwork":
    assert not isinstance(network, Graph)
    return cast("ModuleNetwork", network)


def onnx_path(prefix: Path) -> Path:
    return Path(f"{prefix}.onnx")


def as_onnx(model: Model[Network]) -> "onnx.ModelProto":
    if isinstance(model.network, Graph):
        from facemill.networks.onnx_export import to_onnx

        return to_onnx(Model(model.network, model.weights))
    return module_of(model.network).onnx_template.filled(model.weights)


def save(prefix: Path, model: Model[Network], with_onnx: bool = False) -> None:
    """A graph as MXNet's two files, and a module as safetensors."""
    if isinstance(model.network, Graph):
        save_model(prefix, Model(model.network, model.weights))
        return
    spec = module_of(model.network).spec
    if with_onnx:
        with atomic(onnx_path(prefix)) as partial:
            partial.write_bytes(as_onnx(model).SerializeToString())
    elif spec.own:  # an earlier job's would stand in for these weights
        onnx_path(prefix).unlink(missing_ok=True)
    write_module(module_path(prefix), spec, model.weights)


def load_saved(prefix: Path, building: Building) -> Model[Network]:
    if not module_path(prefix).exists():
        return load_model(prefix)
    from facemill.networks.modules.factories import read_module

    return read_module(module_path(prefix), building.own, building.device)


def load_like(prefix: Path, network: Network) -> Model[Network]:
    """A saved model whose network is at hand."""
    if isinstance(network, Graph):
        return load_model(prefix)
    stored = read_weights(module_path(prefix))
    return Model(network, {name: stored[name] for name in network.weight_shapes})
