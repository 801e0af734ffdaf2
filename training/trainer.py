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
        self.loss_scale, self.good_steps = self.one * (loss_scale or 1), self.arrays.zeros(1)
        self.error: Exception | None = None

    def _differentiate(self, images: list[Any], labels: np.ndarray, seen: int, upcoming: np.ndarray | None) -> Array:
        """Leave the step's gradients in the backbone and the head. Returns the head's Figures in one array."""
        rows, random = self.sampler.draw(labels, seen)
        if upcoming is not None:
            self.sampler.expect(upcoming, seen + labels.size)
        self.head.begin(labels, rows)
        measured = self.arrays.zeros(len(Figures._fields))
        for index, part in enumerate(images):
            embeddings = self.backbone.forward(part, int(random.integers(2**31)))
            gradient, figures = self.head.differentiate(embeddings, index, self.recipe.margin_factor(seen))
            self.backbone.backward(gradient * self.loss_scale, first=index == 0, last=index == len(images) - 1)
            measured = measured + self.arrays.concat(list(figures))
        return measured

    def _adjust_loss_scale(self, skip: Array) -> None:
        math = self.arrays.math
        self.good_steps = (self.good_steps + 1) * (1 - skip)
        grow = math.floor(self.good_steps / GROWTH_STEPS)
        self.good_steps = self.good_steps * (1 - grow)
        self.loss_scale = math.clip(self.loss_scale * (1 + grow - skip / 2), 1, LARGEST_LOSS_SCALE)

    @np.errstate(all="ignore")  # a non-finite step is caught and reported as a whole
    def step(self, images: list[Any], labels: np.ndarray, seen: int, upcoming: np.ndarray | None = None) -> Array:
        """Train on the batch that follows `seen` images. Returns an Outcome's numbers, still on the device.

        `upcoming` has the labels that the next step is expected to have. If this rank fails before any weight has
        moved, as when it runs out of memory, all ranks skip the step, and the cause is left in `error`.
        """
        settings, recipe, math = self.settings, self.recipe, self.arrays.math
        try:
            measured = self._differentiate(images, labels, seen, upcoming)
        except Exception as error:
            self.error = error
            self.head.abstain(*labels.shape)
            self.backbone.abstain()
            measured = self.arrays.zeros(len(Figures._fields)) + np.nan

        # Both numbers are the same on every rank, so all ranks skip together without another word between them.
        scale, loss = self.loss_scale, measured[:1]
        norm = math.sqrt(self.backbone.square_norm()) / scale
        skip = 1 - self.arrays.as_numbers(norm + loss < np.inf)
        divisor = scale * math.maximum(norm / recipe.clip_norm, self.one) if recipe.clip_norm else scale
        factor = recipe.rate_factor(seen)
        update = Update(recipe.backbone_lr * factor, settings.momentum, settings.weight_decay, divisor, skip)
        self.backbone.update(update)
        try:
            self.head.update(replace(update, rate=recipe.memory_bank_lr * factor, divisor=self.one))
        except Exception as error:  # it copies the centres' momentum. Those that it did not reach just miss a step.
            self.error = error
        if self.scaling:
            self._adjust_loss_scale(skip)
        return self.arrays.concat([measured, norm, scale, skip])

    def state(self) -> dict[str, Any]:
        scaler = self.arrays.numpy(self.arrays.concat([self.loss_scale, self.good_steps])).tolist()
        return {"loss_scaler": scaler if self.scaling else None, "margin": self.head.margin.state()}

    def restore(self, state: dict[str, Any]) -> None:
        if self.scaling and state["loss_scaler"]:
            self.loss_scale, self.good_steps = (self.one * value for value in state["loss_scaler"])
        self.head.margin.restore(state["margin"])
