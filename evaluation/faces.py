"""A model that is ready to embed faces: the Python API, and what the commands use."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from facemill import engines
from facemill.datasets.align import CONTESTED, Cropper, Remarks
from facemill.datasets.images import BadImage, Size, WrongSize, decode, read_file
from facemill.engines.base import Embedder, Engine
from facemill.engines.choice import INSTALL_TORCH, gpus, installed
from facemill.engines.launch import Launch
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.evaluation.collapse import check_distinguishes
from facemill.evaluation.embedding import embed_batches, unit
from facemill.evaluation.models import ModelSource, find_model
from facemill.evaluation.rates import Threshold
from facemill.imports import import_object
from facemill.networks.base import Model, Network
from facemill.networks.pixels import SCALES_ITSELF, Convention, Numbers, PixelOptions
from facemill.networks.saving import Building
from facemill.terminal import printable

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)
Picture = str | os.PathLike[str] | bytes | np.ndarray


def _pixels(picture: Picture) -> np.ndarray:
    if not isinstance(picture, np.ndarray):
        return decode(picture if isinstance(picture, bytes) else read_file(os.fspath(picture)))
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
        raise BadImage(f"an array must be uint8 RGB of height x width x 3, not {picture.dtype} {picture.shape}")
    return picture


class FaceModel:
    def __init__(
        self,
        embedder: Embedder,
        image_size: Size,
        convention: Convention,
        batch_size: int = 64,
        *,
        trainable: Callable[[], Model[Network]],
        threshold: Threshold | None = None,
    ) -> None:
        """`trainable` gives the model behind `embedder`, or raises with the reason that there is none."""
        self.embedder, self.image_size, self.batch_size, self._trainable = embedder, image_size, batch_size, trainable
        self.convention = convention  # what the file is fed; `embedder` itself always takes RGB from 0 to 255
        self.threshold = threshold  # if the file carries one

    @classmethod
    def of(cls, model: Model[Network], engine: Engine) -> "FaceModel":
        """For a model of a run."""
        return cls(engine.embedder(model), model.network.image_size, SCALES_ITSELF, trainable=lambda: model)

    def torch(self) -> "nn.Module":
        """A new torch.nn.Module, in eval mode on the CPU: float RGB from 0 to 255 as NCHW, to raw embeddings."""
        if not installed("torch"):
            raise FacemillError(f"PyTorch is not installed. Run {INSTALL_TORCH}.")
        from facemill.engines.torch_models import as_module

        return as_module(self._trainable())

    @cached_property
    def embedding_size(self) -> int:
        return self.embedder(np.zeros((1, *self.image_size, 3), np.uint8)).shape[1]

    def stream(
        self,
        picture: Callable[[int], Picture],
        name: Callable[[int], str],
        count: int,
        cropper: Cropper,
        flip: bool,
        remarks: Remarks,
        strict: bool = False,
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Numbers and unit embeddings, a batch at a time. Unless `strict`, an unusable image is named and left out."""

        def load(index: int) -> np.ndarray | None:
            try:
                crop = cropper.crop(_pixels(picture(index)))
            except WrongSize as error:
                align, resize = ("align=True", "resize=True") if strict else ("--align", "--resize")
                raise FacemillError(
                    f"{name(index)}: {error}. Pass {align} for photos, or {resize} for crops."
                ) from None
            except BadImage as error:
                if strict:
                    raise FacemillError(f"{name(index)}: {error}") from None
                log.warning("left out %s: %s", printable(name(index)), error)
                return None
            remarks.add(name(index), crop)
            return crop.pixels

        for indexes, raw in embed_batches(self.embedder, load, range(count), mirror=flip, batch_size=self.batch_size):
            yield indexes, unit(raw.sum(0))

    def embed(
        self,
        images: Sequence[Picture] | Picture,
        *,
        align: bool = False,
        detector: str | os.PathLike[str] | None = None,
        resize: bool = False,
        flip: bool = False,
    ) -> np.ndarray:
        """A unit-length row for each path, encoded image or RGB array; one vector for a single image."""
        single = isinstance(images, str | os.PathLike | bytes) or (isinstance(images, np.ndarray) and images.ndim < 4)
        pictures: list[Picture] = [images] if single else list(images)  # type: ignore[list-item,arg-type]

        def name(index: int) -> str:
            return str(pictures[index]) if isinstance(pictures[index], str | os.PathLike) else f"image {index}"

        cropper = Cropper(align, Path(detector) if detector else None, resize, self.image_size)
        remarks = Remarks()
        batches = self.stream(pictures.__getitem__, name, len(pictures), cropper, flip, remarks, strict=True)
        rows = [rows for _, rows in batches]
        for contested in sorted(remarks.contested):
            log.warning("%s: %s", printable(contested), CONTESTED)
        embeddings = np.concatenate(rows) if rows else np.zeros((0, self.embedding_size), np.float32)
        return embeddings[0] if single else embeddings

    def compare(self, first: Picture, second: Picture, **options: object) -> float:
        """The cosine of two faces. Takes the options of `embed`."""
        a, b = self.embed([first, second], **options)  # type: ignore[arg-type]
        return float(a @ b)


