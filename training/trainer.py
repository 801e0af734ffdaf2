"""One optimiser step over the backbone and the head. Nothing here waits for the device."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from facemill.default import Settings
from facemill.engines.arrays import Array, Update
from facemill.engines.base import Backbone
from facemill.training.partial_fc import Figures, PartialFC
from facemill.training.recipe import Recipe
from facemill.training.sampling import Sampler

GROWTH_STEPS = 500  # good steps after which the loss scale doubles
LARGEST_LOSS_SCALE = 2.0**24


class Outcome(NamedTuple):
    loss: float
    loss_without_margin: float
    accuracy: float
    spread: float
    gradient_norm: float
    loss_scale: float
    skipped: float


class Trainer:
    def __init__(
        self, backbone: Backbone, head: PartialFC, recipe: Recipe, settings: Settings, loss_scale: float | None
    ) -> None:
        self.backbone, self.head, self.recipe, self.settings = backbone, head, recipe, settings
        self.arrays, self.scaling = head.arrays, loss_scale is not None
        self.sampler = Sampler(head.centres.owned, settings.sample_ratio or 1, settings.seed, head.world.rank)
        self.one = self.arrays.zeros(1) + 1
        self.loss_scale, self.good_steps = self.one * (loss_scale or 1), self.one * 0

    @np.errstate(all="ignore")  # a non-finite step is caught and reported as a whole
    def step(self, images: list[Any], labels: np.ndarray, seen: int, upcoming: np.ndarray | None = None) -> Array:
        """Train on the batch that follows `seen` images. Returns an Outcome's numbers, still on the device."""
        settings, recipe, math = self.settings, self.recipe, self.arrays.math
        rows, random = self.sampler.draw(labels, seen)
        if upcoming is not None:
            self.sampler.expect(upcoming, seen + labels.size)
        self.head.begin(labels, rows)
        measured = self.arrays.zeros(len(Figures._fields))
        for index, part in enumerate(images):
            embeddings = self.backbone.forward(part, int(random.integers(2**31)))
            gradient, figures = self.head.differentiate(embeddings, index, recipe.margin_factor(seen))
            self.backbone.backward(gradient * self.loss_scale, first=index == 0, last=index == len(images) - 1)
            measured = measured + self.arrays.concat(list(figures))

        # Both numbers are the same on every rank, so all ranks skip together without another word between them.
        scale = self.loss_scale
        norm = math.sqrt(self.backbone.square_norm()) / scale
        skip = math.where(norm + measured[:1] < np.inf, self.one * 0, self.one)
        divisor = scale * math.maximum(norm / recipe.clip_norm, self.one) if recipe.clip_norm else scale
        factor = recipe.rate_factor(seen)
        update = Update(recipe.backbone_lr * factor, settings.momentum, settings.weight_decay, divisor, skip)
        self.backbone.update(update)
        self.head.update(replace(update, rate=recipe.memory_bank_lr * factor, divisor=self.one))
        if self.scaling:
            self.good_steps = (self.good_steps + 1) * (1 - skip)
            grow = math.floor(self.good_steps / GROWTH_STEPS)
            self.good_steps = self.good_steps * (1 - grow)
            self.loss_scale = math.clip(scale * (1 + grow - skip / 2), 1, LARGEST_LOSS_SCALE)
        return self.arrays.concat([measured, norm, scale, skip])

    def state(self) -> dict[str, Any]:
        scaler = self.arrays.numpy(self.arrays.concat([self.loss_scale, self.good_steps])).tolist()
        return {"loss_scaler": scaler if self.scaling else None, "margin": self.head.margin.state()}

    def restore(self, state: dict[str, Any]) -> None:
        if self.scaling and state["loss_scaler"]:
            self.loss_scale, self.good_steps = (self.one * value for value in state["loss_scaler"])
        self.head.margin.restore(state["margin"])
