"""ONNX face models, ours or anyone's, in ONNX Runtime."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from facemill.datasets.images import Size
from facemill.errors import FacemillError
from facemill.networks.checkpoint import LARGEST_SIDE
from facemill.networks.onnx_files import load_onnx, mend
from facemill.networks.onnx_input import OnnxInput, read_convention
from facemill.networks.pixels import Convention, PixelOptions

INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
CPU_BATCH = 4  # so few stay in cache
LARGEST_FIXED_BATCH = 1024


def has_cuda() -> bool:
    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def _session(
    proto: onnx.ModelProto, path: Path, from_file: bool, threads: int, gpu: int | None
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    providers: list[object] = ["CPUExecutionProvider"]
    if gpu is not None:
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": gpu, "use_tf32": 0}))
    try:
        source = str(path) if not mend(proto) and from_file else proto.SerializeToString()
        return onnxruntime.InferenceSession(source, options, providers)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise FacemillError(f"{path} is truncated or is not a model that ONNX Runtime can load: {error}") from None


class OnnxEmbedder:
    """An Embedder. It runs on `gpu` only if this ONNX Runtime is a CUDA build.

    With a `proto`, that is the model, and `path` only names it in messages.
    """

    def __init__(
        self,
        path: Path,
        image_size: tuple[int, ...] | None = None,
        pixels: PixelOptions | None = None,
        threads: int = 0,
        gpu: int | None = None,
        proto: onnx.ModelProto | None = None,
    ) -> None:
        self._path = path
        self.on_gpu = gpu is not None and has_cuda()
        loaded = load_onnx(path) if proto is None else proto
        self._session = _session(loaded, path, proto is None, threads, gpu if self.on_gpu else None)
        try:
            inputs = [(each.name, each.type, each.shape) for each in self._session.get_inputs()]
        except UnicodeDecodeError:
            raise FacemillError(f"{path} is damaged: a name in it is not text") from None
        if len(inputs) != 1 or len(inputs[0][2]) != 4 or inputs[0][1] not in INPUT_TYPES:
            raise FacemillError(f"{path} is no face model: it must take one batch of images, not {inputs}")
        if (outputs := len(self._session.get_outputs())) > 2:
            raise FacemillError(f"{path} has {outputs} outputs. Is it a detector? Give a face model.")
        self._source, kind, shape = inputs[0]
        self._dtype = INPUT_TYPES[kind]

        self._batch, *axes = (size if isinstance(size, int) and size > 0 else None for size in shape)
        self._channels_last = axes[2] in (1, 3) and axes[0] not in (1, 3)
        channels, height, width = (axes[2], *axes[:2]) if self._channels_last else axes
        given_height, given_width = image_size or (112, 112)
        self.image_size: Size = (height or given_height, width or given_width)
        too_large = max(self.image_size) > LARGEST_SIDE or (self._batch or 0) > LARGEST_FIXED_BATCH
        if channels not in (1, 3, None) or too_large:
            raise FacemillError(f"{path} is no face model: it must take one batch of face crops, not {shape}")
        self.convention = self._convention(loaded, pixels or PixelOptions(), grey=channels == 1)
        self.metadata = {entry.key: entry.value for entry in loaded.metadata_props}
        self.input = OnnxInput(self._source, self._batch, self.image_size, self._channels_last)

    def _convention(self, proto: onnx.ModelProto, given: PixelOptions, grey: bool) -> Convention:
        found = replace(read_convention(proto, self._path, self._source, given), grey=grey)
        if self._dtype is not np.uint8:
            return given.over(found, self._path)
        convention = given.over(Convention("as the file takes bytes", bgr=found.bgr, grey=grey), self._path)
        if not convention.is_raw:
            raise FacemillError(f"{self._path} takes bytes, so --input-mean and --input-std cannot apply to it")
        return convention

    def __call__(self, images: np.ndarray) -> np.ndarray:
        step = self._batch or (len(images) if self.on_gpu else CPU_BATCH)
        outputs = [self._run(images[start : start + step]) for start in range(0, len(images), step)]
        return np.concatenate(outputs)[: len(images)]

    def _run(self, images: np.ndarray) -> np.ndarray:
        if self._batch:
            images = np.resize(images, (self._batch, *images.shape[1:]))
        batch = self.convention.feed(images)
        batch = np.ascontiguousarray(batch if self._channels_last else batch.transpose(0, 3, 1, 2), self._dtype)
        try:
            return self._session.run(None, {self._source: batch})[0].reshape(len(batch), -1).astype(np.float32)
        except Exception as error:
            height, width = self.image_size
            raise FacemillError(f"{self._path} fails on images of {width}x{height}: {error}") from None
