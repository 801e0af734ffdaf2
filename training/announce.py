"""The lines with which a job's log begins."""

import logging

from facemill.default import Settings
from facemill.engines.base import Engine
from facemill.engines.choice import gpu_obstacle, gpus
from facemill.networks.module_files import TIMM
from facemill.training.run import Run

log = logging.getLogger(__name__)


def engine(settings: Settings, chosen: Engine) -> None:
    precision = chosen.precision(settings.precision)
    log.info("Engine: %s on the %s in %s, %d rank(s)", chosen.name, chosen.device, precision, chosen.world.size)
    if chosen.gpu is None and settings.device == "auto" and (found := gpus()):
        log.warning("The %s is not used: %s", found[0].name, gpu_obstacle(chosen.name, found))


def _optimizer(settings: Settings) -> str:
    group = "all weights" if settings.decay_norms else "all but norms and biases"
    average = f"; the moving average at {settings.ema:g} is verified and published" if settings.ema else ""
    return f"{settings.optimizer}, weight decay {settings.weight_decay:g} on {group}{average}"


def run(opened: Run) -> None:
    settings, network = opened.settings, opened.network
    name = settings.network or str(settings.pretrained)
    if name.startswith(TIMM) and not (opened.resumed or settings.pretrained):
        name += " from timm's weights" if "." in name else " from random weights (a tag after its name asks for timm's)"
    described = f"{name}, {network.parameter_count:,} parameters, {network.embedding_size}-d"
    log.info("Network: %s; loss %s, sample ratio %g", described, settings.loss, settings.sample_ratio)
    log.info("Optimiser: %s", _optimizer(settings))
    log.info("Recipe: %s", opened.recipe.describe(len(opened.dataset), opened.step, opened.seen))
    if opened.resumed and opened.finished:
        log.info("%s finished at step %d. Raise --epochs or --max-update to go on.", opened.folder, opened.step)
    elif opened.resumed:
        log.info("Resuming %s from step %d", opened.folder, opened.step)
