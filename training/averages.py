"""From each rank's weights to the model that is verified and published: the mean over the ranks, and over time."""

import numpy as np

from facemill.engines.arrays import Array
from facemill.engines.base import Backbone
from facemill.engines.world import World
from facemill.networks.base import Model, Network, Weights
from facemill.training.state import State

BUFFERS, WEIGHTS = "buffers", "weights"  # of a State; each buffer has a first axis for the ranks
WARM_UP = 10  # after t steps, the moving average's decay is at most (1 + t) / (WARM_UP + t)


def _buffers_of_ranks(network: Network, weights: Weights, world: World) -> Weights:
    return world.gather_arrays({name: weights[name] for name in (*network.statistics, *network.counters)})


def of_rank(buffers: Weights, rank: int) -> Weights:
    return {name: values[rank, ...] for name, values in buffers.items()}


def _averaged(network: Network, weights: Weights, buffers: Weights) -> Weights:
    means = {name: np.asarray(buffers[name].mean(0, np.float64), np.float32) for name in network.statistics}
    return weights | of_rank(buffers, 0) | means


def rank_average(network: Network, weights: Weights, world: World) -> Model[Network]:
    """All ranks must call this together, each with its own weights."""
    return Model(network, _averaged(network, weights, _buffers_of_ranks(network, weights, world)))


def _own_buffers(state: State, world: World) -> Weights:
    """This rank's, if the state is of as many ranks. Else none, and all ranks go on from the mean."""
    buffers = state.arrays[BUFFERS]
    return of_rank(buffers, world.rank) if all(len(each) == world.size for each in buffers.values()) else {}


class BackboneState:
    """What the published model leaves out of the backbone. The backbone is built from that model, or from WEIGHTS."""

    version = 1

    def __init__(self, backbone: Backbone, world: World, is_published: bool) -> None:
        self.backbone, self.world, self.is_published = backbone, world, is_published

    def state(self) -> State:
        network = self.backbone.network
        buffers = _buffers_of_ranks(network, self.backbone.buffers(self.backbone.statistics), self.world)
        if self.is_published or self.world.rank:
            return State(arrays={BUFFERS: buffers})
        return State(arrays={BUFFERS: buffers, WEIGHTS: _averaged(network, self.backbone.weights(), buffers)})

    def restore(self, state: State) -> None:
        if buffers := _own_buffers(state, self.world):
            self.backbone.set_buffers(buffers)


class MovingAverage:
    """An exponential moving average of the backbone's parameters and statistics.

    Its decay grows over the first steps, so that the starting weights fade even in a short run.
    """

    version = 1

    def __init__(self, backbone: Backbone, world: World, decay: float) -> None:
        self.backbone, self.world, self.decay = backbone, world, decay
        self.count: Array = backbone.store.zeros(1)
        self.vectors: list[Array] = [backbone.store.copy(each) for each in self._followed()]

    def _followed(self) -> list[Array]:
        return [*(bucket.weight for bucket in self.backbone.buckets), self.backbone.statistics]

    def follow(self, skip: Array) -> None:
        counts = 1 - self.backbone.native(skip)
        self.count = self.count + counts
        share = self.backbone.store.math.clip((WARM_UP - 1) / (WARM_UP + self.count), 1 - self.decay, 1) * counts
        for average, current in zip(self.vectors, self._followed(), strict=True):
            change = current - average
            change *= share
            average += change
        # A buffer such as a mask may hold infinities, which have no average.
        math, statistics = self.backbone.store.math, self.vectors[-1]
        self.vectors[-1] = math.where(math.abs(statistics) < np.inf, statistics, self.backbone.statistics)

    def weights(self) -> Weights:
        return self.backbone.named(self.vectors[:-1], self.vectors[-1])

    def state(self) -> State:
        network, weights = self.backbone.network, self.weights()
        buffers = _buffers_of_ranks(network, weights, self.world)
        count = self.backbone.store.numpy(self.count).item()
        return State({"count": count}, {BUFFERS: buffers, WEIGHTS: _averaged(network, weights, buffers)})

    def restore(self, state: State) -> None:
        backbone, weights = self.backbone, state.arrays[WEIGHTS] | _own_buffers(state, self.world)
        flat = [*(bucket.layout.flatten(weights) for bucket in backbone.buckets), backbone.flat_statistics(weights)]
        self.count, self.vectors = self.count + state.data["count"], list(map(backbone.store.array, flat))
