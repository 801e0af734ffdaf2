"""What MODEL may be on a command line, and how each kind is loaded."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from facemill.engines.choice import INSTALL_TORCH, installed
from facemill.errors import FacemillError, some
from facemill.evaluation.hub import HUB, fetch_model
from facemill.networks.base import Model, Network
from facemill.networks.checkpoint import params_path, read_model, symbol_path
from facemill.networks.module_files import SUFFIX, Spec, is_ours, module_path, read_spec
from facemill.networks.pixels import FLAGS, SCALES_ITSELF, Convention, PixelOptions
from facemill.networks.saving import Building, onnx_path

if TYPE_CHECKING:
    from facemill.networks.families import Found

TORCH_SUFFIXES = (".pth", ".pt", ".ckpt", ".pth.tar")


@dataclass(frozen=True)
class ModelSource:
    path: Path  # a prefix, or the file of an ONNX or PyTorch model
    epoch: int | None = None
    image_size: tuple[int, ...] | None = None
    pixels: PixelOptions = field(default_factory=PixelOptions)

    @property
    def is_onnx(self) -> bool:
        return self.epoch is None and self.path.suffix.lower() == ".onnx"

    @property
    def _size(self) -> tuple[int, int] | None:
        return (self.image_size[0], self.image_size[1]) if self.image_size else None

    @property
    def _is_saved_module(self) -> bool:
        return self.epoch is None and is_ours(self.path)

    @cached_property
    def _foreign(self) -> "Found":
        """The network in another project's weight file."""
        from facemill.engines.torch_weights import read_tensors
        from facemill.networks.families import find_network

        return find_network(read_tensors(self.path), self.path)

    @cached_property
    def module_spec(self) -> Spec | None:
        """If the model is a PyTorch module, and not a graph or an ONNX file."""
        if self.epoch is not None or self.is_onnx:
            return None
        if self._is_saved_module:
            return read_spec(self.path)
        from facemill.networks.families import vit_spec

        return vit_spec(self._foreign, self._size) if self._foreign.family == "vit" else None

    @property
    def is_module(self) -> bool:
        return self.module_spec is not None

    def without_code(self) -> "ModelSource":
        """Itself or, for the weights of a user's own module, the ONNX file that its run wrote beside them."""
        if not (self._is_saved_module and (spec := read_spec(self.path)).own):
            return self
        if not (path := onnx_path(self.path.with_suffix(""))).exists():
            raise FacemillError(
                f"{self.path} holds weights for {spec.name}, whose code no file may run, and there is no {path.name} "
                "beside it. Open it in Python, by facemill.load(MODEL, network=...)."
            )
        return replace(self, path=path)

    @property
    def name(self) -> str:
        return str(self.path) if self.epoch is None else f"{self.path},{self.epoch}"

    @property
    def weights_file(self) -> Path:
        return self.path if self.epoch is None else params_path(self.path, self.epoch)

    def checksum(self) -> str:
        """The SHA-256 of the file that has its weights, and of any that an ONNX exporter wrote beside it."""
        digest = hashlib.sha256()
        for path in (self.weights_file, Path(f"{self.weights_file}.data")):
            if path.exists():
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def load(self) -> Model[Network]:
        """It takes RGB from 0 to 255, whatever the file takes."""
        return self.read()[0]

    def _read_module(self, building: Building) -> Model[Network]:
        size = read_spec(self.path).image_size
        if self.pixels != PixelOptions() or self.image_size not in (None, size):
            raise FacemillError(f"{self.path} takes RGB of {size[1]}x{size[0]}: leave out --image-size, {FLAGS}")
        if not installed("torch"):
            raise FacemillError(f"reading {self.path} needs PyTorch. Run {INSTALL_TORCH}.")
        from facemill.networks.modules.factories import read_module

        return read_module(self.path, building.own, building.device)

    def _read_foreign(self, building: Building) -> tuple[Model[Network], Convention]:
        from facemill.networks import families

        spec, found = self.module_spec, self._foreign
        del vars(self)["_foreign"]  # a command may hold many sources
        convention = families.convention_of(found, self.pixels)
        if spec is None:
            return families.graph_model(found, convention, self._size), convention
        from facemill.networks.modules.factories import filled

        return filled(
            spec, families.vit_weights(found, spec, convention), self.path, device=building.device
        ), convention

    def read(self, building: Building | None = None) -> tuple[Model[Network], Convention]:
        """The model of `load`, and the convention that was built into it."""
        if self.is_onnx:
            from facemill.evaluation.importing import import_onnx

            return import_onnx(self.path, self.image_size, self.pixels)
        if self.epoch is not None:
            return read_model(self.path, self.epoch, self._size, self.pixels)
        if self._is_saved_module:
            return self._read_module(building or Building()), SCALES_ITSELF
        return self._read_foreign(building or Building())


