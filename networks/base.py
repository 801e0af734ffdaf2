"""What the rest of the program knows of a network, whether it is a graph or a PyTorch module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

Shape = tuple[int, ...]
Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Cost:
    """Of one image."""

    multiplications: int  # in a forward pass
    activations: int  # the numbers that a backward pass needs
    depthwise: bool  # it has grouped convolutions, which are bound by memory


class Network(Protocol):
    """It takes RGB from 0 to 255. Its weights are its parameters and its buffers, by name."""

    @property
    def image_size(self) -> tuple[int, int]: ...

    @property
    def embedding_size(self) -> int: ...

    @property
    def weight_shapes(self) -> dict[str, Shape]: ...

    @property
    def trained(self) -> Sequence[str]:
        """The parameters that an optimiser moves, in the order in which a forward pass needs them."""

    @property
    def undecayed(self) -> frozenset[str]:
        """The group of parameters that weight decay may spare: norms' scales and shifts, biases and slopes."""

    @property
    def statistics(self) -> Sequence[str]:
        """The float32 buffers, such as BatchNorm's. Each rank has its own, and a published model their mean."""

    @property
    def counters(self) -> Sequence[str]:
        """The buffers of other types. A published model has rank 0's."""

    @property
    def parameter_count(self) -> int: ...

    @property
    def cost(self) -> Cost: ...

    def freezing(self, names: frozenset[str]) -> Self:
        """The network with these weights left alone in training. A BatchNorm then uses its frozen statistics."""


Kind = TypeVar("Kind", bound=Network, covariant=True)


@dataclass(frozen=True)
class Model(Generic[Kind]):
    network: Kind
    weights: Weights

    def not_finite(self) -> list[str]:
        """A buffer may be a mask, with minus infinity in it."""
        masks = set(self.network.statistics)
        sound = {name: each < np.inf if name in masks else np.isfinite(each) for name, each in self.weights.items()}
        return [name for name, truths in sound.items() if not truths.all()]