def _stored_threshold(metadata: dict[str, str], source: ModelSource) -> Threshold | None:
    """Another program may use the key in its own way, and ours does not hold for other input."""
    if "threshold" not in metadata or source.pixels != PixelOptions():
        return None
    try:
        return Threshold.parse(metadata["threshold"])
    except ValueError as error:
        log.warning("The threshold in %s is not used: %s", printable(source.path), printable(error))
        return None


class Runtime:
    """Where models run. An engine is started only when a model or the launcher needs one."""

    def __init__(
        self,
        engine: str = "auto",
        device: str = "auto",
        gpu: int | None = None,
        precision: str = "fp32",
        batch_size: int = 64,
        guest: bool = False,
    ) -> None:
        self._name, self._device = engine, "cpu" if gpu is not None and gpu < 0 else device
        self._gpu, self._precision, self._batch_size, self._guest = gpu, precision, batch_size, guest
        self._launch = Launch() if guest else Launch.detect()

    @cached_property
    def engine(self) -> Engine:
        return engines.start(self._name, self._device, self._gpu if self._launch.size == 1 else None, self._guest)

    @property
    def world(self) -> World:
        return self.engine.world if self._launch.size > 1 else World()

    def refuse_ranks(self, command: str) -> None:
        if self._launch.size > 1:
            raise FacemillError(f"{command} runs in one process; start it without {self._launch.launcher}")

    @cached_property
    def _engine_for_modules(self) -> Engine:
        """PyTorch, also where the ranks have met on MXNet."""
        if self._name != "auto" or (self._launch.size > 1 and self.engine.name == "torch"):
            return self.engine
        if self._launch.size > 1:
            return engines.start("torch", self._device, self._launch.local_rank, guest=True)
        return engines.start("torch", self._device, self._gpu, self._guest)

    def open(self, source: ModelSource, network: object = None) -> FaceModel:
        """Raises Collapsed for a model that gives all faces the same embedding. `network` is the user's own."""
        running = source.without_code() if network is None else source
        if running.is_onnx:
            return self._open_onnx(running, source.load)
        engine = self._engine_for_modules if source.is_module else self.engine
        model, convention = source.read(Building(network))
        embedder = engine.embedder(model, engine.precision(self._precision))
        check_distinguishes(embedder, model.network.image_size, source.name, convention, model)
        return FaceModel(embedder, model.network.image_size, convention, self._batch_size, trainable=lambda: model)

    def _open_onnx(self, source: ModelSource, trainable: Callable[[], Model[Network]]) -> FaceModel:
        from facemill.engines.onnx_runtime import OnnxEmbedder, has_cuda

        if self._precision != "fp32":
            raise FacemillError(
                f"{source.path} runs in the precision that it was saved in, so --precision {self._precision} cannot "
                "apply to it. Leave the option out, or give the checkpoint that it came from."
            )
        if self._device == "gpu" and not (has_cuda() and gpus()):
            raise FacemillError("an ONNX model runs on a GPU only with one at hand and onnxruntime-gpu installed")
        gpu = (self._gpu or self._launch.local_rank) if self._device != "cpu" and gpus() else None
        threads = self.engine.threads if self._launch.size > 1 else 0
        embedder = OnnxEmbedder(source.path, source.image_size, source.pixels, threads, gpu)
        check_distinguishes(embedder, embedder.image_size, source.name, embedder.convention)
        threshold = _stored_threshold(embedder.metadata, source)
        return FaceModel(
            embedder,
            embedder.image_size,
            embedder.convention,
            self._batch_size,
            trainable=trainable,
            threshold=threshold,
        )


def load(
    model: str | os.PathLike[str],
    *,
    engine: str = "auto",
    device: str = "auto",
    image_size: tuple[int, int] | None = None,
    batch_size: int = 64,
    input_mean: Numbers | None = None,
    input_std: Numbers | None = None,
    bgr: bool | None = None,
    network: object = None,
) -> FaceModel:
    """Load anything that the commands take as --model.

    A model of your own module runs from its ONNX file, unless `network` is that module or your function for it.
    """
    if isinstance(network, str):
        network = import_object(network, "network", ["."])
    source = find_model(os.fspath(model), image_size, PixelOptions.parse(input_mean, input_std, bgr))
    faces = Runtime(engine, device, batch_size=batch_size, guest=True).open(source, network)
    log.info("%s: input %s", printable(source.name), faces.convention)
    return faces