def _epochs(prefix: Path) -> list[int]:
    """Newest first. The prefix is matched exactly, so `model` does not find `model_best`."""
    names = (path.name for path in prefix.parent.iterdir()) if prefix.parent.is_dir() else ()
    found = (re.fullmatch(rf"{re.escape(prefix.name)}-(\d{{4,}})\.params", name) for name in names)
    return sorted((int(match[1]) for match in found if match), reverse=True)


def _prefix_in(folder: Path) -> Path:
    names = sorted(path.name.removesuffix(end) for end in ("-symbol.json", SUFFIX) for path in folder.glob(f"*{end}"))
    for name in ("model_best", "model_average", *(names if len(names) == 1 else ())):
        if _epochs(folder / name) or module_path(folder / name).is_file():
            return folder / name
    held = f"several models ({some(names)}); name one as a prefix" if names[1:] else "no model yet"
    raise FacemillError(f"{folder} holds {held}")


def find_models(
    spec: str, image_size: tuple[int, ...] | None = None, pixels: PixelOptions | None = None
) -> list[ModelSource]:
    """`prefix,epoch`, `prefix,1|2|3`, a prefix (all its epochs, newest first), a folder, a file, or `hf:`."""
    path, pixels = Path(spec).expanduser(), pixels or PixelOptions()
    if spec.startswith(HUB) and not path.exists():
        path = fetch_model(spec)
    if path.is_file() and path.name.lower().endswith((".onnx", SUFFIX, *TORCH_SUFFIXES)):
        return [ModelSource(path, None, image_size, pixels)]
    epochs: list[int] = []
    if path.is_dir() and not symbol_path(path).exists():
        path = _prefix_in(path)
    elif given := re.fullmatch(r"(.+),\s*(\d+(?:\|\d+)*)|(.+)-(\d{4,})\.params|(.+)-symbol\.json", str(path)):
        path = Path(given[1] or given[3] or given[5])
        epochs = [int(epoch) for epoch in re.findall(r"\d+", given[2] or given[4] or "")]
    if not symbol_path(path).is_file():
        if module_path(path).is_file() and epochs in ([], [0]):
            return [ModelSource(module_path(path), None, image_size, pixels)]
        if path.is_file():
            kinds = ", ".join(("PREFIX-EPOCH.params", ".onnx", SUFFIX, *TORCH_SUFFIXES))
            raise FacemillError(f"{path} is not a kind of model file that Facemill reads: {kinds}")
        if Path(spec).expanduser().is_file():
            raise FacemillError(f"{spec} cannot be used without its graph, {symbol_path(path)}, which does not exist")
        raise FacemillError(f"there is no model at {spec}: neither such a file or folder, nor {symbol_path(path)}")
    present = _epochs(path)
    if absent := [epoch for epoch in epochs or present or [0] if epoch not in present]:
        raise FacemillError(f"{params_path(path, absent[0])} does not exist (epochs there: {some(present) or 'none'})")
    return [ModelSource(path, epoch, image_size, pixels) for epoch in epochs or present]


def find_model(spec: str, image_size: tuple[int, ...] | None = None, pixels: PixelOptions | None = None) -> ModelSource:
    """One model. A bare prefix means its newest epoch."""
    found = find_models(spec, image_size, pixels)
    if "|" in spec and found[1:]:
        raise FacemillError(f"{spec} names several models, and this command takes one")
    return found[0]
