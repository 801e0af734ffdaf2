"""From a name, a file or a user's object to a module's Model."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from torch import nn

from facemill.errors import FacemillError, some
from facemill.networks.base import Model, Weights
from facemill.networks.module_files import TIMM, Spec, read_spec, read_weights
from facemill.networks.modules.network import Factory, ModuleNetwork, weights_of
from facemill.networks.modules.timm_models import TimmNetwork
from facemill.networks.modules.vit import VisionTransformer
from facemill.networks.vits import VITS
from facemill.randomness import seeded

BUILT_IN: dict[str, Callable[[Spec], nn.Module]] = {
    name: partial(VisionTransformer, shape=shape) for name, shape in VITS.items()
}


def _copy(module: nn.Module) -> nn.Module:
    """The older weight_norm and spectral_norm keep a computed weight, which deepcopy would refuse."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    return copy.deepcopy(module, {id(each): each.detach() for each in attributes if getattr(each, "grad_fn", None)})


def _own_factory(own: object, embedding_size: int) -> Factory:
    """Training changes nothing that the user holds: a module is copied, unless their function makes it anew."""

    def call() -> nn.Module:
        module = own
        if callable(own) and not isinstance(own, nn.Module):
            by_name = "embedding_size" in inspect.signature(own).parameters
            module = own(embedding_size=embedding_size) if by_name else own(embedding_size)
        if not isinstance(module, nn.Module):
            raise TypeError(f"it must be or return a torch.nn.Module, not a {type(module).__name__}")
        return module

    @cache
    def makes_anew() -> bool:
        with seeded(0):
            first, second = call(), call()
        return set(first.modules()).isdisjoint(second.modules())

    return lambda: call() if makes_anew() else _copy(call())


def network_of(spec: Spec, own: object = None, device: str = "cpu") -> ModuleNetwork:
    """`own` is the user's module or function. Nothing is imported or fetched by the name in `spec`, but timm."""
    factory: Factory
    if own is not None:
        factory = _own_factory(own, spec.embedding_size)
    elif spec.own:
        raise FacemillError(f"the network {spec.name} is not built in. Name it with --network, or network= in Python.")
    elif spec.name.startswith(TIMM):
        factory = partial(TimmNetwork, spec, pretrained=False)
    elif spec.name in BUILT_IN:
        factory = partial(BUILT_IN[spec.name], spec)
    else:
        raise FacemillError(f"this Facemill has no network {spec.name!r}")
    return ModuleNetwork(spec, factory, device)


def new_model(spec: Spec, own: object = None, device: str = "cpu") -> Model[ModuleNetwork]:
    """With the weights that the module is made with, or those of timm's that its name asks for."""
    if isinstance(own, nn.Module):  # it has its size already
        network = network_of(replace(spec, embedding_size=0), own, device)
    else:
        network = network_of(spec, own, device)
    source = network
    if own is None and spec.name.startswith(TIMM):
        source = copy.copy(network)
        source.factory = partial(TimmNetwork, spec, pretrained=True)
    return Model(network, weights_of(source.build()))


def read_module(path: Path, own: object = None, device: str = "cpu") -> Model[ModuleNetwork]:
    return filled(read_spec(path), read_weights(path), path, own, device)


def filled(spec: Spec, stored: Weights, path: Path, own: object = None, device: str = "cpu") -> Model[ModuleNetwork]:
    """The network of `spec` with the weights from the file `path`, which must be just its own."""
    if not spec.own and not any(spec.embedding_size in values.shape for values in stored.values()):
        raise FacemillError(f"{path} is damaged: none of its weights has its embedding size, {spec.embedding_size}")
    try:
        network = network_of(spec, own if spec.own else None, device)
    except FacemillError as error:
        raise FacemillError(f"{path}: {error}") from error.__cause__
    shapes = {name: values.shape for name, values in stored.items()}
    if differing := sorted({name for name, _ in shapes.items() ^ network.weight_shapes.items()}):
        raise FacemillError(
            f"{path} does not fit the network {spec.name} as it is now. These weights are missing, left over or of "
            f"another shape: {some(differing)}."
        )
    return Model(network, {name: stored[name] for name in network.weight_shapes})
