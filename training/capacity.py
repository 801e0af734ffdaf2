"""An estimate of the memory that a run needs, made before anything large is allocated."""

import logging
import math
from dataclasses import dataclass, replace

from facemill.default import Settings
from facemill.engines.base import Engine
from facemill.engines.launch import host_memory
from facemill.errors import FacemillError
from facemill.networks.base import Network

log = logging.getLogger(__name__)
GB = 1e9
RUNTIME = 0.5 * GB  # the engine itself


@dataclass(frozen=True)
class Job:
    """The needs of one rank, in bytes."""

    network: Network
    classes: int
    ranks: int
    batch: int
    passes: int
    ratio: float
    half: bool
    centres_on_host: bool = False
    slots: int = 1  # of the optimiser
    sub_centres: int = 1
    averaged: bool = False

    @property
    def centres(self) -> float:
        rows = math.ceil(self.classes / self.ranks) * self.sub_centres
        return (1 + self.slots) * 4 * rows * self.network.embedding_size

    @property
    def head(self) -> float:
        """The sampled classes' logits, which their gradient replaces, and the copies of their centres."""
        width, images = self.network.embedding_size * self.sub_centres, self.batch * self.ranks
        logits = images if self.sub_centres == 1 else 2 * images  # with the sub-centre that gave each
        work = max(logits, width) if self.passes == 1 else logits + width
        copies = width if self.ratio < 1 or self.centres_on_host else 0
        return 4 * math.ceil(self.classes / self.ranks) * self.ratio * (work + copies)

    @property
    def backbone(self) -> float:
        """The weights, and what the backward pass needs of the activations."""
        shapes = self.network.weight_shapes
        weights, trained = sum(map(math.prod, shapes.values())), sum(math.prod(shapes[n]) for n in self.network.trained)
        # Of all: the weights and a copy to save. Of the trained ones: the gradient, the slots and the moving average.
        numbers = 2 * weights + (1 + self.slots + int(self.averaged)) * trained
        return 4 * numbers + (2 if self.half else 4) * self.network.cost.activations * self.batch

    @property
    def device(self) -> float:
        return RUNTIME + self.backbone + self.head + (0 if self.centres_on_host else self.centres)

    def fits(self, device: float, host: float) -> bool:
        return self.device <= device and (not self.centres_on_host or self.centres + RUNTIME <= host)


def _remedies(job: Job, device: float, host: float) -> list[str]:
    ratios = (ratio for ratio in (0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01) if ratio < job.ratio)
    ranks = [job.ranks << doublings for doublings in range(1, 11)]
    sampled = replace(job, ratio=min(job.ratio, 0.1))
    options = (
        (f"--sample-ratio {r}" for r in ratios if replace(job, ratio=r).fits(device, host)),
        (
            f"--batch-size {job.batch // n} --accumulate {job.passes * n}"
            for n in (2, 4, 8, 16, 32, 64)
            if job.batch >= 2 * n and replace(job, batch=job.batch // n, passes=job.passes * n).fits(device, host)
        ),
        (
            f"{n} ranks that each have this much memory, at --sample-ratio {each.ratio:g}"
            for each in (job, sampled)
            for n in ranks
            if replace(each, ranks=n).fits(device, host)
        ),
    )
    return [found for found in (next(option, None) for option in options) if found]


def place(settings: Settings, engine: Engine, network: Network, classes: int, slots: int) -> bool:
    """Whether the centres go in host memory. Raises, with what would fit, if the run cannot."""
    job = Job(
        network,
        classes,
        ranks=engine.world.size,
        batch=settings.batch_size,
        passes=settings.accumulate,
        ratio=settings.sample_ratio,
        half=engine.precision(settings.precision) != "fp32",
        centres_on_host=settings.centres == "host" and engine.gpu is not None,
        slots=slots,
        sub_centres=settings.sub_centres,
        averaged=settings.ema > 0,
    )
    device, host = engine.memory(), host_memory(engine.launch)
    if settings.centres == "auto" and engine.gpu is not None and not job.fits(0.85 * device, host):
        moved = replace(job, centres_on_host=True)
        job = moved if job.centres > 0.15 * device and moved.fits(device, host) else job
    where = " in host memory" if job.centres_on_host else ""
    estimate = (
        f"about {job.device / GB:.1f} GB of the {device / GB:.1f} GB that each rank has (backbone "
        f"{job.backbone / GB:.1f}, head {job.head / GB:.1f}, centres {job.centres / GB:.1f}{where})"
    )
    if not job.fits(device, host):
        remedies = "; or ".join(_remedies(job, device, host)) or "a smaller network or embedding"
        raise FacemillError(f"this run does not fit: it needs {estimate}. What would fit: {remedies}.")
    log.info("Memory: %s", estimate)
    return job.centres_on_host or settings.centres == "host"
