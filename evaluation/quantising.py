"""Making an export smaller, and measuring what that costs."""

import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from facemill.datasets.images import Size
from facemill.datasets.loader import Stream
from facemill.datasets.pairs import PairSet
from facemill.datasets.sets import Dataset
from facemill.datasets.sources import check_usable
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.evaluation.crops import crop_warnings
from facemill.evaluation.embedding import embed_pairs, unit
from facemill.evaluation.metrics import distances, fold_accuracies
from facemill.terminal import printable, table

log = logging.getLogger(__name__)
MAX_LOSS = 0.005
LEAST_COSINE = 0.9  # to the float32 embedding, on average. An easy set would not show such a loss.
CALIBRATION_IMAGES = 256
TIMED_IMAGES, TIMINGS = 16, 5


@dataclass(frozen=True)
class Measured:
    """A model in ONNX Runtime on this CPU. It embeds each image once, as a service does."""

    size: int  # bytes
    speed: float  # images a second
    accuracies: dict[str, float]
    embeddings: np.ndarray  # at unit length, of all the sets' images

    def row(self, name: str) -> list[str]:
        return [name, f"{self.size / 1e6:.2f}", f"{self.speed:,.0f}", *(f"{a:.5f}" for a in self.accuracies.values())]


def _speed(embedder: OnnxEmbedder, pairs: PairSet) -> float:
    images = np.stack([pairs.decode(place % len(pairs.images), embedder.image_size) for place in range(TIMED_IMAGES)])
    seconds = []
    for _ in range(TIMINGS):
        started = time.perf_counter()
        embedder(images)
        seconds.append(time.perf_counter() - started)
    return TIMED_IMAGES / statistics.median(seconds)


def _measure(proto: onnx.ModelProto, path: Path, sets: list[PairSet]) -> Measured:
    embedder, known, accuracies = OnnxEmbedder(path, proto=proto), dict[bytes, np.ndarray](), {}
    for pairs in sets:
        raw = embed_pairs(pairs, embedder, embedder.image_size, World(), known, mirror=False)[0]
        accuracies[pairs.title] = float(fold_accuracies(distances(raw, pairs.pairs), pairs.same).mean())
    return Measured(proto.ByteSize(), _speed(embedder, sets[0]), accuracies, unit(np.concatenate(list(known.values()))))


@dataclass(frozen=True, kw_only=True)
class Quantising:
    precision: str  # fp16 or int8
    sets: list[PairSet]
    max_loss: float
    dataset: Dataset | None  # to calibrate on
    resize: bool

    def _faces(self, size: Size) -> np.ndarray:
        """The same ones each time, from all over the dataset."""
        assert self.dataset
        check_usable(self.dataset, size, self.resize, "Run facemill pack --align first if these are photos")
        stream, count = Stream(self.dataset, 0, size, self.resize), min(len(self.dataset), CALIBRATION_IMAGES)
        chosen = np.random.default_rng(0).choice(len(self.dataset), count, replace=False).tolist()
        return np.stack([face for face in map(stream.image_if_usable, chosen) if face is not None])

    def _refusal(self, losses: dict[str, float], cosine: float) -> str | None:
        name, loss = max(losses.items(), key=lambda item: item[1])
        if round(loss, 9) > self.max_loss:
            return f"it loses {loss:.5f} of accuracy on {printable(name)}, which is over --max-loss {self.max_loss:g}"
        if cosine < LEAST_COSINE:
            return f"its embeddings have a mean cosine of {cosine:.3f} to those in fp32, and need {LEAST_COSINE}"
        return None

    def apply(
        self, proto: onnx.ModelProto, output: Path, report: Callable[[str], None]
    ) -> tuple[onnx.ModelProto, dict[str, object]]:
        """The smaller model, and what its metadata should say. Raises if it loses too much."""
        from facemill.networks.onnx_quantise import to_fp16, to_int8  # slow to import

        size = OnnxEmbedder(output, proto=proto).image_size
        for warning in (warning for pairs in self.sets for warning in crop_warnings(pairs, size)):
            log.warning("%s", printable(warning))
        smaller = to_fp16(proto) if self.precision == "fp16" else to_int8(proto, self._faces(size))
        before, after = _measure(proto, output, self.sets), _measure(smaller, output, self.sets)
        losses = {name: accuracy - after.accuracies[name] for name, accuracy in before.accuracies.items()}
        cosine = float((before.embeddings * after.embeddings).sum(1).mean())
        titles = ["", "MB", "images a second", *(f"Accuracy on {printable(name)}" for name in losses)]
        change = ["change", f"{after.size / before.size:.2f}x", f"{after.speed / before.speed:.2f}x"]
        change += [f"{0 - loss:+.5f}" for loss in losses.values()]
        report(table([titles, before.row("fp32"), after.row(self.precision), change]))
        report(f"Mean cosine to the embeddings in fp32: {cosine:.4f}")
        if refusal := self._refusal(losses, cosine):
            remedy = "Try --quantise fp16" if self.precision == "int8" else "Export it without --quantise"
            raise FacemillError(f"{output} was not written: in {self.precision} {refusal}. {remedy}.")
        facts = {"precision": self.precision, "accuracy": after.accuracies, "accuracy_in_fp32": before.accuracies}
        return smaller, facts | {"cosine_to_fp32": round(cosine, 5)}
