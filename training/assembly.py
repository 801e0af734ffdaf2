"""Putting a Trainer together: backbone, optimiser, head and averages, each restored if the run is resumed."""

import logging
from fnmatch import fnmatchcase

from facemill.default import Settings
from facemill.engines.arrays import Arrays, NumpyArrays
from facemill.engines.base import Backbone, Engine, Execution
from facemill.engines.world import World
from facemill.errors import FacemillError, some
from facemill.networks.base import Model, Network
from facemill.settings import is_own
from facemill.training import capacity
from facemill.training.averages import BackboneState, MovingAverage
from facemill.training.centres import Centres
from facemill.training.extensions import Extensions, check_rule
from facemill.training.margins import AdaFace, CurricularFace, Filtered, LogitRule, Margin
from facemill.training.own_margin import OwnMargin
from facemill.training.partial_fc import PartialFC
from facemill.training.recipe import Recipe
from facemill.training.sampling import Sampler
from facemill.training.state import Parts
from facemill.training.trainer import LossScale, Trainer
from facemill.training.updating import BackboneOptimizer

log = logging.getLogger(__name__)
FP16_LOSS_SCALE = 4096.0


def freeze(network: Network, settings: Settings) -> Network:
    """The network as this job trains it."""
    names = set(network.statistics if settings.freeze_bn else ())
    for pattern in settings.freeze:
        if not (matched := [name for name in network.weight_shapes if fnmatchcase(name, pattern)]):
            starts = dict.fromkeys(name.replace(".", "_").partition("_")[0] for name in network.weight_shapes)
            raise FacemillError(
                f"--freeze {pattern} matches no weight. They have names such as {some(network.weight_shapes, 3)}, "
                f"which start with {some(starts, 12)}; * stands for any text."
            )
        names.update(matched)
    frozen = network.freezing(frozenset(names))
    if not frozen.trained:
        raise FacemillError("no parameter of the network is left to train")
    if settings.freeze:
        log.info("Frozen: %d of %d parameter arrays", len(network.trained) - len(frozen.trained), len(network.trained))
    return frozen


def _margin(settings: Settings, extensions: Extensions, arrays: Arrays) -> LogitRule:
    if extensions.margin is not None:
        return OwnMargin(arrays, extensions.margin)
    if settings.loss == "adaface":
        return AdaFace(arrays, settings.m1, settings.adaface_m, settings.adaface_h)
    kind = CurricularFace if settings.loss == "curricularface" else Margin
    return kind(arrays, settings.m1, settings.m2, settings.m3)


def build_head(settings: Settings, extensions: Extensions, scale: float, centres: Centres, world: World) -> PartialFC:
    rule = _margin(settings, extensions, centres.arrays)
    if settings.interclass_filter:
        rule = Filtered(rule, settings.interclass_filter)
    return PartialFC(centres, rule, scale, extensions.optimizer, world)


def _execution(settings: Settings, engine: Engine, network: Network, recipe: Recipe, classes: int) -> Execution:
    in_head = classes * settings.sample_ratio * settings.sub_centres * network.embedding_size
    # That of the whole run, so that a resume decides alike.
    work = 3 * (network.cost.multiplications + in_head) * recipe.total / engine.world.size
    compiled = settings.compile == "on" or (settings.compile == "auto" and engine.worth_compiling(network, work))
    if compiled and engine.name == "torch":
        log.info("Compiling the network and the head")
    return Execution(settings.batch_size, engine.precision(settings.precision), compiled, settings.cuda_graphs)


def assemble_trainer(
    settings: Settings, backbone: Backbone, head: PartialFC, recipe: Recipe, parts: Parts, precision: str
) -> Trainer:
    world, arrays = head.world, head.arrays
    parts.add("backbone", BackboneState(backbone, world, is_published=not settings.ema))
    parts.add("margin", head.rule)
    first_scale = settings.loss_scale or (FP16_LOSS_SCALE if precision == "fp16" else None)
    return Trainer(
        backbone=backbone,
        optimizer=parts.add("optimizer", BackboneOptimizer(head.optimizer, backbone, world, arrays.zeros(1))),
        head=head,
        sampler=Sampler(head.centres.owned, settings.sample_ratio, settings.seed, world.rank),
        recipe=recipe,
        loss_scale=parts.add("loss_scale", LossScale(arrays, first_scale)),
        average=parts.add("ema", MovingAverage(backbone, world, settings.ema)) if settings.ema else None,
    )


def build_trainer(
    settings: Settings,
    extensions: Extensions,
    engine: Engine,
    *,
    model: Model[Network],
    recipe: Recipe,
    classes: int,
    parts: Parts,
) -> Trainer:
    """Its centres are still zero."""
    network, slots = freeze(model.network, settings), extensions.optimizer.slots
    on_host = capacity.place(settings, engine, network, classes, len(slots))
    execution = _execution(settings, engine, network, recipe, classes)
    arrays = engine.head_arrays(execution.precision, execution.compiled)
    centres = Centres(
        engine.world.share(classes),
        network.embedding_size,
        arrays,
        home=NumpyArrays() if on_host else None,
        slots=slots,
        per_class=settings.sub_centres,
    )
    head = build_head(settings, extensions, recipe.scale, centres, engine.world)
    backbone = engine.backbone(Model(network, model.weights), execution)
    if is_own(settings.optimizer):
        check_rule(extensions.optimizer, backbone.store)
        check_rule(extensions.optimizer, arrays)
    return assemble_trainer(settings, backbone, head, recipe, parts, execution.precision)
