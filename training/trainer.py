"""One optimiser step over the backbone and the objectives. Nothing here waits for the device."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from facemill.engines.arrays import Array, Arrays, Update
from facemill.engines.base import Backbone, Staged
from facemill.networks.base import Weights
from facemill.training.averages import MovingAverage
from facemill.training.objective import Objective, Step
from facemill.training.partial_fc import PartialFC
from facemill.training.recipe import Recipe
from facemill.training.sampling import Sampler
from facemill.training.state import State
from facemill.training.updating import BackboneOptimizer

GROWTH_STEPS = 500  # good steps after which the loss scale doubles
LARGEST_LOSS_SCALE = 2.0**24


@dataclass(frozen=True)
class Outcome:
    """Of a step. It is the same on every rank."""

    figures: dict[str, float]  # the objectives'
    gradient_norm: float
    loss_scale: float
    skipped: bool


class LossScale:
    """It halves after a step that is not finite, and doubles after GROWTH_STEPS good ones. Without `first`, it is 1."""

    version = 1

    def __init__(self, arrays: Arrays, first: float | None) -> None:
        self.arrays, self.dynamic = arrays, first is not None
        self.value: Array = arrays.zeros(1) + (first or 1)
        self.good_steps: Array = arrays.zeros(1)

    def adjust(self, skip: Array) -> None:
        if not self.dynamic:
            return
        math = self.arrays.math
        self.good_steps = (self.good_steps + 1) * (1 - skip)
        grow = math.floor(self.good_steps / GROWTH_STEPS)
        self.good_steps = self.good_steps * (1 - grow)
        self.value = math.clip(self.value * (1 + grow - skip / 2), 1, LARGEST_LOSS_SCALE)

    def state(self) -> State:
        both = self.arrays.numpy(self.arrays.concat([self.value, self.good_steps])).tolist()
        return State(both if self.dynamic else None)

    def restore(self, state: State) -> None:
        if self.dynamic and state.data:
            self.value, self.good_steps = (self.arrays.zeros(1) + number for number in state.data)


@dataclass(kw_only=True)
class Trainer:
    backbone: Backbone
    optimizer: BackboneOptimizer
    head: PartialFC
    sampler: Sampler
    recipe: Recipe
    loss_scale: LossScale
    average: MovingAverage | None = None
    other_objectives: list[Objective] = field(default_factory=list)
    error: Exception | None = None  # why this rank could not take the latest step

    @property
    def arrays(self) -> Arrays:
        return self.head.arrays

    @property
    def objectives(self) -> list[Objective]:
        return [self.head, *self.other_objectives]

    @property
    def figures(self) -> list[str]:
        return list(dict.fromkeys(name for objective in self.objectives for name in objective.figures))

    def published_weights(self) -> Weights:
        """This rank's."""
        return (self.average or self.backbone).weights()

    def _differentiate(self, images: Sequence[Staged], step: Step, random: np.random.Generator) -> list[Array]:
        """Leave the step's gradients in the backbone and the objectives. Returns the `figures`."""
        totals: dict[str, Array] = {}
        for objective in self.objectives:
            objective.begin(step)
        for index, part in enumerate(images):
            embeddings = self.backbone.forward(part, int(random.integers(2**31)))
            gradients = []
            for objective in self.objectives:
                gradient, figures = objective.differentiate(embeddings, index)
                gradients.append(gradient)
                totals |= {name: totals[name] + value if name in totals else value for name, value in figures.items()}
            gradient = sum(gradients[1:], gradients[0]) * self.loss_scale.value
            self.backbone.backward(gradient, first=index == 0, last=index == len(images) - 1)
        return [totals[name] for name in self.figures]

    def _update(self, seen: int, norm: Array, skip: Array) -> None:
        recipe, one = self.recipe, self.arrays.zeros(1) + 1
        clipping = self.arrays.math.maximum(norm / recipe.clip_norm, one) if recipe.clip_norm else one
        update = Update(
            rate=recipe.backbone_lr * recipe.rate_factor(seen),
            decay=self.optimizer.optimizer.settings.weight_decay,
            count=self.optimizer.count + 1,
            divisor=self.loss_scale.value * clipping,
            skip=skip,
        )
        self.optimizer.apply(update)
        self.backbone.settle(skip)
        if self.average:
            self.average.follow(skip)
        try:
            for objective in self.objectives:
                objective.update(replace(update, rate=recipe.memory_bank_lr * recipe.rate_factor(seen), divisor=one))
        except Exception as error:  # the head copies the centres' slots. Those that it did not reach just miss a step.
            self.error = error

    @np.errstate(all="ignore")  # a non-finite step is caught and reported as a whole
    def step(
        self, images: Sequence[Staged], labels: np.ndarray, seen: int, upcoming: np.ndarray | None = None
    ) -> Array:
        """Train on the batch that follows `seen` images. Returns the numbers for `outcome`, still on the device.

        `upcoming` has the labels that the next step is expected to have. If this rank fails before any weight has
        moved, as when it runs out of memory, all ranks skip the step, and the cause is left in `error`.
        """
        step = Step(labels, images, strength=self.recipe.margin_factor(seen))
        try:
            rows, random = self.sampler.draw(labels, seen)
            if upcoming is not None:
                self.sampler.expect(upcoming, seen + labels.size)
            figures = self._differentiate(images, replace(step, rows=rows), random)
        except Exception as error:
            self.error = error
            for index, objective in itertools.product(range(len(labels)), self.objectives):
                objective.abstain(step, index)
            self.backbone.abstain()
            figures = [self.arrays.zeros(1) + np.nan] * len(self.figures)

        # Both numbers are the same on every rank, so all ranks skip together without another word between them.
        scale, loss = self.loss_scale.value, figures[self.figures.index("loss")]
        norm = self.arrays.math.sqrt(self.backbone.square_norm()) / scale
        skip = 1 - self.arrays.as_numbers(norm + loss < np.inf)
        self._update(seen, norm, skip)
        self.loss_scale.adjust(skip)
        return self.arrays.concat([*figures, norm, scale, skip])

    def outcome(self, numbers: Sequence[float]) -> Outcome:
        *figures, norm, scale, skip = numbers
        return Outcome(dict(zip(self.figures, figures, strict=True)), norm, scale, bool(skip))
