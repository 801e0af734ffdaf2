"""The frozen models that guide a run: the one that a fine-tune is held to, and the teacher."""

import logging
import zlib

from facemill import engines
from facemill.datasets.images import Size
from facemill.default import Settings
from facemill.engines.base import Embedder, Engine
from facemill.errors import FacemillError, Untrainable
from facemill.evaluation.collapse import check_distinguishes
from facemill.evaluation.models import ModelSource, find_model
from facemill.networks.base import Model, Weights
from facemill.networks.pixels import Convention, PixelOptions
from facemill.settings import is_module
from facemill.training.averages import WEIGHTS
from facemill.training.distillation import Distillation, Hold, Teaching
from facemill.training.identity import weights_checksum
from facemill.training.start import Start
from facemill.training.state import Parts, State
from facemill.training.teacher import Teacher

log = logging.getLogger(__name__)
STARTING_MODEL = "starting_model"


class StartingModel:
    """A part of every checkpoint, so that a resume does not need the pretrained model's file."""

    version = 1

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def state(self) -> State:
        return State(arrays={WEIGHTS: self.weights})

    def restore(self, state: State) -> None:
        self.weights = {name: state.arrays[WEIGHTS][name] for name in self.weights}


def starting_teacher(settings: Settings, start: Start, engine: Engine, parts: Parts) -> Teacher | None:
    """The model that the run began with, if it is held to that."""
    is_stored = start.saved is not None and STARTING_MODEL in start.saved.parts
    if not (settings.hold or is_stored):
        return None
    if start.saved and not is_stored:
        raise FacemillError(
            f"{settings.models_root} began without --hold, so it has not kept its starting model. Go on with "
            "--hold 0, or use another --models-root."
        )
    copies = {name: values.copy() for name, values in start.model.weights.items()}
    weights = parts.add(STARTING_MODEL, StartingModel(copies)).weights
    if not settings.hold:
        return None
    model = Model(start.model.network, weights)
    embedder = engine.embedder(model, engine.precision(settings.precision))
    return Teacher(embedder, model.network.image_size, f"{weights_checksum(model):08x}")


def _find_teacher(settings: Settings) -> ModelSource:
    """The flags that describe a model are the teacher's only if they are not the student's."""
    if settings.pretrained:
        return find_model(str(settings.teacher))
    pixels = PixelOptions.parse(settings.input_mean, settings.input_std, settings.bgr)
    return find_model(str(settings.teacher), None if is_module(settings.network) else settings.image_size, pixels)


def _run_teacher(source: ModelSource, engine: Engine, precision: str) -> tuple[Embedder, Size, Convention]:
    """On the run's engine and device wherever that can be."""
    try:
        model, convention = source.read()
    except Untrainable:
        from facemill.engines.onnx_runtime import OnnxEmbedder

        runtime = OnnxEmbedder(source.path, source.image_size, source.pixels, engine.threads, engine.gpu)
        if engine.gpu is not None and not runtime.on_gpu:
            log.warning("The teacher runs in ONNX Runtime on the CPU. With onnxruntime-gpu it would use the GPU.")
        return runtime, runtime.image_size, runtime.convention
    if source.is_module and engine.name != "torch":
        engine = engines.start("torch", "cpu" if engine.gpu is None else "gpu", engine.gpu, guest=True)
    return engine.embedder(model, precision), model.network.image_size, convention


def open_teacher(settings: Settings, engine: Engine) -> Teacher | None:
    """Each rank reads the file for itself."""
    if not settings.teacher:
        return None
    source = _find_teacher(settings).without_code()
    embedder, size, convention = _run_teacher(source, engine, engine.precision(settings.precision))
    check_distinguishes(embedder, size, source.name, convention)
    checksum = zlib.crc32(f"{source.checksum()} {size} {convention.described}".encode())
    teacher = Teacher(embedder, size, f"{checksum:08x}")
    log.info("Teacher: %s, %dx%d, %d-d; input %s", source.name, *size[::-1], teacher.embedding_size, convention)
    return teacher


def objectives(
    settings: Settings, engine: Engine, parts: Parts, held: Teacher | None, teacher: Teacher | None, embedding_size: int
) -> list[Distillation]:
    found: list[Distillation] = []
    if held:
        found.append(Hold(held, settings.hold, engine.arrays, engine.world))
    if teacher:
        teaching = Teaching(teacher, settings.teacher_weight, engine.arrays, engine.world, embedding_size)
        found.append(parts.add("teacher", teaching))
    return found
