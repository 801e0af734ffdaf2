"""What MODEL may be on a command line, and how each kind is loaded."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from facemill.engines.choice import INSTALL_TORCH, installed
from facemill.errors import FacemillError, some
from facemill.networks.base import Model, Network
from facemill.networks.checkpoint import params_path, read_model, symbol_path
from facemill.networks.module_files import SUFFIX, module_path, read_spec
from facemill.networks.pixels import FLAGS, SCALES_ITSELF, Convention, PixelOptions
from facemill.networks.saving import Building, onnx_path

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
    def is_module(self) -> bool:
        return self.epoch is None and self.path.suffix.lower() == SUFFIX

    def without_code(self) -> "ModelSource":
        """Itself or, for the weights of a user's own module, the ONNX file that its run wrote beside them."""
        if not (self.is_module and (spec := read_spec(self.path)).own):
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

    def read(self, building: Building | None = None) -> tuple[Model[Network], Convention]:
        """The model of `load`, and the convention that was built into it."""
        if self.is_onnx:
            raise FacemillError(f"{self.path} is an ONNX file, which serves for inference only. Give a checkpoint.")
        if self.is_module:
            return self._read_module(building or Building()), SCALES_ITSELF
        size = (self.image_size[0], self.image_size[1]) if self.image_size else None
        if self.epoch is None:
            from facemill.engines.torch_weights import read_iresnet

            return read_iresnet(self.path, size, self.pixels)
        return read_model(self.path, self.epoch, size, self.pixels)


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
    """`prefix,epoch`, `prefix,1|2|3`, a prefix (all its epochs, newest first), a folder, or a model file."""
    path, pixels = Path(spec).expanduser(), pixels or PixelOptions()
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
