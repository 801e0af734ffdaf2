"""An optimiser at work on the backbone: its slots, its parameter groups and its count of steps."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from facemill.engines.arrays import Array, Update
from facemill.engines.base import Backbone
from facemill.engines.buckets import Bucket
from facemill.engines.world import World
from facemill.networks.base import Weights
from facemill.training.optimizers import Optimizer, Slots
from facemill.training.state import State


class BackboneOptimizer:
    version = 1

    def __init__(self, optimizer: Optimizer, backbone: Backbone, world: World, count: Array) -> None:
        """`count` is a zero in the arrays of the head."""
        self.optimizer, self.backbone, self.world, self.count = optimizer, backbone, world, count
        store = backbone.store
        self.slots: list[Slots] = [
            {name: store.zeros(bucket.layout.size) for name in optimizer.slots} for bucket in backbone.buckets
        ]

    def _groups(self, bucket: Bucket, decay: float) -> Iterator[tuple[slice, float]]:
        """Spans of a bucket, each with its weight decay."""
        border = bucket.layout.size if self.optimizer.settings.decay_norms else bucket.decayed
        if border > 0:
            yield slice(0, border), decay
        if border < bucket.layout.size:
            yield slice(border, bucket.layout.size), 0.0

    def _move(self, bucket: Bucket, slots: Slots, update: Update) -> None:
        store = self.backbone.store
        with ExitStack() as stack:
            for name, unused in self.backbone.unused(bucket).items():  # as in PyTorch, these do not even decay
                span = bucket.layout.spans[name]
                stack.enter_context(store.undone_if(unused, [each[span] for each in (bucket.weight, *slots.values())]))
            for span, decay in self._groups(bucket, update.decay):
                parts = {name: slot[span] for name, slot in slots.items()}
                weight, gradient = bucket.weight[span], bucket.gradient[span]
                self.optimizer.apply(store, weight, gradient, parts, replace(update, decay=decay))

    def apply(self, update: Update) -> None:
        self.count = update.count - update.skip
        native = self.backbone.native
        update = replace(update, count=native(update.count), divisor=native(update.divisor), skip=native(update.skip))
        for bucket, slots in zip(self.backbone.buckets, self.slots, strict=True):
            self._move(bucket, slots, update)

    def slot(self, name: str) -> Weights:
        """A copy, by parameter."""
        found: Weights = {}
        for bucket, slots in zip(self.backbone.buckets, self.slots, strict=True):
            found |= bucket.layout.copies(self.backbone.store.numpy(slots[name]))
        return {parameter: found[parameter] for parameter in self.backbone.network.trained}

    def state(self) -> State:
        count = self.backbone.store.numpy(self.backbone.native(self.count)).item()
        return State({"count": count}, {name: self.slot(name) for name in self.optimizer.slots if self.world.rank == 0})

    def restore(self, state: State) -> None:
        """A parameter that was frozen until now starts from zeros."""
        self.count = self.count + state.data["count"]
        for bucket, slots in zip(self.backbone.buckets, self.slots, strict=True):
            zeros = {name: np.broadcast_to(np.float32(0), shape) for name, shape in bucket.layout.shapes.items()}
            for name in slots:
                slots[name] = self.backbone.store.array(bucket.layout.flatten(zeros | state.arrays[name]))
