"""An optimiser at work on the backbone: its slots, its parameter groups and its count of steps."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from facemill.engines.arrays import Array, Update
from facemill.engines.base import Backbone
from facemill.engines.buckets import Bucket
from facemill.engines.world import World
from facemill.networks.base import Weights
from facemill.training.optimizers import Optimizer, Slots
from facemill.training.state import State


class Group(NamedTuple):
    span: slice
    decays: bool
    since: float


class BackboneOptimizer:
    version = 1

    def __init__(self, optimizer: Optimizer, backbone: Backbone, world: World, count: Array) -> None:
        """`count` is a zero in the arrays of the head."""
        self.optimizer, self.backbone, self.world, self.count = optimizer, backbone, world, count
        store = backbone.store
        self.slots: list[Slots] = [
            {name: store.zeros(bucket.layout.size) for name in optimizer.slots} for bucket in backbone.buckets
        ]
        self.since: dict[str, float] = {}  # the count at which a parameter was thawed
        self.groups = list(map(self._groups, backbone.buckets))

    def _groups(self, bucket: Bucket) -> list[Group]:
        """Neighbours in a bucket that are treated alike are moved in one call."""
        spared = frozenset() if self.optimizer.settings.decay_norms else self.backbone.network.undecayed
        spans, groups = bucket.layout.spans, []
        for (decays, since), run in groupby(spans, lambda name: (name not in spared, self.since.get(name, 0))):
            names = list(run)
            groups.append(Group(slice(spans[names[0]].start, spans[names[-1]].stop), decays, since))
        return groups

    def _move(self, bucket: Bucket, slots: Slots, groups: list[Group], update: Update) -> None:
        store = self.backbone.store
        with ExitStack() as stack:
            for name, unused in self.backbone.unused(bucket).items():  # as in PyTorch, these do not even decay
                span = bucket.layout.spans[name]
                stack.enter_context(store.undone_if(unused, [each[span] for each in (bucket.weight, *slots.values())]))
            for span, decays, since in groups:
                own = replace(update, decay=update.decay if decays else 0.0)
                own = replace(own, count=update.count - since) if since else own
                parts = {name: slot[span] for name, slot in slots.items()}
                self.optimizer.apply(store, bucket.weight[span], bucket.gradient[span], parts, own)

    def apply(self, update: Update) -> None:
        self.count = update.count - update.skip
        native = self.backbone.native
        update = replace(update, count=native(update.count), divisor=native(update.divisor), skip=native(update.skip))
        for bucket, slots, groups in zip(self.backbone.buckets, self.slots, self.groups, strict=True):
            self._move(bucket, slots, groups, update)

    def slot(self, name: str) -> Weights:
        """A copy, by parameter."""
        found: Weights = {}
        for bucket, slots in zip(self.backbone.buckets, self.slots, strict=True):
            found |= bucket.layout.copies(self.backbone.store.numpy(slots[name]))
        return {parameter: found[parameter] for parameter in self.backbone.network.trained}

    def state(self) -> State:
        count = self.backbone.store.numpy(self.backbone.native(self.count)).item()
        return State(
            {"count": count, "since": self.since},
            {name: self.slot(name) for name in self.optimizer.slots if self.world.rank == 0},
        )

    def restore(self, state: State) -> None:
        """A parameter that was frozen until now starts from zeros, and counts its steps from here."""
        trained, since = self.backbone.network.trained, state.data["since"]
        thawed = [name for name in trained if any(name not in slot for slot in state.arrays.values())]
        self.since = {name: since[name] for name in trained if name in since} | dict.fromkeys(
            thawed, state.data["count"]
        )
        self.groups = list(map(self._groups, self.backbone.buckets))
        self.count = self.count + state.data["count"]
        for bucket, slots in zip(self.backbone.buckets, self.slots, strict=True):
            zeros = {name: np.broadcast_to(np.float32(0), shape) for name, shape in bucket.layout.shapes.items()}
            for name in slots:
                slots[name] = self.backbone.store.array(bucket.layout.flatten(zeros | state.arrays[name]))
