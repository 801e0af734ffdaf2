"""Any torch.nn.Module as a Network."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from facemill.errors import FacemillError
from facemill.networks.base import Cost, Shape, Weights
from facemill.networks.module_files import Spec
from facemill.networks.modules.survey import IMAGES, Survey, laid_out, survey
from facemill.randomness import seeded

if TYPE_CHECKING:
    from facemill.networks.modules.export import Template

Factory = Callable[[], nn.Module]


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and lasting buffers. One that is shared is there once, under its first name."""
    lasting = module.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in module.named_buffers() if name in lasting}
    return dict(module.named_parameters()) | buffers


def weights_of(module: nn.Module) -> Weights:
    return {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors_of(module).items()}


class FromPixels(nn.Module):
    """A module that takes RGB from -1 to 1, made to take it from 0 to 255."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(scaled(images))


def scaled(pixels: Tensor) -> Tensor:
    return (pixels - 127.5) / 127.5


class ModuleNetwork:
    """It holds no weights. `factory` makes the module anew for each use, from the same seed."""

    def __init__(self, spec: Spec, factory: Factory, device: str = "cpu") -> None:
        """`device` is where the module is tried. A `spec` whose embedding size is 0 gets that of the module."""
        self.spec, self.factory, self.device = spec, factory, device
        self.image_size, self.frozen = spec.image_size, frozenset[str]()
        module = self.build()
        self.embedding_size = self._checked_embedding_size(module)
        self.spec = replace(spec, embedding_size=self.embedding_size)
        tensors, parameters = tensors_of(module), dict(module.named_parameters())
        self.weight_shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.parameter_count = sum(parameter.numel() for parameter in parameters.values())
        buffers = [name for name in tensors if name not in parameters]
        self._buffers, self._floating = buffers, {name for name in tensors if tensors[name].is_floating_point()}
        self._trainable = {name for name, parameter in parameters.items() if parameter.requires_grad}
        self.undecayed = frozenset(name for name in parameters if parameters[name].squeeze().ndim <= 1) | _spared(
            module
        )
        if unreal := [name for name, tensor in tensors.items() if tensor.is_complex()]:
            raise FacemillError(f"the network {spec.name} keeps complex numbers in {unreal[0]}; store them as pairs")

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        """Draws come from the seed, and whatever the module's code raises becomes a message that names it."""
        try:
            with seeded(self.spec.seed), torch.inference_mode(False):
                yield
        except FacemillError:
            raise
        except Exception as error:
            raise FacemillError(f"the network {self.spec.name} {what}: {error!r}") from error

    def _images(self) -> Tensor:
        return (2 * torch.rand(IMAGES, 3, *self.image_size) - 1).to(self.device)

    def _checked_embedding_size(self, module: nn.Module) -> int:
        height, width = self.image_size
        with self._trying(f"fails on images of {width}x{height}"), torch.no_grad():
            output = module.eval()(self._images())
        wanted = self.spec.embedding_size
        if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == IMAGES):
            given = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise FacemillError(
                f"the network {self.spec.name} must return one tensor of images x embedding size, but for {IMAGES} "
                f"images it returns {given}"
            )
        if wanted not in (0, output.shape[1]):
            raise FacemillError(
                f"the network {self.spec.name} returns embeddings of {output.shape[1]}, but the embedding size is "
                f"{wanted}. Give --embedding-size {output.shape[1]}."
            )
        return output.shape[1]

    def build(self, weights: Weights | None = None) -> nn.Module:
        """A new module in float32 on the network's device, with copies of `weights`."""
        with self._trying("cannot be built"):
            module = self.factory().float().to(self.device)
            if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                with torch.no_grad():
                    module.eval()(self._images())
        if weights:
            for name, tensor in tensors_of(module).items():
                tensor.detach().copy_(torch.from_numpy(weights[name]))
        return module.train()  # this also clears what some modules cache from their weights for inference

    @torch.inference_mode(False)
    def build_on(self, device: torch.device, weights: Weights) -> nn.Module:
        """Like `build`, in the memory layout that is the fastest for it."""
        module = self.build(weights).to(device)
        for parameter in module.parameters():
            parameter.data = laid_out(parameter.data, self.survey.channels_last)
        return module

    def feed(self, images: Tensor) -> Tensor:
        """uint8 NHWC as the module takes it."""
        return laid_out(scaled(images.permute(0, 3, 1, 2)), self.survey.channels_last)

    @cached_property
    def survey(self) -> Survey:
        with self._trying("fails in a training step"):
            try:
                return survey(self.build(), self._images(), channels_last=True)
            except RuntimeError:  # `view` refuses that layout
                return survey(self.build(), self._images(), channels_last=False)

    @cached_property
    def onnx_template(self) -> "Template":
        from facemill.networks.modules.export import Template

        return Template(self)

    @property
    def statistics(self) -> list[str]:
        return [name for name in (*self._buffers, *self.survey.self_updated) if name in self._floating]

    @property
    def counters(self) -> list[str]:
        return [name for name in (*self._buffers, *self.survey.self_updated) if name not in self._floating]

    @property
    def cost(self) -> Cost:
        return self.survey.cost

    @property
    def trained(self) -> list[str]:
        return [name for name in self.survey.order if name in self._trainable and name not in self.frozen]

    def freezing(self, names: frozenset[str]) -> Self:
        _ = self.survey  # so that the copy need not make its own
        frozen = copy.copy(self)
        frozen.frozen = self.frozen | names
        return frozen


def _spared(module: nn.Module) -> frozenset[str]:
    """The parameters that a module, or a part of it, names in timm's method `no_weight_decay`."""
    parts = ((prefix, part) for prefix, part in module.named_modules() if hasattr(part, "no_weight_decay"))
    return frozenset(f"{prefix}.{name}".lstrip(".") for prefix, part in parts for name in part.no_weight_decay())
