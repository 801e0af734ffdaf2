"""Objectives that pull the embeddings toward a frozen model's. docs/fine-tuning.md has their equations.

Here u is an embedding of the network at unit length, and g the frozen model's of the same pixels.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from facemill.engines.arrays import Array, Arrays, Update
from facemill.engines.world import World
from facemill.training.objective import Exchanges, Plan, Step
from facemill.training.state import State
from facemill.training.teacher import Teacher
from facemill.training.tiles import TINY

SOFTENING = 0.05  # under this distance, which rounding alone may give, the pull of the hold fades
RECENT_IMAGES = 640  # after so many more, an image's weight in the moments has fallen to 1/e


class Distillation(ABC):
    name: str

    def __init__(self, teacher: Teacher, weight: float, arrays: Arrays, world: World) -> None:
        self.teacher, self.weight, self.arrays, self.world = teacher, weight, arrays, world
        self.figures = ("loss", f"{self.name}_loss")
        self._exchange = Exchanges(arrays)

    @abstractmethod
    def _compare(self, u: Array, g: Array) -> tuple[Array, Array]:
        """The loss of each of this rank's images, and its gradient by u."""

    def _exchanges_to_compare(self, images: int) -> Plan:
        return []

    def begin(self, step: Step) -> None:
        self._images = step.labels.size
        self._targets = [self.arrays.array(self.teacher(np.asarray(part))) for part in step.images]

    def differentiate(self, embeddings: Array, index: int) -> tuple[Array, dict[str, Array]]:
        ops = self.arrays
        norms = ops.math.sqrt(ops.row_dot(embeddings, embeddings) + TINY).reshape(-1, 1)
        u = embeddings / norms
        losses, of_u = self._compare(u, self._targets[index])
        gradient = (of_u - u * ops.row_dot(of_u, u).reshape(-1, 1)) * (self.weight / self._images) / norms
        share = self._exchange(self.world.all_gather, losses.sum().reshape(1, 1)).sum(0) / self._images
        return gradient, dict(zip(self.figures, (self.weight * share, share), strict=True))

    def abstain(self, step: Step, index: int) -> None:
        to_compare = self._exchanges_to_compare(step.labels.shape[1] // self.world.size)
        self._exchange.make_up([*to_compare, (self.world.all_gather, (1, 1))], index)

    def update(self, update: Update) -> None:
        self._exchange.end_step()


class Hold(Distillation):
    """An image's loss is the distance |u - g|. Under its square, the images that were fine would drift more."""

    name = "hold"

    def _compare(self, u: Array, g: Array) -> tuple[Array, Array]:
        distances = self.arrays.math.sqrt(self.arrays.row_dot(u - g, u - g) + SOFTENING**2)
        return distances - SOFTENING, (u - g) / distances.reshape(-1, 1)


class Teaching(Distillation):
    """The two models should agree on whom an image resembles. Their embeddings may have different sizes.

    An image's loss is 1 - r, where r correlates its cosines to the recent images, the network's with the teacher's.
    With the recent images' moments UU = mean(u u'), UG = mean(u g') and GG = mean(g g'),

        r = u' UG g / sqrt(u' UU u * g' GG g)
    """

    name, version = "teacher", 1

    def __init__(self, teacher: Teacher, weight: float, arrays: Arrays, world: World, embedding_size: int) -> None:
        super().__init__(teacher, weight, arrays, world)
        self._size, self._joint_size = embedding_size, embedding_size + teacher.embedding_size
        # Of [u g], so UU, UG and GG are its blocks. The second is as of the latest step that counted.
        self._moments = self._settled = arrays.zeros(self._joint_size, self._joint_size)

    def _exchanges_to_compare(self, images: int) -> Plan:
        return [(self.world.all_gather, (images, self._joint_size))]

    def _compare(self, u: Array, g: Array) -> tuple[Array, Array]:
        ops, size = self.arrays, self._size
        joint = self._exchange(self.world.all_gather, ops.concat([u, g], axis=1))
        decay = math.exp(-len(joint) / RECENT_IMAGES)
        latest = ops.matmul(joint, joint, transpose_a=True) / len(joint)
        self._moments = moments = decay * self._moments + (1 - decay) * latest

        uu_u, ug_g = ops.matmul(u, moments[:size, :size]), ops.matmul(g, moments[size:, :size])
        of_student, of_teacher = ops.row_dot(uu_u, u), ops.row_dot(ops.matmul(g, moments[size:, size:]), g)
        divisor = ops.math.sqrt(of_student * of_teacher + TINY)
        r = ops.row_dot(u, ug_g) / divisor
        return 1 - r, uu_u * (r * of_teacher / (divisor * divisor)).reshape(-1, 1) - ug_g / divisor.reshape(-1, 1)

    def update(self, update: Update) -> None:
        super().update(update)
        skipped = self.arrays.zeros(*self._moments.shape) + update.skip > 0
        self._moments = self._settled = self.arrays.math.where(skipped, self._settled, self._moments)

    def state(self) -> State:
        return State({"checksum": self.teacher.checksum}, {"recent": {"moments": self.arrays.numpy(self._settled)}})

    def restore(self, state: State) -> None:
        if state.data["checksum"] == self.teacher.checksum:
            self._moments = self._settled = self.arrays.array(state.arrays["recent"]["moments"])
