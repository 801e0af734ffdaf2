"""The schedule of a run, counted in images so that it means the same at any global batch."""

import math
from dataclasses import dataclass
from typing import TypeVar

from facemill.default import VIT_EPOCHS, VIT_WARMUP, Settings
from facemill.settings import is_vit, preset_of

RATE = 0.1
FINE_TUNING_SLOWDOWN, HELD_SLOWDOWN = 10, 5
EPOCHS = 20
FINE_TUNING_EPOCHS = 4
CLIP_NORM = 5.0
SCALE = 64.0
FEW_CLASSES = 5_000
FEW_STEPS = 10_000
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Recipe:
    batch: int  # images in a step, over all ranks and passes
    total: int  # this and the next three count images
    warmup: int
    ramp: int
    drops: list[int]
    schedule: str
    backbone_lr: float
    memory_bank_lr: float
    clip_norm: float
    scale: float
    verify_every: int  # steps
    typed: dict[str, int]  # the images that each step number among the flags stands for

    def steps(self, images: int, step: int = 0, seen: int = 0) -> int:
        """The step at which `images` are reached, going on from a place in the run."""
        return step + math.ceil((images - seen) / self.batch)

    def rate_factor(self, seen: int) -> float:
        """The share of the peak rate for the step that starts after `seen` images."""
        rising = min(1.0, (seen + self.batch) / self.warmup) if self.warmup else 1.0
        if self.schedule == "step":
            return rising * 0.1 ** sum(seen >= drop for drop in self.drops)
        done = min(1.0, max(0, seen - self.warmup) / max(1, self.total - self.warmup))
        return rising * (1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)

    def margin_factor(self, seen: int) -> float:
        return min(1.0, seen / self.ramp) if self.ramp else 1.0

    def describe(self, images: int, step: int, seen: int) -> str:
        def at(mark: int) -> str:
            return f"{self.steps(mark, step, seen):,}"

        drops = [at(drop) for drop in self.drops if drop > seen]
        falls = f"tenfold drops after steps {'; '.join(drops)}" if drops else "no drop ahead"
        parts = [
            f"global batch {self.batch}",
            f"{at(self.total)} steps ({self.total / images:.3g} epochs)",
            f"rate {self.backbone_lr:.4g} (centres {self.memory_bank_lr:.4g})",
            f"warm-up until step {at(self.warmup)}"
            if self.warmup > seen
            else "no warm-up ahead"
            if seen
            else "no warm-up",
            falls if self.schedule == "step" else f"{self.schedule} decay",
            f"gradient clipped at {self.clip_norm:g}" if self.clip_norm else "no clipping",
            f"scale {self.scale:g}",
            f"margin ramped until step {at(self.ramp)}" if self.ramp > seen else "full margin",
        ]
        return ", ".join(parts)


def batch_factor(batch: int, usual: int) -> float:
    """What a rate is multiplied by at another batch: the ratio up to 2x, and by its square root beyond."""
    ratio = batch / usual
    return ratio if ratio <= 2 else 2 * math.sqrt(ratio / 2)


def _either(given: Number | None, otherwise: Number) -> Number:
    return otherwise if given is None else given


def plan(
    settings: Settings,
    images: int,
    classes: int,
    ranks: int,
    step: int = 0,
    seen: int = 0,
    before: Recipe | None = None,
    usual_rate: float = RATE,
) -> Recipe:
    """The recipe from a place in the run. What the recipe `before` a resume had settled keeps its place.

    `usual_rate` is the optimiser's. Only SGD's grows with the batch.
    """
    batch = settings.batch_size * settings.accumulate * ranks
    typed: dict[str, int] = {}

    def mark(name: str, steps: int | None) -> int | None:
        if steps is None:
            return None
        here = seen + (steps - step) * batch if steps >= step else seen * steps // step
        key = f"{name}={steps}"
        return typed.setdefault(key, before.typed.get(key, here) if before else here)

    fine_tuning = settings.pretrained is not None and settings.start_step is None
    preset = None if fine_tuning else preset_of(settings.dataset, settings.network)
    vit, sgd = is_vit(settings.network) and not fine_tuning, settings.optimizer == "sgd"
    epochs = FINE_TUNING_EPOCHS if fine_tuning else preset.epochs if preset else VIT_EPOCHS if vit else EPOCHS
    total = preset.steps * preset.batch if preset and preset.steps else epochs * images
    total = math.ceil(settings.epochs * images) if settings.epochs else mark("max_update", settings.max_update) or total
    steps = math.ceil(total / batch)

    if preset:
        factor, scale, ramp = batch_factor(batch, preset.batch), SCALE, 0
        warmup = 0 if sgd and batch == preset.batch else min(total // 20, 2000 * preset.batch)
        stretched = total / preset.steps if settings.epochs and preset.steps else preset.batch
        drops = [round(drop * stretched) for drop in preset.drops]
    else:
        factor = batch_factor(batch, min(max(batch, 64), 1024))
        warmup, drops = min(total // 15, 2000 * batch), []
        # At s = 64 and the full margin, a small run spends its steps with the loss stuck. The scale that a
        # softmax needs grows with the logarithm of the classes.
        small = (classes < FEW_CLASSES or steps < FEW_STEPS) and settings.start_step is None
        scale = min(SCALE, max(16.0, float(round(3 * math.log2(classes))))) if small else SCALE
        ramp = min(total, 5000 * batch) if small and not fine_tuning else 0
    rate = usual_rate
    if fine_tuning:
        rate /= HELD_SLOWDOWN if settings.hold and sgd else FINE_TUNING_SLOWDOWN
    rate *= factor if sgd else 1
    if vit:
        warmup = int(total * VIT_WARMUP)
    if before:
        scale, warmup, ramp = before.scale, before.warmup, before.ramp

    schedule = settings.schedule or ("step" if drops or settings.lr_steps is not None else "linear")
    if settings.lr_steps is not None:
        drops = [mark("lr_steps", each) or 0 for each in settings.lr_steps]
    elif schedule == "step" and not drops:
        drops = [total * 5 // 8, total * 7 // 8]
    backbone_lr = _either(settings.backbone_lr, rate)
    return Recipe(
        batch=batch,
        total=total,
        warmup=_either(mark("warmup", settings.warmup), warmup),
        ramp=_either(mark("margin_ramp", settings.margin_ramp), ramp),
        drops=drops,
        schedule=schedule,
        backbone_lr=backbone_lr,
        memory_bank_lr=_either(settings.memory_bank_lr, backbone_lr),
        clip_norm=_either(settings.clip_norm, 0.0 if preset and preset.steps else CLIP_NORM),
        scale=_either(settings.scale, scale),
        verify_every=settings.verify_every or min(2000, max(250, steps // 4)),
        typed=typed,
    )
